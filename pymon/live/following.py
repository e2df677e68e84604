"""Follows a job from before it starts until it ends, reading only the rows that are new."""

import math
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from pymon import store
from pymon.analysis.host import HOST_COLUMNS
from pymon.analysis.model import Summary
from pymon.analysis.profile import GPU_COLUMNS
from pymon.analysis.rules import Rules
from pymon.analysis.stacks import StackDecoder
from pymon.analysis.summarize import summarize_all
from pymon.arrays import arrow_schema, conform
from pymon.classifiers.frames import StackMeaning, read_stack
from pymon.errors import JobNotReadyError
from pymon.job import Folder, JobArgument
from pymon.live.whereabouts import RankTracker
from pymon.recording import files, layout
from pymon.recording.layout import Stream, list_streams
from pymon.run import Quality, RowSource, Run
from pymon.schema import TABLES
from pymon.store import missing, task_ranges
from pymon.store.description import Recording
from pymon.store.journal import JournalParser
from pymon.store.outputs import stored_output
from pymon.store.overlaps import each_gpu_once
from pymon.store.parquet import read_sealed
from pymon.store.undelivered import overdue_after_s, start_apart
from pymon.text.words import natural_order

Row = dict[str, Any]
Batch = tuple[str, str | None, pa.Table]  # The table's name, the node and the rows

POLL_S = 0.5
_METRICS = ("metrics", "printed")
_HISTORY = 120  # The rows kept for each GPU
# Every query loads Slurm's controller, which the whole cluster shares, so queries back off.
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 30.0
_MARK_EVERY_S = 10.0
_ANALYSE_EVERY_S = 2.0
_ANALYSIS_CPU_SHARE = 0.05  # Of one core, since this usually runs on a login node


def plain_rows(rows: pa.Table) -> list[Row]:
    """Convert rows to dictionaries, with `time` in Unix milliseconds."""
    place = rows.column_names.index("time")
    listed: list[Row] = rows.set_column(place, "time", rows["time"].cast(pa.int64())).to_pylist()
    return listed


def _last_of_each_name(rows: pa.Table) -> pa.Table:
    last = {name: place for place, name in enumerate(rows["name"].to_pylist())}
    return rows.take(sorted(last.values()))


class _StreamTail:
    """Remembers how much of one sampler's output has been read."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._journal = stream, JournalParser(stream)
        self._done = False
        self._rows_read: Counter[str] = Counter()

    def poll(self, ended: bool) -> Iterator[Batch]:
        """Yield new rows. Partial ones wait until the job has ended, as whole ones replace them."""
        if self._done:
            return
        try:
            for table, rows in self._from_journal(ended):
                self._rows_read[table] += len(rows)
                yield table, self._journal.node, rows
        except OSError:
            if not self._stream.journal.exists() and not self._stream.arriving.exists():
                yield from self._from_parquet()

    def _from_journal(self, ended: bool) -> Iterator[tuple[str, pa.Table]]:
        # Opening the file again is what makes NFS show what other hosts have written.
        with self._stream.journal.open("rb") as file:
            yield from self._journal.new_rows(file, TABLES)
        if ended:
            self._done = True
            yield from self._journal.partial_rows()

    def _from_parquet(self) -> Iterator[Batch]:
        """Read the rest from the sealed files, which hold the journal's rows in the same order."""
        self._done = True
        for table in sorted(TABLES, key=lambda name: name != "frames"):  # As from a journal
            if (path := self._stream.parquet(table)).exists():
                sealed = read_sealed(path, table, arrow_schema(table).names)
                if sealed.parts:
                    rows = pa.concat_tables(sealed.parts)[self._rows_read[table] :]
                    yield table, sealed.node or None, rows


class _GrowingSource(RowSource):
    """Serves the rows so far to a `Run`. It keeps only the columns that the analysis reads."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[str | None, list[pa.Table]]] = {name: {} for name in TABLES}

    def add(self, table: str, node: str | None, rows: pa.Table) -> None:
        parts = self._parts[table].setdefault(node, [])
        columns = {"gpu": GPU_COLUMNS, "host": HOST_COLUMNS}.get(table, rows.column_names)
        parts.append(rows.select(columns))
        # Merge parts of similar size, so that there are few and each row is copied few times.
        while len(parts) > 1 and len(parts[-2]) <= len(parts[-1]) < 100_000:
            parts[-2:] = [pa.concat_tables(parts[-2:]).combine_chunks()]

    def scan(self, table: str, columns: Sequence[str]) -> Iterator[tuple[str | None, pa.Table]]:
        for node in sorted(self._parts[table], key=lambda node: natural_order(node or "")):
            yield node, conform(pa.concat_tables(self._parts[table][node]), table, columns)

    def quality(self) -> Quality:
        return Quality()


@dataclass
class LiveNode:
    """Holds a node's latest rows, with a short history for each GPU."""

    gpus: dict[object, deque[Row]] = field(default_factory=dict)
    host: Row = field(default_factory=dict)
    processes: list[Row] = field(default_factory=list)
    whereabouts: RankTracker = field(default_factory=RankTracker)


