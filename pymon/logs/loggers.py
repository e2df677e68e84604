"""Refuses a log to which several nodes or jobs seem to have written, each with its own "GPU 0"."""

import numpy as np

from pymon.arrays import Floats, Indices, running_total
from pymon.errors import LogError
from pymon.logs.gpus import AT_ONCE_S, GpuRows, clock_tick, readings_repeat
from pymon.logs.names import TIME
from pymon.logs.rows import LINE, Columns

_MOST_LOGGERS = 16
_ROUNDS = 8  # A pattern must hold for this many rounds to count.
_ROWS_TO_SEARCH = 20_000
_NEARLY_ALL = 0.95


def require_one_logger(columns: Columns, gpus: list[GpuRows]) -> None:
    """Raise LogError if the rows of a GPU without a UUID look like several GPUs'."""
    for _, gpu, rows in gpus:
        if not gpu.uuid and len(rows) >= 2 * _ROUNDS and (sign := _sign_of_several(columns, rows)):
            whose = "Its rows" if gpu.index is None else f"The rows of GPU {gpu.index}"
            raise LogError(
                f"{whose} {sign}, as if several nodes or jobs wrote to this file, and no column "
                "tells them apart. Give each a file of its own, or log `uuid` or the host's name. "
                f"If there was only one logger, add --gpus {len(gpus)}."
            )


def _sign_of_several(columns: Columns, rows: Indices) -> str | None:
    time, memory = columns.get(TIME), columns.get("memory_used_mib")
    if time is not None:
        if len(parts := _parts_in_time_order(time, rows)) > 1:
            if _is_pasted_twice(columns, parts[0], parts[-1]):
                return None
            if _overlap(time, memory, parts):
                return f"cover the same time {len(parts)} times"
        rows = rows[:_ROWS_TO_SEARCH]
        rows = rows[np.argsort(time[rows], kind="stable")]
        if (count := _rows_per_round(time[rows])) and not _is_one_loop(columns, rows, count):
            return f"come {count} at a time"
    rows = rows[:_ROWS_TO_SEARCH]
    if memory is not None and _alternates(memory[rows], None if time is None else time[rows]):
        return "alternate between two levels of memory"
    return None


def _parts_in_time_order(time: Floats, rows: Indices) -> list[Indices]:
    """Split the rows where their time goes back, if that is rare, as between joined files."""
    backs = np.flatnonzero(np.diff(time[rows]) < 0) + 1
    parts = np.split(rows, backs) if len(backs) < len(rows) / _ROUNDS else [rows]
    return parts if min(map(len, parts)) >= _ROUNDS else [rows]


def _is_pasted_twice(columns: Columns, one: Indices, other: Indices) -> bool:
    size = min(len(one), len(other))
    return all(
        np.array_equal(values[one[:size]], values[other[:size]], equal_nan=True)
        for name, values in columns.items()
        if name != LINE
    )


def _overlap(time: Floats, memory: Floats | None, parts: list[Indices]) -> bool:
    """Tell joined files from a clock that was set back: it repeats little, at the same memory."""
    starts, ends = (time[[part[end] for part in parts]] for end in (0, -1))
    overlap, lengths = ends.min() - starts.max(), ends - starts
    if overlap >= lengths.max() / 2:
        return True
    if memory is None or not overlap > lengths.min() / 4:
        return False
    first, last = (
        memory[p[(time[p] >= starts.max()) & (time[p] <= ends.min())]] for p in parts[:2]
    )
    return bool(len(first) and len(last) and (first.max() < last.min() or last.max() < first.min()))


def _rows_per_round(time: Floats) -> int | None:
    """Find uneven pauses that repeat every few rows, as those of loops side by side do."""
    steps = np.diff(time)
    if np.isnan(time[-1]):
        return None
    for count in range(2, min(_MOST_LOGGERS, len(steps) // (_ROUNDS + 2)) + 1):
        size, adjacent = _ROUNDS * count, np.abs(np.diff(steps))[count - 1 :]
        apart = _window_sums(np.abs(steps[count:] - steps[:-count]), size)
        # A coarse clock makes even steps differ by one tick, in a pattern that repeats too.
        is_uneven = adjacent > np.maximum(1.5 * clock_tick(time), 0.1 * steps.mean())
        repeats = (apart < 0.15 * _window_sums(adjacent, size)) & (
            _window_sums(is_uneven.astype(float), size) >= _ROUNDS
        )
        if repeats.mean() > 1 / 4:
            return count
    return None


def _is_one_loop(columns: Columns, rows: Indices, count: int) -> bool:
    """Recognise a training loop that logs several batches at an even pace, and then pauses."""
    steps = np.diff(columns[TIME][rows])
    usual = float(np.median(steps))
    is_paced = (np.abs(steps - usual) < usual / 4).mean() > (count - 1.5) / count
    of_gpu = {name: values[rows] for name, values in columns.items()}
    return count > 2 and usual > AT_ONCE_S and bool(is_paced) and not readings_repeat(of_gpu, count)


def _window_sums(values: Floats, size: int) -> Floats:
    totals = running_total(values)
    return totals[size:] - totals[:-size]


def _alternates(memory: Floats, time: Floats | None) -> bool:
    """Tell whether memory flips between high and low in every row, or in every pair of one time."""
    flips = np.diff(memory > (memory.min() + memory.max()) / 2)
    if flips.mean() >= _NEARLY_ALL:
        return True
    if time is None:
        return False
    pairs = np.diff(time) == 0
    return bool(0.4 < pairs.mean() < 0.6 and flips[pairs].mean() >= _NEARLY_ALL)
