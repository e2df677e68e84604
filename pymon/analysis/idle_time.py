"""Charges a GPU's idle time to the stacks at which its program was seen.

The GPU's own counters say how much time was idle, and the samples only how to divide it. So a
price is exact where one line has all the blame, however few the samples are.

1. Each GPU's rows are split into start-up, idle tail, hangs, each kind of dip, and other rows under
   85%. The rest is too busy to explain, so a healthy run gets no blame.
2. Within each part, a sample stands for the time that is nearest to it, and a burst for the
   unwatched time beside it, up to a limit. Time with no sample near stays unexplained, so shares
   need not add up to 100%.
3. CUDA lets the CPU run ahead of the GPU, so a stack alone does not prove that the GPU waited. Idle
   time goes first to samples at which the driver shows the GPU idle, and to lines at which it is
   clearly idler than at the others. A sample beside a busy GPU gets none. Neighbouring samples
   get no more than the GPU idled meanwhile, so one phase of a program does not pay for another.
4. The driver's readings cover a sixth of a second or more, so in quicker steps they may not tell
   lines apart. Only then does the line's code decide: first come known waits such as a loader, then
   other code, then the model, and last a line that may synchronise, as with `.to()` or `.item()`. A
   line that calls nothing else gets none.
5. A line leads, and a cause gets advice, only by two standard errors. Unwatched time that one burst
   stands for counts as one sample. Otherwise `Where` says that the samples cannot yet tell. Every
   line and cause with a tenth of the time is named.
"""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymon.analysis.labelling import BUSY_PCT
from pymon.analysis.model import IdleStacks, Place
from pymon.analysis.series import Outline, Series
from pymon.analysis.spans import Label, RowLabels, Span
from pymon.analysis.stacks import GpuSamples, Sample, Spot, ThreadState
from pymon.arrays import Floats, Indices, running_total
from pymon.classifiers import frames
from pymon.classifiers.frames import Frame
from pymon.classifiers.waiting import NOISE_PCT

_SPINNING = 50.0  # Stands for a hung GPU: neither work, nor a sign that the CPU does the work
# A sample speaks for the time around it, up to this long or this many of the longer gaps.
_LEAST_REACH_S, _REACH_GAPS = 15.0, 3.0
_BURST_GAP_S = 1.0  # Samples that are closer together belong to one burst.
# A place is usual for a busy GPU if it has this share of the busy samples, and this many.
_USUAL_SHARE, _FEWEST_USUAL = 0.3, 2
# Samples that fall short of the idle time by no more than chance, in standard errors, get all of
# it, but never more than this multiple of their own time. It takes a larger shortfall to blame
# lines at which the GPU was probably at work.
_CHANCE, _LARGER_CHANCE, _MOST_STRETCH = 1.5, 3.0, 1.5
# The GPU is idler or busier at one line than at the others if their mean utilisations differ by
# this many standard errors, and by this many points.
_CLEAR_ERRORS, _CLEAR_POINTS = 3.0, 5.0
# A GPU may well be at work while these go on.
_AMBIGUOUS = ("cpu_code", "sleeping", "waiting", "waiting_for_io")
# The tiers: how surely the GPU was idle at a sample. Idle time goes to them in this order.
_SURE, _POSSIBLE, _UNLIKELY, _LAST_RESORT, _NEVER = range(5)
_NEARBY_SAMPLES = 20  # Enough to see a loop's mix of lines, and few enough to lie in one phase
_TIMELINE_BINS = 240


class Charge(NamedTuple):
    """One sample, and the idle seconds that it stands for."""

    time: float
    label: Label
    spot: Spot
    seconds: float = 0.0
    # A burst that stands for unwatched time is one piece of evidence. Its samples err together,
    # so this one's variance is `seconds` squared times this.
    repeats: float = 1.0