class LiveJob:
    """Tails one recording, and keeps the latest readings of its latest attempt."""

    def __init__(self, recording: Recording, keeps_rows: bool = True) -> None:
        """Without `keeps_rows` it only passes rows on, so its memory does not grow."""
        self.recording, self._keeps_rows = recording, keeps_rows
        self.metrics: dict[str, float | None] = {}
        self.mark: str | None = None
        self._logs_itself = False
        self._nodes: dict[str | None, LiveNode] = {}
        self._newest_s: dict[str | None, float] = {}
        self._attempt = self._logged_attempt = 0
        self._tails: dict[str, _StreamTail] = {}
        self._source = _GrowingSource()
        self._marked_at = -math.inf
        self._toucher: int | None = None
        self._stacks: dict[str | None, StackDecoder] = defaultdict(StackDecoder)

    def poll(self) -> Iterator[tuple[str, pa.Table]]:
        """Read the rows added since the last call, and yield them with their table's name."""
        if not self.recording.ended and time.monotonic() >= self._marked_at + _MARK_EVERY_S:
            self._marked_at = time.monotonic()
            self._ask_for_prompt_delivery()
        for stream in list_streams(self.recording.path):
            if stream.name not in self._tails:
                self._tails[stream.name] = _StreamTail(stream)
            for table, node, rows in self._tails[stream.name].poll(self.recording.ended):
                if len(rows):
                    self._add(table, node, rows)
                    yield table, rows

    def _ask_for_prompt_delivery(self) -> None:
        """Touch the mark that the couriers look for, in a process that may be left to hang."""
        with suppress(OSError):
            if self._toucher and os.waitpid(self._toucher, os.WNOHANG)[0] == 0:
                return
        self._toucher = None
        if files.is_own(self.recording.path):
            with suppress(OSError):
                self._toucher = start_apart(["touch", str(layout.watch_mark(self.recording.path))])

    def _add(self, table: str, name: str | None, rows: pa.Table) -> None:
        if self._keeps_rows and table != "processes":
            self._source.add(table, name, rows)
        if table == "frames":
            self._stacks[rows["node"][0].as_py()].add_frames(rows)
            return
        count = 1 if not self._keeps_rows else 16 * _HISTORY if table == "gpu" else 200
        latest = plain_rows(_last_of_each_name(rows) if table in _METRICS else rows[-count:])
        last = latest[-1]
        if table in ("gpu", "host") and last["time"] is not None:
            self._newest_s[name] = max(self._newest_s.get(name, 0.0), last["time"] / 1000)
        # Rows arrive a node at a time, so an earlier attempt's can follow a later one's.
        attempt = last["attempt"] or 0
        if table in (*_METRICS, "marks"):
            self._logs_itself |= table == "metrics"
            if attempt >= self._logged_attempt and not (table == "printed" and self._logs_itself):
                self._logged_attempt = attempt
                self._add_logged(latest)
            return
        if attempt < self._attempt:
            return
        if attempt > self._attempt:
            self._attempt, self._nodes = attempt, {}
        node = self._nodes.setdefault(name, LiveNode())
        if not self._keeps_rows:
            return
        if table == "gpu":
            for row in latest:
                key = (row["gpu_index"], row["gpu_uuid"])
                node.gpus.setdefault(key, deque(maxlen=_HISTORY)).append(row)
        elif table == "host":
            node.host = last
        elif table == "processes":
            node.processes = [row for row in latest if row["time"] == last["time"]]
        elif table == "threads":
            for row in latest:
                node.whereabouts.add(row)
        elif table == "stacks":
            for row in {row["pid"]: row for row in latest}.values():
                if reading := self.reading(row):
                    node.whereabouts.add(row, reading)

    def reading(self, row: Row) -> StackMeaning | None:
        """Interpret a row of `stacks`, unless its frames are missing."""
        reader = self._stacks.get(row["node"])
        stack = reader.stack(row["frame_id"]) if reader else ()
        return read_stack(stack, row["state"]) if stack else None

    def has_stacks(self, node: str | None) -> bool:
        return node in self._stacks

    def _add_logged(self, rows: list[Row]) -> None:
        for row in rows:
            self.mark = row.get("text", self.mark)
            if row.get("step") is not None:
                self.metrics["step"] = row["step"]
            if row.get("name"):
                self.metrics[row["name"]] = row["value"]

    def run(self) -> Run:
        """Return the rows so far, with the elapsed time brought up to now."""
        found, job = self.recording, self.recording.job
        if job.state == "RUNNING" and job.start_time:
            job = replace(job, elapsed_s=time.time() - job.start_time.timestamp())
        return Run(
            self._source,
            job=job,
            nodes=found.nodes,
            path=found.path,
            ended=found.ended,
            output=stored_output(found),
        )

    def node(self, name: str | None) -> LiveNode:
        """Give a node's latest rows, without those of GPUs that the command does not use."""
        node = self._nodes.get(name, LiveNode())
        others = (
            Run(self._source, nodes=self.recording.nodes).other_gpus
            if len(self.recording.job.nodes) == 1
            else set()
        )
        own = {key: rows for key, rows in node.gpus.items() if rows[-1]["gpu_uuid"] not in others}
        return replace(node, gpus=own)

    def node_names(self) -> list[str | None]:
        """List the latest attempt's nodes, whether or not they have recorded anything."""
        job = self.recording.job
        if job.past_attempts and job.past_attempts[-1].attempt >= job.attempts - 1:
            return []  # The job was requeued, and has left the nodes that its recording names.
        return [*job.nodes] or list(self._nodes)

    def quiet_s(self, name: str | None, now: float) -> float | None:
        """Return the seconds since a running job's node gave a row, or None if none is overdue."""
        job = self.recording.job
        if self.recording.ended or job.state in ("PENDING", "COMPLETING"):
            return None
        samplers = self.recording.nodes
        # Recording can begin long after the job did, as with `pymon attach` or `record_after=`.
        starts = [s.start_time for s in samplers if s.attempt == job.attempts - 1 and s.start_time]
        beginnings = [at.timestamp() for at in (job.start_time, min(starts, default=None)) if at]
        silent_s = now - (max([self._newest_s.get(name, 0.0), *beginnings]) or now)
        interval_s = max((sampler.interval_s or 0.0 for sampler in samplers), default=0.0)
        return silent_s if silent_s > overdue_after_s(interval_s) else None


