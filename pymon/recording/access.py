"""Decides who may read a recording, and makes its directories and files accordingly."""

import contextlib
import errno
import grp
import os
import stat
from pathlib import Path

from pymon.config import Config

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def group_id(name: str) -> int | None:
    """Look up a group by name or number."""
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        return None


def reading_group(config: Config) -> int | None:
    """Return the group that may read recordings, if there is one and the caller belongs to it."""
    group = group_id(config.group) if config.group else None
    return group if os.geteuid() == 0 or group in (os.getegid(), *os.getgroups()) else None


def why_staff_cannot_read(directory: Path, config: Config) -> str | None:
    """Say why the site's group cannot read this recording, if it is known that it cannot."""
    if config.group and reading_group(config) is None:
        return f"The recording stays private: its owner is not in group {config.group!r}."
    return None


def make_cluster_directory(path: Path, config: Config) -> bool:
    """Make it as open as its root, to let other users in. Return whether they write there."""
    make_directories(path.parent, config)
    root = path.parent.stat()
    if not root.st_mode & _OTHERS_WRITE:
        make_directories(path, config)
        return False
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        with contextlib.suppress(OSError):
            if not root.st_mode & stat.S_IWOTH:
                os.chown(path, -1, root.st_gid)
            path.chmod(stat.S_IMODE(root.st_mode) | stat.S_ISVTX)
    return True


def make_directories(path: Path, config: Config) -> None:
    """Make a directory and its parents. Those that exist keep their permissions."""
    if os.path.isdir(path):
        return
    make_directories(path.parent, config)
    try:
        path.mkdir(0o700)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path)) from None
    else:
        if (group := reading_group(config)) is not None:
            _set_access(path, 0o2750, group)


def make_subdirectory(path: Path) -> None:
    """Make a directory inside a recording, as open as its parent. It may exist already."""
    parent = path.parent.stat()
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        if parent.st_mode & stat.S_IRGRP:
            _set_access(path, 0o2750, parent.st_gid)


def create_file(path: Path) -> int:
    """Create a new file, as open as its directory, and return a descriptor to write to it."""
    parent = path.parent.stat()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if parent.st_mode & stat.S_IRGRP:
        _set_access(path, 0o640, parent.st_gid)
    return descriptor


def require_own(path: Path) -> None:
    """Refuse a directory or link that another user has left under our name."""
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(errno.EACCES, "It is a link, or another user's", str(path))


def _set_access(path: Path, mode: int, group: int) -> None:
    """Open a file to a group. It stays private if the user or the file system cannot do that."""
    with contextlib.suppress(OSError):
        os.chown(path, -1, group)
        os.chmod(path, mode)