@dataclass(frozen=True, eq=False)
class IdleTime:
    """What is kept of one GPU's samples."""

    seconds: dict[Label, float]  # All idle time, whether or not a sample explains it
    charges: list[Charge]
    usual: frozenset[Frame]  # Where the program is while the GPU works
    workers: list[Charge]
    threads: list[tuple[Label, ThreadState]]
    by_activity: dict[str, Outline]

    def charges_in(self, labels: Collection[Label], spans: Sequence[Span] = ()) -> list[Charge]:
        """List the samples that fall under one of these labels, or in one of these sorted spans."""
        edges = [time for span in spans for time in span]
        return [c for c in self.charges if c.label in labels or bisect(edges, c.time) % 2]


def charge_idle_time(
    series: Series, util: Floats, cover: Floats, labels: RowLabels, samples: GpuSamples
) -> IdleTime:
    """Divide each label's idle time among its samples. `cover` is 0 where `util` is not known."""
    idle_share = np.where(labels == Label.SPINNING, 1.0, 1 - util / 100) * (cover > 0)
    rows = _rows_at(series, cover, [sample.time for sample in samples.stacks])
    placed: dict[int, list[tuple[Sample, int, float]]] = defaultdict(list)  # By label
    cells = (rows.tolist(), labels[rows].tolist(), util[rows].tolist())
    for sample, row, label, row_pct in zip(samples.stacks, *cells, strict=True):
        level = row_pct if sample.util_pct is None else sample.util_pct
        # A GPU that spins still has a process of its own, so another GPU's cannot stand in.
        drives_another_gpu = bool(sample.gpus) and samples.gpu_index not in sample.gpus
        if row >= 0 and not (drives_another_gpu and label == Label.SPINNING):
            placed[label].append((sample, row, _SPINNING if label == Label.SPINNING else level))
    every = (each for own in placed.values() for each in own)
    busy = Counter(sample.spot.reading.frame for sample, _, level in every if level >= BUSY_PCT)
    least = max(_USUAL_SHARE * busy.total(), _FEWEST_USUAL)
    usual = frozenset(frame for frame, count in busy.items() if count >= least)
    gaps = np.diff([sample.time for sample in samples.stacks])
    gaps = gaps[gaps > _BURST_GAP_S]
    reach_s = max(_LEAST_REACH_S, _REACH_GAPS * float(np.quantile(gaps, 0.9)) if len(gaps) else 0)

    charges, seconds = [], {}
    shares: dict[str, Floats] = defaultdict(lambda: np.zeros(series.count))
    for label in Label:
        label_cover = cover * (labels == label.value)
        seconds[label] = float((idle_share * label_cover).sum())
        if not placed[label]:
            continue
        own = [(sample, row) for sample, row, _ in placed[label]]
        levels = [level for *_, level in placed[label]]
        spots = [
            _corrected_by_gpu(s.spot, level, label)
            for (s, _), level in zip(own, levels, strict=True)
        ]
        charged, repeats = np.zeros(len(own)), np.ones(len(own))
        if label != Label.BUSY:
            lines = _numbered((spot.reading.frame, spot.reading.activity) for spot in spots)
            tiers = _tiers(spots, np.array(levels, float), lines, label, usual)
            # Leave out all other rows, so that the end of one stall adjoins the next one's start.
            clock, idle = running_total(label_cover), running_total(idle_share * label_cover)
            at = np.array([clock[row] + sample.time - series.start[row] for sample, row in own])
            starts, ends = _nearest_sample_spans(at, float(clock[-1]), reach_s)
            idle_s = float((np.interp(ends, clock, idle) - np.interp(starts, clock, idle)).sum())
            spans_s, repeats = _spread_gaps(at, starts, ends, lines)
            room_s = _room_nearby(idle_s, spans_s, np.array(levels, float), tiers)
            # A row's mean may be of other work than was sampled, so it sets no limit of its own.
            unread = [sample.util_pct is None for sample, _ in own]
            room_s = np.where(unread, _MOST_STRETCH * spans_s, room_s)
            charged = _divide(idle_s, spans_s, room_s, repeats, tiers)
            if label != Label.SPINNING:
                spots = [
                    _as_cause(s) if part else s for s, part in zip(spots, charged, strict=True)
                ]
            explained = idle_share * (labels == label) * charged.sum() / max(seconds[label], 1e-9)
            _draw(shares, explained, clock, at, spots, charged)
        parts = zip(own, spots, charged.tolist(), repeats.tolist(), strict=True)
        charges += [Charge(s.time, label, spot, part, r) for (s, _), spot, part, r in parts]

    def labels_at(times: list[float]) -> list[Label]:
        found = _rows_at(series, cover, times)
        return list(map(Label, np.where(found >= 0, labels[found], Label.BUSY).tolist()))

    workers = zip(samples.workers, labels_at([each.time for each in samples.workers]), strict=True)
    times = [each.time for each in samples.threads]
    states = map(_wait_of_idle_time, samples.threads, idle_share[_rows_at(series, cover, times)])
    threads = zip(labels_at(times), states, strict=True)
    return IdleTime(
        seconds=seconds,
        charges=sorted(charges, key=lambda charge: charge.time),
        usual=usual,
        workers=[Charge(sample.time, label, sample.spot) for sample, label in workers],
        threads=list(threads),
        by_activity={name: t for name, share in shares.items() if (t := Outline.of(series, share))},
    )


