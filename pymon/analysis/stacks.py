"""Reads what shows a program's doings: its stacks and thread states, GPU by GPU, and its marks."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pymon.arrays import Floats, numbers
from pymon.classifiers import frames
from pymon.classifiers.frames import Frame, StackMeaning
from pymon.classifiers.waiting import NOISE_PCT
from pymon.run import Run

_DEEPEST = 1000  # A damaged table could make a frame its own caller.
# A process is taken to have lived from this long before its first sample until this long after
# its last.
_LIFE_MARGIN_S = 1.0
# A wait is for a new worker's first batch if the program did nothing else from this long after the
# worker's start, and went unwatched for no longer than the second.
_SETTLING_S, _LONGEST_UNWATCHED_S = 0.5, 6.0
_NUMBER = re.compile(r"[\s=:#_-]*(?<![A-Za-z0-9])[0-9][0-9.,/]*(?![A-Za-z0-9])")


class StackDecoder:
    """Rebuilds stacks from one node's `frames`."""

    def __init__(self) -> None:
        self._frames: dict[int, tuple[int | None, Frame]] = {}
        self.modified_us: dict[str, int | None] = {}  # By file. None if it had several versions.

    def add_frames(self, rows: pa.Table) -> None:
        names = ("frame_id", "caller_id", "file", "function", "line", "calls", "file_modified_us")
        for frame_id, caller_id, file, function, line, calls, modified in _cells(rows, names):
            if self.modified_us.setdefault(file, modified) != modified:
                self.modified_us[file] = None
            frame = Frame(file or "?", function or "?", line or 0, calls or "")
            self._frames[frame_id] = (caller_id, frame)

    def stack(self, frame_id: int | None) -> tuple[Frame, ...]:
        """List a stack's frames, outermost first. It is empty if the id is not known."""
        found: list[Frame] = []
        while frame_id is not None and frame_id in self._frames and len(found) < _DEEPEST:
            frame_id, frame = self._frames[frame_id]
            found.append(frame)
        return tuple(reversed(found))


class Process(NamedTuple):
    node: str | None
    pid: int | None
    rank: int | None


class Spot(NamedTuple):
    """A stack at which a process was seen."""

    process: Process
    thread: str | None
    state: str | None  # The commonest at this stack, since one reading may be a moment late
    stack: tuple[Frame, ...]
    reading: StackMeaning
    modified_us: int | None = None  # The mtime of the file of the reading's frame


class Sample(NamedTuple):
    time: float
    process: Process
    gpus: frozenset[int]
    util_pct: int | None
    spot: Spot


class ThreadState(NamedTuple):
    """A row of `threads`."""

    time: float
    process: Process
    gpus: frozenset[int]
    name: str | None
    state: str | None
    running_pct: float | None
    cpu_wait_pct: float | None
    cpus: int | None
    workers: int | None
    workers_cpus: int | None
    workers_running: int | None
    workers_io: int | None


_Row = TypeVar("_Row", Sample, ThreadState)


class GpuSamples(NamedTuple):
    """The samples that concern one GPU, each in time order."""

    gpu_index: int | None
    stacks: list[Sample]
    workers: list[Sample]
    threads: list[ThreadState]

    def line_changes(self) -> Floats:
        """Give the times at which this GPU's own processes had left the line last seen."""
        lines: dict[Process, Frame] = {}
        times = []
        for time, process, gpus, _, spot in self.stacks:
            # A loop that polls for a result sleeps, and goes from line to line without progress.
            if self.gpu_index in gpus and not spot.thread and spot.reading.activity != "sleeping":
                if lines.setdefault(process, spot.reading.frame) != spot.reading.frame:
                    times.append(time)
                lines[process] = spot.reading.frame
        return np.array(times, float)


class _FirstBatches:
    """Follows one process's samples, to tell which waits are for workers that have just started."""

    def __init__(self) -> None:
        self._seen_at = self._busy_at = self._watched_since = -math.inf

    def is_awaited(self, time: float, util_pct: int | None, workers_age_s: float | None) -> bool:
        if time - self._seen_at > _LONGEST_UNWATCHED_S:
            self._watched_since = time - _LONGEST_UNWATCHED_S
        self._seen_at = time
        if workers_age_s is None or (util_pct or 0) > NOISE_PCT:
            self._busy_at = time
        if workers_age_s is None:
            return False
        return max(self._busy_at, self._watched_since) <= time - workers_age_s + _SETTLING_S


