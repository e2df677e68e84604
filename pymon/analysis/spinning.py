"""Finds the time in which a GPU read 100% but only waited, as a rank does in a collective.

Some of it shows in the GPU's own rows: `Hangs`. The rest is only a `Suspicion`, until another
GPU's rows show whom it waited for.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymon.analysis.model import Span, spans_of
from pymon.analysis.phases import NOISE_PCT
from pymon.analysis.series import Series
from pymon.analysis.training import Steps
from pymon.arrays import Flags, Floats, highest, known_max, quantile
from pymon.waiting import FLAT, IDLE_CLOCK_MHZ, MEMORY_AT_REST_PCT, PINNED_PCT

_FEWEST_ROWS = 3  # One or two samples may have missed the work.
_IDLE_POWER = 0.5  # Of the working power. Neither an idle nor a waiting GPU draws more.
_WAITING_POWER = 0.3  # A waiting GPU draws at most this share of the way from idle to working.
# A GPU that never drew this share of its power limit has no working level to compare with. It
# waits if it stays within the first multiple of its idle power, or the second if its memory rests.
_NEVER_WORKED, _NEAR_IDLE, _NEAR_IDLE_AT_REST = 0.3, 1.25, 2.0
_MEMORY_AT_WORK_PCT = 10.0  # Memory at rest means something only after work at this activity.
_STILL_WORKING_POWER = 0.7  # Of the working power. With more, it computes without its memory.
_MOST_TIMES = 300  # Of a suspicion's rows, these many are kept to compare with other GPUs.


@dataclass(frozen=True)
class Hangs:
    """Stretches in which a kernel ran all the time, and did next to nothing: it was waiting."""

    spans: tuple[Span, ...]
    seconds: float
    power_w: float | None  # None if only the memory's activity shows it
    idle_w: float | None
    working_w: float | None
    limit_w: float | None
    memory_rests: bool


class Suspicion(NamedTuple):
    """Rows that look like waiting, but are too brief or have no working level to compare with."""

    rows: Flags
    hangs: Hangs
    times: Floats
    never_worked: bool


def find_spinning(
    series: Series, util: Floats, shortest_s: float, steps: Steps | None
) -> tuple[Hangs | None, Flags, Suspicion | None]:
    """Find the hangs and mark their rows. Here an unknown `util` is NaN, so it is not idle."""
    pinned, hung = util >= PINNED_PCT, np.zeros(series.count, bool)
    if (clock := series["sm_clock_mhz"]) is not None:
        pinned &= ~(clock <= IDLE_CLOCK_MHZ)
    if series.count < _FEWEST_ROWS + 2 or not pinned.any():
        return None, hung, None
    levels = _Levels(series, util)
    waiting = pinned & levels.shows_waiting()
    # Very light work reads like waiting, but a program that keeps logging steps has not hung.
    halted = np.ones(series.count, bool)
    if steps and (levels.never_worked or waiting.any()):
        halted = ~steps.advance_at(series.end - series.cover / 2, shortest_s)
    hung = _long_and_flat(series, waiting & halted, shortest_s)
    suspected = waiting
    if levels.never_worked:
        possible = pinned & halted & levels.allows_waiting()
        suspected = _long_and_flat(series, possible, shortest_s) | hung
    suspicion = None
    if (suspected & ~hung).sum() >= _FEWEST_ROWS:
        first = np.flatnonzero(suspected)[:_MOST_TIMES]
        # A log's reading is of the row's end, and pymon's of the whole row.
        times = series.end[first] - series.cover[first] / 4
        suspicion = Suspicion(suspected, levels.describe(suspected), times, levels.never_worked)
    return levels.describe(hung) if hung.any() else None, hung, suspicion


class _Levels:
    """A GPU's power and memory activity when idle and when at work."""

    def __init__(self, series: Series, util: Floats) -> None:
        self._series = series
        self._power, self._memory = power, memory = series["power_w"], series["memory_util_pct"]
        self._limit_w = highest(series["power_limit_w"])
        self._working_w, self._idle_w = _sustained_peak(power), None
        self._memory_worked = (_sustained_peak(memory) or 0.0) >= _MEMORY_AT_WORK_PCT
        if power is None or self._working_w is None:
            self.never_worked = not self._memory_worked
            return
        self._idle_w = quantile(power, 0.75, util <= NOISE_PCT)
        ceiling_w = (
            _NEVER_WORKED * self._limit_w
            if self._limit_w
            else _NEAR_IDLE_AT_REST * (self._idle_w or 0.0)
        )
        self.never_worked = self._working_w < ceiling_w
        if not self.never_worked:
            at_rest = (util <= NOISE_PCT) & (power < _IDLE_POWER * self._working_w)
            self._idle_w = quantile(power, 0.5, at_rest)

    def shows_waiting(self) -> Flags:
        power, working_w, idle_w = self._power, self._working_w, self._idle_w or 0.0
        rests = self._memory_rests()
        if power is None or working_w is None:
            return rests & self._memory_worked
        if not self.never_worked:
            ceiling_w = min(idle_w + _WAITING_POWER * (working_w - idle_w), _IDLE_POWER * working_w)
            low = power <= _STILL_WORKING_POWER * working_w
            return (power <= ceiling_w) | (rests & low & self._memory_worked)
        if self._limit_w is None:  # It may just be a chip that draws little.
            return rests & self._memory_worked
        near_idle = power <= _NEAR_IDLE_AT_REST * idle_w if idle_w else True
        return (power <= _NEAR_IDLE * idle_w) | (rests & near_idle)

    def allows_waiting(self) -> Flags:
        """Mark the rows in which a GPU that never worked may have waited."""
        if self._working_w is None or self._limit_w is None:
            has_power_only = self._memory is None and self._working_w is not None
            return self._memory_rests() | has_power_only
        return np.ones(self._series.count, bool)

    def describe(self, rows: Flags) -> Hangs:
        series = self._series
        starts, stops = series.unbroken(rows)
        return Hangs(
            spans=spans_of(series.start[starts], series.end[stops - 1]),
            seconds=float(series.cover[rows].sum()),
            power_w=quantile(self._power, 0.5, rows),
            idle_w=self._idle_w,
            working_w=None if self.never_worked else self._working_w,
            limit_w=self._limit_w,
            memory_rests=bool(self._memory_rests()[rows].mean() > 1 / 2),
        )

    def _memory_rests(self) -> Flags:
        if self._memory is None:
            return np.zeros(self._series.count, bool)
        return self._memory <= MEMORY_AT_REST_PCT


def _sustained_peak(values: Floats | None) -> float | None:
    """Give the highest level that lasted three rows or a tenth of them: a spike does not count."""
    if values is None:
        return None
    lasting = highest(np.minimum(np.minimum(values[2:], values[1:-1]), values[:-2]))
    return known_max([lasting, quantile(values, 0.9) if len(values) >= 30 else None])


def _long_and_flat(series: Series, rows: Flags, shortest_s: float) -> Flags:
    kept, power = np.zeros(series.count, bool), series["power_w"]
    starts, stops = series.unbroken(rows)
    long = series.end[stops - 1] - series.start[starts] >= shortest_s
    long &= stops - starts >= _FEWEST_ROWS
    for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True):
        drawn = None if power is None else power[start:stop]
        low, high = quantile(drawn, 0.1) or 0.0, quantile(drawn, 0.9) or 0.0
        kept[start:stop] = high - low <= FLAT * high
    return kept
