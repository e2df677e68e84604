"""Writes and reads one stream's Parquet files."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pymon.arrays import arrow_schema, conform
from pymon.recording.files import check_version
from pymon.schema import FORMAT_VERSION
from pymon.system.limits import is_shortage

ROW_GROUP_ROWS = 128 * 1024
_FEWEST_ROWS_FOR_THREADS = 10_000

_VERSION, _NODE, _SKIPPED = b"pymon.format_version", b"pymon.node", b"pymon.skipped_lines"
_FAILURES = (OSError, ValueError, KeyError, pa.ArrowException)
_NOT_A_FILE = (errno.ENOENT, errno.EISDIR, errno.ELOOP)


class TableWriter:
    """Gathers rows into row groups, and so holds at most one group in memory."""

    def __init__(self, file: BinaryIO, table: str) -> None:
        schema = arrow_schema(table)
        self._waiting: list[pa.Table] = []
        self._writer = pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name != "time"],
            column_encoding={"time": "DELTA_BINARY_PACKED"},
            write_statistics=["time", "node", "attempt"],
            write_page_checksum=True,
            store_schema=False,
        )

    def add(self, rows: pa.Table) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= ROW_GROUP_ROWS:
            self._write_group()

    def finish(self, node: str, skipped_lines: int) -> None:
        self._write_group()
        self._writer.add_key_value_metadata(
            {_VERSION: str(FORMAT_VERSION), _NODE: node, _SKIPPED: str(skipped_lines)}
        )
        self._writer.close()

    def close(self) -> None:
        self._writer.close()

    def _write_group(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
            self._waiting.clear()


class Sealed(NamedTuple):
    """What could be read of a file."""

    parts: list[pa.Table]
    node: str | None = None
    skipped_lines: int = 0
    unknown: tuple[str, ...] = ()
    damaged: bool = False
    groups: int = 0  # In the whole file


def read_sealed(
    path: Path, table: str, columns: Sequence[str], groups: slice = slice(None)
) -> Sealed:
    """Read a file's undamaged row groups. With no columns, read only its footer.

    A failure that may pass, such as an I/O error or a lack of memory, is raised.
    """
    try:
        with pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
            notes = file.metadata.metadata or {}
            check_version(int(notes.get(_VERSION, FORMAT_VERSION)), path)
            present = file.schema_arrow.names
            numbers = range(file.num_row_groups if columns else 0)[groups]
            wanted = [name for name in columns if name in present] or present[:1]
            parts = [_read_group(file, group, wanted, table, columns) for group in numbers]
            known = arrow_schema(table).names
            return Sealed(
                parts=[part for part in parts if part is not None],
                node=notes[_NODE].decode() if _NODE in notes else None,
                skipped_lines=int(notes.get(_SKIPPED, 0)),
                unknown=tuple(f"{table}.{name}" for name in present if name not in known),
                damaged="time" not in present or any(part is None for part in parts),
                groups=file.num_row_groups,
            )
    except _FAILURES as error:
        if isinstance(error, OSError) and error.errno and not _is_damage(error):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        if not _is_damage(error):
            raise
        return Sealed([], damaged=True)


def _read_group(
    file: pq.ParquetFile, group: int, wanted: list[str], table: str, columns: Sequence[str]
) -> pa.Table | None:
    try:
        is_large = file.metadata.row_group(group).num_rows > _FEWEST_ROWS_FOR_THREADS
        rows = file.read_row_group(group, wanted, use_threads=is_large and pa.cpu_count() > 1)
        return conform(rows, table, columns)
    except _FAILURES as error:
        if not _is_damage(error):
            raise
        return None


def _is_damage(error: Exception) -> bool:
    """Tell whether the file is at fault. Arrow reports bad content as an OSError with no errno."""
    if isinstance(error, OSError) and error.errno:
        return error.errno in _NOT_A_FILE
    return not is_shortage(error)
