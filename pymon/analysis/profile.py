"""Reduces one GPU's rows to a `Profile`: its figures, and all that the findings need to know."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pymon.analysis.decline import Decline, find_decline
from pymon.analysis.idle_time import IdleTime, charge_idle_time
from pymon.analysis.labelling import Labeller
from pymon.analysis.model import EXTRA_GPU_FIGURES, LAST_S, GpuHours, GpuSummary
from pymon.analysis.moments import Glimpses, Moments, take_glimpses
from pymon.analysis.processes import LEAST_CONTEXT_MIB, Occupants
from pymon.analysis.sensors import (
    MemoryUse,
    Slowdown,
    drop_false_energy,
    find_memory,
    find_slowdowns,
)
from pymon.analysis.series import AXIS_COLUMNS, Outline, Series, summarised_columns
from pymon.analysis.spans import IDLE_DIPS, Label, Shape, Spans
from pymon.analysis.spinning import SignsOfProgress, Spinning, SpinSigns, find_spinning
from pymon.analysis.stacks import NodeSamples, Process
from pymon.analysis.thresholds import Thresholds
from pymon.arrays import Flags, Floats, either, highest, mean, quantile, total
from pymon.classifiers.waiting import NOISE_PCT

GPU_COLUMNS = (
    *AXIS_COLUMNS,
    *("gpu_index", "gpu_uuid", "throttle_reasons", "util_instant_pct", "memory_util_pct"),
    "util_readings",
    *summarised_columns("gpu"),
)
_BUSY = 0.8  # Of the working level. A row below it holds part of a dip, which skews its readings.
_LEAST_COUNTED = 0.25  # Of the busy time. A counter known for less does not speak for the rest.
# A counter's rows are typical of the run if their utilisation is within this share of the run's,
# or within these points.
_TYPICAL_SHARE, _TYPICAL_POINTS = 0.1, 2.0
_FROM_EXPORTER = ("dram_active_pct", "pcie_tx_mib_s", "pcie_rx_mib_s")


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
    spans: Spans = field(default_factory=Spans)  # Empty if the utilisation or the times are unknown
    level_pct: float = 0.0  # The utilisation at which it works
    burst_pct: float | None = None  # The level of bursts that only the point readings show
    spin_signs: SpinSigns | None = None
    busy: Busy | None = None
    slowdowns: dict[str, Slowdown] = field(default_factory=dict)
    memory: MemoryUse | None = None
    idle: IdleTime | None = None  # Only if its processes were sampled
    decline: Decline | None = None
    occupants: Occupants = field(default_factory=Occupants)
    glimpses: Glimpses | None = None
    # These two are for `together.relate`, which compares the GPUs.
    if_hung: "Profile | None" = None  # The same GPU, if it has spun since its first step
    explained: frozenset[Label] = frozenset()  # Other GPUs explain its loss under these labels.

    def labelled(self, *labels: Label) -> Spans:
        return self.spans.labelled(*labels)

    @cached_property
    def is_unused(self) -> bool:
        return bool(self.labelled(Label.UNUSED))

    @property
    def is_used(self) -> bool:
        return bool(self.spans) and not self.is_unused

    @cached_property
    def work_s(self) -> float:
        """Give the observed time from first work to last, without spinning."""
        return self.labelled(Label.WORK).seconds

    @cached_property
    def processes(self) -> list[Process]:
        """List the processes that were seen to drive it, the one seen most often first."""
        rows = self.idle.threads if self.idle else ()
        seen = Counter(row.process for _, row in rows if self.figures.index in row.gpus)
        return [process for process, _ in seen.most_common()]

    @cached_property
    def hangs(self) -> Spans:
        return self.labelled(Label.SPINNING).of_shape(Shape.ENDLESS)


def profile_gpu(
    gpu: GpuSummary,
    series: Series | None,
    is_log: bool,
    limits: Thresholds,
    samples: NodeSamples | None,
    progress: SignsOfProgress,
    shared_moments: dict[object, Moments],
    under_way: Collection[int] = (),
) -> Profile:
    """Analyse a GPU's rows. `gpu` gives its identity, and for how long it was held.

    The first GPU that works in some attempts adds their moments to `shared_moments`.
    """
    gpu = _with_hours(gpu, Spans(), 0.0)
    if series is None:
        return Profile(gpu)
    # A MIG slice has no utilisation. Its SM activity is the nearest thing.
    activity = either(series["util_pct"], series["sm_active_pct"])
    gpu = _with_figures(gpu, series, activity)
    if activity is None or not series.timed:
        return Profile(gpu, series.names)
    labeller = Labeller(series, activity, limits, is_log, under_way)
    util, cover, known_s = labeller.util, labeller.cover, labeller.known_s
    # An unused GPU beside working ones waits for nothing that the others' programs do.
    own = None
    if samples:
        own = samples.of_gpu(gpu.index, borrow=not (labeller.is_unused and samples.drive_gpus))
    memory = None if labeller.is_unused else find_memory(series, util, labeller.work, limits)

    def profile(spinning: Spinning | None, suspected: Flags | None = None) -> Profile:
        spans, labels, level_pct, burst_pct = labeller.label(spinning)
        decline = glimpses = None
        if labeller.work and suspected is not None:
            not_spinning = cover * ~spinning.rows if spinning else cover
            decline = find_decline(series, util, not_spinning, labeller.work[-1])
            if gpu.attempts not in shared_moments:
                shared_moments[gpu.attempts] = Moments.of(series)
            hung = spinning.endless if spinning else np.zeros(series.count, bool)
            moments = shared_moments[gpu.attempts]
            glimpses = take_glimpses(moments, series, activity, labels, suspected, hung)
        at_level = np.isin(labels, (Label.WORK, Label.BUSY, Label.LIGHT, *IDLE_DIPS))
        at_level &= util > max(_BUSY * (level_pct or 0.0), NOISE_PCT)
        busy = _busy_readings(series, util, cover, at_level)
        return Profile(
            _with_hours(gpu, spans, known_s),
            columns=series.names,
            known_s=known_s,
            spans=spans,
            level_pct=level_pct or 0.0,
            burst_pct=burst_pct,
            spin_signs=spinning and spinning.signs,
            busy=busy,
            slowdowns=find_slowdowns(series, at_level, limits) if busy else {},
            memory=memory,
            decline=decline,
            glimpses=glimpses,
            idle=charge_idle_time(series, util, cover, labels, own) if own else None,
        )

    if labeller.is_unused:
        return profile(None)
    sure, if_hung, suspected = find_spinning(series, labeller.work, limits.hang_s, progress, own)
    # Other nodes' rows decide whether it has hung, and are read after these have been freed.
    return replace(profile(sure, suspected), if_hung=if_hung and profile(if_hung))


def _busy_readings(series: Series, util: Floats, cover: Floats, at_level: Flags) -> Busy | None:
    weights = cover * at_level
    if not (seconds := float(weights.sum())):
        return None

    def counter(name: str) -> float | None:
        if (values := series[name]) is None:
            return None
        known_s = weights.sum(where=~np.isnan(values))
        return mean(values, weights) if known_s >= _LEAST_COUNTED * seconds else None

    return Busy(
        seconds=seconds,
        util_pct=mean(util, weights) or 0.0,
        clock_mhz=quantile(series["sm_clock_mhz"], 0.5, at_level),
        power_w=quantile(series["power_w"], 0.5, at_level),
        sm_active_pct=counter("sm_active_pct"),
        sm_occupancy_pct=counter("sm_occupancy_pct"),
        tensor_active_pct=counter("tensor_active_pct"),
        dram_active_pct=counter("dram_active_pct"),
    )


def distinct_ranks(gpus: Collection[Profile]) -> bool:
    """Check that ranks tell these GPUs' processes apart. Forked ones share their parent's."""
    processes = {gpu.processes[0] if gpu.processes else None for gpu in gpus}
    ranks = {process and process.rank for process in processes}
    return None not in ranks and len(ranks) == len(processes)


def holds_as_much(idle: Profile, spinning: Profile) -> bool:
    """Say whether an idle GPU is a rank of the same program, by the memory that it holds."""
    held, other = idle.figures.memory_used_max_mib or 0, spinning.figures.memory_used_max_mib or 0
    return held >= LEAST_CONTEXT_MIB and other / 2 <= held <= 2 * other


def with_waiting(gpu: Profile, seconds: float, explained: Collection[Label]) -> Profile:
    """Count some seconds as a wait for other ranks. They may include spinning that is known."""
    if Label.SPINNING in explained:
        seconds -= gpu.labelled(Label.SPINNING).of_shape(Shape.LONG).seconds
    if (seconds := min(seconds, gpu.labelled(Label.WORK).busy_s)) <= 0:
        return gpu
    spans = gpu.spans.plus(Label.WAITING, seconds)
    return replace(gpu, figures=_with_hours(gpu.figures, spans, gpu.known_s), spans=spans)


def as_start_up(unused: Profile) -> Profile:
    """Count an unused GPU's time as start-up."""
    spans = unused.spans.relabelled(Label.STARTUP)
    return replace(unused, figures=_with_hours(unused.figures, spans, unused.known_s), spans=spans)


