"""The records that the analysis returns. Times are Unix seconds, and what is unknown is None."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from pymon import schema
from pymon.analysis.series import Outline
from pymon.analysis.spans import Span
from pymon.arrays import Floats, known_max, known_mean
from pymon.classifiers.frames import Frame
from pymon.job import Job
from pymon.output.model import Failure, RunProgress

LAST_S = 30.0  # The time that a GPU's `last_util_pct` and `last_memory_mib` describe


@dataclass(frozen=True)
class GpuHours:
    """Where the time went. From first work to last, a GPU is `working` while any kernel runs."""

    working: float = 0.0
    startup: float = 0.0
    stalled: float = 0.0
    idle_tail: float = 0.0
    unused: float = 0.0
    unobserved: float = 0.0

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))

    @property
    def observed(self) -> float:
        return self.working + self.lost

    @property
    def lost(self) -> float:
        return self.startup + self.stalled + self.idle_tail + self.unused

    @classmethod
    def sum(cls, parts: Iterable["GpuHours | None"]) -> "GpuHours | None":
        known = [vars(part).values() for part in parts if part is not None]
        return cls(*map(sum, zip(*known, strict=True))) if known else None


class Option(NamedTuple):
    """A suggested sbatch option. `str()` formats it as it is typed."""

    name: str  # Without its dashes
    value: int  # MiB for memory, minutes for time, and otherwise a count
    gpu_type: str | None = None

    def __str__(self) -> str:
        text = f"{self.gpu_type}:{self.value}" if self.gpu_type else str(self.value)
        if self.name == "gres":
            text = f"gpu:{text}"
        elif self.name in ("mem", "mem-per-cpu", "mem-per-gpu"):
            text = f"{self.value}M" if self.value % 1024 else f"{self.value // 1024}G"
        elif self.name == "time":
            days, minutes = divmod(self.value, 24 * 60)
            text = f"{f'{days}-' if days else ''}{minutes // 60:02}:{minutes % 60:02}:00"
        return f"--{self.name}={text}"


@dataclass(frozen=True, kw_only=True)
class Place:
    """A line of the program, and the idle GPU time that went there."""

    file: str
    line: int
    function: str
    inside: str | None  # The library call, such as "torch.save"
    activity: str  # A key of `pymon.classifiers.frames.ACTIVITIES`
    gpu_hours: float
    share_pct: float  # Of the run's idle GPU time, or of the time that a finding is about
    samples: int
    startup_gpu_hours: float = 0.0  # The part of `gpu_hours` that came before the first work
    file_modified_us: int | None = None  # The mtime of the file that ran

    def __str__(self) -> str:
        """Format as `train.py:212 in save_checkpoint, inside torch.save`."""
        frame = Frame(self.file, self.function, self.line)
        return f"{frame}, inside {self.inside}" if self.inside else str(frame)


@dataclass(frozen=True, eq=False)
class IdleStacks:
    """What the pictures of idle time are drawn from."""

    # The idle GPU-seconds of each stack, whose frames are listed outermost first
    by_stack: Mapping[tuple[Frame, ...], float]
    # The idle GPU-seconds of each activity, between each of the times in `edges` and the next
    edges: Floats
    by_activity: Mapping[str, Floats]


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    title: str  # A sentence without its full stop: "The GPUs stall every 30 minutes"
    severity: str  # "problem" or "note"
    gpus: tuple[int, ...]  # Indices into the summary's `gpus`
    lost_gpu_hours: float | None  # What the advice would save at best
    evidence: str
    advice: str
    where: tuple[Place, ...] = ()  # Costliest first
    where_text: str | None = None  # The same in words, with what the other ranks did
    lost_text: str | None = None  # What a failure's price is made of
    options: tuple[Option, ...] = ()
    spans: tuple[Span, ...] = ()
    site_advice: str | None = None
    link: str | None = None
    doubt: str | None = None  # Why a run with this note cannot be called fine
    recovers: str | None = None  # The part of `GpuHours` that its price comes out of
    threatens: bool = False  # It threatens the run, so it is a problem whatever it costs.

    @property
    def sbatch(self) -> tuple[str, ...]:
        return tuple(map(str, self.options))


@dataclass(frozen=True, kw_only=True)
class GpuSummary:
    job_id: str | None = None
    node: str | None = None
    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    shared: bool | None = None
    mig_parent_uuid: str | None = None
    attempts: tuple[int, ...] = (0,)  # The attempts in which the job held this GPU
    index_reused: bool = False  # Another attempt had another GPU at this node and index

    samples: int = 0
    held_s: float | None = None
    observed_s: float | None = None
    util_mean_pct: float | None = None
    util_max_pct: float | None = None
    sm_active_mean_pct: float | None = None
    sm_occupancy_mean_pct: float | None = None
    tensor_active_mean_pct: float | None = None
    memory_used_max_mib: float | None = None
    memory_total_mib: float | None = None
    power_mean_w: float | None = None
    power_limit_w: float | None = None
    energy_wh: float | None = None
    energy_counter_ignored: bool = False  # It was stuck or wrong in some or all rows.
    temperature_max_c: float | None = None
    last_util_pct: float | None = None  # The mean of its last 30 s
    last_memory_mib: float | None = None  # The peak of its last 30 s
    # The schema's other metrics, by JSON key
    extra: Mapping[str, float | None] = field(
        default_factory=lambda: dict.fromkeys(EXTRA_GPU_FIGURES), hash=False
    )
    gpu_hours: GpuHours | None = None
    trace: Outline | None = field(default=None, compare=False, repr=False)  # Of utilisation
    power_trace: Outline | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class ResourceUse:
    """The job's own CPU, RAM and I/O."""

    cpu_time_s: float | None = None
    cpu_cores_mean: float | None = None
    cpus_requested: int | None = None
    ram_peak_mib: float | None = None
    ram_requested_mib: int | None = None
    read_mean_mib_s: float | None = None
    write_mean_mib_s: float | None = None
    monitor_cpu_s: float | None = None
    extra: Mapping[str, float | None] = field(default_factory=dict, hash=False)  # As for a GPU


