"""Files inside a recording. Each is as open to the group as the folder that holds it."""

import contextlib
import json
import os
import stat
from typing import Any

from pymon.schema import FORMAT_VERSION

_LARGEST_JSON = 1 << 22


def make_subfolder(path: str) -> None:
    parent = os.stat(os.path.dirname(path))
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
        if parent.st_mode & stat.S_IRGRP:
            set_access(path, 0o2750, parent.st_gid)


def create_file(path: str) -> int:
    """A descriptor for writing to a file that did not exist."""
    parent = os.stat(os.path.dirname(path))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if parent.st_mode & stat.S_IRGRP:
        set_access(descriptor, 0o640, parent.st_gid)
    return descriptor


def set_access(file: str | int, mode: int, group: int) -> None:
    """Stays private if the group is not ours to give, or the file system has no such thing."""
    with contextlib.suppress(OSError):
        os.chown(file, -1, group)
        os.chmod(file, mode)


def write_whole(path: str, content: bytes) -> None:
    """The file appears complete or not at all."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(create_file(draft), "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def write_json(path: str, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **content}).encode() + b"\n")


def read_json(path: str, dir_fd: int | None = None) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=dir_fd), "rb") as file:
            content = json.loads(file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_JSON)))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