def _wait_of_idle_time(row: ThreadState, idle_share: float) -> ThreadState:
    """Restate a wait for a CPU as a share of the GPU's idle time, if the thread slept otherwise."""
    if not row.cpu_wait_pct or row.running_pct is None:
        return row
    runnable_share = (row.cpu_wait_pct + row.running_pct) / 100
    return row._replace(cpu_wait_pct=row.cpu_wait_pct / max(runnable_share, idle_share))


def _rows_at(series: Series, cover: Floats, times: list[float]) -> Indices:
    """Find the row that covers each time, or -1 if utilisation was not observed then."""
    at = np.array(times, float)
    rows = np.minimum(np.searchsorted(series.end, at), series.count - 1)
    covered = (series.start[rows] <= at) & (at <= series.end[rows]) & (cover[rows] > 0)
    return np.where(covered, rows, -1)


def _corrected_by_gpu(spot: Spot, util_pct: float, label: Label) -> Spot:
    """Correct a stack's activity by the GPU's own state."""
    activity = spot.reading.activity
    if label == Label.SPINNING and activity in ("cpu_code", "running_model"):
        activity = "waiting_for_gpu"  # The CPU spins too, in whichever call synchronises next.
    elif util_pct <= NOISE_PCT and activity == "running_model":
        activity = "waiting" if spot.state in ("waiting", "sleeping") else "cpu_code"
    elif util_pct <= NOISE_PCT:
        return _as_cause(spot)
    return spot._replace(reading=spot.reading._replace(activity=activity))


def _as_cause(spot: Spot) -> Spot:
    """A line for which the GPU waited neither waited for the GPU nor, if blocked, gave it work."""
    if spot.reading.activity == "running_model" and spot.state == "waiting":
        return spot._replace(reading=spot.reading._replace(activity="waiting"))
    if spot.reading.activity != "waiting_for_gpu":
        return spot
    reading = frames.as_cpu_code(spot.stack, spot.reading)
    if spot.state in ("waiting", "sleeping"):
        reading = reading._replace(activity="waiting")
    return spot._replace(reading=reading)


