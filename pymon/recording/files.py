"""Writes and reads a recording's files. Each is as open to the group as its directory is."""

import contextlib
import errno
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from pymon.errors import PymonError
from pymon.recording import access, layout
from pymon.schema import FORMAT_VERSION
from pymon.system.limits import raise_if_transient

_LARGEST_JSON = 4 << 20
_WRITE_SIZE = 1 << 20


class NewerFormatError(PymonError):
    """A later pymon wrote the file, in a format that this one would misread."""


def check_version(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this pymon reads up to {FORMAT_VERSION}. "
            "Install a newer pymon, or ask your admins to."
        )


def open_output(path: Path) -> BinaryIO:
    """Create a new file. Its buffer gathers small writes."""
    return open(access.create_file(path), "wb", buffering=_WRITE_SIZE)


def sync(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fdatasync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems do not offer it.
        os.fsync(descriptor)
    os.close(descriptor)


def is_own(path: Path) -> bool:
    """Tell whether the caller owns it. Only a recording's owner writes to it, not even root."""
    try:
        return path.stat().st_uid == os.geteuid()
    except OSError:
        return False


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open_output(draft) as file:
            file.write(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content})
    write_atomically(path, f"{text}\n".encode())


def write_end_marker(directory: Path, node: str, attempt: int, content: dict[str, Any]) -> None:
    access.make_subdirectory(directory / layout.ENDED)
    write_json(layout.end_marker(directory, node, attempt), content)


def read_json(path: Path) -> dict[str, Any] | None:
    """Read a small file. Return None if it is missing or damaged; raise if it is too new."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            content = json.loads(file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_JSON)))
    except (OSError, ValueError, RecursionError) as error:
        raise_if_transient(error)
        return None
    if not isinstance(content, dict):
        return None
    check_version(content.get("format_version"), path)
    return content


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read a small file for a caller that must go on if it is missing, damaged or too new."""
    with contextlib.suppress(NewerFormatError):
        return read_json(path) or {}
    return {}
