"""Keeps where each of a node's processes was last seen, for a job that is being followed."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pymon.classifiers.frames import LAUNCHER, StackMeaning

_MOST_PROCESSES = 64  # Of one node. Those that have not been seen for longest are forgotten.
# The sampler does not say when a process ends. A process is out of date once another has been
# visited this many times without it. Its stack lasts two more visits for each process.
_TURNS = 6


class Sighting(NamedTuple):
    """Says where a process was. Without a stack, only its main thread's state is known."""

    time: float
    pid: int
    rank: int | None
    gpus: str | None
    state: str | None
    program: str | None
    reading: StackMeaning | None


@dataclass
class _ProcessHistory:
    latest: Sighting
    with_stack: Sighting | None = None
    visits_since_stack: int = 0
    visits: deque[float] = field(default_factory=lambda: deque(maxlen=_TURNS))

    @property
    def overdue_before(self) -> float:
        return self.visits[0] if len(self.visits) == _TURNS else 0.0


class RankTracker:
    def __init__(self) -> None:
        self._processes: dict[int, _ProcessHistory] = {}

    def add(self, row: dict[str, Any], reading: StackMeaning | None = None) -> None:
        """Take in a row of `threads`, or a row of `stacks` with what its stack says."""
        if row["time"] is None or (pid := row["pid"]) is None or row.get("worker_of") is not None:
            return
        facts = row["rank"], row["gpus"], row["state"], row.get("name")
        seen = Sighting(row["time"] / 1000, pid, *facts, reading)
        process = self._processes.setdefault(pid, _ProcessHistory(seen))
        process.latest = max(process.latest, seen, key=lambda each: each.time)
        if reading:
            process.with_stack, process.visits_since_stack = seen, 0
        else:
            process.visits.append(seen.time)
            process.visits_since_stack += 1
        if len(self._processes) > _MOST_PROCESSES:
            del self._processes[min(self._processes, key=lambda p: self._processes[p].latest.time)]

    def ranks(self) -> list[Sighting]:
        """List the processes that drive a GPU, and those that may yet do so."""
        since = max((each.overdue_before for each in self._processes.values()), default=0.0)
        current = sum(each.latest.time >= since for each in self._processes.values())
        found, taken = [], set[str]()
        for process in sorted(self._processes.values(), key=lambda each: -each.latest.time):
            seen, stacked = process.latest, process.with_stack
            gpus = set(seen.gpus.split(",") if seen.gpus else ())
            if seen.time < since or (gpus and gpus <= taken):
                continue
            taken |= gpus
            if stacked and process.visits_since_stack < _TURNS + 2 * current:
                seen = stacked._replace(gpus=seen.gpus)
            if seen.gpus or not seen.reading or seen.reading.detail != LAUNCHER:
                found.append(seen)
        if driving := {seen.rank for seen in found if seen.gpus}:
            return [
                seen
                for seen in found
                if seen.gpus or (seen.reading and seen.rank not in {None, *driving})
            ]
        return [seen for seen in found if seen.reading] or found
