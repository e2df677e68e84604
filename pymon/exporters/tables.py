"""Writes rows as one CSV or Parquet file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from pymon.analysis.stacks import StackDecoder
from pymon.arrays import empty_table, repeated
from pymon.run import Run
from pymon.text.words import printable

# A spreadsheet runs text that starts with one of these.
_FORMULA_SIGNS = tuple("=+-@＝＋－＠")  # noqa: RUF001
_STACKS_AT_ONCE = 5000  # A folded stack can be tens of kilobytes long.


def rows_of(runs: Sequence[Run], table: str) -> Iterator[pa.Table]:
    """Yield an empty table with the columns, then each node's rows. Tasks get a `job_id`."""

    def labelled(rows: pa.Table, run: Run) -> pa.Table:
        if len(runs) == 1 or run.job is None:
            return rows
        return rows.add_column(0, "job_id", repeated(run.job.id, len(rows)))

    columns = empty_table(table)
    yield labelled(_folded(columns, StackDecoder()) if table == "stacks" else columns, runs[0])
    for run in runs:
        parts = _stacks(run) if table == "stacks" else (rows for _, rows in run.scan(table))
        yield from (labelled(rows, run) for rows in parts)


def _stacks(run: Run) -> Iterator[pa.Table]:
    frames = dict(run.scan("frames"))
    for node, rows in run.scan("stacks"):
        reader = StackDecoder()
        reader.add_frames(frames.pop(node, empty_table("frames")))
        for start in range(0, len(rows), _STACKS_AT_ONCE):
            yield _folded(rows[start : start + _STACKS_AT_ONCE], reader)


def _folded(rows: pa.Table, reader: StackDecoder) -> pa.Table:
    """Add the column `stack`: `file:line function` for each frame, outermost first."""
    ids = rows["frame_id"].to_pylist()
    texts = {
        frame_id: ";".join(
            f"{frame.file}:{frame.line} {frame.function}".replace(";", r"\x3b")
            for frame in reader.stack(frame_id)
        )
        for frame_id in set(ids)
    }
    return rows.append_column("stack", pa.array([texts[each] or None for each in ids], pa.string()))


def write_parquet(parts: Iterable[pa.Table], file: BinaryIO) -> None:
    rest = iter(parts)
    first = next(rest)
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for rows in filter(len, chain([first], rest)):
            writer.write_table(rows)


def write_csv(parts: Iterable[pa.Table], file: BinaryIO) -> None:
    """Write a CSV whose names and cells can neither control a terminal nor run as formulas."""
    for place, rows in enumerate(parts):
        names = list(map(_inert, rows.column_names))
        inert = pa.Table.from_arrays(list(map(_inert_column, rows.columns)), names)
        csv.write_csv(inert, file, csv.WriteOptions(include_header=place == 0))


def _inert_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_string(column.type):
        return column
    distinct = pc.unique(column)
    texts = distinct.to_pylist()
    inert = [text and _inert(text) for text in texts]
    if inert == texts:
        return column
    return pc.take(pa.array(inert, column.type), pc.index_in(column, distinct))


def _inert(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
