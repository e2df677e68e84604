"""Reads the steps and metrics that a job logged, and computes the time and energy per step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pymon.analysis.metrics import FEWEST_NANS, LOSS, Curve, best_rank_per_metric
from pymon.analysis.model import Divergence, GpuSummary, Metric, Redone, Training
from pymon.analysis.spans import Span
from pymon.arrays import Flags, Floats, Indices
from pymon.run import Run

# With more steps than this to each timestamp, the output was buffered and the times are not the
# steps' own. That stops mattering once there are this many timestamps.
_BUFFERED_STEPS, _ENOUGH_TIMESTAMPS = 1.5, 1000


class Steps(NamedTuple):
    """The intervals between one logged step and the next."""

    start: Floats
    end: Floats
    taken: Floats  # The steps in each interval
    done: Floats  # The steps so far. After a requeue it falls back to where the job resumed.

    def advance_at(self, times: Floats, within_s: float) -> Flags:
        """Mark the times that lie between two steps which were logged less than this far apart."""
        quick = self.end - self.start < within_s
        begun = np.searchsorted(np.sort(self.start[quick]), times, "right")
        return begun > np.searchsorted(np.sort(self.end[quick]), times, "left")


class Logged(NamedTuple):
    curves: dict[str, Curve]
    steps: Steps | None


class _Counter(NamedTuple):
    """One attempt's steps, each at the time when it was first logged."""

    time: Floats
    step: Floats
    restart: Flags  # The count starts here, or starts again, as it may with each epoch.

    @property
    def continues(self) -> Flags:
        """Mark the steps that continue the count of the one before."""
        return ~self.restart[1:]

    @property
    def seconds(self) -> float:
        return float(np.diff(self.time)[self.continues].sum())

    @property
    def taken(self) -> Floats:
        return np.diff(self.step)[self.continues]

    @property
    def timed_steps(self) -> float:
        """Count the steps whose duration is known, which is none if they arrived in bursts.

        `pymon tee` gives the same time to all the lines that a buffered program flushes at once.
        """
        start, end = self.time[:-1][self.continues], self.time[1:][self.continues]
        apart = np.count_nonzero(end > start)
        # However many steps queued up before the first timestamp, they count as one.
        steps = min(len(end[end > start[:1]]) + 1, len(end))
        if not apart or (_BUFFERED_STEPS * apart < steps and apart < _ENOUGH_TIMESTAMPS):
            return 0.0
        return float(self.taken[end > start[0]].sum())


class _Progress(NamedTuple):
    steps: Steps | None
    distinct: int
    redone: tuple[Redone, ...] | None  # None where the step numbers cannot tell


def read_logged(run: Run) -> Logged:
    """Read each metric's curve and the steps, for plots and exports."""
    log = TrainingLog(run)
    return Logged(log.curves, log.steps)


class TrainingLog:
    """What a run logged. It is read once, before the GPUs' rows, whose analysis needs the steps."""

    def __init__(self, run: Run) -> None:
        self.curves, self.counters = _read(run)
        self.steps, self.distinct_steps, self.redone = _progress(self.counters)


def losses_first(names: Iterable[str], most: int) -> list[str]:
    """Choose that many metrics to show, in their order. If some must go, losses go last."""
    names = list(names)
    shown = set(sorted(names, key=lambda name: not LOSS.search(name))[:most])
    return [name for name in names if name in shown]


def training_of(run: Run, log: TrainingLog, gpus: Sequence[GpuSummary]) -> Training | None:
    """Summarise a run's steps and metrics, if it logged any."""
    curves, counters, steps, redone = log.curves, log.counters, log.steps, log.redone
    if not curves and steps is None:
        return None
    metrics = tuple(_metric(name, curve.values) for name, curve in curves.items())
    if steps is None:
        return Training(metrics=metrics, diverged=_divergence(curves))
    paced = {attempt: counter for attempt, counter in counters.items() if counter.timed_steps}
    timed = sum(counter.timed_steps for counter in paced.values())
    joules = [
        _energy_j(run, [gpu for gpu in gpus if attempt in gpu.attempts], counter)
        for attempt, counter in paced.items()
    ]
    all_known = None not in joules
    return Training(
        steps=log.distinct_steps,
        steps_redone=None if redone is None else sum(part.steps for part in redone),
        redone=redone or (),
        time_per_step_s=sum(c.seconds for c in paced.values()) / timed if timed else None,
        energy_per_step_j=sum(filter(None, joules)) / timed if timed and all_known else None,
        metrics=metrics,
        diverged=_divergence(curves),
    )


