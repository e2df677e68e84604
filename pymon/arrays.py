"""Helpers for Arrow tables, numpy arrays, and figures that may be unknown.

Unknown is null in Arrow, NaN in numpy and None in Python. It is left out, never counted as 0.

Arrays are converted through their buffers, because `pa.array`, `pa.scalar` and `to_numpy` import
pandas where it is installed. That takes longer than a summary, and the epilog has only seconds.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pymon import schema

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
_Number = TypeVar("_Number", int, float)
_TILE_ROWS = 1 << 18

ARROW_TYPES = {
    schema.TIME: pa.timestamp("ms", tz="UTC"),
    schema.TEXT: pa.string(),
    schema.INTEGER: pa.int64(),
    schema.REAL: pa.float64(),
}


@cache
def arrow_schema(table: str) -> pa.Schema:
    return pa.schema([(column.name, ARROW_TYPES[column.type]) for column in schema.TABLES[table]])


@cache
def _schema_of(table: str, columns: tuple[str, ...]) -> pa.Schema:
    whole = arrow_schema(table)
    return pa.schema([whole.field(name) for name in columns or whole.names])


def empty_table(table: str) -> pa.Table:
    return pa.Table.from_batches([], arrow_schema(table))


def conform(rows: pa.Table, table: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Give `rows` exactly the table's columns and types. A missing column is all null."""
    wanted = _schema_of(table, tuple(columns or ()))
    if rows.schema.equals(wanted, check_metadata=True):
        return rows
    present = set(rows.column_names)
    arrays = []
    nulls = cache(lambda kind: tiled(partial(pa.nulls, type=kind), len(rows)))
    for field in wanted:
        cells = rows[field.name] if field.name in present else nulls(field.type)
        arrays.append(cells if cells.type == field.type else cells.cast(field.type))
    return pa.Table.from_arrays(arrays, schema=wanted)


def tiled(make: Callable[[int], pa.Array], count: int) -> pa.Array | pa.ChunkedArray:
    """Make a column of equal cells. To spare memory, a long one repeats a short array."""
    if count <= _TILE_ROWS:
        return make(count)
    return pa.chunked_array([make(_TILE_ROWS)] * -(-count // _TILE_ROWS))[:count]


def text_array(texts: Iterable[str | None]) -> pa.Array:
    """Make a column of text. A name may hold bytes that are not UTF-8, which Arrow would refuse."""
    return pa.array(
        [text and text.encode(errors="backslashreplace") for text in texts], pa.string()
    )


def repeated(value: str | int, count: int) -> pa.Array:
    if isinstance(value, int):
        number = pa.py_buffer(memoryview(array("q", [value])))
        return pa.repeat(pa.Array.from_buffers(pa.int64(), 1, [None, number])[0], count)
    text = value.encode()
    buffers = [None, pa.py_buffer(memoryview(array("i", [0, len(text)]))), pa.py_buffer(text)]
    return pa.repeat(pa.Array.from_buffers(pa.string(), 1, buffers)[0], count)


def from_numpy(values: NDArray[np.float64 | np.int64], kind: pa.DataType) -> pa.Array:
    """Convert to any of the schema's types except text. NaN becomes null."""
    validity = None
    if values.dtype.kind == "f":
        if (missing := np.isnan(values)).any():
            validity = pa.py_buffer(np.packbits(~missing, bitorder="little"))
        if not pa.types.is_floating(kind):
            known = values if validity is None else np.where(missing, 0, values)
            values = np.rint(known).astype(np.int64)
    elif pa.types.is_floating(kind):
        values = values.astype(float)
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(kind, len(values), [validity, data])


def numbers(column: pa.ChunkedArray) -> Floats | None:
    """Convert a column to floats with NaN for null, or to None if it is all null."""
    if column.null_count == len(column):
        return None
    parts = [_chunk(chunk).astype(float, copy=False) for chunk in column.chunks if len(chunk)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def floats(column: pa.ChunkedArray) -> Floats:
    """Convert a column to floats, with NaN for null."""
    values = numbers(column)
    return np.full(len(column), np.nan) if values is None else values


def _chunk(chunk: pa.Array) -> NDArray[Any]:
    if chunk.null_count == len(chunk):
        return np.full(len(chunk), np.nan)
    validity, data = chunk.buffers()
    last = chunk.offset + len(chunk)
    stored = "f8" if pa.types.is_floating(chunk.type) else f"i{chunk.type.bit_width // 8}"
    values = np.frombuffer(data, stored, last)[chunk.offset :]
    if chunk.null_count:
        bits = np.unpackbits(np.frombuffer(validity, np.uint8), count=last, bitorder="little")
        values = np.where(bits[chunk.offset :].view(bool), values, np.nan)
    return values


def mean(values: Floats | None, weights: Floats) -> float | None:
    """Give the weighted mean of the known values. A weight of zero leaves a row out."""
    if values is None:
        return None
    # `dot` would make BLAS start a thread on each of a login node's cores.
    weighted = float(np.einsum("i,i", values, weights))
    if np.isnan(weighted):
        known = ~np.isnan(values)
        weights = weights[known]
        weighted = float(np.einsum("i,i", values[known], weights))
    whole = float(weights.sum())
    return weighted / whole if whole > 0 else None


def highest(values: Floats | None) -> float | None:
    if values is None or not len(values):
        return None
    top = float(np.fmax.reduce(values))
    return None if np.isnan(top) else top


def total(values: Floats | None) -> float | None:
    return None if values is None or highest(values) is None else float(np.nansum(values))


def either(preferred: Floats | None, fallback: Floats | None) -> Floats | None:
    """Take each row from `preferred`, or from `fallback` where that is unknown."""
    if preferred is None or fallback is None:
        return fallback if preferred is None else preferred
    return np.where(np.isnan(preferred), fallback, preferred)


def quantile(values: Floats | None, share: float, among: Flags | None = None) -> float | None:
    """Give a quantile of the known values in the rows `among`.

    It uses all of them, since a sample of evenly spaced rows can fall in step with a pattern.
    """
    if values is None:
        return None
    known = values[~np.isnan(values) if among is None else among & ~np.isnan(values)]
    if not len(known):
        return None
    place = round(share * (len(known) - 1))
    known.partition(place)
    return float(known[place])


def stretches(flags: Flags) -> tuple[Indices, Indices]:
    """Give the start and the exclusive end of each run of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[0::2], edges[1::2]


def running_total(values: Floats) -> Floats:
    """Give the cumulative sum with a 0 in front, so that rows a to b sum to `[b] - [a]`."""
    totals = np.zeros(len(values) + 1)
    np.cumsum(values, out=totals[1:])
    return totals


def known_sum(values: Iterable[_Number | None]) -> _Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[_Number | None]) -> _Number | None:
    return max((value for value in values if value is not None), default=None)


def known_min(values: Iterable[_Number | None]) -> _Number | None:
    return min((value for value in values if value is not None), default=None)


def known_median(values: Iterable[float | None]) -> float | None:
    from statistics import median  # The sealer has no use for it, and it is slow to import.

    known = [value for value in values if value is not None]
    return median(known) if known else None


def known_mean(weighted: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Give the mean of (value, weight) pairs. If no weight is known, they count equally."""
    known = [(value, weight or 0.0) for value, weight in weighted if value is not None]
    whole = sum(weight for _, weight in known)
    if whole > 0:
        return sum(value * weight for value, weight in known) / whole
    return sum(value for value, _ in known) / len(known) if known else None
