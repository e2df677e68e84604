"""Reads a journal a block at a time. Python sorts its lines by table, and Arrow parses them.

It does without `pyarrow.compute`, whose import would take a fifth of a short job's sealing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pymon import schema
from pymon.arrays import ARROW_TYPES, conform, numbers, repeated, stretches
from pymon.errors import PymonError
from pymon.recording.files import check_version
from pymon.recording.layout import Stream

BLOCK_BYTES = 4 << 20
LONGEST_LINE = 1 << 16
NO_TABLE = ""

_FIRST_LINE = "pymon-journal"
_HEADER = re.compile(rb"^#(.*)\n", re.MULTILINE)
_UP_TO_NUL = re.compile(rb"^[^\n]*\0", re.MULTILINE)
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_LATEST_TIME_MS = 10**14
_CELLS = {
    schema.TIME: r"[0-9]{1,14}",
    schema.TEXT: r"[^\t\r]*",
    schema.INTEGER: r"(?:-?[0-9]{1,18})?",
    schema.REAL: r"(?:-?[0-9]{1,30}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?)?",
}


class JournalParser:
    """Makes one pass over a journal, which can go on as that grows. It counts what it skips."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._headers: dict[str, list[str]] = {}
        self._header_lines: dict[str, bytes] = {}
        self._partial: dict[str, pa.Table] = {}
        self._parsed_bytes = 0
        self.node = stream.node
        self.skipped: Counter[str] = Counter()  # By table, or NO_TABLE
        self.unknown: set[str] = set()  # A later version's tables and columns
        self.cut_short = False
        self.bytes_read = 0

    @property
    def lacks_headers(self) -> bool:
        expected = {"metrics"} if self._stream.is_shared else {"gpu", "host"}
        return self.skipped[NO_TABLE] > 1 and not expected <= self._headers.keys()

    def rows(self, file: BinaryIO, tables: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        """Yield all the rows of these tables, each part with its table's name."""
        yield from self.new_rows(file, tables)
        yield from self.partial_rows()

    def new_rows(self, file: BinaryIO, tables: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        """Yield the whole rows that have been added since the last call."""
        for block in self._blocks(file):
            yield from self._whole_rows(block, tables)

    def _whole_rows(self, block: bytes, tables: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        # A power cut leaves NULs where text was not synced. A whole line may follow them.
        block = _UP_TO_NUL.sub(b"?\n", block) if b"\0" in block else block
        has_headers = block.startswith(b"#") or b"\n#" in block
        lines: list[bytes] = []
        for place, piece in enumerate(_HEADER.split(block) if has_headers else [block]):
            if not place % 2:
                lines.append(piece)
            elif piece not in self._header_lines.values():  # Each of many writers repeats them.
                yield from self._read_lines(b"".join(lines), tables)
                lines.clear()
                self._read_header(piece)
        yield from self._read_lines(b"".join(lines), tables)

    def partial_rows(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield the partial rows that no later row has replaced. Call it at the journal's end."""
        for table, rows in self._partial.items():
            # A sampler that hung can write its last row after its successor has covered that time.
            overtaken_ms = self._stream.successor_ms or _LATEST_TIME_MS
            if max(rows["time"].to_pylist()) <= overtaken_ms:
                yield table, self._complete(rows, table)

    def _blocks(self, file: BinaryIO) -> Iterator[bytes]:
        rest, self.bytes_read = b"", file.seek(self._parsed_bytes)
        while data := self._next_bytes(file):
            self.bytes_read += len(data)
            data = rest + data
            end = data.rfind(b"\n") + 1
            block, rest = data[:end], data[end:]
            if len(rest) > LONGEST_LINE:
                rest = b"\0" + rest[-LONGEST_LINE:]
            self._parsed_bytes = self.bytes_read - len(rest)
            yield block
        self.cut_short = bool(rest)

    def _next_bytes(self, file: BinaryIO) -> bytes:
        try:
            return file.read(BLOCK_BYTES)
        except OSError as error:
            # A reader would take an OSError for damage, and go on without the journal's rows.
            raise PymonError(
                f"{self._stream.journal} cannot be read: {error.strerror}. Try again later."
            ) from error

    def _read_header(self, line: bytes) -> None:
        name, *cells = line.decode(errors="replace").split("\t")
        if name == _FIRST_LINE and cells and re.fullmatch(r"[0-9]{1,9}", cells[0]):
            check_version(int(cells[0]), Path(self._stream.journal))
            if len(cells) == 3 and cells[1]:
                self.node = cells[1]
            self._header_lines[name] = line
        elif "time" in cells and len(set(cells)) == len(cells) and _are_names(name, *cells):
            self._headers[name], self._header_lines[name] = cells, line
            if name in schema.TABLES:
                self.unknown.update(f"{name}.{cell}" for cell in cells if cell not in _types(name))
            else:
                self.unknown.add(name)
        else:
            self.skipped[NO_TABLE] += 1

    def _read_lines(self, text: bytes, tables: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        by_table: dict[bytes, list[bytes]] = defaultdict(list)
        for line in filter(None, text.split(b"\n")):
            by_table[line[: line.find(b"\t") + 1]].append(line)
        # A stack's frames must be known by the time that it is read.
        for table, header in sorted(self._headers.items(), key=lambda item: item[0] != "frames"):
            lines = by_table.pop(f"{table}\t".encode(), None)
            if not lines or table not in tables:
                continue
            rows = _parse(lines, table, header)
            if len(rows) < len(lines):
                self.skipped[table] += len(lines) - len(rows)
            if len(rows) and len(whole := self._hold_back_partial(rows, table)):
                yield table, self._complete(whole, table)
        if unclaimed := sum(map(len, by_table.values())):
            self.skipped[NO_TABLE] += unclaimed

    def _hold_back_partial(self, rows: pa.Table, table: str) -> pa.Table:
        """Return the whole rows, and hold back later partial ones, which more rows may replace."""
        held = self._partial.pop(table, None)
        if "partial" not in rows.column_names:
            return rows
        starts, stops = stretches(np.asarray(numbers(rows["partial"]) == 0))
        tail = rows.slice(stops[-1]) if len(stops) else rows
        if held is not None and not len(stops) and held.schema == tail.schema:
            tail = pa.concat_tables([held, tail])
        if len(tail):
            self._partial[table] = _last_of_each_gpu(tail)
        whole = [rows[start:stop] for start, stop in zip(starts, stops, strict=True)]
        return pa.concat_tables(whole or [rows[:0]]).combine_chunks()

    def _complete(self, rows: pa.Table, table: str) -> pa.Table:
        rows = rows.append_column("node", repeated(self.node, len(rows)))
        rows = rows.append_column("attempt", repeated(self._stream.attempt, len(rows)))
        times = rows["time"].combine_chunks().view(ARROW_TYPES[schema.TIME])
        return conform(rows.set_column(rows.column_names.index("time"), "time", times), table)


def _are_names(*names: str) -> bool:
    return all(_NAME.fullmatch(name) for name in names)


def _types(table: str) -> dict[str, str]:
    columns = {column.name: column.type for column in schema.TABLES[table]}
    del columns["node"], columns["attempt"]
    return {**columns, "partial": schema.INTEGER}


def _parse(lines: list[bytes], table: str, header: list[str]) -> pa.Table:
    types = {name: kind for name, kind in _types(table).items() if name in header}
    text = b"\n".join([*lines, b""])
    try:
        rows = _read_csv(pa.py_buffer(text), header, types)
        if len(rows) == len(lines) and _is_valid(rows, types):
            return rows
    except pa.ArrowInvalid:
        pass
    cells = (
        _CELLS[types.get(name, schema.TEXT)] if name != "partial" else "[01]" for name in header
    )
    fits = re.compile("\t".join([table, *cells])).fullmatch
    good = [
        line
        for line in text.decode(errors="surrogateescape").split("\n")
        if len(line) <= LONGEST_LINE and fits(line) and (line.isascii() or _is_text(line))
    ]
    if not good:
        return pa.Table.from_arrays([], names=[])
    return _read_csv(pa.py_buffer("\n".join([*good, ""]).encode()), header, types)


def _is_text(line: str) -> bool:
    return not re.search("[\udc80-\udcff]", line)


def _read_csv(text: pa.Buffer, header: list[str], types: dict[str, str]) -> pa.Table:
    arrow_types = {**ARROW_TYPES, schema.TIME: pa.int64()}
    return csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=["#", *header], use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(
            column_types={name: arrow_types[kind] for name, kind in types.items()},
            include_columns=list(types),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _is_valid(rows: pa.Table, types: dict[str, str]) -> bool:
    """Check for cells that Arrow accepts but no sampler writes, such as a negative time."""
    for name, limit in (("time", _LATEST_TIME_MS), ("partial", 2)):
        if name in types:
            values = numbers(rows[name])
            if values is None or not ((values >= 0) & (values < limit)).all():
                return False
    reals = (rows[name] for name, kind in types.items() if kind == schema.REAL)
    return all(
        (values := numbers(cells)) is None
        or np.isfinite(values).sum() == len(cells) - cells.null_count
        for cells in reals
    )


def _last_of_each_gpu(rows: pa.Table) -> pa.Table:
    keys = [
        rows[name].to_pylist() for name in ("gpu_uuid", "gpu_index") if name in rows.column_names
    ]
    last = {tuple(key[place] for key in keys): place for place in range(len(rows))}
    return pa.concat_tables([rows.slice(place, 1) for place in sorted(last.values())])