def _divergence(curves: dict[str, Curve]) -> Divergence | None:
    """Find the loss that has been NaN for longest."""
    losses = {name: curve for name, curve in curves.items() if LOSS.search(name)}
    # A loss that was never a number, beside one that was, is a placeholder.
    real = {name: curve for name, curve in losses.items() if not np.isnan(curve.values).all()}
    found = []
    for name, (time, values, _) in (real or losses).items():
        first = int(np.append(-1, np.flatnonzero(~np.isnan(values)))[-1]) + 1
        if len(values) - first >= FEWEST_NANS and not np.isnan(time[first] + time[-1]):
            span = Span(float(time[first]), float(time[-1]))
            found.append(Divergence(name=name, count=len(values) - first, span=span))
    return min(found, key=lambda each: each.span.start, default=None)


def _read(run: Run) -> tuple[dict[str, Curve], dict[int, _Counter]]:
    """Read the curves and step counters. In each attempt, use one rank's rows for each."""
    parts: dict[str, dict[int, Curve]] = defaultdict(dict)
    counters: dict[int, _Counter] = {}
    for attempt, names, has_steps, (time, step, value, codes) in best_rank_per_metric(run):
        stepped = np.flatnonzero(~np.isnan(step + time))
        if has_steps and len(stepped):
            stepped = stepped[_on_main_count(time[stepped], step[stepped], codes[stepped])]
            counters[attempt] = _counter(time[stepped] / 1000, step[stepped])
        order = np.lexsort((time, codes))
        bounds = np.searchsorted(codes[order], np.add.outer([*names], [0, 1])).tolist()
        for name, (first, stop) in zip(names.values(), bounds, strict=True):
            places = order[first:stop]
            parts[name][attempt] = Curve(time[places] / 1000, value[places], step[places])
    curves = {}
    for name in list(parts):
        own = parts.pop(name)
        curves[name] = Curve(*map(np.concatenate, zip(*(own[n] for n in sorted(own)), strict=True)))
    return curves, dict(sorted(counters.items()))


def _progress(counters: dict[int, _Counter]) -> _Progress:
    """Count the steps of all attempts, and find those that were done more than once."""
    if not any(counter.seconds for counter in counters.values()):
        return _Progress(None, 0, None)
    stride = float(np.median(np.concatenate([c.taken for c in counters.values()])))
    from_zero = next(iter(counters.values())).step[0] == 0
    # If the count restarts within an attempt, it cannot show where the next attempt resumed.
    is_global = not any(counter.restart[1:].any() for counter in counters.values())
    parts, redone = [], []
    covered: Span | None = None  # The range of step numbers that earlier attempts reached
    count = 0.0
    for attempt, counter in counters.items():
        leads = _steps_to_first_log(counter.step[counter.restart], stride, from_zero)
        gained = np.diff(counter.step, prepend=0.0)
        gained[counter.restart] = leads
        done = count + np.cumsum(gained)
        count = float(done[-1])
        if is_global:
            own = Span(float(counter.step[0] - leads[0]), float(counter.step[-1]))
            if covered and (again := _redone(attempt, counter, own, covered)):
                redone.append(again)
            covered = covered or own
            covered = Span(min(covered.start, own.start), max(covered.end, own.end))
            done, count = counter.step - covered.start, covered.end - covered.start
        kept, time = counter.continues, counter.time
        parts.append(Steps(time[:-1][kept], time[1:][kept], counter.taken, done[1:][kept]))
    steps = Steps(*map(np.concatenate, zip(*parts, strict=True)))
    return _Progress(
        steps, round(count), tuple(redone) if is_global or len(counters) == 1 else None
    )


def _steps_to_first_log(first: Floats, stride: float, from_zero: bool) -> Floats:
    """Say how many steps each count's first logged step stands for.

    For 1, 2, 3 or 0, 1, 2 it is one, and for 10, 20, 30 or 9, 19, 29 ten. For 0, 10, 20 it is
    none, since step 0 may have been logged before any work.
    """
    if stride <= 1:
        return np.ones(len(first))
    if from_zero:
        return np.where(first == 0, 0.0, 1.0)
    ends_a_stride = (first % stride == 0) | ((first % stride == stride - 1) & (stride > 2))
    return np.where(first == 0, 0.0, np.where(ends_a_stride, stride, 1.0))


