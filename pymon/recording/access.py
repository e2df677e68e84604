"""Decides who may read a recording, and makes its directories and files accordingly.

Everything is made private, which also masks any access control list (ACL) that it inherits. It is
then opened to the site's group by an ACL, for which the owner need not be a member. On a file
system without POSIX ACLs, the group owns it instead. What cannot be opened stays private.
"""

import contextlib
import errno
import grp
import os
import stat
import threading
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from pymon.config import Config, load_config
from pymon.recording import acl, layout

ENTER = os.X_OK
LIST = os.R_OK | os.X_OK

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_LARGEST_ID = 2**32 - 2
_UMASK_LOCK = threading.RLock()


def group_id(name: str) -> int | None:
    """Look up a group by name or number."""
    if name.isdecimal():
        return int(name) if int(name) <= _LARGEST_ID else None
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        return None


def reading_group(config: Config) -> int | None:
    """Return the group that may read recordings, if there is one."""
    return group_id(config.group) if config.group else None


def why_staff_cannot_read(directory: Path, config: Config) -> str | None:
    """Say why the site's group cannot read this recording, if its permissions show that."""
    if not config.group:
        return None
    if (group := reading_group(config)) is None:
        return f"The recording stays private: there is no group {config.group!r} on this node."
    for path, bits in permissions_needed(directory, config).items():
        with contextlib.suppress(OSError):
            if not acl.allows(path, group, bits):
                return (
                    f"The group {config.group!r} cannot read the recording, because {path} is "
                    "closed to it. `pymon doctor --user NAME` gives the fix."
                )
    return None


def permissions_needed(directory: Path, config: Config) -> dict[Path, int]:
    """Map each directory on the way to a recording, from the top, to ENTER or LIST."""
    real, root = (Path(os.path.realpath(path)) for path in (directory, config.root))
    way = [*reversed(directory.absolute().parents), *reversed(real.parents), real]
    return {
        path: LIST if path == real or path.is_relative_to(root) else ENTER
        for path in map(Path, map(os.path.realpath, way))
    }


def make_cluster_directory(path: Path, config: Config) -> bool:
    """Make it as open as its root, to let other users in. Return whether they write there."""
    make_directories(path.parent, config)
    if path.parent.stat().st_mode & _OTHERS_WRITE:
        _make_shared_directory(path)
        return True
    make_directories(path, config)
    if groups := _staff(config):
        # They may date from before the site set its group.
        with contextlib.suppress(OSError):
            root = Path(os.path.realpath(path.parent))
            closed = [each for each in (root, path) if not acl.allows(each, groups[0], LIST)]
            if closed and _is_pymons_root(root, config):
                for directory in closed:
                    _open_directory(directory, groups, LIST)
            elif path in closed and _holds_only_recordings(path):
                _open_directory(path, groups, LIST)
    return False


def make_directories(path: Path, config: Config) -> None:
    """Make a directory that staff can list, and parents that they can only pass through.

    Those that exist keep their permissions, but for a recording's that is still empty.
    """
    groups = _staff(config)
    missing = list(takewhile(lambda each: not os.path.isdir(each), (path, *path.parents)))
    for directory in reversed(missing):
        _make_directory(directory, groups, LIST if directory == path else ENTER)
    if layout.parse_id(path.name):
        _open_if_empty(path, groups)


def make_subdirectory(path: Path) -> None:
    """Make a directory inside a recording, as open as its parent. It may exist already."""
    groups = _inherited_groups(path.parent)
    if not _make_directory(path, groups, LIST):
        _open_if_empty(path, groups)


def create_file(path: Path) -> int:
    """Create a new file, as open as its directory, and return a descriptor to write to it."""
    groups = _inherited_groups(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if groups:
        _grant(descriptor, groups, os.R_OK)
    return descriptor


def require_own(path: Path) -> None:
    """Refuse a directory or link that another user has left under our name."""
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(errno.EACCES, "It is a link, or another user's", str(path))


def is_named_after_recording(name: str) -> bool:
    """Tell whether pymon puts this name in a cluster's directory: a recording, pointer or draft."""
    return layout.parse_id(name.lstrip(".").partition(".")[0]) is not None


def _staff(config: Config) -> list[int]:
    group = reading_group(config)
    return [] if group is None else [group]


def _is_member(group: int) -> bool:
    return os.geteuid() == 0 or group in (os.getegid(), *os.getgroups())


def _inherited_groups(directory: Path) -> list[int]:
    """List the groups that may read what is made in a directory.

    A directory that is open to other users, as a shared root's are, says nothing of who is staff.
    """
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IRWXO):
        return _staff(load_config(with_users_file=False))
    return [group for group, bits in acl.group_permissions(directory).items() if bits & os.R_OK]


