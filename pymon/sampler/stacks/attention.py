"""Follows which GPUs are idle, low or hung, since that is when stacks are worth reading."""

import math
import random
from bisect import bisect
from collections.abc import Iterable, Mapping

from pymon.classifiers import waiting
from pymon.recording.journal import Row
from pymon.sampler.states import StateSource

_BUSY_PCT = 85.0
# A stall can be over before its row is written. So for a while after a stall, utilisation is also
# checked about this often.
_CHECK_EVERY_S, _CHECK_FOR_S = 1.0, 600.0
# A kind of wait is a depth, by these utilisations, and the time for which that has lasted.
_DEPTHS_PCT, _AGES_S = (5.0, 50.0), (20.0, 200.0)


class Attention:
    """Only the main thread updates it. Other threads may read its public attributes."""

    def __init__(self, states: StateSource) -> None:
        self._states = states
        self.low: frozenset[int] = frozenset()
        self.owners: dict[int, list[int]] = {}  # For each GPU, the pids that drive it
        self.check_at = math.inf
        self.spinning: set[int] = set()
        self._depth: tuple[int, bool] | None = None
        self._depth_since = 0.0
        self._low_rows: set[int] = set()
        self._have_worked: set[int] = set()
        self._stalled_at = -math.inf

    @property
    def is_needed(self) -> bool:
        """Say whether a GPU waits. Ignore unused GPUs unless all are unused."""
        return bool(self.low & self.owners.keys() if self.owners else self.low)

    def kind_of_wait(self, now: float) -> object:
        """Give a value by which like waits are equal, or None while the GPUs work."""
        return (self._depth, bisect(_AGES_S, now - self._depth_since)) if self.is_needed else None

    def take_rows(self, now: float, rows: Iterable[Row]) -> None:
        low, instant, lowest_pct = set(), {}, 100.0
        self.owners = self._states.owners
        self.spinning = {i for i, state in self._states.states.items() if state == waiting.SPINNING}
        for row in rows:
            index = row["gpu_index"]
            instant[index] = row.get("util_instant_pct")
            util = row.get("util_pct", row.get("sm_active_pct"))
            if util is None or util < _BUSY_PCT:
                low.add(index)
            if util is not None and (index in self.owners or not self.owners):
                lowest_pct = min(lowest_pct, util)
        depth = (bisect(_DEPTHS_PCT, lowest_pct), bool(self.spinning))
        if depth != self._depth:
            self._depth, self._depth_since = depth, now
        if (low - self._low_rows) & self._have_worked:
            self._stalled_at = now
        self._have_worked |= instant.keys() - low
        self._low_rows = low
        self.take_readings(now, instant)

    def take_readings(self, now: float, util_pct: Mapping[int, int | None]) -> None:
        """Take in point readings. A low row overrules them, as a loop may alias with them."""
        fallen = {
            index for index, util in util_pct.items() if util is not None and util < _BUSY_PCT
        }
        self.low = frozenset(self._low_rows | self.spinning)
        self.check_at = math.inf
        if not self.is_needed and now < self._stalled_at + _CHECK_FOR_S:
            self.check_at = now + random.uniform(0.5, 1.5) * _CHECK_EVERY_S
            self.low |= fallen
