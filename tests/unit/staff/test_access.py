"""Staff can read recordings and peers cannot, tried with real uids on the real file system."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest

import pymon
from pymon.config import load_config
from pymon.recording import access, files
from tests.unit.staff.people import (
    HELPER,
    MEMBER,
    OWNER,
    PEER,
    STAFF,
    USERS,
    Person,
    as_root,
    configure,
    directory,
    permissions,
    record,
    without_acls,
)
from tests.unit.store.made_recordings import Made, now_ms, ticks
from tests.unit.store.made_running import AT_WORK, Running

pytestmark = as_root


def set_acl(path, kind, group, others):
    """Do as `setfacl -m g:GROUP:rwx` on a directory whose owning group has what others have."""
    entries = [(1, 7, -1), (4, others, -1), (8, 7, group), (0x10, 7, -1), (0x20, others, -1)]
    packed = b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, f"system.posix_acl_{kind}", struct.pack("<I", 2) + packed)


def why_not(paths):
    return OWNER.does(lambda: access.why_staff_cannot_read(paths[0], load_config()))


def assert_only_staff_read(paths):
    assert (HELPER.reads(paths), PEER.reads(paths), why_not(paths)) == (paths, [], None)
    assert HELPER.does(lambda: [path for path in paths if os.access(path, os.W_OK)]) == []


@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
@pytest.mark.parametrize("group", [STAFF, None])
@pytest.mark.parametrize("parent", ["plain", "setgid", "default_acl", "sticky"])
def test_only_the_group_reads_wherever_the_root_is(site, parent, group, umask):
    modes = {"setgid": 0o2775, "sticky": 0o1777}
    root = directory(site / "root", modes.get(parent, 0o755), OWNER.uid, USERS)
    if parent == "default_acl":
        set_acl(root, "default", USERS, 5)
    configure(root, group)
    paths = OWNER.does(record, umask=umask)
    paths += OWNER.does(record, "8", site / "home/elsewhere", umask=umask)
    paths.append(root / "alpha/8.path")
    assert (HELPER.reads(paths), PEER.reads(paths)) == (paths if group else [], [])


def test_staff_only_pass_through_the_parents_that_pymon_makes(site):
    configure()
    assert_only_staff_read(OWNER.does(record))
    share = site / "home/.local/share"
    OWNER.does(lambda: (share / "diary").touch(0o640))
    assert HELPER.reads([share, share / "diary", share / "pymon"]) == [share / "pymon"]


@pytest.mark.parametrize("root", ["home/.local/share/pymon", "sticky/owner"])
@pytest.mark.parametrize("earlier_group", [None, USERS])
def test_directories_from_before_the_group_was_set_are_opened(site, root, earlier_group):
    directory(site / "home/.local/share", 0o755)
    os.chown(site / "home/.local/share", OWNER.uid, USERS)
    directory(site / "sticky", 0o1777)
    configure(site / root, earlier_group)
    earlier = OWNER.does(record, "6")
    configure(site / root)
    assert_only_staff_read([*OWNER.does(record), site / root, site / root / "alpha"])
    assert HELPER.reads(earlier) == PEER.reads(earlier) == []


@pytest.mark.parametrize(
    ("closed", "setting", "chosen"),
    [
        ("home", None, None),
        ("home/.local", None, None),
        ("home", "~/", None),
        ("scratch", "{site}/scratch", None),
        ("home/work", "~/work", None),
        ("home/pymon", None, "~/pymon"),
    ],
)
def test_a_directory_that_is_not_pymons_stays_as_it_is(site, closed, setting, chosen):
    closed = directory(site / closed, 0o700, OWNER.uid, USERS)
    if closed.name == "work":
        (closed / "thesis.tex").touch()
    before = permissions(closed)
    configure(setting and setting.format(site=site))
    OWNER.does(record, "6", chosen)
    paths = OWNER.does(record, "7", chosen)
    assert (permissions(closed), HELPER.reads(paths)) == (before, [])
    assert f" {closed} is closed" in why_not(paths)


def test_a_group_that_does_not_exist_leaves_recordings_private(site):
    for name in ("no-such-group", "9" * 20):
        configure(group=name)
        paths = OWNER.does(record)
        assert PEER.reads(paths) == [] and "no group" in why_not(paths)


@pytest.mark.parametrize("mode", [0o1770, 0o1753])
def test_a_shared_roots_cluster_lets_in_whom_the_root_does(site, mode):
    root = directory(site / "root", 0o1750, group=STAFF)
    if not mode & 0o7:
        set_acl(root, "access", USERS, 5)
    root.chmod(mode)
    configure(root)
    first, second = OWNER.does(record), PEER.does(record, "8")
    assert_only_staff_read(first)
    assert (HELPER.reads(second), OWNER.reads(second)) == (second, [])


def test_a_node_that_finds_a_directory_half_made_opens_it_first(site):
    configure(site / "home/pymon")
    directory(OWNER.does(record, "6")[0].with_name("7"), 0o700, OWNER.uid, USERS)
    paths = OWNER.does(record)
    directory(paths[0] / "ended", 0o700, OWNER.uid, USERS)
    OWNER.does(files.write_end_marker, paths[0], "c2", 0, {})
    assert_only_staff_read([*paths, paths[0] / "ended/c2.0.json"])


class TestWithoutAcls:
    @pytest.fixture(autouse=True)
    def refused(self, site, monkeypatch):
        self.inheriting = directory(site / "inheriting", 0o777)
        set_acl(self.inheriting, "default", USERS, 0)
        without_acls(monkeypatch)

    def test_a_member_hands_its_files_to_the_group(self):
        configure()
        assert_only_staff_read(MEMBER.does(record, umask=0o077))

    @pytest.mark.parametrize("umask", [0, 0o077])
    @pytest.mark.parametrize("below", ["", "%u", "%u/pymon"])
    def test_a_setgid_root_hands_the_group_down(self, site, below, umask):
        configure(directory(site / "root", 0o3777, group=STAFF) / below)
        assert_only_staff_read(OWNER.does(record, umask=umask))
        other = Person(54013, (USERS,)).does(record, "8", umask=umask)
        assert (HELPER.reads(other), OWNER.reads(other)) == (other, [])

    def test_otherwise_it_stays_private_and_the_admin_is_told(self):
        configure()
        paths = OWNER.does(record)
        assert HELPER.reads(paths) == PEER.reads(paths) == []
        assert "is closed" in why_not(paths)

    def test_an_inherited_acl_is_not_put_into_effect(self):
        configure(self.inheriting / "pymon")
        assert PEER.reads(MEMBER.does(record)) == []


def store_as_owner(made):
    """Copy a made recording through the real code, and return where it went."""
    contents = {name: (made.path / name).read_bytes() for name in made.files()}

    def store():
        path = Path(load_config().root, "alpha", made.path.name)
        access.make_cluster_directory(path.parent, load_config())
        access.make_directories(path, load_config())
        for name, content in contents.items():
            if "/" in name:
                access.make_subdirectory((path / name).parent)
            files.write_atomically(path / name, content)
        return path

    return OWNER.does(store, umask=0o077)


def test_staff_get_summary_usage_and_top_and_a_peer_gets_none(site, tmp_path, monkeypatch):
    # The cache's key is made from pymon's source, and the checkout may be closed to other users.
    shutil.copytree(Path(pymon.__file__).parent, site / "lib/pymon")
    monkeypatch.setenv("PYTHONPATH", str(site / "lib"))
    configure(directory(site / "data", 0o1777) / "%u/pymon")
    start = now_ms() - 3_600_000
    ended = Made(tmp_path, 1, start=start).sampled(ticks(360, start=start))
    path = store_as_owner(ended.ended(state="COMPLETED", end_ms=start + 1_800_000))
    store_as_owner(Running(tmp_path, 2).node([(1000, AT_WORK)]))
    assert OWNER.runs("path", path).returncode == 0
    assert list(path.glob("gpu/*.parquet"))
    assert_only_staff_read([path, *path.rglob("*")])

    def seen_by(person):
        usage = json.loads(person.runs("usage", "--all", "--json", "--by=job").stdout)["rows"]
        top = json.loads(person.runs("top", "--all", "--json").stdout)["jobs"]
        return [row["job"] for row in usage + top], person.runs("summary", path).returncode

    assert (seen_by(HELPER), seen_by(PEER)) == ((["1", "2"], 0), ([], 1))


def test_a_recording_that_the_last_release_opened_is_sealed_as_open(site):
    made = Made(directory(site / "root", 0o755)).sampled().ended(state="COMPLETED")
    made.path.parent.chmod(0o755)
    for path in (made.path, *made.path.rglob("*")):
        os.chown(path, OWNER.uid, STAFF)
        path.chmod(0o2750 if path.is_dir() else 0o640)
    assert MEMBER.runs("path", made.path).returncode == 0
    assert list(made.path.glob("gpu/*.parquet"))
    assert_only_staff_read([made.path, *made.path.rglob("*")])
