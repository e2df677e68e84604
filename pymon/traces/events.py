"""Holds a trace's events as columns, alike for every profiler, and does set arithmetic on times."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]


class Kind(IntEnum):
    KERNEL = 0
    COPY = 1
    OPERATOR = 2  # This and the rest are on the CPU.
    LOADER = 3
    STEP = 4
    CALL = 5  # Into CUDA, or another runtime


NONE = -1
ROW = np.dtype(
    [
        ("kind", "i1"),
        ("name", "i4"),  # Its number in `Events.names`
        ("lane", "i4"),  # The number of its GPU or thread in `Events.lanes`
        ("start", "f8"),  # Microseconds
        ("length", "f8"),
        ("launch", "i8"),  # Shared by a kernel and the call that launched it, or NONE
        ("operator", "i4"),  # The name of a kernel's operator, if the file gives it, or NONE
    ]
)
Row = tuple[int, int, int, float, float, int, int]
Rows = NDArray[np.void]


@dataclass
class Events:
    profiler: str
    # Looking a key up gives it the next number.
    names: dict[str, int] = field(default_factory=lambda: defaultdict(count().__next__))
    lanes: dict[Hashable, int] = field(default_factory=lambda: defaultdict(count().__next__))
    origin_s: float | None = None  # The Unix time at which `start` is 0
    rank: int | None = None
    world_size: int | None = None
    gpu_name: str | None = None
    has_python_calls: bool = False
    python_threads: list[int] = field(default_factory=list)  # Where launches do not show them
    _batches: list[Rows] = field(default_factory=list)

    def add(self, rows: list[Row]) -> None:
        batch = np.array(rows, ROW)
        # Profilers give an event that they did not see end a negative length.
        is_whole = (batch["length"] >= 0) & (batch["length"] < 1e15) & (abs(batch["start"]) < 9e15)
        self._batches.append(batch[is_whole])

    def take_rows(self) -> Rows:
        """Hand over all rows by their start, with each before those that it encloses."""
        rows = np.concatenate([np.empty(0, ROW), *self._batches])
        self._batches.clear()
        return rows[np.lexsort((-rows["length"], rows["start"]))]


@dataclass(frozen=True)
class Intervals:
    """Stretches of time that are in order and do not touch."""

    starts: Times
    ends: Times

    @classmethod
    def of(cls, rows: Rows) -> "Intervals":
        return cls.merged(rows["start"], rows["start"] + rows["length"])

    @classmethod
    def between(cls, start: float, end: float) -> "Intervals":
        return cls.merged(np.array([start]), np.array([end]))

    @classmethod
    def merged(cls, starts: Times, ends: Times) -> "Intervals":
        order = np.argsort(starts, kind="stable")
        order = order[ends[order] > starts[order]]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > reach[:-1]
        return cls(starts[is_first], reach[np.roll(is_first, -1)])

    @property
    def total(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Intervals") -> "Intervals":
        return self.merged(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Intervals":
        return self.merged(np.append(-np.inf, self.ends), np.append(self.starts, np.inf))

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def shorter_than(self, length: float) -> "Intervals":
        is_short = self.ends - self.starts < length
        return Intervals(self.starts[is_short], self.ends[is_short])

    def within(self, starts: Times, ends: Times) -> Times:
        """Measure how much of these spans lies between each start and its end."""
        if not len(self.starts):
            return np.zeros(len(starts))
        edges = np.column_stack([self.starts, self.ends]).ravel()
        so_far = np.append(0.0, np.repeat(np.cumsum(self.ends - self.starts), 2)[:-1])
        return np.asarray(np.interp(ends, edges, so_far) - np.interp(starts, edges, so_far))
