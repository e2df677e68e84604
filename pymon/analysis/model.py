"""What the analysis finds. Times are Unix seconds, and whatever is not known is None."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pymon.store.job import Job


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True, kw_only=True)
class GpuSummary:
    job_id: str | None = None
    node: str | None = None
    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    shared: bool | None = None
    mig_parent_uuid: str | None = None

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
    temperature_max_c: float | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The job's own CPU, RAM and I/O."""

    cpu_time_s: float | None = None
    cpu_cores_mean: float | None = None
    cpus_requested: int | None = None
    ram_peak_mib: float | None = None
    ram_requested_mib: int | None = None
    read_mean_mib_s: float | None = None
    write_mean_mib_s: float | None = None
    monitor_cpu_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class NodeUsage(Usage):
    job_id: str | None = None
    node: str | None = None
    samples: int = 0
    observed_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class HostUsage(Usage):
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
    events: tuple[Event, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    attempt: int
    nodes: tuple[str, ...]
    span: Span


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One run, or with `tasks`, a whole array or heterogeneous job."""

    job: Job | None
    path: Path | None
    ended: bool
    span: Span | None
    dated: bool  # If not, times count from the first sample.
    attempts: tuple[Attempt, ...] = ()
    gpus: tuple[GpuSummary, ...]
    gpu_hours_total: float | None
    gpu_hours_unobserved: float | None
    host: HostUsage | None
    energy_wh: float | None
    quality: DataQuality
    tasks: tuple["Summary", ...] = ()

    @property
    def is_array(self) -> bool:
        return bool(self.tasks) and self.job is not None and self.job.array_job_id is not None