def _numbered(keys: Iterable[object]) -> Indices:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _tiers(
    spots: Sequence[Spot], levels: Floats, lines: Indices, label: Label, usual: Collection[Frame]
) -> Indices:
    """Rank how surely the GPU was idle at each sample. CUDA lets the CPU run ahead of the GPU.

    The GPU's reading at that moment decides, if it is clear. It covers a sixth of a second or more,
    so next come the mean readings at the whole line. Only then does it matter what the line calls.
    """
    if label == Label.SPINNING:
        return np.full(len(spots), _SURE)
    tiers = np.array([_tier_by_activity(spot, usual) for spot in spots])
    contrast = _contrast(levels, _numbered(spot.reading.frame for spot in spots))
    may_synchronise = np.array([spot.reading.activity == "waiting_for_gpu" for spot in spots])
    tiers[contrast < 0] = _SURE
    tiers[contrast > 0] = np.where(may_synchronise, _NEVER, np.maximum(tiers, _UNLIKELY))[
        contrast > 0
    ]
    if np.median(levels) <= NOISE_PCT:
        # Where the GPU stops altogether, a sample beside some work is at a stall's edge, unless
        # its line is seen within the stall too.
        within = np.bincount(lines, levels <= NOISE_PCT) > 0
        tiers = np.where(within[lines], tiers, np.maximum(tiers, _POSSIBLE))
    tiers[levels <= NOISE_PCT] = _SURE
    tiers[levels >= BUSY_PCT] = _NEVER
    return tiers


def _tier_by_activity(spot: Spot, usual: Collection[Frame]) -> int:
    activity = spot.reading.activity
    if activity == "waiting_for_gpu":
        return _LAST_RESORT if frames.other_calls(spot.stack[-1]) else _NEVER
    if activity == "running_model" or spot.reading.frame in usual:
        return _UNLIKELY
    return _POSSIBLE if activity in _AMBIGUOUS else _SURE


def _contrast(levels: Floats, lines: Indices) -> Floats:
    """Give 1 where the GPU is clearly busier at a sample's line than elsewhere, and -1 if idler."""
    counts, sums = np.bincount(lines), np.bincount(lines, levels)
    others = np.maximum(len(levels) - counts, 1)
    difference = np.where(counts < len(levels), sums / counts - (levels.sum() - sums) / others, 0.0)
    least = np.maximum(
        _CLEAR_ERRORS * levels.std() * np.sqrt(1 / counts + 1 / others), _CLEAR_POINTS
    )
    signs: Floats = np.sign(difference) * (np.abs(difference) >= least)
    return signs[lines]


def _nearest_sample_spans(at: Floats, end: float, reach_s: float) -> tuple[Floats, Floats]:
    """Give the start and end of the time that is nearer to each sample than to any other."""
    middles = (at[1:] + at[:-1]) / 2
    return (
        np.maximum(np.append(0.0, middles), at - reach_s),
        np.minimum(np.append(middles, end), at + reach_s),
    )


def _spread_gaps(at: Floats, starts: Floats, ends: Floats, lines: Indices) -> tuple[Floats, Floats]:
    """Give each sample's seconds, and its `Charge.repeats`.

    The samples at a burst's edges know no more of the unwatched time beside them than their
    neighbours do. So that time is shared among as much of the burst as it is long.
    """
    bursts = np.cumsum(np.diff(at, prepend=at[0]) > _BURST_GAP_S)
    first = np.searchsorted(bursts, bursts)
    stop = np.searchsorted(bursts, bursts, "right")
    places = np.arange(len(at))
    before_s = np.where(places == first, np.maximum(at - starts, 0.0), 0.0)
    after_s = np.where(places == stop - 1, np.maximum(ends - at, 0.0), 0.0)
    changes = np.zeros(len(at) + 1)
    for gap_s, begin, end in (
        (before_s, places, np.clip(np.searchsorted(at, at + before_s), places + 1, stop)),
        (after_s, np.clip(np.searchsorted(at, at - after_s), first, places), places + 1),
    ):
        np.add.at(changes, begin, gap_s / (end - begin))
        np.subtract.at(changes, end, gap_s / (end - begin))
    unwatched_s = np.maximum(np.cumsum(changes[:-1]), 0.0)
    spans_s = np.maximum(ends - starts - before_s - after_s, 0.0) + unwatched_s
    groups = _numbered(zip(bursts.tolist(), lines.tolist(), strict=True))
    shared = unwatched_s * (np.bincount(groups, unwatched_s)[groups] - unwatched_s)
    return spans_s, 1 + shared / np.maximum(spans_s, 1e-9) ** 2


