"""Appends a spooled journal's new lines to its copy in the recording, and frees their space."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pymon.recording import access, files
from pymon.recording.layout import Stream

_BLOCK_BYTES = 1 << 20
_HEAD_BYTES = 64 << 10  # The spool keeps these, for the header lines.
_FREED_FROM_BYTES = 256 << 10  # A smaller journal stays whole.
_KEEP_SIZE_AND_PUNCH_HOLE = 0x03


class CopyPosition(NamedTuple):
    start_ms: int  # In the copy's name
    read: int = 0  # Bytes of the spooled journal
    written: int = 0  # Bytes of the copy


class JournalCopy:
    def __init__(self, source: Stream, directory: Path, progress: CopyPosition) -> None:
        self._source, self._directory, self.progress = source, directory, progress

    def catch_up(self, has_ended: bool) -> None:
        """After a failure the same bytes go to the same place again, so no line is doubled."""
        with self._source.journal.open("rb") as journal:
            while block := self._next_block(journal, has_ended):
                if self.progress.written and not self._target.journal.exists():
                    self._begin_again(journal)
                else:
                    self._write(block, consumed=len(block))
        if has_ended:
            self._target.arriving.unlink(missing_ok=True)

    def free_delivered(self) -> None:
        """Punch a hole in the spooled journal, so that its writers' offsets stay as they are."""
        if self.progress.read < _FREED_FROM_BYTES:
            return
        import ctypes

        hole = (ctypes.c_int64(_HEAD_BYTES), ctypes.c_int64(self.progress.read - _HEAD_BYTES))
        with self._source.journal.open("r+b") as journal:
            ctypes.CDLL(None).fallocate(journal.fileno(), _KEEP_SIZE_AND_PUNCH_HOLE, *hole)

    @property
    def _target(self) -> Stream:
        return self._source._replace(directory=self._directory, start_ms=self.progress.start_ms)

    def _next_block(self, journal: BinaryIO, has_ended: bool) -> bytes:
        """Read whole lines. A line that never ends is damage, which readers count."""
        block = os.pread(journal.fileno(), _BLOCK_BYTES, self.progress.read)
        lines = block[: block.rfind(b"\n") + 1]
        return lines or (block if has_ended or len(block) == _BLOCK_BYTES else b"")

    def _begin_again(self, journal: BinaryIO) -> None:
        """Replace a copy that someone has removed, or sealed too early."""
        if self.progress.read < _FREED_FROM_BYTES:
            self.progress = CopyPosition(self.progress.start_ms)
            return
        # Under its old name, the rest would hide the Parquet that was made of the start.
        head = os.pread(journal.fileno(), _HEAD_BYTES, 0)
        before, self.progress = (
            self.progress,
            CopyPosition(self.progress.start_ms + 1, self.progress.read),
        )
        try:
            self._write(b"".join(re.findall(rb"(?m)^#.*\n", head)), consumed=0)
        except OSError:
            self.progress = before
            raise

    def _write(self, data: bytes, consumed: int) -> None:
        path, (start_ms, read, written) = self._target.journal, self.progress
        if not written:
            access.make_subdirectory(path.parent)
            with suppress(FileExistsError):
                os.close(access.create_file(path))
        # Closing the file is what makes NFS show its new lines to other hosts.
        with open(os.open(path, os.O_WRONLY), "wb") as copy:
            copy.seek(written)
            copy.write(data)
            files.sync(copy)
        self.progress = CopyPosition(start_ms, read + consumed, written + len(data))
