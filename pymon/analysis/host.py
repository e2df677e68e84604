"""Summarises the job's CPU, RAM and I/O, for each node and for the whole job."""

from collections.abc import Sequence
from dataclasses import dataclass

from pymon import schema
from pymon.analysis.allocation import NodeAllocation
from pymon.analysis.model import EXTRA_HOST_FIGURES, HostUsage, NodeUsage, ResourceUse
from pymon.analysis.series import AXIS_COLUMNS, Outline, Series, summarised_columns
from pymon.arrays import either, highest, known_max, known_mean, known_sum, mean, quantile
from pymon.job import Job

HOST_COLUMNS = (*AXIS_COLUMNS, "spinning_writes", *summarised_columns("host"))
PEAK_TIME_SHARE = 0.05  # A CPU request need not cover the busiest moments, such as start-up.
# How each of `ResourceUse`'s measurements is combined over time
_AGGREGATES = {
    **dict.fromkeys(("cpu_time_s", "monitor_cpu_s"), schema.SUM),
    **dict.fromkeys(("cpu_cores_mean", "read_mean_mib_s", "write_mean_mib_s"), schema.MEAN),
    "ram_peak_mib": schema.MAX,
}


@dataclass(frozen=True)
class NodeHistory:
    """What is kept of one node's host rows."""

    whole: NodeUsage
    attempts: dict[int, NodeUsage]
    cores_high: float | None  # Exceeded in only `PEAK_TIME_SHARE` of the rows
    cores_peak: float | None
    cores: Outline | None
    reads: Outline | None
    ram_is_complete: bool  # A sum over processes misses CUDA managed memory.
    monitor_ram_mib: float | None  # What `pymon run` itself took of the job's RAM


def node_history(job: Job | None, node: NodeAllocation, series: Series) -> NodeHistory:
    cores = either(series["cpu_cores"], series.per_second("cpu_time_s"))
    # Slurm's figures are for the whole job, so they describe a node only if there is just one.
    alone = job if job is not None and len(job.nodes) == 1 else None
    cpus = (alone and alone.cpus) or known_max(sampler.cpus for sampler in node.samplers)
    ram_mib = (alone and alone.ram_mib) or known_max(s.ram_limit_mib for s in node.samplers)

    def usage(rows: slice) -> NodeUsage:
        cover = series.cover[rows]
        figure = {column.name: series.aggregate(column, rows) for column in schema.TABLES["host"]}
        return NodeUsage(
            job_id=job.id if job else None,
            node=node.name,
            samples=len(cover),
            observed_s=float(cover.sum()),
            cpu_time_s=figure["cpu_time_s"],
            cpu_cores_mean=None if cores is None else mean(cores[rows], cover),
            cpus_requested=cpus,
            ram_peak_mib=known_max([figure["ram_peak_mib"], figure["ram_used_mib"]]),
            ram_requested_mib=ram_mib,
            read_mean_mib_s=figure["read_mib_s"],
            write_mean_mib_s=figure["write_mib_s"],
            monitor_cpu_s=figure["monitor_cpu_s"],
            extra={key: figure[column.name] for key, column in EXTRA_HOST_FIGURES.items()},
        )

    return NodeHistory(
        whole=usage(slice(None)),
        attempts={attempt: usage(rows) for attempt, rows in series.attempts.items()},
        cores_high=quantile(cores, 1 - PEAK_TIME_SHARE),
        cores_peak=highest(cores),
        cores=Outline.of(series, cores),
        reads=Outline.of(series, series["read_mib_s"]),
        ram_is_complete=all(sampler.host_source != "processes" for sampler in node.samplers),
        monitor_ram_mib=known_max(sampler.monitor_ram_mib for sampler in node.samplers),
    )


def host_usage(job: Job | None, nodes: Sequence[NodeHistory]) -> HostUsage | None:
    """Add up the nodes of each attempt, and then combine the attempts."""
    if job is None and not nodes:
        return None
    attempts = []
    for attempt in sorted({attempt for node in nodes for attempt in node.attempts}):
        parts = [node.attempts[attempt] for node in nodes if attempt in node.attempts]
        attempts.append((concurrent_usage(parts), known_max(part.observed_s for part in parts)))
    return sequential_usage(attempts, tuple(node.whole for node in nodes), job)


def concurrent_usage(parts: Sequence[ResourceUse], nodes: tuple[NodeUsage, ...] = ()) -> HostUsage:
    """Add up parts that ran at the same time. Percentages are averaged."""
    sums = {name: known_sum(getattr(part, name) for part in parts) for name in _AGGREGATES}
    for name in ("cpus_requested", "ram_requested_mib"):
        requests = [getattr(part, name) for part in parts]
        sums[name] = None if None in requests else sum(requests)
    extra = {}
    for key, column in EXTRA_HOST_FIGURES.items():
        aggregate = schema.MEAN if column.unit == "%" else schema.SUM
        extra[key] = _combine(aggregate, [(part.extra[key], None) for part in parts])
    return HostUsage(nodes=nodes, extra=extra, **sums)


def sequential_usage(
    parts: Sequence[tuple[HostUsage, float | None]],
    nodes: tuple[NodeUsage, ...],
    job: Job | None = None,
) -> HostUsage:
    """Combine (usage, seconds) of attempts or array tasks, each of which had the whole request."""
    figures = {
        name: _combine(aggregate, [(getattr(part, name), seconds) for part, seconds in parts])
        for name, aggregate in _AGGREGATES.items()
    }
    extra = {
        key: _combine(column.aggregate, [(part.extra[key], seconds) for part, seconds in parts])
        for key, column in EXTRA_HOST_FIGURES.items()
    }
    cpus = (job and job.cpus) or known_max(part.cpus_requested for part, _ in parts)
    ram_mib = (job and job.ram_mib) or known_max(part.ram_requested_mib for part, _ in parts)
    return HostUsage(
        nodes=nodes, extra=extra, cpus_requested=cpus, ram_requested_mib=ram_mib, **figures
    )


def _combine(aggregate: str, weighted: list[tuple[float | None, float | None]]) -> float | None:
    if aggregate == schema.MEAN:
        return known_mean(weighted)
    return (known_max if aggregate == schema.MAX else known_sum)(value for value, _ in weighted)
