"""Reads a recording's small files. A value of the wrong type counts as unknown."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pymon.job import Gpu, Job, Node, PastAttempt
from pymon.recording import layout
from pymon.recording.files import read_json
from pymon.recording.layout import Stream, list_streams
from pymon.slurm.queries import real_signal
from pymon.text.words import natural_order


@dataclasses.dataclass(frozen=True)
class Description:
    """What a recording's own files say of its job, before Slurm is asked."""

    path: Path
    job: Job
    nodes: tuple[Node, ...]
    latest_attempt: PastAttempt  # For the job's history, if Slurm has requeued it since
    last_start_ms: int | None  # When the latest attempt was first seen running
    all_marked: bool  # Every node that the latest attempt sampled has its end marker
    marked_end: datetime | None
    unfinished: dict[tuple[str, int], str]  # The spool of each node and attempt without a marker
    outcome_known: bool
    has_streams: bool
    damaged_files: tuple[str, ...]
    slurm_name: str | None = None  # `pymon run --name` gives the job another.

    @property
    def lacks_nodes(self) -> bool:
        return not {node.node for node in self.nodes}.issuperset(self.job.nodes)

    @property
    def moved_aside(self) -> bool:
        parsed = layout.parse_id(self.path.name)
        return bool(parsed and parsed.moved_aside)

    @property
    def is_run(self) -> bool:
        parsed = layout.parse_id(self.job.id)
        return bool(parsed and parsed.is_run)

    @property
    def slurm_id(self) -> str | None:
        """The raw id of the Slurm job that this is, or that this `pymon run` ran in."""
        parsed = layout.parse_id(self.job.id if self.is_run else self.job.raw_id or "")
        return parsed.slurm_id if parsed and len(parsed.slurm_id or "") <= 10 else None


def to_time(milliseconds: object) -> datetime | None:
    if type(milliseconds) in (int, float) and isinstance(milliseconds, int | float):
        return datetime.fromtimestamp(milliseconds / 1000, UTC) if 0 < milliseconds < 1e14 else None
    return None


def to_ms(time: datetime | None) -> int | None:
    return round(time.timestamp() * 1000) if time else None


def describe(directory: Path, as_command: bool = False) -> Description:
    """With `as_command`, a job's recording that a `pymon run` made is described as that run."""
    damaged = []

    def read(path: Path) -> dict[str, Any]:
        if (content := read_json(path)) is None:
            damaged.append(str(path.relative_to(directory)))
        return content or {}

    jobs = {attempt: read(path) for attempt, path in layout.job_files(directory).items()}
    if as_command:
        jobs = {attempt: job.get("command", job) for attempt, job in jobs.items()}
    markers = {
        key: read(path) for key, path in layout.numbered_files(directory / layout.ENDED).items()
    }
    described = layout.described_streams(directory)
    streams = described or [stream for stream in list_streams(directory) if not stream.is_shared]
    streams.sort(key=lambda stream: (natural_order(stream.node), stream.attempt, stream.start_ms))
    contents = {stream: read(stream.node_file) if described else {} for stream in streams}
    nodes = tuple(node_of(stream, content, markers) for stream, content in contents.items())
    unfinished = {
        key: content["spool"]
        for stream, content in contents.items()
        if isinstance(content.get("spool"), str)
        if (key := (stream.node, stream.attempt)) not in markers
    }

    attempt = max([0, *jobs, *(stream.attempt for stream in streams), *(key[1] for key in markers)])
    last_markers = {node: marker for (node, number), marker in markers.items() if number == attempt}
    last_streams = [stream for stream in streams if stream.attempt == attempt]
    all_marked = bool(last_markers) and all(stream.node in last_markers for stream in last_streams)
    ends = [end for marker in last_markers.values() if (end := to_time(marker.get("end_ms")))]
    job = _job(directory, jobs, attempt, [node for node in nodes if node.attempt == attempt])
    outcome = read_json(layout.outcome_file(directory, attempt)) or {}
    # A command's outcome is not that of the job that it recorded, and needs all of its nodes.
    is_unfinished = not all_marked and any(node.launch == "run-job" for node in nodes)
    if not outcome and not is_unfinished and "command" not in jobs.get(attempt, {}):
        outcome = _commands_outcome(list(last_markers.values()), max(ends, default=None))
    recorded = {
        number: _attempt(number, jobs.get(number, {}), nodes)
        for number in sorted({attempt, *jobs, *(node.attempt for node in nodes)})
    }
    job = dataclasses.replace(job, past_attempts=_past_attempts(recorded, outcome))
    if outcome_known := isinstance(outcome.get("state"), str):
        job = dataclasses.replace(job, **fields_of(Job, outcome))
        job = dataclasses.replace(job, exit_signal=real_signal(job.exit_signal))
    outcome_known |= (directory / layout.IMPORTED).exists()
    starts = [stream.start_ms for stream in last_streams] or [to_ms(end) or 0 for end in ends]
    return Description(
        path=directory,
        job=job,
        nodes=nodes,
        latest_attempt=recorded[attempt],
        last_start_ms=min(starts, default=None) or to_ms(job.start_time),
        all_marked=all_marked,
        marked_end=max(ends, default=None),
        unfinished=unfinished,
        outcome_known=outcome_known,
        has_streams=bool(streams),
        damaged_files=tuple(damaged),
        slurm_name=jobs.get(attempt, {}).get("slurm_name", job.name),
    )


