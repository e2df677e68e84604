"""The doctor tries staff access for real, and leaves no trace."""

import os
import pwd

import pytest

from pymon.config import load_config
from pymon.doctor.staff import check_staff
from pymon.recording import access
from pymon.store.accounts import Account
from tests.unit.staff.people import (
    OWNER,
    STAFF,
    USERS,
    as_root,
    configure,
    directory,
    permissions,
    record,
    without_acls,
)

pytestmark = as_root


def doctor(site, as_owner=False):
    def examine():
        account = Account(OWNER.uid, OWNER.groups, str(site / "home"))
        checks = check_staff(account, load_config(), "alpha")
        return {(check.name, check.status): f"{check.detail} {check.fix}" for check in checks}

    before = permissions(*site.rglob("*"))
    found = OWNER.does(examine) if as_owner else examine()
    assert permissions(*site.rglob("*")) == before
    return found


@pytest.mark.parametrize("has_recordings", [False, True])
def test_a_sound_site_passes(site, has_recordings):
    if has_recordings:
        configure(site / "home/pymon", group=None)
        OWNER.does(record)
    configure(site / "home/pymon")
    assert doctor(site).keys() == {("group", "ok"), ("peers", "ok")}
    assert doctor(site, as_owner=True).keys() == {("group", "ok"), ("group", "skipped")}


@pytest.mark.parametrize("as_owner", [False, True])
def test_each_directory_that_the_group_cannot_enter_is_named(site, as_owner):
    closed = [directory(site / name, 0o700, OWNER.uid, USERS) for name in ("home", "home/.local")]
    configure()
    fault = doctor(site, as_owner)["group", "fault"]
    assert f"{closed[0]} is closed" in fault
    assert all(f"setfacl -m g:{STAFF}:x {path}" in fault for path in closed)


def test_a_file_system_without_acls_gets_a_fix_that_works(site, monkeypatch):
    without_acls(monkeypatch)
    configure()
    assert f"install -d -m 3777 -g {STAFF}" in doctor(site)["group", "fault"]
    configure(directory(site / "shared", 0o3777, group=STAFF) / "%u")
    assert doctor(site).keys() == {("group", "ok"), ("peers", "ok")}


def test_a_file_system_that_lets_peers_read_is_a_fault(site, monkeypatch):
    monkeypatch.setattr(access, "_grant", lambda descriptor, *_: os.chmod(descriptor, 0o755))
    configure()
    assert ("peers", "fault") in doctor(site)


def test_a_root_behind_a_users_symlink_draws_a_warning(site):
    target = directory(site / "scratch", 0o755, OWNER.uid, USERS)
    OWNER.does((site / "home/.local").symlink_to, target)
    configure()
    assert "symlink" in doctor(site)["group", "warning"]


def test_a_group_of_all_users_draws_a_warning(site, monkeypatch):
    configure(group=USERS)
    assert "primary group" in doctor(site)["group", "warning"]
    users = [pwd.struct_passwd((f"u{n}", "", 2000 + n, STAFF, "", "/", "")) for n in range(6)]
    monkeypatch.setattr(pwd, "getpwall", lambda: users)
    configure()
    assert "6 of the 6 users" in doctor(site)["group", "warning"]


def test_what_cannot_be_tried_is_said(site):
    configure(group="no-such-group")
    assert doctor(site).keys() == {("group", "fault")}
    configure(site / "read-only")
    assert "Permission denied" in doctor(site)["group", "warning"]
    assert [check.status for check in check_staff(None, load_config(), None)] == ["skipped"]
