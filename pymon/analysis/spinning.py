"""Finds the time in which a GPU read 100% but only waited, as a rank does in a collective.

`pymon.classifiers.waiting` has the rule. Some of that time shows in the GPU's own rows. The rest
is only suspected, until other GPUs' rows show whom it waited for. Readings that froze count too.
"""

import math
from typing import NamedTuple

import numpy as np

from pymon.analysis.series import Series
from pymon.analysis.spans import typical_length
from pymon.analysis.stacks import GpuSamples
from pymon.analysis.training import Steps
from pymon.arrays import Flags, Floats, highest, quantile, running_total, stretches
from pymon.classifiers import waiting

_FEWEST_ROWS = 3  # One or two samples may have missed the work.
_HIGHEST_LEVEL = 10_000  # No GPU draws as many watts. It bounds the size of a tally.
# A program's write shows progress for this many of the usual gaps between its writes, either way.
_WRITE_COVERS_GAPS, _LONGEST_WRITE_GAP_S = 1.5, 120.0
# A program is in a loop if it changed lines this often in each of so many parts of a seeming wait.
_FEWEST_LINE_CHANGES, _PARTS = 2, 3
# Readings have frozen if they repeat for this long, although they changed in most other busy rows.
_FROZEN_S, _FEWEST_FROZEN_ROWS = 120.0, 20
_LIVE_COLUMNS = ("util_pct", "memory_util_pct", "memory_used_mib", "temperature_c", "sm_clock_mhz")
# A GPU got past a wait if it then drew this share of its working power; or if it worked at all for
# this long, and for this share of the wait.
_HARD_WORK, _GOT_PAST_S, _GOT_PAST_SHARE = 0.75, 15.0, 0.05


class SpinSigns(NamedTuple):
    """The readings that show that a GPU's kernel only waited."""

    power_w: float | None  # None if only the memory's activity shows it
    idle_w: float | None
    working_w: float | None
    limit_w: float | None
    memory_rests: bool
    never_worked: bool  # The GPU has no working level to compare with.
    frozen: bool = False  # Every reading repeated, so the power says nothing.


class Spinning(NamedTuple):
    rows: Flags
    endless: Flags  # Those of `rows` after which the GPU never worked again
    signs: SpinSigns


class Spins(NamedTuple):
    sure: Spinning | None
    if_hung: Spinning | None  # Of a GPU that never worked, which only an idle rank can confirm
    suspected: Flags  # With the rows that are too few in a row to be sure of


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
    series: Series,
    work: list[slice],
    shortest_s: float,
    progress: SignsOfProgress,
    samples: GpuSamples | None,
) -> Spins:
    """Find the rows that spin. `work` has each attempt's rows from first work to last."""

    def rows(name: str) -> Floats | float:
        return math.nan if (values := series[name]) is None else values

    nothing = np.zeros(series.count, bool)
    # Beside an idle rank, low power from the start says more than the coarsest counter does.
    pinned = waiting.may_spin(lambda name: math.nan if name == "memory_util_pct" else rows(name))
    frozen = _frozen_rows(series)
    if series.count < _FEWEST_ROWS + 2 or not np.any(pinned | frozen):
        return Spins(None, None, nothing)
    idle = nothing | (rows("util_pct") <= waiting.NOISE_PCT)
    levels = _levels(series, idle)
    never_worked = _never_worked(levels, bool(idle.any()), quantile(series["power_w"], 0, pinned))
    suspected = nothing | (waiting.may_spin(rows) & waiting.spins(rows, levels))
    if not never_worked and not np.any(suspected | frozen):
        return Spins(None, None, nothing)
    rests = nothing | waiting.memory_rests(rows)
    halted = ~progress.is_seen_at(series.end - series.cover / 2, shortest_s)
    if samples:
        seeming_waits = (nothing | pinned) if never_worked else suspected
        halted &= ~_in_a_loop(series, seeming_waits, samples.line_changes())
    hung = _long_and_flat(series, suspected & halted, shortest_s)
    frozen &= halted & ~hung

    def with_signs(marked: Flags) -> Spinning | None:
        if not marked.any():
            return None
        signs = SpinSigns(
            power_w=quantile(series["power_w"], 0.5, marked),
            idle_w=levels.idle_w,
            working_w=None if never_worked else levels.working_w,
            limit_w=levels.limit_w,
            memory_rests=bool(rests[marked].mean() > 1 / 2),
            never_worked=never_worked,
            frozen=bool(frozen[marked].mean() > 1 / 2),
        )
        waits = marked | suspected
        hard_w = math.inf if never_worked else _HARD_WORK * (levels.working_w or math.inf)
        working = ~waits & ~idle
        endless = _endless(
            series, work, marked, waits, working, working & (rows("power_w") >= hard_w)
        )
        return Spinning(marked, endless, signs)

    if_hung = None
    if never_worked:
        has_power_only = levels.working_w and (levels.limit_w or levels.memory_peak_pct is None)
        possible = pinned & halted & (rests | bool(has_power_only))
        more = _long_and_flat(series, possible, shortest_s) & ~hung
        if_hung = with_signs(more | hung) if more.sum() >= _FEWEST_ROWS else None
    return Spins(with_signs(hung | frozen), if_hung, suspected)