def _is_pymons_root(root: Path, config: Config) -> bool:
    """Tell a root that is there for pymon from a home or a scratch directory that `dir` names."""
    if str(root) != os.path.realpath(config.root) or str(root) == os.path.realpath(Path.home()):
        return False
    if root.name == "pymon":
        return True
    clusters = list(root.iterdir())
    return (
        os.access(root.parent, os.W_OK)  # Otherwise an admin made it.
        and all(map(_holds_only_recordings, clusters))
        and any(layout.is_recording(job) for cluster in clusters for job in cluster.iterdir())
    )


def _holds_only_recordings(directory: Path) -> bool:
    return directory.is_dir() and all(map(is_named_after_recording, os.listdir(directory)))


def _make_directory(path: Path, groups: list[int], bits: int) -> bool:
    """Make a directory that is open to these groups. Return False if it exists."""
    parent = path.parent.stat()
    # A non-member's chmod would clear the setgid bit, by which the group is handed further down.
    inherits_group = (
        parent.st_mode & stat.S_ISGID
        and groups == [parent.st_gid]
        and not _is_member(parent.st_gid)
        and not acl.read(path.parent, acl.DEFAULT)
    )
    try:
        if inherits_group:
            _mkdir_with_mode(path, stat.S_IRWXU | bits << 3)
        else:
            path.mkdir(0o700)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path)) from None
        return False
    if groups and not inherits_group:
        _open_directory(path, groups, bits)
    return True


def _make_shared_directory(path: Path) -> None:
    """Make a sticky directory that is as open as its parent, unless it exists."""
    parent = path.parent.stat()
    mode = stat.S_IMODE(parent.st_mode) | stat.S_ISVTX
    try:
        _mkdir_with_mode(path, mode if parent.st_mode & stat.S_ISGID else 0o700)
    except FileExistsError:
        return
    with contextlib.suppress(OSError), _own_directory(path) as directory:
        with contextlib.suppress(OSError):
            os.chown(directory, -1, parent.st_gid)  # Only a member can.
        if stat.S_IMODE(os.fstat(directory).st_mode) != mode:
            os.chmod(directory, mode)
        group_matters = mode >> 3 & 0o7 != mode & 0o7
        if acl.read(path.parent) or (group_matters and path.stat().st_gid != parent.st_gid):
            acl.copy(path.parent, directory)


def _mkdir_with_mode(path: Path, mode: int) -> None:
    """Make a directory with this mode, whatever the umask, and without a chmod."""
    with _UMASK_LOCK:
        umask = os.umask(0o077)
        try:
            os.umask(umask & ~mode)
            path.mkdir(mode)
        finally:
            os.umask(umask)


def _open_if_empty(path: Path, groups: list[int]) -> None:
    """Open a directory that another node has only just made, before files take after it."""
    with contextlib.suppress(OSError):
        if not all(acl.allows(path, group, LIST) for group in groups) and not os.listdir(path):
            _open_directory(path, groups, LIST)


def _open_directory(path: Path, groups: list[int], bits: int) -> None:
    with contextlib.suppress(OSError), _own_directory(path) as directory:
        _grant(directory, groups, bits)


@contextlib.contextmanager
def _own_directory(path: Path) -> Iterator[int]:
    """Yield a descriptor, since under a shared root another user could swap the path for a link."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "It is another user's", str(path))
        yield descriptor
    finally:
        os.close(descriptor)


def _grant(descriptor: int, groups: list[int], bits: int) -> None:
    """Give these groups these permissions, and others none, as far as the file system can."""
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        owner_bits = 0o7 if stat.S_ISDIR(status.st_mode) else 0o6
        try:
            acl.replace(descriptor, owner_bits, groups, bits)
        except OSError:
            if acl.read(descriptor):
                return  # A chmod would put its inherited entries into effect.
            if status.st_gid not in groups:
                os.chown(descriptor, -1, groups[0])
            os.chmod(descriptor, status.st_mode & stat.S_ISGID | owner_bits << 6 | bits << 3)