def _room_nearby(idle_s: float, spans_s: Floats, levels: Floats, tiers: Indices) -> Floats:
    """Give the most that each sample may get: its part of the idle time near it.

    Neighbouring samples of one tier share what the driver shows at all the neighbours, plus a
    margin for chance.
    """
    runs = np.arange(len(tiers)) // _NEARBY_SAMPLES

    def total(seconds: Floats, groups: Indices = runs) -> Floats:
        return np.maximum(np.bincount(groups, seconds)[groups], 1e-9)

    seen_idle_s = spans_s * (1 - levels / 100)
    nearby_s = total(seen_idle_s) * idle_s / max(seen_idle_s.sum(), 1e-9)
    tier_s = total(spans_s, runs * (_NEVER + 1) + tiers)
    share = np.minimum(tier_s / total(spans_s), 1.0)
    error_s = np.sqrt(share * (1 - share) * total(spans_s**2))
    room_s: Floats = (nearby_s + _CHANCE * error_s) * spans_s / tier_s
    return room_s


def _divide(
    idle_s: float, spans_s: Floats, room_s: Floats, repeats: Floats, tiers: Indices
) -> Floats:
    """Give idle time to the surest samples first. What none can account for stays unexplained."""
    charged, whole_s = np.zeros(len(spans_s)), float(spans_s.sum())
    share = min(idle_s / whole_s, 1.0) if whole_s else 0.0
    error_s = math.sqrt(share * (1 - share) * float((spans_s**2 * repeats).sum()))
    left_s = idle_s
    for tier in range(_NEVER):
        own = np.minimum(spans_s, room_s) * (tiers == tier)
        if not (own_s := float(own.sum())):
            continue
        next_tier = tiers[tiers > tier].min(initial=_NEVER)
        chance_s = error_s * (_CHANCE if next_tier == _POSSIBLE else _LARGER_CHANCE)
        stretch = min(left_s / own_s, _MOST_STRETCH)
        has_room = next_tier == _NEVER or (room_s * (tiers == tier) - own * stretch).sum() >= 0
        if has_room and own_s + chance_s >= left_s:
            charged += own * stretch
            break
        charged += own
        left_s -= own_s
    return charged


def _draw(
    shares: dict[str, Floats],
    explained: Floats,
    clock: Floats,
    at: Floats,
    spots: Sequence[Spot],
    charged: Floats,
) -> None:
    """Add each row's explained idle share to the activity of the nearest charged sample."""
    blamed = np.flatnonzero(charged)
    activities = np.array([spots[place].reading.activity for place in blamed.tolist()])
    middles = (at[blamed][1:] + at[blamed][:-1]) / 2
    nearest = np.searchsorted(middles, (clock[1:] + clock[:-1]) / 2)
    for activity in set(activities.tolist()):
        shares[activity] += explained * (activities == activity)[nearest]


def standard_error(charges: Iterable[Charge]) -> float:
    """Give the uncertainty of these charges' sum, in seconds."""
    errors: dict[object, float] = defaultdict(float)
    for charge in charges:  # One sample may be charged for several GPUs.
        errors[charge.spot.process, charge.time] += charge.seconds * math.sqrt(charge.repeats)
    return math.hypot(*errors.values())


