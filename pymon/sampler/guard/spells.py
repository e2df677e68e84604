"""Measures for how long none of this node's GPUs has worked."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pymon.classifiers import waiting
from pymon.recording.evidence import Reason
from pymon.recording.journal import Row

_LONGEST_GAP_S = 1.0  # Between two rows. More is unobserved time.
# Point readings that are further apart can miss every burst, so the energy must agree with them.
_DENSE_READINGS_S, _ENERGY_TOLERANCE = 2.0, 1.1


class Quiet(NamedTuple):
    """What the newest rows show. Times are the sampler's."""

    at: float = 0.0
    since: float = 0.0  # The same as `at`, while a GPU works
    works: bool = True
    gpus: int = 0  # Those that are seen to idle or spin
    spinning: frozenset[int] = frozenset()
    # Those whose readings could also be of work: they spin, or idle as far as utilisation shows.
    may_work: frozenset[int] = frozenset()


class Spells:
    """Only the main thread updates it. Other threads may read `quiet`."""

    def __init__(self) -> None:
        self.quiet = Quiet()
        self._spells: dict[int, _Spell] = {}
        self._restarted_at = 0.0
        self._is_sure = True

    def take(
        self,
        now: float,
        rows: list[Row],
        states: Mapping[int, str],
        levels: Mapping[int, waiting.Levels],
        ignored: Collection[int] = (),
    ) -> None:
        """Take in one tick's rows, with their states and levels by GPU index."""
        by_index = {row["gpu_index"]: row for row in rows if row["gpu_index"] not in ignored}
        self._spells = {index: each for index, each in self._spells.items() if index not in ignored}
        for index in by_index.keys() | self._spells.keys():
            spell = self._spells.setdefault(index, _Spell())
            if row := by_index.get(index):
                spell.take(now, _checked(row, states[index]), row["duration_s"], row.get("power_w"))
            else:
                spell.take(now, waiting.UNKNOWN, math.inf, None)
        kinds = {index: spell.state for index, spell in self._spells.items()}
        spinning = frozenset(index for index in kinds if kinds[index] == waiting.SPINNING)
        self._is_sure = all(
            waiting.surely_spins(waiting.readings_of(by_index[index]), levels[index])
            for index in spinning
        )
        # A node on which the job has no GPUs has had nothing but idle ones.
        since = max((spell.since for spell in self._spells.values()), default=self._restarted_at)
        idle = [index for index in kinds if kinds[index] == waiting.IDLE]
        may_work = spinning.union(index for index in idle if _may_hide_work(by_index[index]))
        works = waiting.WORKING in kinds.values()
        self.quiet = Quiet(now, since, works, len(spinning) + len(idle), spinning, may_work)

    def doubts(self, expected_gpus: int) -> Iterator[Reason]:
        """Yield what the newest rows leave open."""
        if self.quiet.gpus < max(expected_gpus, len(self._spells)):
            yield Reason.UNOBSERVED
        if not self._is_sure:
            yield Reason.NO_COUNTERS

    def restart(self, now: float) -> None:
        self._spells, self._restarted_at = {}, now
        self.quiet = Quiet(now, now)


class _Spell:
    """One GPU's latest stretch of rows that are all idle, all unknown, or spinning at one power."""

    def __init__(self) -> None:
        self.state = waiting.WORKING
        self.since, self._until = 0.0, -math.inf
        self._least_w = self._most_w = 0.0

    def take(self, now: float, state: str, duration_s: float, power_w: float | None) -> None:
        power_w = power_w or 0.0
        self._least_w, self._most_w = min(self._least_w, power_w), max(self._most_w, power_w)
        varies = state == waiting.SPINNING and not waiting.is_flat(self._least_w, self._most_w)
        has_gap = now - duration_s > self._until + _LONGEST_GAP_S
        if state == waiting.WORKING or state != self.state or varies or has_gap:
            self.since, self._least_w, self._most_w = now, power_w, power_w
        self.state, self._until = state, now


def _may_hide_work(idle_row: Row) -> bool:
    """The driver rounds utilisation down, so only SM activity shows a process's work under 1%."""
    return idle_row.get("sm_active_pct") is None and idle_row.get("process_count") != 0


def _checked(row: Row, state: str) -> str:
    """Do not trust an idle row that rests on one point reading, unless its energy agrees."""
    is_mean = row.get("sm_active_pct") is not None or row.get("util_readings")
    if state != waiting.IDLE or is_mean or row["duration_s"] <= _DENSE_READINGS_S:
        return state
    energy_j, power_w = row.get("energy_j"), row.get("power_w")
    if not energy_j or not power_w:
        return waiting.UNKNOWN
    return state if energy_j / row["duration_s"] <= _ENERGY_TOLERANCE * power_w else waiting.WORKING
