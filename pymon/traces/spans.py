"""Does set arithmetic on stretches of time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pymon.traces.events import Rows

Times = NDArray[np.float64]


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
