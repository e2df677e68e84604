"""Tries staff access on a probe recording: made as a user, and read as staff and as a peer."""

import grp
import os
import pwd
import shlex
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pymon.config import Config, load_config, site_file
from pymon.doctor.check import TIMEOUT_S, Diagnostic
from pymon.errors import PymonError
from pymon.recording import access, acl, destination, files, layout
from pymon.recording.launch import Launch
from pymon.store.accounts import NO_GROUP, Account, results_as
from pymon.store.directories import UnsafeError, open_directory, owner_name

_FIRST_SPARE_UID = 60600  # systemd's table of uids leaves this range unused.
_FIRST_USER_UID = 1000
_FEWEST_USERS_TO_JUDGE = 5


class _Probe(NamedTuple):
    directory: str
    needed: dict[str, int]  # Each directory on the way, with `access.ENTER` or `access.LIST`
    # Those that existed, with their group, mode and ACL in hexadecimal
    before: dict[str, tuple[int, int, str]]

    @property
    def file(self) -> Path:
        return layout.end_marker(Path(self.directory), "probe", 0)


def check_staff(user: Account | None, config: Config, cluster: str | None) -> Iterator[Diagnostic]:
    """Check that the site's group can read the user's new recordings, and that peers cannot."""
    if not config.group:
        return
    if (group := access.reading_group(config)) is None:
        detail = f"There is no group {config.group}, so recordings stay private."
        yield Diagnostic("group", "fault", detail, f"Correct group in {site_file()}.")
        return
    if reason := _why_too_wide(group, user):
        detail = f"The group {config.group} {reason}. Every member can read all recordings."
        yield Diagnostic(
            "group", "warning", detail, f"Set group in {site_file()} to one of staff only."
        )
    if user is None:
        detail = "Staff access was not tried, because that needs a user's recording."
        yield Diagnostic("group", "skipped", detail, "Name one: pymon doctor --user NAME")
        return
    launch = Launch(layout.run_id(None, f"doctor-{os.urandom(4).hex()}"))
    launch = launch._replace(cluster=cluster or layout.NO_CLUSTER)
    try:
        probe = _Probe(*_call_as(user, partial(_plan, launch)))
        try:
            _call_as(user, partial(_make, launch, probe))
            checks = list(_judge(probe, user, config.group, group))
        finally:
            _call_as(user, partial(_remove, probe))
    except (PymonError, OSError) as error:
        detail = f"Staff access was not tried, because the probe recording failed: {error}."
        checks = [Diagnostic("group", "warning", detail, "Fix the user's storage, and try again.")]
    yield from checks


def _why_too_wide(group: int, user: Account | None) -> str | None:
    """Say why the group seems to hold ordinary users."""
    if user and user.groups[0] == group:
        return f"is {owner_name(user.uid)}'s primary group, which other users may share"
    members: set[str] = set()
    with suppress(KeyError):
        members.update(grp.getgrgid(group).gr_mem)
    users = [each for each in pwd.getpwall() if _FIRST_USER_UID <= each.pw_uid != NO_GROUP]
    inside = sum(each.pw_gid == group or each.pw_name in members for each in users)
    if inside > len(users) / 2 and (len(users) >= _FEWEST_USERS_TO_JUDGE or inside == len(users)):
        return f"holds {inside:,} of the {len(users):,} users that this machine lists"
    return None


def _call_as(account: Account, work: Callable[[], Any]) -> Any:
    if account.uid == os.geteuid():
        return work()
    [result] = results_as(account, lambda: [work()], TIMEOUT_S)
    return result


def _plan(launch: Launch) -> _Probe:
    config = load_config()
    directory = destination.final_directory(launch, config)
    needed = access.permissions_needed(directory, config)
    before = {str(path): _permissions(path) for path in needed if os.path.exists(path)}
    return _Probe(str(directory), {str(path): bits for path, bits in needed.items()}, before)


def _permissions(path: Path) -> tuple[int, int, str]:
    status = path.stat()
    return status.st_gid, stat.S_IMODE(status.st_mode), acl.read(path).hex()


def _make(launch: Launch, probe: _Probe) -> None:
    destination.prepare_directory(launch, load_config())
    access.make_subdirectory(probe.file.parent)
    files.write_json(probe.file, {})


