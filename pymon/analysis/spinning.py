"""Finds the time in which a GPU read 100% but only waited, as a rank does in a collective.

`pymon.classifiers.waiting` has the rule. Some of that time shows in the GPU's own rows. The rest
is only suspected, until another GPU's rows show whom it waited for.
"""

import math
from typing import NamedTuple

import numpy as np

from pymon.analysis.series import Series
from pymon.analysis.training import Steps
from pymon.arrays import Flags, Floats, highest, quantile
from pymon.classifiers import waiting

_FEWEST_ROWS = 3  # One or two samples may have missed the work.
_HIGHEST_LEVEL = 10_000  # No GPU draws as many watts. It bounds the size of a tally.
# A program's write shows progress for this many of the usual gaps between its writes, either way.
_WRITE_COVERS_GAPS, _LONGEST_WRITE_GAP_S = 1.5, 120.0


class SpinSigns(NamedTuple):
    """The readings that show that a GPU's kernel only waited."""

    power_w: float | None  # None if only the memory's activity shows it
    idle_w: float | None
    working_w: float | None
    limit_w: float | None
    memory_rests: bool
    never_worked: bool  # The GPU has no working level to compare with.


class Spinning(NamedTuple):
    rows: Flags
    signs: SpinSigns


class SignsOfProgress:
    """When the program was seen to go on. Very light work reads like waiting, but has not hung."""

    def __init__(self, steps: Steps | None) -> None:
        self._steps = steps
        self._starts = self._ends = np.empty(0)

    def add_writes(self, host: Series) -> None:
        """Take in when a node's processes wrote, while their GPUs seemed to wait."""
        writes = host["spinning_writes"]
        if writes is None or len(times := host.end[writes > 0]) < _FEWEST_ROWS:
            return
        usual_s = min(quantile(np.diff(times), 0.5) or 0.0, _LONGEST_WRITE_GAP_S)
        reach_s = _WRITE_COVERS_GAPS * max(usual_s, host.interval_s or 0.0)
        self._starts = np.append(self._starts, times - reach_s)
        self._ends = np.append(self._ends, times + reach_s)

    def is_seen_at(self, times: Floats, within_s: float) -> Flags:
        begun = np.searchsorted(np.sort(self._starts), times, "right")
        seen: Flags = begun > np.searchsorted(np.sort(self._ends), times, "left")
        return seen | self._steps.advance_at(times, within_s) if self._steps else seen


def find_spinning(
    series: Series, shortest_s: float, progress: SignsOfProgress
) -> tuple[Spinning | None, Spinning | None]:
    """Find the rows that surely spin; and the same with those that are only suspected, if any are.

    Rows are only suspected if they are too few in a row, or if the GPU never worked.
    """

    def rows(name: str) -> Floats | float:
        return math.nan if (values := series[name]) is None else values

    nothing = np.zeros(series.count, bool)
    # Beside an idle rank, low power from the start says more than the coarsest counter does.
    pinned = waiting.may_spin(lambda name: math.nan if name == "memory_util_pct" else rows(name))
    if series.count < _FEWEST_ROWS + 2 or not np.any(pinned):
        return None, None
    idle = nothing | (rows("util_pct") <= waiting.NOISE_PCT)
    levels = _levels(series, idle)
    never_worked = _never_worked(levels, bool(idle.any()), quantile(series["power_w"], 0, pinned))
    suspected = waiting.may_spin(rows) & waiting.spins(rows, levels)
    if not never_worked and not suspected.any():
        return None, None
    rests = nothing | waiting.memory_rests(rows)

    def with_signs(marked: Flags) -> Spinning:
        signs = SpinSigns(
            power_w=quantile(series["power_w"], 0.5, marked),
            idle_w=levels.idle_w,
            working_w=None if never_worked else levels.working_w,
            limit_w=levels.limit_w,
            memory_rests=bool(rests[marked].mean() > 1 / 2),
            never_worked=never_worked,
        )
        return Spinning(marked, signs)

    halted = ~progress.is_seen_at(series.end - series.cover / 2, shortest_s)
    hung = _long_and_flat(series, suspected & halted, shortest_s)
    if never_worked:
        has_power_only = levels.working_w and (levels.limit_w or levels.memory_peak_pct is None)
        possible = pinned & halted & (rests | bool(has_power_only))
        suspected = _long_and_flat(series, possible, shortest_s) | hung
    suspects_more = (suspected & ~hung).sum() >= _FEWEST_ROWS
    return (
        with_signs(hung) if hung.any() else None,
        with_signs(suspected) if suspects_more else None,
    )


def _levels(series: Series, idle: Flags) -> waiting.Levels:
    """Find what `waiting.LevelFinder` would, from whole columns."""
    power = series["power_w"]
    settled = idle & np.append(True, idle[:-1])
    return waiting.find_levels(
        _tally(power),
        _tally(None if power is None else power[settled]),
        _tally(series["memory_util_pct"]),
        highest(series["power_limit_w"]),
    )


def _tally(values: Floats | None) -> waiting.Histogram:
    if values is None:
        return waiting.Histogram()
    # Each reading is counted one place up, so that the place 0 is left for the unknown ones.
    places = np.fmax(np.minimum(np.rint(values), _HIGHEST_LEVEL), -1).astype(np.int16) + 1
    lasting = places
    for _ in range(waiting.LASTING_ROWS - 1):
        lasting = np.minimum(lasting[1:], lasting[:-1])
    counts, top = np.bincount(places)[1:], int(lasting.max(initial=0))
    seen = np.flatnonzero(counts)
    by_value = dict(zip(seen.tolist(), counts[seen].tolist(), strict=True))
    return waiting.Histogram(by_value, top - 1 if top else None)


def _never_worked(levels: waiting.Levels, has_idled: bool, least_pinned_w: float | None) -> bool:
    """Say whether a GPU never rose far above idle, so that it has no working level."""
    if levels.working_w is None:
        return not levels.memory_worked
    if levels.limit_w is None:
        return has_idled and levels.idle_w is None
    return levels.working_w <= min(levels.near_idle_w(levels.limit_w), 2 * (least_pinned_w or 0.0))


def _long_and_flat(series: Series, rows: Flags, shortest_s: float) -> Flags:
    kept, power = np.zeros(series.count, bool), series["power_w"]
    starts, stops = series.unbroken(rows)
    long = series.end[stops - 1] - series.start[starts] >= shortest_s
    long &= stops - starts >= _FEWEST_ROWS
    for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True):
        drawn = None if power is None else power[start:stop]
        low, high = quantile(drawn, 0.1) or 0.0, quantile(drawn, 0.9) or 0.0
        kept[start:stop] = waiting.is_flat(low, high)
    return kept
