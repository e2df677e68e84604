"""Which file system holds a path, and what the doctor says of it."""

import pytest

from pymon.config import Config
from pymon.doctor.storage import check_outages, check_spool
from pymon.recording import mounts
from pymon.system import procfs


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Directories that the mount table calls NFS and Lustre, and a link from one into the other."""
    table = f"""1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:40 / {tmp_path}/my\\040home rw shared:1 - nfs4 filer:/home rw,vers=4.2,sec=krb5p
3 1 0:41 / {tmp_path}/scratch rw - lustre 10.0.0.1@o2ib:/fs rw
4 2 0:42 / {tmp_path}/my\\040home/fast rw - tmpfs tmpfs rw
"""
    monkeypatch.setattr(procfs, "read_list", lambda path: table.encode())
    monkeypatch.setenv("HOME", f"{tmp_path}/my home")
    for name in ("my home", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "my home/runs").symlink_to("../scratch/runs")
    (tmp_path / "scratch/back").symlink_to("/")
    (tmp_path / "local").symlink_to("scratch/runs")
    (tmp_path / "circle").symlink_to("circle")
    return tmp_path


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("my home/not/yet", "nfs4"),
        ("my home/fast/a", "tmpfs"),
        ("local/7", "lustre"),
        ("scratch/back/etc", "lustre"),  # Its links are not read, since that could hang.
        ("circle/a", "ext4"),
    ],
)
def test_a_path_is_followed_through_links(site, path, kind):
    assert mounts.locate(f"{site}/{path}").kind == kind


def warnings(**settings):
    return [
        check.detail for check in check_outages(Config(**settings)) if check.status == "warning"
    ]


def test_only_the_spool_must_be_local(site):
    assert warnings(dir="~/runs") == []
    assert check_spool(Config(dir="~/runs")).status == "ok"
    check = check_spool(Config(spool_dir=f"{site}/scratch"))
    assert check.status == "fault" and "on lustre" in check.detail and "drains" in check.detail


def test_the_doctor_warns_of_kerberos(site):
    (warning,) = warnings()
    assert "Kerberos" in warning
