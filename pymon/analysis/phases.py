"""Reads the shape of a GPU's utilisation: start-up, idle tail, and the dips between them.

In these functions `cover` is the seconds that each row stands for. Where a row's utilisation is
not known, both `util` and `cover` are 0.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pymon.analysis.model import Span, spans_of
from pymon.analysis.series import Series
from pymon.arrays import Flags, Floats, mean, quantile, running_total
from pymon.waiting import NOISE_PCT

# A library runs a few kernels as it loads. So a GPU is unused if its kernels ran for less than
# this many seconds, plus this share of its time for stray readings, up to this limit.
_UNUSED_S, _UNUSED_SHARE, _UNUSED_MOST_S = 1.0, 0.0005, 10.0
# A gap in a log that is longer than both of these separates two runs that were appended to it.
_BETWEEN_RUNS_S, _BETWEEN_RUNS_INTERVALS = 300.0, 10
# A start-up or tail averages less than this, and less than this share of the GPU's own mean.
_IDLE_BELOW_PCT, _IDLE_BELOW_SHARE = 5.0, 0.25
# It holds at most this share of the GPU's work, or 15 s at 100%. More is work beyond a pause.
_STRAY_SHARE, _STRAY_PCT_S = 0.02, 1500.0
# Light work is neither idle nor a pause: this share of the rows, for this long, shows some work.
_LIGHT_SHARE, _LIGHT_S, _FEWEST_LIGHT_ROWS = 0.5, 120.0, 10


class Stage(IntEnum):
    """What a row is part of. Each finding about idle time is about one or two of these."""

    BUSY, STARTUP, TAIL, UNUSED, HUNG, PERIODIC_DIP, PAUSE, BRIEF_DIP, LIGHT, LOW = range(10)


Stages = NDArray[np.int8]


@dataclass(frozen=True)
class Idle:
    """All of a GPU's start-ups, or all of its idle tails."""

    spans: tuple[Span, ...] = ()
    seconds: float = 0.0
    longest_s: float = 0.0
    util_pct: float = 0.0  # The mean within them, since they may hold blips


@dataclass(frozen=True)
class Phases:
    """Each attempt, and each run of an appended log, has its own start-up, work and tail."""

    unused: bool = False
    work: tuple[slice, ...] = ()  # The rows from first work to last
    startup: Idle = Idle()
    tail: Idle = Idle()


def find_phases(
    series: Series, util: Floats, cover: Floats, is_log: bool, under_way: Collection[int] = ()
) -> Phases:
    """Split a GPU's rows into start-up, work and idle tail.

    `under_way` has the first rows of recordings that began after the start-up.
    """
    busy = np.where(util > NOISE_PCT, util, 0.0) * cover
    least_s = min(_UNUSED_S + _UNUSED_SHARE * cover.sum(), _UNUSED_MOST_S, cover.sum() / 100)
    if busy.sum() / 100 < least_s:
        return Phases(unused=True)
    seconds, done = running_total(cover), running_total(busy)
    del busy  # A long log's peak memory is here.
    work, startups, tails = [], [], []
    for first, end in _runs(series, is_log):
        start, stop = _working_rows(seconds[first : end + 1], done[first : end + 1])
        start, stop = first + (0 if first in under_way else start), first + stop
        startups.append((first, start))
        tails.append((stop, end))
        if stop > start:
            work.append(slice(start, stop))

    def idle(parts: list[tuple[int, int]]) -> Idle:
        lengths = [float(seconds[b] - seconds[a]) for a, b in parts]
        spans = tuple(series.span(a, b) for a, b in parts if b > a)
        work = sum(float(done[b] - done[a]) for a, b in parts)
        return Idle(spans, sum(lengths), max(lengths), work / sum(lengths) if work else 0.0)

    return Phases(work=tuple(work), startup=idle(startups), tail=idle(tails))


def _runs(series: Series, is_log: bool) -> list[tuple[int, int]]:
    """Give the range of rows of each attempt, or of each run in a log."""
    edges = {0, series.count, *(rows.start for rows in series.attempts.values())}
    if is_log:
        after = series.after_gaps
        least_s = max(_BETWEEN_RUNS_S, _BETWEEN_RUNS_INTERVALS * (series.interval_s or 0.0))
        edges.update(after[series.start[after] - series.end[after - 1] > least_s].tolist())
    return list(pairwise(sorted(edges)))