def _extra_figures(table: str, record: type) -> dict[str, schema.Column]:
    """Name a figure for each of a table's metrics that has no field in `record`.

    The aggregate goes before the unit: `dram_active_pct` gives `dram_active_mean_pct`.
    """
    figures = {}
    for column in schema.metrics(table):
        unit = "_" + re.sub(r"\W+", "_", column.unit.lower().replace("%", "pct")).strip("_")
        unit = unit if column.name.endswith(unit) else ""
        figures[f"{column.name.removesuffix(unit)}_{column.aggregate}{unit}"] = column
    taken = {known.name for known in fields(record)}
    return {key: column for key, column in figures.items() if column.aggregate and key not in taken}


EXTRA_GPU_FIGURES: dict[str, schema.Column] = _extra_figures("gpu", GpuSummary)
EXTRA_HOST_FIGURES = _extra_figures("host", ResourceUse)


@dataclass(frozen=True, kw_only=True)
class NodeUsage(ResourceUse):
    job_id: str | None = None
    node: str | None = None
    samples: int = 0
    observed_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class HostUsage(ResourceUse):
    """Summed over nodes. For an array, all but the CPU times describe one task."""

    nodes: tuple[NodeUsage, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Time in which the job held a node and nothing was recorded there."""

    job_id: str | None
    node: str | None
    span: Span


@dataclass(frozen=True, kw_only=True)
class Event:
    """All of a node's or GPU's events of one kind; for an Xid, of one number."""

    job_id: str | None
    node: str | None
    gpu_index: int | None
    gpu_uuid: str | None
    kind: str
    code: int | None
    message: str | None
    count: int
    span: Span | None
    # After a block or a skipped GPU: it "answered" again, or stayed "silent", or it and all of the
    # job's other GPUs on the node did: "all_silent".
    outcome: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataQuality:
    interval_s: float | None = None
    samples: int = 0
    skipped_lines: int = 0
    damaged_files: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    unobserved_nodes: tuple[str, ...] = ()
    unobserved_gpus: int = 0
    attribution_certain: bool | None = None
    no_gpus_allocated: bool = False  # Slurm gave the job no GPU on any node.
    events: tuple[Event, ...] = ()
    checks_not_run: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    attempt: int
    nodes: tuple[str, ...]
    span: Span
    elapsed_s: float  # Slurm's figure, else the span's length
    observed_s: float = 0.0
    state: str | None = None  # Slurm's job state
    requeued: bool = False


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    count: int
    last: float | None
    least: float | None
    most: float | None


@dataclass(frozen=True, kw_only=True)
class Redone:
    """Steps of one attempt that an earlier attempt had already logged."""

    attempt: int
    steps: int
    first_step: int
    last_step: int
    span: Span | None  # None where the steps' times are not known


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A loss whose last `count` values, logged over `span`, were all NaN or infinite."""

    name: str
    count: int
    span: Span


@dataclass(frozen=True, kw_only=True)
class LoggedRate:
    """A logged rate, such as samples per second, averaged after its warm-up."""

    per_s: float  # The mean of the ranks that logged it
    ranks: int  # How many logged values of their own
    gpus: int
    power_w: float | None  # Of all the GPUs meanwhile


@dataclass(frozen=True, kw_only=True)
class Training:
    steps: int | None = None  # From the first logged step to the last, each counted once
    steps_redone: int | None = None
    redone: tuple[Redone, ...] = ()
    time_per_step_s: float | None = None
    energy_per_step_j: float | None = None
    metrics: tuple[Metric, ...] = ()
    diverged: Divergence | None = None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One run, or with `tasks`, a whole array, a heterogeneous job or a job's commands."""

    job: Job | None
    path: Path | None
    ended: bool
    span: Span | None
    dated: bool  # If not, times count from the first sample.
    attempts: tuple[Attempt, ...] = ()
    gpus: tuple[GpuSummary, ...]
    other_gpus: tuple[GpuSummary, ...] = ()  # A command could see these, and did not use them.
    gpu_hours: GpuHours | None
    host: HostUsage | None
    energy_wh: float | None
    quality: DataQuality
    verdict: str = "unknown"  # Or "ok", or "problems"
    doubt: str | None = None  # Why it is unknown
    first_look: str | None = None  # What the work looks like, if it is too short to judge
    findings: tuple[Finding, ...] = ()
    idle_in: tuple[Place, ...] = ()  # Costliest first
    idle_stacks: IdleStacks | None = field(default=None, compare=False, repr=False)
    training: Training | None = None
    failure: Failure | None = None
    progress: RunProgress | None = None
    output_was_read: bool = False
    requeues: bool = False  # It is meant to go on in another attempt or job.
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # From `log_params`
    rates: Mapping[str, LoggedRate] = field(default_factory=dict, hash=False)  # By metric
    tasks: tuple["Summary", ...] = ()

    @property
    def label(self) -> str:
        return self.job.id if self.job else self.path.name if self.path else "stdin"

    @property
    def paths(self) -> list[Path]:
        """List the directories or the log that this was made from."""
        return [part.path for part in self.tasks or (self,) if part.path]

    @property
    def run_time_s(self) -> float | None:
        """Give the time for which the job ran, without its waits in the queue."""
        if self.tasks and not self.is_array and self.job and self.job.was_requeued:
            return known_max(task.run_time_s for task in self.tasks)
        if self.attempts:
            return sum(attempt.elapsed_s for attempt in self.attempts)
        return (self.job and self.job.elapsed_s) or (self.span and self.span.seconds) or None

    def mean_of_gpus(self, figure: str) -> float | None:
        """Average a field of the GPUs' summaries, by the time for which each was observed."""
        return known_mean((getattr(gpu, figure), gpu.observed_s) for gpu in self.gpus)

    def gpus_in(self, attempt: int) -> list[GpuSummary]:
        return [gpu for gpu in self.gpus if attempt in gpu.attempts]

    @property
    def gpus_at_once(self) -> list[GpuSummary]:
        """List the GPUs of the attempt that had most, or of the latest such attempt."""
        if self.is_commands:
            return list({(gpu.node, gpu.uuid or gpu.index): gpu for gpu in self.gpus}.values())
        if self.tasks:
            return [gpu for task in self.tasks for gpu in task.gpus_at_once]
        attempts = sorted({attempt for gpu in self.gpus for attempt in gpu.attempts}, reverse=True)
        return max(map(self.gpus_in, attempts), key=len, default=[])

    @property
    def sbatch(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(line for finding in self.findings for line in finding.sbatch))

    @property
    def has_only_output(self) -> bool:
        """Say whether nothing was recorded, and the job's output was read in its place."""
        nodes = self.host.nodes if self.host else ()
        return self.output_was_read and not self.gpus and not any(node.samples for node in nodes)

    @property
    def has_dates(self) -> bool:
        """Say whether the times are real dates. A log with only times of day falls in 1970."""
        return self.dated and self.span is not None and 5e8 < self.span.start < 2**33

    @property
    def is_commands(self) -> bool:
        """Say whether this combines the `pymon run`s of a job."""
        return not self.is_array and any(task.job and task.job.is_command for task in self.tasks)

    @property
    def is_array(self) -> bool:
        return bool(self.tasks) and self.job is not None and self.job.array_job_id is not None
