"""Arrow columns as numpy arrays, and the arithmetic that every part of the analysis shares."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]


def numbers(column: pa.ChunkedArray) -> Floats | None:
    """A column with NaN for null, or None if it holds nothing.

    It reads the buffers itself, because `to_numpy` imports pandas where that is installed.
    """
    if column.null_count == len(column):
        return None
    parts = [_chunk(chunk).astype(float, copy=False) for chunk in column.chunks if len(chunk)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def numbers_in_turn(column: pa.ChunkedArray, turn: int) -> list[Floats] | None:
    """`numbers(column)[n::turn]` for each n, dealt out a chunk at a time, while it is in cache."""
    if column.null_count == len(column):
        return None
    hands = [np.empty(len(range(first, len(column), turn))) for first in range(turn)]
    dealt = 0
    for chunk in filter(len, column.chunks):
        values = _chunk(chunk)
        for first in range(min(turn, len(values))):
            place, hand = divmod(dealt + first, turn)
            own = values[first::turn]
            hands[hand][place : place + len(own)] = own
        dealt += len(values)
    return hands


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
    """The weighted mean of the known values. A weight of zero leaves a row out."""
    if values is None:
        return None
    # Not `dot`, for which BLAS would start a thread on each of a login node's cores.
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
    """Row by row, the first that is known."""
    if preferred is None or fallback is None:
        return fallback if preferred is None else preferred
    return np.where(np.isnan(preferred), fallback, preferred)


def quantile(values: Floats | None, share: float, among: Flags | None = None) -> float | None:
    """Of the known values, from a few thousand of them."""
    if values is None:
        return None
    values = values if among is None else values[among]
    # An odd step, so that it does not fall in with a rhythm of two or four rows.
    some = values[:: len(values) // 4096 | 1]
    some = np.sort(some[~np.isnan(some)])
    return float(some[round(share * (len(some) - 1))]) if len(some) else None


def stretches(flags: Flags) -> tuple[Indices, Indices]:
    """Where each run of true begins, and where it has ended."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[0::2], edges[1::2]


def running_total(values: Floats) -> Floats:
    """With a 0 in front, so that rows a to b sum to `[b] - [a]`."""
    totals = np.zeros(len(values) + 1)
    np.cumsum(values, out=totals[1:])
    return totals
