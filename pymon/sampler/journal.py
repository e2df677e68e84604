"""One sampler's journal file. Every call here can block for ever, so only `Storage` makes them."""

import contextlib
import errno
import os

from pymon import layout
from pymon.sampler import files


class Journal:
    """Text stays in memory until it is synced: NFS reports a full disk only then.

    After a failure the same bytes go to the same place again, so no line is torn or doubled.
    """

    def __init__(self, folder: str, stream: str, header: bytes) -> None:
        self._path = os.path.join(folder, layout.JOURNALS, stream + layout.JOURNAL_SUFFIX)
        self._descriptor: int | None = None
        self._created = False
        self._header_size = len(header)
        self._synced_size = 0
        self._unsynced = bytearray(header)
        self._written = 0

    @property
    def unsynced_bytes(self) -> int:
        return len(self._unsynced)

    def add(self, text: bytes) -> None:
        self._unsynced += text

    def never_written(self) -> bytes:
        """The rows to carry over when the file has been removed under us."""
        start = max(self._written, self._header_size - self._synced_size)
        return bytes(self._unsynced[self._unsynced.rfind(b"\n", 0, start) + 1 :])

    def write(self, sync: bool) -> None:
        """Raises OSError; FileNotFoundError if the file or its folder is gone."""
        try:
            descriptor = self._open()
            if not os.fstat(descriptor).st_nlink:
                os.stat(self._path)  # Some file systems count no links, so the name decides.
            while self._written < len(self._unsynced):
                rest = self._unsynced[self._written :]
                self._written += os.pwrite(descriptor, rest, self._synced_size + self._written)
            if sync:
                self._sync(descriptor)
        except OSError:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(self._descriptor)
                self._descriptor = None
            raise

    def _open(self) -> int:
        if self._descriptor is None:
            if self._created:
                self._descriptor = os.open(self._path, os.O_WRONLY)
            else:
                files.make_subfolder(os.path.dirname(self._path))
                self._descriptor, self._created = files.create_file(self._path), True
            self._written = 0
        return self._descriptor

    def _sync(self, descriptor: int) -> None:
        try:
            os.fdatasync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                raise
        os.stat(self._path)
        self._synced_size += self._written
        self._unsynced.clear()
        self._written = 0
