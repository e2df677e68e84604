"""Puts a GPU's or a node's rows on a time axis, which shows what time was and was not observed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from pymon import schema
from pymon.analysis.spans import Span
from pymon.arrays import (
    Flags,
    Floats,
    Indices,
    highest,
    mean,
    numbers,
    running_total,
    stretches,
    total,
)

AXIS_COLUMNS = ("time", "attempt", "duration_s")

# A row that comes later than both of these follows a gap: the sampler was stopped or suspended.
_LATE_INTERVALS, _LATE_SECONDS = 3.0, 15.0
_JITTER = 0.25  # Of an interval. A row that is up to this late leaves no gap.
_LARGEST = 1e15  # No sensor reads more than this, or less than zero.
_MOST_UNSORTED_GPUS = 64
_TRACE_POINTS = 256  # Finer than a terminal's timeline


class Series:
    """Rows in time order. Row i stands for the `cover[i]` seconds up to `end[i]`; none overlap.

    Without times and durations, `timed` is false and each row counts as one second.
    """

    def __init__(self, columns: Mapping[str, Floats], count: int, interval_s: float | None) -> None:
        self._columns = dict(columns)
        self.count = count
        time = self._columns.pop("time", None)
        self.dated = time is not None and not np.isnan(time).all()
        if time is not None and self.dated:
            self.end = self._sort_by(_fill_missing_times(time / 1000))
        duration = self["duration_s"]
        if not self.dated:
            usual = _median_step(duration) or 1.0
            steps = (
                np.full(count, usual) if duration is None else np.nan_to_num(duration, nan=usual)
            )
            self.end = np.cumsum(steps)
        elif interval_s is None:
            self.end = _spread_ties(self.end)

        step = np.diff(self.end, prepend=-np.inf)
        usual_step = _median_step(step[1:]) if self.dated else None
        self.interval_s = interval_s or _median_step(duration) or usual_step
        self.timed = self.interval_s is not None
        self.cover = _cover(step, duration, self.interval_s) if self.interval_s else np.ones(count)

    def __getitem__(self, name: str) -> Floats | None:
        """Return a column with NaN for unknown, or None if no row has a value."""
        return self._columns.get(name)

    def span(self, first: int, stop: int) -> Span:
        """Give the time from the start of row `first` to the end of the row before `stop`."""
        return Span(float(self.start[first]), float(self.end[stop - 1]))

    def aggregate(self, column: schema.Column, rows: slice = slice(None)) -> float | None:
        """Reduce a column to one figure, in the way that the schema declares."""
        if (values := self[column.name]) is None or not column.aggregate:
            return None
        if column.aggregate == schema.MEAN:
            return mean(values[rows], self.cover[rows])
        return highest(values[rows]) if column.aggregate == schema.MAX else total(values[rows])

    def per_second(self, name: str) -> Floats | None:
        """Give the rate of a column that counts what happened since the previous row."""
        amount, duration = self[name], self["duration_s"]
        if amount is None or not self.timed:
            return None
        seconds = self.cover if duration is None else duration
        return amount / np.where(seconds > 1e-6, seconds, np.nan)

    def erase(self, name: str, rows: Flags) -> None:
        """Make a column unknown in these rows."""
        self._columns[name] = np.where(rows, np.nan, self._columns[name])

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._columns)

    @cached_property
    def start(self) -> Floats:
        return self.end - self.cover

    @cached_property
    def attempts(self) -> dict[int, slice]:
        """Give the rows of each attempt."""
        attempt = self["attempt"]
        if attempt is None:
            return {0: slice(0, self.count)}
        attempt = np.fmax.accumulate(np.nan_to_num(attempt))
        edges = [0, *(np.flatnonzero(np.diff(attempt)) + 1).tolist(), self.count]
        return {int(attempt[a]): slice(a, b) for a, b in pairwise(edges)}

    @cached_property
    def after_gaps(self) -> Indices:
        """List the rows that follow unobserved time."""
        return np.flatnonzero(self.start[1:] - self.end[:-1] > 1e-3) + 1

    def unbroken(self, rows: Flags) -> tuple[Indices, Indices]:
        """Give the start and the exclusive end of each run of these rows. A gap ends a run."""
        starts, stops = stretches(rows)
        cuts = self.after_gaps[rows[self.after_gaps] & rows[self.after_gaps - 1]]
        return np.sort(np.append(starts, cuts)), np.sort(np.append(stops, cuts))

    def _sort_by(self, time: Floats) -> Floats:
        if not (time[1:] < time[:-1]).any():
            return time
        order = np.argsort(time, kind="stable")
        self._columns = {name: values[order] for name, values in self._columns.items()}
        return time[order]


def summarised_columns(table: str) -> list[str]:
    """List the columns for which the schema says how to aggregate them."""
    return [column.name for column in schema.TABLES[table] if column.aggregate]


def whole_series(rows: pa.Table, interval_s: float | None) -> Series:
    """Make one series of all the rows, such as a node's host rows."""
    return Series(_plausible(_numeric(rows)), len(rows), interval_s)