def _commands_outcome(markers: list[dict[str, Any]], end: datetime | None) -> dict[str, Any]:
    """Take the outcome from the nodes that ran the command. If it failed on any, it failed."""
    told = [marker for marker in markers if "state" in marker]
    worst = max(
        told,
        key=lambda marker: (marker["state"] == "FAILED", marker["state"] != "COMPLETED"),
        default={},
    )
    return worst and worst | {"end_ms": to_ms(end)}


def _job(directory: Path, jobs: dict[int, dict[str, Any]], attempt: int, nodes: list[Node]) -> Job:
    parsed = layout.parse_id(directory.name)
    raw_id = (parsed and parsed.moved_aside and parsed.slurm_id) or directory.name
    values: dict[str, Any] = {"id": raw_id, "raw_id": raw_id if raw_id.isdecimal() else None}
    if parsed:
        values["cluster"] = directory.parent.name
    for content in jobs.values():
        values |= fields_of(Job, content)
    if (own := layout.parse_id(values["id"])) and own.is_run:
        values.setdefault("in_job", own.slurm_id)
    # An earlier attempt tells the request, but not where or when this one ran.
    last = _attempt(attempt, jobs.get(attempt, {}), nodes)
    values |= {
        "nodes": last.nodes,
        "attempts": attempt + 1,
        "submit_time": last.submit_time,
        "start_time": last.start_time,
    }
    return Job(**values)


def _attempt(number: int, job_file: dict[str, Any], nodes: Sequence[Node]) -> PastAttempt:
    """Describe an attempt from its job file, and from its samplers where that is silent."""
    samplers = [node for node in nodes if node.attempt == number]
    names = job_file.get("nodes")
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        names = dict.fromkeys(node.node for node in samplers)
    seen = [time for node in samplers if (time := node.began_time or node.start_time)]
    return PastAttempt(
        attempt=number,
        nodes=tuple(names),
        gpus=fields_of(PastAttempt, job_file).get("gpus"),
        submit_time=to_time(job_file.get("submit_ms")),
        start_time=to_time(job_file.get("start_ms")) or min(seen, default=None),
        end_time=max((node.end_time for node in samplers if node.end_time), default=None),
    )


def _past_attempts(
    recorded: dict[int, PastAttempt], outcome: dict[str, Any]
) -> tuple[PastAttempt, ...]:
    """List the attempts before the latest, and add what the outcome file kept of Slurm's answer."""
    past = dict(list(recorded.items())[:-1])
    kept = outcome.get("past_attempts")
    for entry in kept if isinstance(kept, list) else ():
        values = fields_of(PastAttempt, entry) if isinstance(entry, dict) else {}
        if (number := values.get("attempt", -1)) in recorded:
            past[number] = dataclasses.replace(recorded[number], **values)
    return tuple(past.values())


def node_of(stream: Stream, content: dict[str, Any], markers: dict[Any, dict[str, Any]]) -> Node:
    """Describe a sampler from its node file, and from the end markers by node and attempt."""
    gpus = content.get("gpus")
    gpus = [gpu for gpu in gpus if isinstance(gpu, dict)] if isinstance(gpus, list) else []
    values: dict[str, Any] = {
        "node": stream.node,
        "start_time": to_time(stream.start_ms),
        **fields_of(Node, content),
        "attempt": stream.attempt,
        "end_time": to_time(markers.get((stream.node, stream.attempt), {}).get("end_ms")),
        "gpus": tuple(Gpu(**fields_of(Gpu, gpu)) for gpu in gpus),
    }
    return Node(**values)


@cache
def _kinds(model: type) -> dict[str, type]:
    return {
        field.name: (get_args(field.type) or (field.type,))[0]
        for field in dataclasses.fields(model)
    }


def fields_of(model: type, content: dict[str, Any]) -> dict[str, Any]:
    """Pick a dataclass's single-valued fields from a file. `x_time` is stored as `x_ms`."""
    values: dict[str, Any] = {}
    for name, kind in _kinds(model).items():
        value = content.get(name)
        if kind is datetime:
            value = to_time(content.get(name.removesuffix("time") + "ms"))
        elif isinstance(value, int | float) and not abs(value) < 2**63:
            value = None
        elif kind is float and type(value) is int:
            value = float(value)
        elif kind is int and type(value) is float:
            value = round(value)
        if type(value) is kind and name != "nodes":
            values[name] = value
    return values


@dataclasses.dataclass(frozen=True)
class Recording:
    """A job's directory, and what its files and Slurm say of it. Its data has not been read."""

    path: Path
    job: Job
    nodes: tuple[Node, ...]
    ended: bool
    moved_aside: bool = False
    notes: tuple[str, ...] = ()
    damaged_files: tuple[str, ...] = ()
    # The ended attempts' nodes, as in file names, from which more rows may yet be delivered
    awaited: frozenset[tuple[str, int]] = frozenset()
    obstacle: str | None = None  # Why its directory cannot be written, if rows wait for that