class JobFollower:
    """Follows what a JOB argument names: one job, an array's tasks or a job's components."""

    def __init__(
        self, job: JobArgument, cluster: str | None, root: Folder | None, keeps_rows: bool = True
    ) -> None:
        self._keeps_rows = keeps_rows
        self.job, self._cluster, self._root = str(job) if job else None, cluster, root
        self.waiting_for: str | None = None  # Why there is no recording yet
        self.ended = False
        self._jobs: dict[Path, LiveJob] = {}
        self._query_at, self._backoff_s = 0.0, _FIRST_BACKOFF_S
        self._listing: object = None
        self._analyse_at = 0.0
        self._summary: Summary | None = None

    @property
    def jobs(self) -> list[LiveJob]:
        return list(self._jobs.values())

    def poll(self) -> Iterator[tuple[LiveJob, str, pa.Table]]:
        """Yield new rows. Ask Slurm less and less often, but soon when a sampler starts or ends."""
        listing = [
            layout.names_in(path / name)
            for path, job in self._jobs.items()
            for name in (layout.NODES, layout.ENDED)
            if not job.recording.ended
        ]
        if listing != self._listing:
            self._listing, self._backoff_s = listing, _FIRST_BACKOFF_S
            self._query_at = min(self._query_at, time.monotonic() + _FIRST_BACKOFF_S)
        if time.monotonic() >= self._query_at:
            self._query()
            self._query_at = time.monotonic() + self._backoff_s
            self._backoff_s = min(1.3 * self._backoff_s, _LONGEST_BACKOFF_S)
        for job in self.jobs:
            yield from ((job, table, rows) for table, rows in job.poll())

    def catch_up(self) -> None:
        for _ in self.poll():
            pass

    def summary_so_far(self, rules: Rules) -> Summary | None:
        """Analyse the rows so far, or return the last result if that is recent."""
        if self._jobs and (started := time.monotonic()) >= self._analyse_at:
            self._summary = summarize_all(each_gpu_once([job.run() for job in self.jobs]), rules)
            took_s = time.monotonic() - started
            self._analyse_at = started + max(_ANALYSE_EVERY_S, took_s / _ANALYSIS_CPU_SHARE)
        return self._summary

    def _query(self) -> None:
        try:
            recordings = store.find(self.job, cluster=self._cluster, root=self._root)
        except JobNotReadyError as error:
            self.waiting_for = error.status
            return
        self.waiting_for = None
        self.job = self.job or str(recordings[0].path)  # Keep to this job if a newer one starts.
        for recording in recordings:
            new = LiveJob(recording, self._keeps_rows)
            self._jobs.setdefault(recording.path, new).recording = recording
        self.ended = all(found.ended for found in recordings) and not self._has_more_tasks()

    def _has_more_tasks(self) -> bool:
        if tasks := task_ranges.parse(self.job or ""):
            rows = missing.ask(tasks.array).rows
            return any(not row.final and tasks.hold(row.id) for row in rows)
        whole_array = self.job == str(self.jobs[0].recording.job.array_job_id)
        return whole_array and any(not row.final for row in missing.ask(self.job or "").rows)
