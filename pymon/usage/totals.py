"""Gathers the records of the jobs that ended in a period, and adds them up by user, job, etc."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pymon.analysis.rules import Rules
from pymon.arrays import known_sum
from pymon.recording.layout import RecordingId, parse_id
from pymon.run import Progress
from pymon.slurm import queries as slurm
from pymon.store.directories import Directory, find_directories
from pymon.store.overlaps import Coverage, repeated
from pymon.summaries.cache import Cache, bucket_of
from pymon.summaries.untrusted import analyse
from pymon.summaries.workers import Result
from pymon.system import limits
from pymon.usage.records import LOST_PARTS, PARTS, Record, record_of

# A job can end this long after its files last changed, if its nodes died and Slurm noticed late.
_ENDS_LATER_S = 86400
_WORST_JOBS = 10
_JOB_KEYS = ("job", "cluster", "name", "user", "account", "partition", "state", "verdict", "path")

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Says which jobs to count."""

    roots: Sequence[str]
    everyone: bool
    cluster: str | None
    since_s: float
    until_s: float
    shard: tuple[int, int] | None = None  # Its number, from 0, and the number of shards


@dataclass
class Gathered:
    """Holds the jobs' records, and the paths that were skipped, by reason."""

    records: list[Record] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The cluster and raw Slurm id of each job that has a recording, readable or not
    recorded: set[tuple[str, str]] = field(default_factory=set)
    analysed: int = 0
    notes: list[str] = field(default_factory=list)


def gather(scope: Scope, rules: Rules, workers: int, progress: Progress) -> Gathered:
    """Find the jobs in scope, and analyse those that are not cached."""
    found, cache = Gathered(), Cache(rules)
    listed = find_directories(scope.roots, scope.cluster, only_own=not scope.everyone)
    directories = {directory.path: directory for directory in listed}
    waiting = []

    def count(directory: Directory, result: Result) -> None:
        if isinstance(result, str):
            found.skipped[result].append(directory.path)
            return
        record = record_of(result.summary, directory.uid)
        end_s = record["end_s"] or directory.changed_s
        if record["models"] and scope.since_s <= end_s <= scope.until_s:
            about = {"cluster": directory.cluster, "path": directory.path, "end_s": end_s}
            found.records.append(record | about)

    for bucket, path in sorted((bucket_of(path), path) for path in directories):
        directory = directories[path]
        if (parsed := parse_id(directory.name)) and parsed.slurm_id:
            found.recorded.add((directory.cluster.lower(), parsed.slurm_id))
        if directory.name and directory.changed_s < scope.since_s - _ENDS_LATER_S:
            continue
        if scope.shard and zlib.crc32(bucket.encode()) % scope.shard[1] != scope.shard[0]:
            continue
        if directory.problem:
            found.skipped[directory.problem].append(directory.path)
        elif (kept := cache.get(path, directory.fingerprint)) and kept.is_settled:
            count(directory, kept)
        elif directory.files:
            waiting.append(directory)
    with closing(cache):
        for done, (directory, result) in enumerate(analyse(waiting, rules, workers), 1):
            progress(done, len(waiting))
            if not isinstance(result, str):
                found.analysed += 1
                cache.put(directory.path, result)
            count(directory, result)
    if not scope.shard:
        cache.forget(lambda path: path not in directories and not os.path.lexists(path))
    if cache.problem:
        found.notes.append(cache.problem)
    if limited := found.skipped.get("limited"):
        found.notes.append(
            f"Directories not counted for lack of memory, threads or open files: {len(limited):,}. "
            f"Run pymon usage again to retry them. {limits.shortage_advice()}"
        )
    _drop_double_counts(found)
    return found


def _drop_double_counts(found: Gathered) -> None:
    """Drop each `pymon run` whose job has its own recording, and GPUs that commands repeat."""
    jobs = {
        (record["cluster"], os.path.basename(record["path"]))
        for record in found.records
        if not _run_id(record)
    }
    records = [
        record
        for record in found.records
        if not (run := _run_id(record)) or (record["cluster"], run.slurm_id) not in jobs
    ]
    sightings = [
        Coverage(place, (job, gpu[0], gpu[1]), record["start_s"] or 0.0, record["end_s"], gpu[2])
        for place, record in enumerate(records)
        for part in record["models"]
        if (gpu := part["gpu"]) and gpu[1]
        for job in [(record["user"], record["cluster"], record["job"].partition("-")[0])]
    ]
    hidden = defaultdict(set)
    for sighting in repeated(sightings):
        hidden[sighting.recording].add(sighting.thing[-1])
    for place, uuids in hidden.items():
        records[place] = _without_gpus(records[place], uuids)
    found.records = [record for record in records if record["models"]]


def _without_gpus(record: Record, uuids: set[str | None]) -> Record:
    """Leave out those GPUs' hours, and their share of each finding's cost."""
    findings = {}
    for code, cost in record["findings"].items():
        gpus = record["found_on"][code]
        if share := sum(uuid not in uuids for uuid in gpus) / len(gpus) if gpus else 1.0:
            findings[code] = cost and cost * share
    models = [part for part in record["models"] if not part["gpu"] or part["gpu"][1] not in uuids]
    return record | {"models": models, "findings": findings}