def gpu_series(
    rows: pa.Table, interval_s: float | None
) -> Iterator[tuple[str | None, int | None, Series]]:
    """Yield each GPU's UUID, index and series. GPUs are told apart by UUID, else by index."""
    groups, readings = _groups(_gpu_keys(rows)), rows.drop_columns(["gpu_index"])
    whole = None
    for own in groups:
        places = range(len(rows))[own] if isinstance(own, slice) else own
        if isinstance(own, slice) and own.step is None:
            cells = _numeric(readings[own])  # Only this GPU's rows are converted.
        else:
            whole = whole or _numeric(readings)
            cells = {name: np.ascontiguousarray(values[own]) for name, values in whole.items()}
        uuid, number = (rows[name][int(places[-1])].as_py() for name in ("gpu_uuid", "gpu_index"))
        series = Series(_plausible(cells), len(places), interval_s)
        del cells
        yield uuid, number, series


def _gpu_keys(rows: pa.Table) -> Floats:
    index = numbers(rows["gpu_index"])
    keys = np.zeros(len(rows)) if index is None else -1 - np.nan_to_num(index, nan=-1)
    if rows["gpu_uuid"].null_count == len(rows):
        return keys
    encoded = rows["gpu_uuid"].dictionary_encode()
    codes = numbers(pa.chunked_array([chunk.indices for chunk in encoded.chunks]))
    assert codes is not None
    return np.where(np.isnan(codes), keys, codes + 1)


def _groups(keys: Floats) -> Sequence[Indices | slice]:
    """List each key's rows, with the keys in order of first appearance."""
    # A log's GPUs follow one another, and a sampler's take turns. Neither needs sorting.
    starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
    if len(starts) <= _MOST_UNSORTED_GPUS and len(set(keys[starts].tolist())) == len(starts):
        return [slice(*edges) for edges in pairwise([*starts.tolist(), len(keys)])]
    count = len(set(keys[:_MOST_UNSORTED_GPUS].tolist()))
    if count and (keys[count:] == keys[:-count]).all():
        return [slice(first, None, count) for first in range(count)]
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return sorted(filter(len, groups), key=lambda group: int(group[0]))


def _numeric(rows: pa.Table) -> dict[str, Floats]:
    found = {name: numbers(rows[name]) for name in rows.column_names if name != "gpu_uuid"}
    return {name: values for name, values in found.items() if values is not None}


def _plausible(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """Erase the values that cannot be readings, and drop the columns that have no others."""
    kept = {}
    for name, values in columns.items():
        least = -_LARGEST if name == "time" else 0.0
        most = 100.5 if name.endswith("_pct") else _LARGEST
        valid = (values >= least) & (values <= most)
        if valid.any():
            kept[name] = values if valid.all() else np.where(valid, values, np.nan)
    return kept


def _fill_missing_times(time: Floats) -> Floats:
    """Place each row that has no time between its neighbours."""
    missing = np.isnan(time)
    if missing.any():
        time[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), time[~missing])
    return time