class NodeSamples:
    def __init__(
        self,
        node: str | None,
        stacks: pa.Table | None,
        frame_rows: pa.Table | None,
        threads: pa.Table | None,
    ) -> None:
        self._node = node
        self._gpu_sets: dict[str | None, frozenset[int]] = {}
        self._stacks: list[Sample] = []
        self._workers: list[tuple[int, Sample]] = []
        if stacks is not None:
            self._read_stacks(stacks, frame_rows)
        self._threads = [] if threads is None else self._read_threads(threads)

    @property
    def drive_gpus(self) -> bool:
        return any(self._gpu_sets.values())

    def of_gpu(self, index: int | None, borrow: bool) -> GpuSamples:
        """Pick the samples of the processes that drove this GPU, also from before they did.

        If `borrow`, other programs stand in while no such process lived, unless they had a GPU
        at work.
        """
        # Stacks are read only now and then, so thread states help to tell who drove it, and when.
        drivers = {row.process for row in self._stacks if index in row.gpus}
        drivers |= {row.process for row in self._threads if index in row.gpus}
        stacks = _of_drivers(self._stacks, drivers, index)
        threads = _of_drivers(self._threads, drivers, index)
        if borrow:
            lives = _lives([*stacks, *threads])
            stacks = _with_stand_ins(stacks, self._stacks, lives)
            threads = _with_stand_ins(threads, self._threads, lives)
        pids = {sample.process.pid for sample in stacks}
        workers = [sample for served, sample in self._workers if served in pids]
        return GpuSamples(index, stacks, workers, threads)

    def _read_stacks(self, rows: pa.Table, frame_rows: pa.Table | None) -> None:
        reader = StackDecoder()
        if frame_rows is not None:
            reader.add_frames(frame_rows)
        states: dict[int, Counter[str | None]] = defaultdict(Counter)
        for frame_id, state in _cells(rows, ("frame_id", "state")):
            states[frame_id][state] += 1
        spots: dict[tuple[object, ...], Spot] = {}
        names = ("pid", "rank", "thread", "frame_id", "file", "function", "line")
        others = _cells(rows, ("gpus", "util_pct", "worker_of", "workers_age_s"))
        first_batches: dict[Process, _FirstBatches] = defaultdict(_FirstBatches)
        for time, key, (gpus, util, served, workers_age_s) in zip(
            _times(rows), _cells(rows, names), others, strict=False
        ):
            if key not in spots:
                pid, rank, thread, frame_id, file, function, line = key
                stack = reader.stack(frame_id) or (Frame(file or "?", function or "?", line or 0),)
                [(state, _)] = states[frame_id].most_common(1)
                reading = frames.read_stack(stack, state)
                process = Process(self._node, pid, rank)
                modified_us = reader.modified_us.get(reading.frame.file)
                spots[key] = Spot(process, thread, state, stack, reading, modified_us)
            spot = spots[key]
            if first_batches[spot.process].is_awaited(time, util, workers_age_s):
                spot = spot._replace(reading=spot.reading._replace(detail=frames.EPOCH_START))
            sample = Sample(time, spot.process, self._gpu_set(gpus), util, spot)
            if served is not None:
                self._workers.append((served, sample))
            elif spot.reading.detail != frames.LAUNCHER:
                self._stacks.append(sample)

    def _read_threads(self, rows: pa.Table) -> list[ThreadState]:
        processes = _cells(rows, ("pid", "rank", "gpus"))
        figures = _cells(rows, ThreadState._fields[3:])
        return [
            ThreadState(time, Process(self._node, pid, rank), self._gpu_set(gpus), *cells)
            for time, (pid, rank, gpus), cells in zip(
                _times(rows), processes, figures, strict=False
            )
        ]

    def _gpu_set(self, text: str | None) -> frozenset[int]:
        if text not in self._gpu_sets:
            parts = (text or "").split(",")
            self._gpu_sets[text] = frozenset(int(part[:9]) for part in parts if part.isdecimal())
        return self._gpu_sets[text]


class SamplesByNode:
    """Hands out each node's samples as its turn comes. Every table has its nodes in one order."""

    def __init__(self, run: Run) -> None:
        self._scans = [run.scan(table) for table in ("stacks", "frames", "threads")]
        self._ahead: list[dict[str | None, pa.Table]] = [{} for _ in self._scans]

    def take(self, node: str | None) -> NodeSamples | None:
        tables = []
        for scan, ahead in zip(self._scans, self._ahead, strict=True):
            while node not in ahead and (found := next(scan, None)):
                ahead[found[0]] = found[1]
            tables.append(ahead.pop(node, None))
        return None if all(table is None for table in tables) else NodeSamples(node, *tables)


def read_marks(run: Run) -> dict[str, Floats]:
    """Give the times of each label. `checkpoint 1` and `checkpoint 2` are both `checkpoint`."""
    times: dict[str, list[float]] = defaultdict(list)
    for _, rows in run.scan("marks", ["time", "text"]):
        for time, text in zip(_times(rows), rows["text"].to_pylist(), strict=False):
            label = " ".join(_NUMBER.sub(" ", text or "").split()) or text
            if label:
                times[label].append(time)
    return {label: np.sort(found) for label, found in times.items()}


def _of_drivers(rows: Sequence[_Row], drivers: set[Process], index: int | None) -> list[_Row]:
    chosen = [row for row in rows if row.process in drivers and (index in row.gpus or not row.gpus)]
    return sorted(chosen, key=lambda row: row.time)


def _lives(rows: Iterable[Sample | ThreadState]) -> list[tuple[float, float]]:
    """Give the times between which each of these rows' processes lived."""
    times: dict[Process, list[float]] = defaultdict(list)
    for row in rows:
        times[row.process].append(row.time)
    return [(min(own) - _LIFE_MARGIN_S, max(own) + _LIFE_MARGIN_S) for own in times.values()]


def _with_stand_ins(
    own: list[_Row], rows: Sequence[_Row], lives: Sequence[tuple[float, float]]
) -> list[_Row]:
    """Add other programs' rows from the times when none of the GPU's own processes lived."""
    drivers = {row.process for row in own}
    with_gpus = {row.process for row in rows if row.gpus}
    others = [
        row
        for row in rows
        if (row.process not in with_gpus or (row.process not in drivers and _was_idle(row)))
        and not any(first <= row.time <= last for first, last in lives)
    ]
    return sorted(own + others, key=lambda row: row.time)


def _was_idle(row: Sample | ThreadState) -> bool:
    return isinstance(row, Sample) and row.util_pct == 0


def _times(rows: pa.Table) -> list[float]:
    times = numbers(rows["time"])
    return [] if times is None else (times / 1000).tolist()


def _cells(rows: pa.Table, names: Sequence[str]) -> Iterable[tuple[Any, ...]]:
    return zip(*(rows[name].to_pylist() for name in names), strict=True)
