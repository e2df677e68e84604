"""Describes a job, its attempts, nodes and GPUs. It is light to import. Unknown is None."""

import os
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

# How a caller names a job, and a directory. `pymon.api` describes the forms.
JobArgument: TypeAlias = "int | str | os.PathLike[str] | Job | None"
Folder = str | os.PathLike[str]

# Slurm's backfill scheduler writes this limit into a job that has none.
_STANDS_FOR_NO_LIMIT_S = 365 * 86400


@dataclass(frozen=True, kw_only=True)
class PastAttempt:
    """A recorded attempt after which the job was requeued."""

    attempt: int
    nodes: tuple[str, ...] = ()
    gpus: int | None = None
    state: str | None = None  # From sacct: PREEMPTED, REQUEUED, NODE_FAIL…
    submit_time: datetime | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None

    @property
    def elapsed_s(self) -> float | None:
        if self.start_time is None or self.end_time is None:
            return None
        return max((self.end_time - self.start_time).total_seconds(), 0.0)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job's identity, request and outcome. After a requeue, those of its latest attempt."""

    id: str  # As Slurm shows it: 123, 123_4, 123+1
    raw_id: str | None = None
    cluster: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    nodes: tuple[str, ...] = ()
    array_job_id: int | None = None
    array_task_id: int | None = None
    het_job_id: int | None = None
    het_offset: int | None = None
    attempts: int = 1  # Up to the latest that was recorded
    # The latest is among them if the job has been requeued since.
    past_attempts: tuple[PastAttempt, ...] = ()

    time_limit_s: int | None = None
    cpus: int | None = None
    ram_mib: int | None = None
    gpus: int | None = None
    tasks: int | None = None
    cpus_per_task: int | None = None
    # What the request was counted by: "job", "node", "socket", "task", "cpu" or "gpu"
    gpus_per: str | None = None
    cpus_per: str | None = None
    ram_per: str | None = None
    gpu_type: str | None = None
    # The most that a job can have of the first node
    node_cpus: int | None = None
    node_ram_mib: int | None = None

    state: str | None = None  # Slurm's word: RUNNING, COMPLETED, CANCELLED, OUT_OF_MEMORY…
    exit_code: int | None = None
    exit_signal: int | None = None
    submit_time: datetime | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    elapsed_s: float | None = None

    in_job: str | None = None  # For one command of a Slurm job, that job's id

    def __post_init__(self) -> None:
        if self.time_limit_s == _STANDS_FOR_NO_LIMIT_S:
            object.__setattr__(self, "time_limit_s", None)

    @property
    def is_command(self) -> bool:
        """Whether this is one `pymon run`, and not a whole Slurm job."""
        return "run-" in self.id

    @property
    def was_requeued(self) -> bool:
        return self.attempts > 1 or bool(self.past_attempts)

    @property
    def run_time_s(self) -> float | None:
        """Add up the attempts' lengths, without the waits between them."""
        past = [attempt.elapsed_s for attempt in self.past_attempts]
        if not past or None in past:
            return None if past else self.elapsed_s
        return sum(seconds or 0.0 for seconds in (*past, self.elapsed_s))


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU or MIG slice that a sampler recorded."""

    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    memory_total_mib: int | None = None
    gpm: bool | None = None
    shared: bool | None = None
    used: bool | None = None  # Outside Slurm: whether the command's processes used it
    mig_parent_uuid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Node:
    """A node as one sampler saw it. A restart, takeover or requeue adds another."""

    node: str  # Empty for a log that does not say
    attempt: int = 0
    began_time: datetime | None = None  # When monitoring was asked for on this node
    start_time: datetime | None = None  # When this sampler started
    end_time: datetime | None = None  # When the attempt ended on this node
    pid: int | None = None
    interval_s: float | None = None
    launch: str | None = None
    pymon_version: str | None = None
    driver_version: str | None = None
    cpus: int | None = None
    ram_limit_mib: int | None = None
    monitor_ram_mib: int | None = None  # pymon's own, where it counts against the job's limit
    host_source: str | None = None
    gpus_allocated: int | None = None
    attribution: str | None = None
    attribution_certain: bool | None = None
    gpus: tuple[Gpu, ...] = ()
