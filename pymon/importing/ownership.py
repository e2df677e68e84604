"""Decides which job wrote a file, by the file's times and by the host and pid in its name."""

import re
import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pymon.arrays import highest, numbers
from pymon.importing.curves import SPLIT, Scalars
from pymon.run import Run
from pymon.store.description import Recording, to_ms
from pymon.store.reading import read_as_it_is
from pymon.text import words
from pymon.traces import Trace

_SLACK_MS = 1000  # Slurm's times, and those of many logs, are whole seconds.
_WRITER_IN_NAME = [
    re.compile(r".*tfevents\.\d+\.(?P<host>[^.]+).*?(?:\.(?P<pid>\d+)\.\d+)?(?:\.v2)?"),
    re.compile(r"(?P<host>[^.]+)[^_]*_(?P<pid>\d+)\.\d+\.pt\.trace\.json(?:\.gz)?"),
    re.compile(r"(?P<host>[^.]+).*\.xplane\.pb"),
]


class AttemptWindow(NamedTuple):
    number: int
    start_ms: int
    end_ms: int
    nodes: tuple[str, ...]

    def node_named(self, host: str | None) -> str | None:
        return next((node for node in self.nodes if node.split(".")[0].lower() == host), None)


@dataclass(eq=False)
class FoundFile:
    """A file that has been read, and the times of what it holds."""

    path: Path
    given: Path  # The argument that led to it
    kind: str
    times_ms: list[int]  # In order
    scalars: Scalars | None = None
    trace: Trace | None = None

    @property
    def is_named(self) -> bool:
        return self.path == self.given

    @cached_property
    def writer(self) -> tuple[str | None, int | None]:
        """Give the host and the pid that the name has, if it has them."""
        for pattern in _WRITER_IN_NAME:
            if parts := pattern.fullmatch(self.path.name):
                pid = parts.groupdict().get("pid")
                return parts["host"].lower(), int(pid) if pid else None
        return None, None

    @property
    def run_directory(self) -> Path:
        directory = self.path.parent
        if directory.parent.match("plugins/profile"):
            directory = directory.parents[2]
        return directory.parent if SPLIT.fullmatch(directory.name) else directory

    def is_concurrent_with(self, other: "FoundFile") -> bool:
        return self.times_ms[0] < other.times_ms[-1] and other.times_ms[0] < self.times_ms[-1]


class Task:
    """A recorded job, or one task of an array, that may have written a file."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.id = recording, recording.job.id

    @cached_property
    def run(self) -> Run:
        return read_as_it_is(self.recording)

    @cached_property
    def attempts(self) -> list[AttemptWindow]:
        job, found = self.recording.job, []
        known = {past.attempt: past for past in job.past_attempts}
        for number in sorted({node.attempt for node in self.recording.nodes}):
            about = known.get(number, job)
            samplers = [node for node in self.recording.nodes if node.attempt == number]
            starts = [about.start_time, *(node.began_time or node.start_time for node in samplers)]
            ends = [about.end_time, *(node.end_time for node in samplers)]
            start_ms = min(filter(None, map(to_ms, starts)), default=0)
            if about is job and not self.recording.ended:
                end_ms = round(time.time() * 1000)
            else:
                end_ms = max(filter(None, map(to_ms, ends)), default=0) or self._last_row_ms(number)
            nodes = about.nodes or tuple(node.node for node in samplers)
            found.append(AttemptWindow(number, start_ms - _SLACK_MS, end_ms + _SLACK_MS, nodes))
        return found

    def attempt_at(self, time_ms: int) -> AttemptWindow | None:
        during = (each for each in self.attempts if each.start_ms <= time_ms <= each.end_ms)
        return next(during, None)

    def attempts_during(self, file: FoundFile) -> list[AttemptWindow]:
        return [each for each in self.attempts if _count_during(file, each)]

    def has_all_of(self, file: FoundFile) -> bool:
        return sum(_count_during(file, each) for each in self.attempts) >= len(file.times_ms)

    def ran_on_host_of(self, file: FoundFile) -> bool:
        return any(each.node_named(file.writer[0]) for each in self.attempts_during(file))

    def node_of(self, file: FoundFile, number: int) -> str:
        """Name the node that wrote a file in that attempt: the first, unless its name says."""
        attempt = next(each for each in self.attempts if each.number == number)
        return attempt.node_named(file.writer[0]) or attempt.nodes[0]

    def evidence(self, file: FoundFile) -> int:
        """Count the parts of a file's name that point to this job."""
        if file.kind == "log":
            ids = "|".join(map(re.escape, filter(None, [self.id, self.recording.job.raw_id])))
            return bool(re.search(rf"(?<!\d)(?<!\d_)(?:{ids})(?!_?\d)", file.path.name))
        pid = file.writer[1]
        return self.ran_on_host_of(file) + (pid is not None and pid in self._pids)

    @cached_property
    def _pids(self) -> set[int]:
        scans = (self.run.scan(table, ["pid"]) for table in ("processes", "threads"))
        return {pid for scan in scans for _, rows in scan for pid in rows[0].unique().to_pylist()}

    def _last_row_ms(self, attempt: int) -> int:
        """Find the end of an attempt whose nodes failed before they could mark it."""
        last = 0.0
        for _, rows in self.run.scan("host", ["time", "attempt"]):
            if (times := numbers(rows["time"])) is not None:
                last = max(last, highest(times[numbers(rows["attempt"]) == attempt]) or 0.0)
        return round(last)


