"""Reduces one GPU's rows to a `Profile`: its figures, and all that the findings need to know."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymon.analysis.idle_time import BUSY_PCT, IdleTime, charge_idle_time
from pymon.analysis.model import EXTRA_GPU_FIGURES, GpuHours, GpuSummary, Span
from pymon.analysis.partial_means import without_untypical_means
from pymon.analysis.phases import (
    FEWEST_DIPS,
    Idle,
    Phases,
    Rhythm,
    Stage,
    Stages,
    find_phases,
    find_rhythm,
)
from pymon.analysis.sensors import Memory, Slowdown, drop_false_energy, find_memory, find_slowdowns
from pymon.analysis.series import AXIS_COLUMNS, Series, Trace, summarised_columns
from pymon.analysis.spinning import Hangs, Progress, Suspicion, find_spinning
from pymon.analysis.stacks import NodeSamples
from pymon.analysis.thresholds import Thresholds
from pymon.arrays import Flags, Floats, either, highest, mean, quantile, total
from pymon.waiting import NOISE_PCT

GPU_COLUMNS = (
    *AXIS_COLUMNS,
    *("gpu_index", "gpu_uuid", "throttle_reasons", "util_instant_pct", "memory_util_pct"),
    *summarised_columns("gpu"),
)
_LAST_S = 30.0  # The time that `last_util_pct` and `last_memory_mib` describe
_BUSY = 0.8  # Of the working level. A row below it holds part of a dip, which skews its readings.
_LEAST_COUNTED = 0.25  # Of the busy time. A counter known for less does not speak for the rest.
_LEAST_SUSPECTED = 0.02  # Of a GPU's time. Less suspected spinning is not followed up.
_COINCIDING = 0.7  # This share of a GPU's spinning must fall in the dips of the one it waits for.
_MOST_LEADERS = 8
_LEAST_RANK_MIB = 250  # A CUDA context takes more.


@dataclass(frozen=True)
class Busy:
    """The typical readings while the GPU was at its working level."""

    seconds: float
    util_pct: float
    clock_mhz: float | None
    power_w: float | None
    sm_active_pct: float | None
    sm_occupancy_pct: float | None
    tensor_active_pct: float | None
    dram_active_pct: float | None


@dataclass(frozen=True, eq=False)
class Profile:
    """What is kept of one GPU once its rows have been freed."""

    figures: GpuSummary
    columns: frozenset[str] = frozenset()  # Those that have any value
    known_s: float = 0.0  # The time whose utilisation is known
    phases: Phases | None = None
    work: Span | None = None  # From first work to last
    rhythm: Rhythm | None = None
    hangs: Hangs | None = None
    busy: Busy | None = None
    slowdowns: dict[str, Slowdown] = field(default_factory=dict)
    memory: Memory | None = None
    idle: IdleTime | None = None  # Only if its processes were sampled
    # What it is if its suspected rows were waiting too. `settle_suspicions` decides.
    if_waiting: tuple[Suspicion, "Profile"] | None = None
    waits_for: int | None = None  # The position of a GPU during whose dips it spins


def profile_gpu(
    gpu: GpuSummary,
    series: Series | None,
    is_log: bool,
    limits: Thresholds,
    samples: NodeSamples | None,
    progress: Progress,
    under_way: Collection[int] = (),
) -> Profile:
    """Analyse a GPU's rows. `gpu` gives its identity, and for how long it was held."""
    gpu = _with_hours(gpu)
    if series is None:
        return Profile(gpu)
    # A MIG slice has no utilisation. Its SM activity is the nearest thing.
    activity = either(series["util_pct"], series["sm_active_pct"])
    gpu = without_untypical_means(_with_figures(gpu, series, activity), series)
    if activity is None or not series.timed:
        return Profile(gpu, series.names)
    unknown = np.isnan(activity)
    util, cover = activity, series.cover
    if unknown.any() or activity.max() > 100:
        util, cover = np.where(unknown, 0.0, np.minimum(util, 100.0)), np.where(unknown, 0.0, cover)
    known_s = float(cover.sum())
    phases = find_phases(series, util, cover, is_log, under_way)

    def charge(stages: Stages) -> IdleTime | None:
        if samples is None:
            return None
        # An unused GPU beside working ones waits for nothing that the others' programs do.
        own = samples.of_gpu(gpu.index, borrow=not (phases.unused and samples.drive_gpus))
        return charge_idle_time(series, util, cover, stages, own)

    if phases.unused:
        idle = charge(np.full(series.count, Stage.UNUSED, np.int8))
        return Profile(_with_hours(gpu, unused=known_s), series.names, known_s, phases, idle=idle)

    def with_hangs(hangs: Hangs | None, hung: Flags) -> Profile:
        profile, stages = _working_profile(gpu, series, util, cover, phases, hung, limits)
        return replace(profile, hangs=hangs, idle=charge(stages))

    hangs, hung, suspicion = find_spinning(series, limits.hang_s, progress)
    profile = with_hangs(hangs, hung)
    if suspicion and suspicion.hangs.seconds >= known_s * _LEAST_SUSPECTED:
        other = with_hangs(suspicion.hangs, suspicion.rows)
        return replace(profile, if_waiting=(suspicion._replace(rows=hung[:0].copy()), other))
    return profile


