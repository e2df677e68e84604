"""Writing into a recording: whole files only, with the same access as their folder."""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pymon.errors import PymonError
from pymon.schema import FORMAT_VERSION

TEMPORARY_SUFFIX = ".tmp"


class NewerFormatError(PymonError):
    """A later pymon wrote the file, in a format that this one would misread."""


def check_version(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this pymon reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade slurm-pymon"
        )


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def is_own(folder: Path) -> bool:
    """Only its owner writes to a recording: root's files would be closed to the owner."""
    try:
        return folder.stat().st_uid == os.geteuid()
    except OSError:
        return False


def make_subfolder(path: Path) -> None:
    parent = path.parent.stat()
    try:
        path.mkdir(mode=stat.S_IMODE(parent.st_mode))
    except FileExistsError:
        return
    _set_access(path, parent.st_gid, stat.S_IMODE(parent.st_mode))


def create(path: Path, *, resume: bool = False) -> BinaryIO:
    """Open a new file for writing, or with `resume` add to the end of one."""
    folder = path.parent.stat()
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_APPEND if resume else os.O_EXCL)
    descriptor = os.open(path, flags, 0o600)
    _set_access(descriptor, folder.st_gid, folder.st_mode & 0o666)
    return open(descriptor, "ab" if resume else "wb")


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems do not offer it.
        os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name once it is whole."""
    temporary = temporary_name(path)
    try:
        with create(temporary) as file:
            yield file
            sync(file)
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **content}).encode() + b"\n")


def _set_access(target: Path | int, group: int, mode: int) -> None:
    try:
        if os.stat(target).st_gid != group:
            os.chown(target, -1, group)
    except OSError:
        mode &= ~0o070  # It must not open to another group than the folder's.
    with suppress(OSError):  # Not every file system has modes.
        os.chmod(target, mode)