def _count_during(file: FoundFile, attempt: AttemptWindow) -> int:
    times = file.times_ms
    return bisect_left(times, attempt.end_ms + 1) - bisect_left(times, attempt.start_ms)


def assign(
    files: Sequence[FoundFile], chosen: Sequence[Task], others: Sequence[Task]
) -> dict[FoundFile, Task | str]:
    """Give each file to one of the `chosen` tasks, or say why not. `others` are their siblings."""
    owners = {file: _owner(file, files, chosen, others) for file in files}
    for task in chosen:
        own = [file for file in files if owners[file] is task]
        owners |= {file: reason for file in own if (reason := _doubt(file, own, task))}
    return owners


def _owner(
    file: FoundFile, files: Sequence[FoundFile], chosen: Sequence[Task], others: Sequence[Task]
) -> Task | str:
    running = [task for task in (*chosen, *others) if task.attempts_during(file)]
    if len(running) == 1 and running[0] in chosen:
        return running[0]
    scores = {task: (task.evidence(file), task.has_all_of(file)) for task in running}
    best = max(scores.values())
    likeliest = [task for task in running if scores[task] == best]
    if len(chosen) == 1 and scores[chosen[0]][0] == best[0] and file.is_named:
        return chosen[0]
    if not any(task in chosen for task in likeliest):
        return f"Its name and times fit {words.listing([task.id for task in likeliest])} better."
    # Whoever names the directory of one run for one task has said whose it is.
    alike = [each for each in files if (each.given, each.kind) == (file.given, file.kind)]
    is_one_run = all(each.given in (each.run_directory, each.path.parent) for each in alike)
    is_one_run &= len({each.writer for each in alike if each.is_concurrent_with(file)}) <= 1
    if len(likeliest) == 1:
        return likeliest[0]
    if len(chosen) == 1 and is_one_run and file.kind != "log":
        return chosen[0]
    return (
        f"Any of {words.listing([task.id for task in likeliest])} may have written it. "
        "Name the file, or its run's own directory, and one task with --into."
    )


def _doubt(file: FoundFile, own: Sequence[FoundFile], task: Task) -> str | None:
    """Say why a file that was found in a directory seems to be that of another job."""
    if file.is_named:
        return None
    advice = "If it is this job's, name the file itself."
    alike = [other for other in own if other.kind == file.kind and other is not file]
    if file.kind == "log":
        if not task.evidence(file) and (alike or re.match(r"slurm-\d", file.path.name)):
            return f"Its name lacks the job's id. {advice}"
    elif file.writer[0] and not task.ran_on_host_of(file) and any(map(task.ran_on_host_of, alike)):
        return f"It was written on {file.writer[0]}, where the job did not run. {advice}"
    elif file.writer[1] and any(
        task.evidence(other) > task.evidence(file)
        and other.run_directory != file.run_directory
        and other.is_concurrent_with(file)
        for other in alike
    ):
        return f"Its writer, pid {file.writer[1]}, was not seen in the job. {advice}"
    return None