def places(charges: Iterable[Charge], whole_s: float, scale: float = 1.0) -> tuple[Place, ...]:
    """Add up charges by line, costliest first. Shares are of `whole_s`; `scale` is for hours."""
    groups: dict[tuple[str, str, int], list[Charge]] = defaultdict(list)
    for charge in charges:
        if charge.seconds > 0:
            groups[charge.spot.reading.frame[:3]].append(charge)
    found = []
    for (file, function, line), group in groups.items():
        kinds: dict[tuple[str, str | None], float] = defaultdict(float)
        for charge in group:
            kinds[charge.spot.reading.activity, charge.spot.reading.inside] += charge.seconds
        seconds = sum(kinds.values())
        activity, inside = max(kinds, key=kinds.__getitem__)
        startup_s = sum(charge.seconds for charge in group if charge.label == Label.STARTUP)
        versions = {charge.spot.modified_us for charge in group}
        place = Place(
            file=file,
            line=line,
            function=function,
            inside=inside,
            activity=activity,
            gpu_hours=seconds * scale / 3600,
            share_pct=min(100 * seconds / whole_s, 100.0),
            # A process that drives several GPUs is charged once for each.
            samples=len({(charge.spot.process, charge.time) for charge in group}),
            startup_gpu_hours=startup_s * scale / 3600,
            file_modified_us=versions.pop() if len(versions) == 1 else None,
        )
        found.append(place)
    return tuple(sorted(found, key=lambda place: -place.gpu_hours))


def merge_places(parts: Iterable[Place], whole_hours: float) -> tuple[Place, ...]:
    """Add up the places of an array's tasks."""
    merged: dict[tuple[object, ...], Place] = {}
    for place in parts:
        key = (place.file, place.line, place.function)
        first = merged.get(key, replace(place, gpu_hours=0.0, startup_gpu_hours=0.0, samples=0))
        hours = first.gpu_hours + place.gpu_hours
        is_one_version = first.file_modified_us == place.file_modified_us
        merged[key] = replace(
            first,
            gpu_hours=hours,
            startup_gpu_hours=first.startup_gpu_hours + place.startup_gpu_hours,
            samples=first.samples + place.samples,
            share_pct=min(100 * hours / whole_hours, 100.0) if whole_hours else 0.0,
            file_modified_us=place.file_modified_us if is_one_version else None,
        )
    return tuple(sorted(merged.values(), key=lambda place: -place.gpu_hours))


def idle_stacks(gpus: Sequence[IdleTime], span: Span | None) -> IdleStacks | None:
    """Gather what the flame graph and the timeline of activities show."""
    by_stack: dict[tuple[Frame, ...], float] = defaultdict(float)
    for charge in (charge for gpu in gpus for charge in gpu.charges if charge.seconds > 0):
        by_stack[charge.spot.stack] += charge.seconds
    if not by_stack or span is None:
        return None
    edges = np.linspace(*span, _TIMELINE_BINS + 1)
    by_activity: dict[str, Floats] = defaultdict(lambda: np.zeros(_TIMELINE_BINS))
    for activity, trace in (pair for gpu in gpus for pair in gpu.by_activity.items()):
        by_activity[activity] += trace.totals(edges)[0]
    return IdleStacks(dict(by_stack), edges, dict(by_activity))


def merge_idle_stacks(parts: Sequence[IdleStacks], span: Span | None) -> IdleStacks | None:
    """Put the pictures of an array's tasks on one time axis."""
    if not parts or span is None:
        return None
    edges = np.linspace(*span, _TIMELINE_BINS + 1)
    by_stack: dict[tuple[Frame, ...], float] = defaultdict(float)
    by_activity: dict[str, Floats] = defaultdict(lambda: np.zeros(_TIMELINE_BINS))
    for part in parts:
        for stack, seconds in part.by_stack.items():
            by_stack[stack] += seconds
        for activity, bins in part.by_activity.items():
            by_activity[activity] += np.diff(np.interp(edges, part.edges, running_total(bins)))
    return IdleStacks(dict(by_stack), edges, dict(by_activity))
