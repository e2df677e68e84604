"""Decides when stacks are read, so that they stay within budgets of CPU and of disk."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from pymon.interval import DEFAULT_MS

_SHORTEST_VISIT_S = 0.4  # On average. A visit that reads only /proc is over at once.
# As the CPU budget runs down, bursts get longer, so that less of it goes on attaching.
_SHORTEST_BURST_S, _LONGEST_BURST_S = 2, 8
# Waiting GPUs are watched all the time until bursts have covered the first of these. From then on,
# each kind of wait is watched less once it has had the second.
_WATCHED_FULLY_S, _KIND_WATCHED_FULLY_S = 600.0, 300.0
# While the GPUs are busy, a few samples are taken for contrast, and fewer as the job ages.
_BUSY_GAP_S, _BUSY_GAP_PER_AGE, _LONGEST_BUSY_GAP_S = 10.0, 0.1, 600.0
_BUSY_CPU_SHARE = 0.0008
# Stacks get what the rest of the sampler leaves of this share of a core, but at least the second.
_CPU_SHARE, _LEAST_CPU_SHARE = 0.027, 0.01
_STARTING_S = 10.0  # The sampler's own start-up is not held against them.
_MOST_SAVED_CPU_S = 0.3  # Saved up while the GPUs are busy, and spent as a stall begins
# Together these keep a week of the journal under 30 MB.
_BYTES_PER_S, _MOST_SAVED_BYTES = 40.0, 5_000_000


def _sampler_cpu_s() -> float:
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


def stacks_cpu_s() -> float:
    """Return the CPU time of the calling thread, and of the programs that the sampler has run."""
    return _sampler_cpu_s() - time.process_time() + time.thread_time()


class Pacing:
    """Two token buckets, and the time spent on each kind of wait. One thread may use it."""

    def __init__(self, now: float, interval_ms: int = DEFAULT_MS) -> None:
        # Whoever asks for a shorter interval pays for those ticks, and does not get fewer stacks.
        self._rest_counted = min(interval_ms / DEFAULT_MS, 1.0)
        self._settled_at = now
        self._cpu_s, self._bytes = _MOST_SAVED_CPU_S, float(_MOST_SAVED_BYTES)
        self._cpu_share = _CPU_SHARE
        self._own_cpu_s, self._all_cpu_s = stacks_cpu_s(), _sampler_cpu_s()
        self._watched_s: dict[Hashable, float] = defaultdict(float)
        self._busy_visit_cpu_s = self._pause_s = 0.0

    @property
    def burst_s(self) -> int:
        spent = min(1 - self._cpu_s / _MOST_SAVED_CPU_S, 1.0)
        return round(_SHORTEST_BURST_S + spent * (_LONGEST_BURST_S - _SHORTEST_BURST_S))

    def takes_turn(self, kind: Hashable) -> bool:
        """Decide by chance whether to watch this kind of wait now, or to skip a burst."""
        if sum(self._watched_s.values()) < _WATCHED_FULLY_S:
            return True
        self._pause_s = self.burst_s
        return random.random() * self._watched_s[kind] ** 2 < _KIND_WATCHED_FULLY_S**2

    def settle(self, began: float, now: float, bytes_written: int, kind: Hashable) -> None:
        """Add the allowance since the last visit, and subtract what this one has spent."""
        own_cpu_s, all_cpu_s = stacks_cpu_s(), _sampler_cpu_s()
        seconds, own_s = max(now - self._settled_at, 1e-3), own_cpu_s - self._own_cpu_s
        rest_s = (all_cpu_s - self._all_cpu_s - own_s) * self._rest_counted
        self._settled_at, self._own_cpu_s, self._all_cpu_s = now, own_cpu_s, all_cpu_s
        # The rest of the sampler works in bursts, so its share is averaged over about 20 s.
        weight = min(seconds / 20, 1.0) if now > _STARTING_S else 0.0
        self._cpu_share += weight * (_CPU_SHARE - rest_s / seconds - self._cpu_share)
        self._cpu_s = min(self._cpu_s + seconds * self._cpu_rate - own_s, _MOST_SAVED_CPU_S)
        self._bytes = min(self._bytes + seconds * _BYTES_PER_S, _MOST_SAVED_BYTES) - bytes_written
        self._pause_s = max(_SHORTEST_VISIT_S - (now - began), 0.0)
        if kind is None:
            self._busy_visit_cpu_s = own_s
        else:
            self._watched_s[kind] += now - began + self._pause_s

    @contextmanager
    def not_counted(self) -> Iterator[None]:
        """Keep the CPU time of the guard's reads out of the budget."""
        before_s = stacks_cpu_s()
        yield
        spent_s = stacks_cpu_s() - before_s
        self._own_cpu_s += spent_s
        self._all_cpu_s += spent_s

    def next_at(self, now: float, gpus_wait: bool) -> float:
        """Choose a random time, so that visits never fall in step with the program's loop."""
        least_s = max(_BUSY_GAP_S, self._busy_visit_cpu_s / _BUSY_CPU_SHARE)
        busy_gap_s = min(max(least_s, _BUSY_GAP_PER_AGE * now), _LONGEST_BUSY_GAP_S)
        debt_s = max(-self._cpu_s / self._cpu_rate, -self._bytes / _BYTES_PER_S)
        soonest = max(now, self._settled_at + debt_s)
        return soonest + random.uniform(0, 2) * (self._pause_s if gpus_wait else busy_gap_s)

    @property
    def _cpu_rate(self) -> float:
        return max(self._cpu_share, _LEAST_CPU_SHARE)