def _working_rows(seconds: Floats, done: Floats) -> tuple[int, int]:
    """Find the range of rows from first real work to last, given running totals of time and work.

    The start-up and tail need only be idle on average, so that a blip does not cut them short.
    """
    active = done[1:] > done[:-1]
    if not active.any():
        return len(done) - 1, len(done) - 1
    first, last = int(active.argmax()), len(active) - int(active[::-1].argmax())
    mean_pct = (done[last] - done[first]) / max(seconds[last] - seconds[first], 1e-9)
    # Take the stretch whose work most exceeds the idle rate (a maximum subarray).
    surplus = done - min(_IDLE_BELOW_PCT, _IDLE_BELOW_SHARE * mean_pct) * seconds
    stop = int((surplus - np.minimum.accumulate(surplus)).argmax())
    start = int(surplus[: stop + 1].argmin())
    stray = max(_STRAY_SHARE * (done[last] - done[first]), _STRAY_PCT_S)

    def holds_work(a: int, b: int) -> bool:
        steady = b - a >= _FEWEST_LIGHT_ROWS and active[a:b].mean() >= _LIGHT_SHARE
        return bool(done[b] - done[a] > stray or (steady and seconds[b] - seconds[a] >= _LIGHT_S))

    return first if holds_work(first, start) else start, last if holds_work(stop, last) else stop


FEWEST_DIPS = 3  # Fewer dips have no period, and are not "recurring".
LONG_DIP_INTERVALS = 3.5  # A dip of up to three samples may really be several short ones.
_LEVEL_QUANTILE = 0.75  # The working level is above the median, which dips would pull down.
# A dip falls below this share of the working level, and by this many points: more than noise.
_DIP_BELOW, _LEAST_DEPTH_PCT = 0.65, 20.0
_MAJOR_DIP = 0.5  # Of the typical length. Shorter dips are ignored in looking for a period.
# Dips are on time if they are within this share of the period, or just over one interval.
_PERIOD_JITTER, _JITTER_INTERVALS = 0.2, 1.05
# This share of the dips must be on time. With a period of under five samples, any scatter would
# pass that, so nearly all must be.
_ON_TIME, _SHORT_PERIOD_INTERVALS, _SHORT_PERIOD_ON_TIME = 0.6, 5, 0.95
_NEAR_ZERO_PCT = 10.0
_BURSTY_PCT = 15.0  # Point readings this far from their rows' means show bursts within the rows.


@dataclass(frozen=True)
class Dips:
    stage: Stage = Stage.BRIEF_DIP
    count: int = 0
    seconds: float = 0.0
    lost_s: float = 0.0  # What staying at the working level would have saved
    length_s: float = 0.0  # Of a typical one
    floor_pct: float = 0.0  # The mean utilisation within them
    period_s: float | None = None
    longest: Span = Span(0.0, 0.0)  # noqa: RUF009
    longest_rows: int = 0
    near_zero_s: float = 0.0
    spans: tuple[Span, ...] = ()  # For drawing: the closest are joined if there are many.
    starts: Floats = field(default_factory=lambda: np.zeros(0), compare=False)


@dataclass(frozen=True)
class Rhythm:
    """The dips in a working GPU's utilisation, and the level between them."""

    seconds: float  # From first work to last, without hangs
    level_pct: float
    periodic: Dips
    pauses: Dips  # Long, and without a period
    light: Dips  # As long, but filled with light work
    brief: Dips  # All others
    dip_times: tuple[Floats, Floats]  # Their starts and ends, to compare with other GPUs
    between_pct: float  # The mean outside all dips
    between_s: float
    burst_pct: float | None  # The level of bursts so short that only the point readings show them


