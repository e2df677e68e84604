"""Formats a journal's lines, and writes them. docs/architecture.md describes the format."""

import contextlib
import re
from pathlib import Path
from typing import Any

from pymon.recording import access, files, layout
from pymon.schema import FORMAT_VERSION, SAMPLED_TABLES, TABLES

Row = dict[str, Any]

_CAN_BE_PARTIAL = ("gpu", "host")
_CELLS = {
    table: [column.name for column in columns if column.name not in ("time", "node", "attempt")]
    for table, columns in TABLES.items()
}
# Control characters, and the surrogates that Python decodes stray bytes to
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\udc80-\udcff]")


def escape(text: str) -> str:
    """Write control characters and undecodable bytes as `\\xNN`, so that text stays one cell."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def header(node: str, attempt: int, tables: tuple[str, ...] = (*SAMPLED_TABLES,)) -> str:
    first = f"#pymon-journal\t{FORMAT_VERSION}\t{escape(node)}\t{attempt}\n"
    return first + "".join(map(table_header, tables))


def table_header(table: str) -> str:
    """Format the line that names a table's columns."""
    when = ["time", "partial"] if table in _CAN_BE_PARTIAL else ["time"]
    return "\t".join([f"#{table}", *when, *_CELLS[table]]) + "\n"


def lines(table: str, time_ms: int, rows: list[Row], partial: bool = False) -> str:
    """Format rows whose text is already escaped. A column that a row lacks is null."""
    start = f"{table}\t{time_ms}\t"
    if table in _CAN_BE_PARTIAL:
        start += "1\t" if partial else "0\t"
    names = _CELLS[table]
    return "".join(
        start
        + "\t".join(["" if cell is None else f"{cell}" for cell in map(row.get, names)])
        + "\n"
        for row in rows
    )


class EventLog:
    """Collects events from any thread, until the next write to the journal."""

    def __init__(self) -> None:
        self._waiting: list[Row] = []

    def add(self, kind: str, message: str, code: int | None = None, gpu: Row | None = None) -> None:
        self._waiting.append(
            {**(gpu or {}), "kind": kind, "code": code, "message": escape(message)}
        )

    def take(self) -> list[Row]:
        taken = self._waiting[:]
        del self._waiting[: len(taken)]
        return taken


class Journal:
    """One sampler's journal. Any call can block for as long as the file system does not answer.

    Text stays in memory until it is synced, since some file systems report a full disk only then.
    After a failure the same bytes go to the same place again, so no line is torn or doubled.
    """

    def __init__(self, path: Path, header: bytes) -> None:
        self._path = path
        self._output: files.Output | None = None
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
        """Return the rows to carry over to a new journal, if this one has been removed."""
        start = max(self._written, self._header_size - self._synced_size)
        return bytes(self._unsynced[self._unsynced.rfind(b"\n", 0, start) + 1 :])

    def write(self, sync: bool) -> None:
        """Write what was added. Raises OSError, and FileNotFoundError if the file is gone."""
        if self._output is None:
            access.make_subdirectory(self._path.parent)
            self._output = files.Output(self._path)
        output = self._output
        try:
            output.check_exists()
            while self._written < len(self._unsynced):
                rest = self._unsynced[self._written :]
                self._written += output.write_at(rest, self._synced_size + self._written)
            if sync:
                output.sync()
                self._path.stat()
        except FileNotFoundError:
            output.close()
            raise
        except OSError:
            self._written = 0
            raise
        if sync or output.on_nfs:
            self._synced_size += self._written
            self._unsynced.clear()
            self._written = 0


class SharedJournal:
    """The journal of metrics, marks and settings, which a job's processes on one node share."""

    def __init__(self, directory: Path, node: str, attempt: int) -> None:
        path = layout.Stream(
            directory, layout.safe_name(node), attempt, layout.SHARED_STREAM
        ).journal
        access.make_subdirectory(path.parent)
        with contextlib.suppress(FileExistsError):
            files.Output(path).close()
        self._output = files.Output(path, create=False)
        self.on_nfs = self._output.on_nfs
        # Each writer names its own columns, on a new line in case the last one was cut.
        text = "\n" + header(node, attempt, ("metrics", "marks"))
        self._header = bytearray(text.encode(errors="replace"))

    def append(self, lines: bytearray) -> None:
        """Move `lines` to the file. After an OSError they hold what is still to be written."""
        for pending in (self._header, lines):
            while pending:
                del pending[: self._output.append(bytes(pending))]

    def close(self) -> None:
        self._output.close()
