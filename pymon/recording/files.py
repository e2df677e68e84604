"""Writes and reads a recording's files. Each is as open to the group as its directory is."""

import contextlib
import errno
import fcntl
import io
import json
import os
from pathlib import Path
from typing import Any, cast

from pymon.errors import PymonError
from pymon.limits import raise_if_transient
from pymon.recording import access, layout, mounts
from pymon.schema import FORMAT_VERSION

_LARGEST_JSON = 4 << 20
_WRITE_SIZE = 1 << 20  # On NFS, each write waits for the server's disk.


class NewerFormatError(PymonError):
    """A later pymon wrote the file, in a format that this one would misread."""


def check_version(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this pymon reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade slurm-pymon"
        )


class Output(io.RawIOBase):
    """A file to write to, in such a way that an NFS outage cannot make the writer unkillable.

    With the server down, a process that has unwritten pages waits for them beyond SIGKILL, and so
    does one that exits with an NFSv4 file open. Slurm then drains the node. So on NFS each write
    opens the file, bypasses the page cache with O_DIRECT, and closes it.
    """

    _descriptor: int | None = None

    def __init__(self, path: Path, create: bool = True) -> None:
        """Create a new file or, without `create`, open an existing one to write at its end."""
        self._path = path
        self.on_nfs = mounts.locate(path).is_nfs
        self._position = 0 if create else path.stat().st_size
        if create:
            self._descriptor = access.create_file(path)
            if self.on_nfs:
                self._close_descriptor()
        elif not self.on_nfs:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        written = self.write_at(data, self._position)
        self._position += written
        return written

    def write_at(self, data: bytes | bytearray, offset: int) -> int:
        """Return how many bytes were written. After a failure, the file is opened anew."""
        if self._descriptor is None:
            self._descriptor = os.open(
                self._path, os.O_WRONLY | (os.O_DIRECT if self.on_nfs else 0)
            )
        try:
            written = os.pwrite(self._descriptor, data, offset)
        except OSError:
            self._close_descriptor()
            raise
        if self.on_nfs:
            self._close_descriptor()
        return written

    def append(self, data: bytes) -> int:
        """Write at the end of an existing file that other processes of this node write to."""
        if self._descriptor is not None:
            return os.write(self._descriptor, data)
        # NFS refuses O_APPEND with O_DIRECT. Its lock on a directory is local, so sends nothing.
        directory = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            return self.write_at(data, os.stat(self._path).st_size)
        finally:
            fcntl.flock(directory, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.
            os.close(directory)

    def check_exists(self) -> None:
        """Raise FileNotFoundError if the file has been removed."""
        # Some file systems count no links, so the name decides.
        if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
            os.stat(self._path)

    def sync(self) -> None:
        """Make what was written durable. A direct write to NFS already is."""
        if self._descriptor is None:
            return
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                self._close_descriptor()
                raise

    def close(self) -> None:
        super().close()
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def open_output(path: Path, create: bool = True) -> io.BufferedWriter:
    """Open an `Output` behind a buffer, which gathers small writes and finishes partial ones."""
    return io.BufferedWriter(Output(path, create), _WRITE_SIZE)


def sync(file: io.BufferedWriter) -> None:
    file.flush()
    cast(Output, file.raw).sync()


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