def _working_profile(
    gpu: GpuSummary,
    series: Series,
    util: Floats,
    cover: Floats,
    phases: Phases,
    hung: Flags,
    limits: Thresholds,
) -> tuple[Profile, Stages]:
    """Analyse a GPU that did some work, and say which stage each row is in."""
    at_work = np.zeros(series.count, bool)
    for rows in phases.work:
        at_work[rows] = True
    working = at_work & ~hung
    stages = np.where(util < BUSY_PCT, np.int8(Stage.LOW), np.int8(Stage.BUSY))
    for stage, idle in ((Stage.STARTUP, phases.startup), (Stage.TAIL, phases.tail)):
        for span in idle.spans:
            first, stop = np.searchsorted(series.end, np.array(span) + 1e-6)
            stages[first:stop] = stage
    stages[hung] = Stage.HUNG
    rhythm = find_rhythm(
        series, util, cover if working.all() else cover * working, limits.idle_s, stages
    )
    at_level = working & (util > max(_BUSY * rhythm.level_pct if rhythm else 0.0, NOISE_PCT))
    weights = cover * at_level

    def counter(name: str) -> float | None:
        if (values := series[name]) is None:
            return None
        known_s = weights.sum(where=~np.isnan(values))
        return mean(values, weights) if known_s >= _LEAST_COUNTED * weights.sum() else None

    busy = Busy(
        seconds=float(weights.sum()),
        util_pct=mean(util, weights) or 0.0,
        clock_mhz=quantile(series["sm_clock_mhz"], 0.5, at_level),
        power_w=quantile(series["power_w"], 0.5, at_level),
        sm_active_pct=counter("sm_active_pct"),
        sm_occupancy_pct=counter("sm_occupancy_pct"),
        tensor_active_pct=counter("tensor_active_pct"),
        dram_active_pct=counter("dram_active_pct"),
    )
    known_s, working_s = float(cover.sum()), float(np.einsum("i,i", util, cover * working)) / 100
    startup_s, tail_s = phases.startup.seconds, phases.tail.seconds
    stalled_s = max(known_s - startup_s - tail_s - working_s, 0.0)
    profile = Profile(
        _with_hours(gpu, working=working_s, startup=startup_s, stalled=stalled_s, idle_tail=tail_s),
        columns=series.names,
        known_s=known_s,
        phases=phases,
        work=series.span(phases.work[0].start, phases.work[-1].stop) if phases.work else None,
        rhythm=rhythm,
        busy=busy if busy.seconds else None,
        slowdowns=find_slowdowns(series, at_level, limits) if busy.seconds else {},
        memory=find_memory(series, phases.work, at_work, limits),
    )
    return profile, stages


def settle_suspicions(gpus: Sequence[Profile]) -> list[Profile]:
    """Count a GPU's suspected spinning as waiting if another GPU shows whom it waited for."""
    by_dips = sorted(range(len(gpus)), key=lambda place: -_dipped_s(gpus[place]))[:_MOST_LEADERS]
    idle = [gpu for gpu in gpus if gpu.phases and gpu.phases.unused]
    settled = []
    for gpu in gpus:
        suspicion, other = gpu.if_waiting or (None, gpu)
        if suspicion and suspicion.never_worked:
            settled.append(other if any(holds_as_much(rank, gpu) for rank in idle) else gpu)
            continue
        spans = gpu.hangs.spans if gpu.hangs else ()
        times = suspicion.times if suspicion else np.array([sum(span) / 2 for span in spans])
        leader = next((place for place in by_dips if _spins_during(gpu, times, gpus[place])), None)
        settled.append(gpu if leader is None else replace(other, waits_for=leader))
    return settled