def _spread_ties(time: Floats) -> Floats:
    """Spread rows of equal time over the time before them, for a log with a coarse clock."""
    last = np.append(np.flatnonzero(time[1:] != time[:-1]), len(time) - 1)
    if len(last) in (1, len(time)):
        return time
    steps = np.diff(time[last], prepend=-np.inf)
    tick = np.minimum(steps, _median_step(steps[1:]) or 0.0)
    sizes = np.diff(last, prepend=-1)
    rows_to_last = np.repeat(last, sizes) - np.arange(len(time))
    spread: Floats = time - rows_to_last * np.repeat(tick / sizes, sizes)
    return spread


def _median_step(seconds: Floats | None) -> float | None:
    """Give the lower median of the positive values."""
    if seconds is None or not len(positive := seconds[seconds > 0]):
        return None
    middle = (len(positive) - 1) // 2
    positive.partition(middle)
    return round(float(positive[middle]), 6)


def _cover(step: Floats, duration: Floats | None, interval: float) -> Floats:
    """Give the seconds that each row stands for. A late row does not cover the gap before it."""
    cover = step.copy() if duration is None else np.where(np.isnan(duration), step, duration)
    late = np.flatnonzero(cover > max(_LATE_INTERVALS * interval, _LATE_SECONDS))
    if len(late):
        # A log may change its interval, so compare each long step with the median of five.
        padded = np.pad(np.where(np.isinf(cover), interval, cover), 2, constant_values=interval)
        nearby = np.sort(padded[late[:, None] + np.arange(5)], axis=1)[:, 2]
        cover[late] = np.where(cover[late] > _LATE_INTERVALS * nearby, nearby, cover[late])
    return np.where(step - cover <= _JITTER * interval, step, cover)


@dataclass(frozen=True, eq=False)
class Outline:
    """A column reduced to a few hundred points, from which the mean over any time can be taken.

    It holds running totals at `times`: the value's integral, and the time in which it was known.
    """

    times: Floats
    value: Floats
    known_s: Floats

    @classmethod
    def of(cls, series: Series, values: Floats | None) -> "Outline | None":
        if values is None:
            return None
        known = np.where(np.isnan(values), 0.0, series.cover)
        gaps = series.after_gaps
        gaps = gaps[np.argsort(series.end[gaps - 1] - series.start[gaps])[:_TRACE_POINTS]]
        evenly = np.linspace(0, series.count, _TRACE_POINTS + 1).astype(np.intp)
        evenly = evenly[evenly > 0]
        # Points are evenly spaced, with one more on each side of the longest gaps.
        rows = np.concatenate([[0], gaps, gaps, evenly])
        times = np.concatenate(
            [series.start[:1], series.start[gaps], series.end[gaps - 1], series.end[evenly - 1]]
        )
        order = np.lexsort((times, rows))
        rows = rows[order]
        totals = running_total(np.where(known > 0, values, 0.0) * known)
        return cls(times[order], totals[rows], running_total(known)[rows])

    def coarse(self) -> "Outline":
        """Keep a quarter of the points, and those on each side of a gap."""
        at_gap = (np.diff(self.known_s) == 0) & (np.diff(self.times) > 0)
        kept = np.append(at_gap, True) | np.append(True, at_gap)
        kept[::4] = True
        return Outline(self.times[kept], self.value[kept], self.known_s[kept])

    def totals(self, edges: Floats) -> tuple[Floats, Floats]:
        """Give the value's integral and the known time, between each edge and the next."""
        return (
            np.diff(np.interp(edges, self.times, self.value)),
            np.diff(np.interp(edges, self.times, self.known_s)),
        )

    def mean(self, start: float, end: float) -> float | None:
        (value,), (known_s,) = self.totals(np.array([start, end]))
        return float(value / known_s) if known_s > 1e-6 else None
