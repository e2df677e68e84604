"""Classifies each GPU's newest row, for the stack sampler, the guard and `pymon top`."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from pymon.classifiers import waiting
from pymon.recording.journal import Row
from pymon.sampler.source import Source, Tick
from pymon.system import procfs

SHORTEST_PARTIAL_ROW_S = 1.0  # A shorter one may hold none of the driver's samples.
_LEVEL_MOVED = 0.05  # The node's file is written again once a level has moved by this share.


class StateSource(Source):
    """Only the main thread updates it. Other threads may read `states` and `owners`."""

    def __init__(self) -> None:
        self.states: dict[int, str] = {}  # By GPU index
        self.owners: dict[int, list[int]] = {}  # For each GPU, the pids that drive it
        # Only of GPUs that have seemed to spin. Other rows are classified without levels.
        self.levels: dict[int, waiting.Levels] = {}
        self._finders: dict[int, waiting.LevelFinder] = defaultdict(waiting.LevelFinder)
        self._write_calls: dict[int, int] = {}

    @property
    def spinning_pids(self) -> set[int]:
        owners = self.owners
        spinning = (index for index, state in self.states.items() if state == waiting.SPINNING)
        return {pid for index in spinning for pid in owners.get(index, ())}

    def read(self, tick: Tick) -> None:
        if tick.rows["gpu"] and (tick.whole or tick.rows["processes"]):
            self._take_processes(tick.rows["processes"])
        states = {}
        for row in tick.rows["gpu"]:
            index, readings = row["gpu_index"], waiting.readings_of(row)
            if tick.whole or row["duration_s"] >= SHORTEST_PARTIAL_ROW_S:
                self._finders[index].add(readings)
            states[index] = waiting.classify(readings, partial(self._levels_of, index))
        self.states = states
        for row in tick.rows["host"]:
            row["spinning_writes"] = self._count_writes(tick.whole)

    def describe(self) -> Row:
        return {"gpu_levels": {str(index): each._asdict() for index, each in self.levels.items()}}

    def _levels_of(self, index: int) -> waiting.Levels:
        found, known = self._finders[index].levels(), self.levels.get(index)
        if known is None or any(map(_has_moved, known, found)):
            self.levels[index] = found
        return self.levels[index]

    def _take_processes(self, rows: Iterable[Row]) -> None:
        held: dict[int, dict[int, int]] = {}
        for row in rows:
            if row["name"]:
                held.setdefault(row["gpu_index"], {})[row["pid"]] = row["memory_used_mib"] or 0
        # A rank often has a context on another's GPU, but little memory there.
        self.owners = {
            index: [pid for pid, mib in sizes.items() if 2 * mib >= max(sizes.values())]
            for index, sizes in held.items()
        }

    def _count_writes(self, whole: bool) -> int | None:
        """Count only main threads' writes: a background thread logs through a hang too."""
        before, now = self._write_calls, {}
        for pid in self.spinning_pids:
            text = procfs.read(f"/proc/{pid}/task/{pid}/io")
            if (calls := procfs.number_after(text, b"syscw:")) is not None:
                now[pid] = calls
        if whole:
            self._write_calls = now
        gains = [max(calls - before[pid], 0) for pid, calls in now.items() if pid in before]
        return sum(gains) if gains else None


def _has_moved(old: float | None, new: float | None) -> bool:
    return abs((new or 0.0) - (old or 0.0)) > _LEVEL_MOVED * (old or 0.0)