def find_rhythm(
    series: Series, util: Floats, cover: Floats, pause_s: float, stages: Stages
) -> Rhythm | None:
    """Classify the dips, and mark their rows in `stages`. `cover` is 0 outside the working rows."""
    level = quantile(util, _LEVEL_QUANTILE, (cover > 0) & (util > NOISE_PCT))
    if level is None:
        return None
    seconds, done = running_total(cover), running_total(util * cover)
    low = (cover > 0) & (util < min(_DIP_BELOW * level, level - _LEAST_DEPTH_PCT))
    # A GPU that works at 10% cannot dip that far, but it can still pause.
    idle = (cover > 0) & (util <= NOISE_PCT)
    starts, stops = series.unbroken(idle)
    low[idle] |= np.repeat(seconds[stops] - seconds[starts] >= pause_s, stops - starts)

    starts, stops = series.unbroken(low)

    def seconds_of(rows: Flags) -> Floats:
        totals = running_total(cover * rows)
        return totals[stops] - totals[starts]

    active_s, near_zero_s = seconds_of(~idle), seconds_of(util <= _NEAR_ZERO_PCT)
    lengths = seconds[stops] - seconds[starts]
    # A dip begins and ends between samples, so its cost includes the row on each side.
    middles = (stops[:-1] + starts[1:]) // 2
    before = np.maximum(starts - 1, np.append(0, middles)[: len(starts)])
    after = np.minimum(stops + 1, np.append(middles, len(util))[: len(starts)])
    lost = np.maximum(seconds[after] - seconds[before] - (done[after] - done[before]) / level, 0.0)

    def dips(stage: Stage, chosen: Flags, period_s: float | None = None) -> Dips:
        if not chosen.any():
            return Dips(stage)
        edges = np.zeros(len(util) + 1, np.int8)
        edges[before[chosen]] += 1
        edges[after[chosen]] -= 1
        stages[(np.cumsum(edges[:-1], dtype=np.int8) > 0) & (stages == Stage.LOW)] = stage
        a, b = starts[chosen], stops[chosen]
        longest = int(lengths[chosen].argmax())
        return Dips(
            stage=stage,
            count=len(a),
            seconds=float(lengths[chosen].sum()),
            lost_s=float(lost[chosen].sum()),
            length_s=_typical_length(lengths[chosen]),
            floor_pct=float((done[b] - done[a]).sum() / lengths[chosen].sum()),
            period_s=period_s,
            longest=series.span(a[longest], b[longest]),
            longest_rows=int(b[longest] - a[longest]),
            near_zero_s=float(near_zero_s[chosen].sum()),
            spans=spans_of(series.start[a], series.end[b - 1]),
            starts=series.start[a],
        )

    interval_s = series.interval_s or 0.0
    major = lengths >= _MAJOR_DIP * _typical_length(lengths)
    period_s = _period(series.start[starts[major]], interval_s)
    periodic = major & (period_s is not None)
    long = (lengths >= max(pause_s, LONG_DIP_INTERVALS * interval_s)) & ~periodic
    light = long & (active_s >= _LIGHT_SHARE * lengths)
    between = np.where(low, 0.0, cover)
    return Rhythm(
        seconds=float(seconds[-1]),
        level_pct=level,
        periodic=dips(Stage.PERIODIC_DIP, periodic, period_s),
        pauses=dips(Stage.PAUSE, long & ~light),
        light=dips(Stage.LIGHT, light),
        dip_times=(series.start[starts], series.end[stops - 1]),
        brief=dips(Stage.BRIEF_DIP, ~periodic & ~long),
        between_pct=mean(util, between) or 0.0,
        between_s=float(between.sum()),
        burst_pct=_burst_level(series["util_instant_pct"], util, between),
    )


def _typical_length(lengths: Floats) -> float:
    """Give the median dip length, weighted by duration."""
    if not len(lengths):
        return 0.0
    ordered = np.sort(lengths)
    return float(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])


def _period(starts: Floats, interval_s: float) -> float | None:
    """Give the time from one dip to the next, if it is regular."""
    if len(starts) < FEWEST_DIPS:
        return None
    steps = np.diff(starts)
    period = float(np.median(steps))
    on_time = np.abs(steps - period) <= max(_PERIOD_JITTER * period, _JITTER_INTERVALS * interval_s)
    enough = _ON_TIME if period >= _SHORT_PERIOD_INTERVALS * interval_s else _SHORT_PERIOD_ON_TIME
    return float(steps[on_time].mean()) if on_time.mean() >= enough else None


def _burst_level(instant: Floats | None, util: Floats, cover: Floats) -> float | None:
    if instant is None or (mean(np.abs(instant - util), cover) or 0.0) < _BURSTY_PCT:
        return None
    return quantile(instant, _LEVEL_QUANTILE, (cover > 0) & (instant > NOISE_PCT)) or 100.0