def _remove(probe: _Probe) -> None:
    """Remove the probe and the directories made for it, and close those opened for it."""
    if os.path.lexists(probe.directory):
        shutil.rmtree(probe.directory)
    for name in reversed(probe.needed):
        path = Path(name)
        with suppress(OSError):  # A job may have begun to use it.
            if name not in probe.before:
                path.rmdir()
            elif files.is_own(path) and _permissions(path) != tuple(probe.before[name]):
                group, mode, entries = probe.before[name]
                if entries:
                    os.setxattr(path, acl.ACCESS, bytes.fromhex(entries))
                elif acl.read(path):
                    os.removexattr(path, acl.ACCESS)
                path.chmod(mode)
                os.chown(path, -1, group)


def _judge(probe: _Probe, user: Account, name: str, group: int) -> Iterator[Diagnostic]:
    owner = owner_name(user.uid)
    is_root = os.geteuid() == 0
    stranger = next(uid for uid in count(_FIRST_SPARE_UID) if _is_spare(uid, user))
    staff = Account(stranger, (group,))
    peer = Account(stranger, tuple(each for each in user.groups if each != group) or (NO_GROUP,))

    if is_root:
        closed = _call_as(staff, partial(_first_closed, probe))
    else:
        closed = next(iter(_closed_by_permissions(probe, group)), None)
    if closed:
        # The trial stops at the first obstacle. Name the later ones too, to save a second round.
        later = _call_as(user, partial(_closed_by_permissions, probe, group))
        detail = f"The group {name} cannot read {owner}'s recordings: {closed} is closed to it."
        yield Diagnostic("group", "fault", detail, _how_to_open([closed, *later], probe, name))
    elif not is_root:
        detail = f"By their permissions, the group {name} can read {owner}'s new recordings."
        yield Diagnostic("group", "ok", detail)
    else:
        yield Diagnostic("group", "ok", f"The group {name} can read {owner}'s new recordings.")
        if _call_as(staff, partial(_is_behind_link, probe)):
            detail = (
                f"{probe.directory} is behind a user's symlink, which `pymon usage --all` and "
                "`pymon top --all` do not follow."
            )
            yield Diagnostic(
                "group", "warning", detail, f"Set dir in {site_file()} to the real path."
            )

    if not is_root:
        detail = "Reading as staff and as another user was not tried, because only root can."
        yield Diagnostic("group", "skipped", detail, f"sudo pymon doctor --user {owner}")
    elif _call_as(peer, partial(_can_read, probe.file)):
        detail = f"A user outside the group {name} can read {owner}'s recordings."
        fix = f"Set dir in {site_file()} to a file system that enforces the permissions of files."
        yield Diagnostic("peers", "fault", detail, fix)
    else:
        yield Diagnostic("peers", "ok", f"Other users in {owner}'s groups cannot read them.")


def _is_spare(uid: int, user: Account) -> bool:
    return uid != user.uid and owner_name(uid) == str(uid)


def _first_closed(probe: _Probe) -> str | None:
    for path, bits in probe.needed.items():
        try:
            os.listdir(path) if bits == access.LIST else os.stat(f"{path}/.")
        except OSError:
            return path
    return None if _can_read(probe.file) else probe.directory


def _closed_by_permissions(probe: _Probe, group: int) -> list[str]:
    return [path for path, bits in probe.needed.items() if not acl.allows(Path(path), group, bits)]


def _can_read(path: Path) -> bool:
    with suppress(OSError):
        return bool(path.read_bytes())
    return False


def _is_behind_link(probe: _Probe) -> bool:
    with suppress(UnsafeError), open_directory(probe.directory):
        return False
    return True


def _how_to_open(closed: list[str], probe: _Probe, group: str) -> str:
    # pymon opens what it makes, unless the file system has no POSIX ACLs.
    if any(path not in probe.before for path in closed):
        return (
            "This file system takes no POSIX ACLs. Mount it with them, or make a directory that "
            f"hands the group down: install -d -m 3777 -g {shlex.quote(group)} /shared/pymon. "
            f'Then set dir = "/shared/pymon/%u" in {site_file()}.'
        )
    commands = (
        shlex.join(["setfacl", "-m", f"g:{group}:{bits}", path])
        for path in dict.fromkeys(closed)
        for bits in ["rx" if probe.needed[path] == access.LIST else "x"]
    )
    return (
        f"Let the group in: {'; '.join(commands)} (on NFSv4, use nfs4_setfacl). Or set dir in "
        f'{site_file()} to a place that the group can reach, such as "/scratch/%u/pymon".'
    )