def holds_as_much(idle: Profile, spinning: Profile) -> bool:
    """Say whether an idle GPU is a rank of the same program, by the memory that it holds."""
    held, other = idle.figures.memory_used_max_mib or 0, spinning.figures.memory_used_max_mib or 0
    return held >= _LEAST_RANK_MIB and other / 2 <= held <= 2 * other


def _dipped_s(gpu: Profile) -> float:
    rhythm = gpu.rhythm
    return sum(d.seconds for d in (rhythm.periodic, rhythm.pauses, rhythm.brief)) if rhythm else 0


def _spins_during(gpu: Profile, times: Floats, leader: Profile) -> bool:
    """Say whether most of these times fall in several of the dips of a GPU that dips far more."""
    if leader.rhythm is None or _dipped_s(leader) <= 2 * _dipped_s(gpu):
        return False
    starts, ends = leader.rhythm.dip_times
    times = times[times <= ends[-1]]
    dip = np.searchsorted(ends, times)
    inside = starts[dip] <= times
    return len(set(dip[inside].tolist())) >= FEWEST_DIPS and inside.mean() >= _COINCIDING


def as_start_up(profile: Profile, attempts: Sequence[Span]) -> Profile:
    """Count an unused GPU's time, which fell in these attempts, as start-up."""
    if profile.phases is None or not attempts:
        return profile
    longest_s = min(max(span.seconds for span in attempts), profile.known_s)
    phases = Phases(startup=Idle(tuple(attempts), profile.known_s, longest_s))
    figures = _with_hours(profile.figures, startup=profile.known_s)
    return replace(profile, figures=figures, phases=phases)


def _with_figures(gpu: GpuSummary, series: Series, activity: Floats | None) -> GpuSummary:
    """Fill in a GPU's means, peaks and energy."""
    counter_ignored = drop_false_energy(series, gpu.name)
    cover, memory, readings = series.cover, series["memory_used_mib"], series["power_w"]
    # Power and energy come from the driver's counter, and from the readings in rows without it.
    power = either(series.per_second("energy_j"), readings)
    estimate = readings * cover if readings is not None and series.timed else None
    joules = total(either(series["energy_j"], estimate))
    last = series.end > series.end[-1] - _LAST_S
    return replace(
        gpu,
        samples=series.count,
        observed_s=float(cover.sum()) if series.timed else None,
        util_mean_pct=mean(series["util_pct"], cover),
        util_max_pct=highest(series["util_pct"]),
        sm_active_mean_pct=mean(series["sm_active_pct"], cover),
        sm_occupancy_mean_pct=mean(series["sm_occupancy_pct"], cover),
        tensor_active_mean_pct=mean(series["tensor_active_pct"], cover),
        memory_used_max_mib=highest(memory),
        memory_total_mib=highest(series["memory_total_mib"]) or gpu.memory_total_mib,
        power_mean_w=mean(power, cover),
        power_limit_w=highest(series["power_limit_w"]),
        energy_wh=None if joules is None else joules / 3600,
        energy_counter_ignored=counter_ignored,
        temperature_max_c=highest(series["temperature_c"]),
        last_util_pct=mean(activity, last * cover),
        last_memory_mib=None if memory is None else highest(memory[last]),
        extra={key: series.aggregate(column) for key, column in EXTRA_GPU_FIGURES.items()},
        trace=Trace.of(series, activity),
        power_trace=Trace.of(series, power),
    )


def _with_hours(gpu: GpuSummary, **seconds: float) -> GpuSummary:
    """Set the parts of a GPU's time. The rest of the time that it was held is unobserved."""
    if gpu.held_s is None:
        return gpu
    seconds["unobserved"] = max(gpu.held_s - sum(seconds.values()), 0.0)
    return replace(gpu, gpu_hours=GpuHours(**{part: s / 3600 for part, s in seconds.items()}))