def _in_a_loop(series: Series, rows: Flags, line_changes: Floats) -> Flags:
    """Mark those stretches of `rows` throughout which the program went from line to line.

    A CUDA graph of small kernels reads just as a wait does, but a wait stays on one line.
    """
    starts, stops = series.unbroken(rows)
    edges = np.linspace(series.start[starts], series.end[stops - 1], _PARTS + 1)
    counts = np.diff(np.searchsorted(line_changes, edges), axis=0)
    looping = rows.copy()
    looping[rows] = np.repeat((counts >= _FEWEST_LINE_CHANGES).all(axis=0), stops - starts)
    return looping


def _frozen_rows(series: Series) -> Flags:
    """Mark the stretches under load in which every reading repeats, the power to its last digit."""
    frozen, power, util = np.zeros(series.count, bool), series["power_w"], series["util_pct"]
    if power is None or util is None:
        return frozen
    loaded, same = util > waiting.NOISE_PCT, np.append(False, power[1:] == power[:-1])
    # A GPU at its power limit can draw the same whole number of watts for minutes.
    if same.sum() < _FEWEST_FROZEN_ROWS or not (power % 1 > 0).any():
        return frozen
    repeats = same & loaded
    for name in _LIVE_COLUMNS:
        if (values := series[name]) is not None:
            repeats &= ~(np.abs(np.diff(values, prepend=0.0)) > 0)
    frozen = _long_stretches(series, repeats, _FROZEN_S, _FEWEST_FROZEN_ROWS)
    live = loaded & ~frozen
    return frozen & bool(live.sum() >= _FEWEST_ROWS and 2 * (same & live).sum() < live.sum())


def _endless(
    series: Series, work: list[slice], spins: Flags, waits: Flags, working: Flags, hard: Flags
) -> Flags:
    """Mark the `spins` that the GPU did not get past. `waits` has the shorter ones too."""
    endless = np.zeros(series.count, bool)
    least_s = max(_GOT_PAST_S, _FEWEST_ROWS * (series.interval_s or 0.0))
    for rows in work:
        cover, own = series.cover[rows], spins[rows]

        def from_then_on(flags: Flags, cover: Floats = cover) -> Floats:
            return np.cumsum((cover * flags)[::-1])[::-1]

        spun_s, worked_s = from_then_on(own), from_then_on(working[rows])
        past = worked_s > np.maximum(least_s, _GOT_PAST_SHARE * spun_s)
        past |= from_then_on(hard[rows]) > 0
        if not len(last := np.flatnonzero(own & ~past)):
            continue
        # A program that waits again and again is merely in another such wait.
        starts, stops = stretches(waits[rows][: last[0]])
        earlier_s = running_total(cover)[stops] - running_total(cover)[starts]
        if len(starts) < 2 or spun_s[last[0]] >= max(
            2 * typical_length(earlier_s), earlier_s.max()
        ):
            endless[rows][last] = True
    return endless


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


def _long_stretches(series: Series, rows: Flags, shortest_s: float, fewest_rows: int) -> Flags:
    starts, stops = series.unbroken(rows)
    long = series.end[stops - 1] - series.start[starts] >= shortest_s
    kept = rows.copy()
    kept[rows] = np.repeat(long & (stops - starts >= fewest_rows), stops - starts)
    return kept


def _long_and_flat(series: Series, rows: Flags, shortest_s: float) -> Flags:
    kept, power = _long_stretches(series, rows, shortest_s, _FEWEST_ROWS), series["power_w"]
    for start, stop in zip(*series.unbroken(kept), strict=True):
        drawn = None if power is None else power[start:stop]
        low, high = quantile(drawn, 0.1) or 0.0, quantile(drawn, 0.9) or 0.0
        kept[start:stop] = waiting.is_flat(low, high)
    return kept