def _redone(attempt: int, counter: _Counter, own: Span, covered: Span) -> Redone | None:
    """Time the steps in both ranges. Steps before the first logged one get the median pace."""
    low, high = max(own.start, covered.start), min(own.end, covered.end)
    if high <= low:
        return None
    pace_s = float(np.median(np.diff(counter.time) / counter.taken)) if counter.timed_steps else 0.0
    began = counter.time[0] - pace_s * (counter.step[0] - own.start)
    times = np.interp(
        [low, high], np.append(own.start, counter.step), np.append(began, counter.time)
    )
    return Redone(
        attempt=attempt,
        steps=round(high - low),
        first_step=round(low) + 1,
        last_step=round(high),
        span=Span(*times.tolist()) if counter.timed_steps else None,
    )


def _energy_j(run: Run, gpus: Sequence[GpuSummary], counter: _Counter) -> float | None:
    """Give the energy of one attempt's timed steps, if all its GPUs' power is known."""
    watts = mean_power_w(run, gpus, float(counter.time[0]), float(counter.time[-1]))
    return None if watts is None else watts * counter.seconds


def mean_power_w(run: Run, gpus: Sequence[GpuSummary], first: float, last: float) -> float | None:
    """Give the power of all the job's GPUs between two times, if each one's is known."""
    # A MIG slice reports its whole GPU's power, which must count only once.
    boards = {
        gpu.mig_parent_uuid or place: gpu.power_trace.mean(first, last) if gpu.power_trace else None
        for place, gpu in enumerate(gpus)
    }
    watts = [power for power in boards.values() if power is not None]
    whole = watts and len(watts) == len(boards) and len(gpus) >= ((run.job and run.job.gpus) or 0)
    return sum(watts) if whole else None


def _on_main_count(time: Floats, step: Floats, codes: Indices) -> Flags:
    """Mark the rows of the metrics that count steps as the one with the most steps does.

    Others count something else, as an accuracy that is logged by epoch does.
    """
    order = np.lexsort((time, codes))
    metrics = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    main = max(metrics, key=lambda rows: (len(np.unique(step[rows])), step[rows].max()))
    times, steps = time[main], step[main]
    stride = float(np.median(np.abs(np.diff(steps)))) if len(main) > 1 else np.inf
    kept = np.ones(len(step), bool)
    for rows in metrics:
        before = steps[np.maximum(np.searchsorted(times, time[rows], "left") - 1, 0)]
        after = steps[np.minimum(np.searchsorted(times, time[rows], "right"), len(main) - 1)]
        low, high = np.minimum(before, after) - stride, np.maximum(before, after) + stride
        fits = (low <= step[rows]) & (step[rows] <= high)
        meanwhile = (times[0] <= time[rows]) & (time[rows] <= times[-1])
        if meanwhile.any():
            kept[rows] = rows is main or fits[meanwhile].mean() > 0.5
        elif np.ptp(step[rows]) == 0:  # A result at the end. With more steps, it is another phase.
            kept[rows] = step[rows[0]] >= low[0]
    return kept


def _counter(time: Floats, step: Floats) -> _Counter:
    """Keep each step that is a new high. A fall to under half restarts the count."""
    order = np.argsort(time, kind="stable")
    time, step = time[order], step[order]
    restart = np.append(True, (step[1:] < step[:-1] / 2) & (step[1:] != step[:-1]))
    lifted = np.cumsum(restart) * (np.ptp(step) + 1) + step
    first_seen = np.flatnonzero(np.diff(np.maximum.accumulate(lifted), prepend=-np.inf) > 0)
    return _Counter(time[first_seen], step[first_seen], restart[first_seen])


def _metric(name: str, values: Floats) -> Metric:
    known = values[~np.isnan(values)]
    return Metric(
        name=name,
        count=len(values),
        last=None if np.isnan(values[-1]) else float(values[-1]),
        least=float(known.min()) if len(known) else None,
        most=float(known.max()) if len(known) else None,
    )