def _run_id(record: Record) -> RecordingId | None:
    """Return the record's parsed id if it is from `pymon run`."""
    parsed = parse_id(record["job"])
    return parsed if parsed and parsed.is_run else None


@dataclass(frozen=True)
class Usage:
    """Holds everything that `pymon usage` shows."""

    scope: Scope
    by: str
    total: Row
    rows: list[Row]
    worst_jobs: list[Row]
    unmonitored: Row | None  # `jobs` and `gpu_hours`, if sacct knows them
    gathered: Gathered


def add_up(scope: Scope, gathered: Gathered, by: str) -> Usage:
    """Sum the records for each value of `by`, and rank the rows by lost GPU-hours or by month."""
    records = gathered.records
    jobs = _ranked({key: job[key] for key in _JOB_KEYS} | _figures([job]) for job in records)
    rows = jobs if by == "job" else _ranked(_grouped(records, by))
    if by == "month":
        rows = _every_month(rows)
    missed = _unmonitored(scope, gathered)
    if missed is not None and by in ("user", "account", "partition"):
        hours: dict[str | None, float] = defaultdict(float)
        for use in missed:
            hours[getattr(use, by)] += use.gpu_hours
        listed = {row[by] for row in rows}
        only_missed = sorted(hours.keys() - listed, key=hours.__getitem__, reverse=True)
        rows += [{by: key, **_figures([])} for key in only_missed]
        rows = [{**row, "unmonitored_gpu_hours": hours.get(row[by], 0.0)} for row in rows]
    unmonitored = None
    if missed is not None:
        count = len({use.raw_id for use in missed})
        unmonitored = {"jobs": count, "gpu_hours": sum(use.gpu_hours for use in missed)}
    worst = [job for job in jobs[:_WORST_JOBS] if job["lost_gpu_hours"]]
    return Usage(scope, by, _figures(records), rows, worst, unmonitored, gathered)


def key_of(by: str) -> str:
    return by.replace("-", "_")


def _grouped(records: Sequence[Record], by: str) -> Iterable[Row]:
    groups: dict[str | None, list[Record]] = defaultdict(list)
    for record in records:
        if by == "gpu-model":
            for model in dict.fromkeys(part["model"] for part in record["models"]):
                parts = [part for part in record["models"] if part["model"] == model]
                groups[model].append({**record, "models": parts})
        elif by == "month":
            groups[f"{datetime.fromtimestamp(record['end_s']):%Y-%m}"].append(record)
        else:
            for key in record["findings"] if by == "finding" else [record[by]]:
                groups[key].append(record)
    for key, own in groups.items():
        row = {key_of(by): key, **_figures(own)}
        if by == "finding":  # The other figures are those of the jobs that have it.
            row["lost_gpu_hours"] = known_sum(job["findings"][key] for job in own)
            del row["top_finding"]
        yield row


def _every_month(rows: list[Row]) -> list[Row]:
    """Put months in order, and add those between them that had no jobs."""
    found = {12 * int(row["month"][:4]) + int(row["month"][5:]) - 1: row for row in rows}
    return [
        found.get(number) or {"month": f"{number // 12}-{number % 12 + 1:02}", **_figures([])}
        for number in range(min(found, default=0), max(found, default=-1) + 1)
    ]


def _figures(records: Sequence[Record]) -> Row:
    parts = [part for record in records for part in record["models"]]
    hours = {name: float(sum(part[name] for part in parts)) for name in PARTS}
    costs: dict[str, float] = defaultdict(float)
    for record in records:
        for code, cost in record["findings"].items():
            costs[code] += cost or 0.0
    top = max(costs, key=costs.__getitem__, default=None)
    energy_wh = known_sum(part["energy_wh"] for part in parts)
    total, lost = sum(hours.values()), sum(hours[name] for name in LOST_PARTS)
    return {
        "jobs": len(records),
        "gpu_hours": total,
        "lost_gpu_hours": lost if total > hours["unobserved"] else None,
        **{f"{name}_gpu_hours": value for name, value in hours.items()},
        "energy_kwh": None if energy_wh is None else energy_wh / 1000,
        "top_finding": top if top and costs[top] else None,
    }


def _ranked(rows: Iterable[Row]) -> list[Row]:
    return sorted(
        rows, key=lambda row: (-(row["lost_gpu_hours"] or 0.0), -row["gpu_hours"], str(row))
    )


def _unmonitored(scope: Scope, gathered: Gathered) -> list[slurm.GpuUse] | None:
    """Ask sacct for the GPU jobs that have no recording. Return None if it cannot tell."""
    if scope.shard:
        return None
    uses, failure = slurm.gpu_use(scope.since_s, scope.until_s, scope.everyone, scope.cluster)
    if failure:
        gathered.notes.append(f"sacct could not list the unmonitored jobs: {failure}.")
    if uses is None:
        return None
    if not uses and not all(map(_run_id, gathered.records)):
        gathered.notes.append(
            "sacct lists no GPUs, so unmonitored jobs cannot be counted. That needs "
            "AccountingStorageTRES=gres/gpu."
        )
        return None
    return [use for use in uses if (use.cluster.lower(), use.raw_id) not in gathered.recorded]