def _with_figures(gpu: GpuSummary, series: Series, activity: Floats | None) -> GpuSummary:
    """Fill in a GPU's means, peaks and energy."""
    counter_ignored = drop_false_energy(series, gpu.name)
    cover, memory, readings = series.cover, series["memory_used_mib"], series["power_w"]
    # Power and energy come from the driver's counter, and from the readings in rows without it.
    power = either(series.per_second("energy_j"), readings)
    estimate = readings * cover if readings is not None and series.timed else None
    joules = total(either(series["energy_j"], estimate))
    last = series.end > series.end[-1] - LAST_S
    util_mean_pct = mean(series["util_pct"], cover)

    def if_typical(name: str) -> float | None:
        """Give a counter's mean, unless it is known only for an untypical part of the run.

        dcgm-exporter fills steady rows only, which could put SM activity above utilisation.
        """
        if (values := series[name]) is not None and util_mean_pct is not None:
            known_pct = mean(series["util_pct"], cover * ~np.isnan(values))
            margin = max(_TYPICAL_SHARE * util_mean_pct, _TYPICAL_POINTS)
            if known_pct is not None and abs(known_pct - util_mean_pct) > margin:
                return None
        return mean(values, cover)

    return replace(
        gpu,
        samples=series.count,
        observed_s=float(cover.sum()) if series.timed else None,
        util_mean_pct=util_mean_pct,
        util_max_pct=highest(series["util_pct"]),
        sm_active_mean_pct=if_typical("sm_active_pct"),
        sm_occupancy_mean_pct=if_typical("sm_occupancy_pct"),
        tensor_active_mean_pct=if_typical("tensor_active_pct"),
        memory_used_max_mib=highest(memory),
        memory_total_mib=highest(series["memory_total_mib"]) or gpu.memory_total_mib,
        power_mean_w=mean(power, cover),
        power_limit_w=highest(series["power_limit_w"]),
        energy_wh=None if joules is None else joules / 3600,
        energy_counter_ignored=counter_ignored,
        temperature_max_c=highest(series["temperature_c"]),
        last_util_pct=mean(activity, last * cover),
        last_memory_mib=None if memory is None else highest(memory[last]),
        extra={
            key: if_typical(column.name)
            if column.name in _FROM_EXPORTER
            else series.aggregate(column)
            for key, column in EXTRA_GPU_FIGURES.items()
        },
        trace=Outline.of(series, activity),
        power_trace=Outline.of(series, power),
    )


def _with_hours(gpu: GpuSummary, spans: Spans, known_s: float) -> GpuSummary:
    """Divide the time for which a GPU was held among its labels. The rest is unobserved."""
    if gpu.held_s is None:
        return gpu
    work = spans.labelled(Label.WORK)
    seconds = {
        "working": work.busy_s - spans.labelled(Label.WAITING).seconds,
        "startup": spans.labelled(Label.STARTUP).seconds,
        "idle_tail": spans.labelled(Label.TAIL).seconds,
        "unused": spans.labelled(Label.UNUSED).seconds,
    }
    seconds["stalled"] = max(known_s - sum(seconds.values()), 0.0) if work else 0.0
    seconds["unobserved"] = max(gpu.held_s - sum(seconds.values()), 0.0)
    return replace(gpu, gpu_hours=GpuHours(**{part: s / 3600 for part, s in seconds.items()}))
