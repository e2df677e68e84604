"""Decides when the next stack is read, so that stacks stay within budgets of CPU and of disk."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pymon.interval import DEFAULT_MS

_IDLE_GAP_S = 0.4  # The mean time between samples while a GPU idles and the budgets allow it
# While the GPUs are busy, a few samples are taken for contrast, and fewer as the job ages.
_BUSY_GAP_S, _BUSY_GAP_PER_AGE, _LONGEST_BUSY_GAP_S = 10.0, 0.1, 600.0
# Stacks get what the rest of the sampler leaves of this share of a core, but at least the second.
_CPU_SHARE, _LEAST_CPU_SHARE = 0.008, 0.003
_STARTING_S = 10.0  # The sampler's own start-up is not held against them.
_MOST_SAVED_CPU_S = 0.2  # Saved up while the GPUs are busy, and spent as a stall begins
# Together these keep a week of the journal under 9 MB.
_BYTES_PER_S, _MOST_SAVED_BYTES = 11.0, 2_000_000


def _sampler_cpu_s() -> float:
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


def stacks_cpu_s() -> float:
    """Return the CPU time of the calling thread, and of the programs that the sampler has run."""
    return _sampler_cpu_s() - time.process_time() + time.thread_time()


class Pacing:
    """Two token buckets. Only the thread that reads stacks may use it."""

    def __init__(self, now: float, interval_ms: int = DEFAULT_MS) -> None:
        # Whoever asks for a shorter interval pays for those ticks, and does not get fewer stacks.
        self._rest_counted = min(interval_ms / DEFAULT_MS, 1.0)
        self._settled_at = now
        self._cpu_s, self._bytes = _MOST_SAVED_CPU_S, float(_MOST_SAVED_BYTES)
        self._cpu_share = _CPU_SHARE
        self._own_cpu_s, self._all_cpu_s = stacks_cpu_s(), _sampler_cpu_s()

    def settle(self, now: float, bytes_written: int) -> None:
        """Add the allowance since the last call, and subtract what was spent."""
        own_cpu_s, all_cpu_s = stacks_cpu_s(), _sampler_cpu_s()
        seconds, own_s = max(now - self._settled_at, 1e-3), own_cpu_s - self._own_cpu_s
        rest_s = (all_cpu_s - self._all_cpu_s - own_s) * self._rest_counted
        self._settled_at, self._own_cpu_s, self._all_cpu_s = now, own_cpu_s, all_cpu_s
        # The rest of the sampler works in bursts, so its share is averaged over about 20 s.
        weight = min(seconds / 20, 1.0) if now > _STARTING_S else 0.0
        self._cpu_share += weight * (_CPU_SHARE - rest_s / seconds - self._cpu_share)
        self._cpu_s = min(self._cpu_s + seconds * self._cpu_rate, _MOST_SAVED_CPU_S) - own_s
        self._bytes = min(self._bytes + seconds * _BYTES_PER_S, _MOST_SAVED_BYTES) - bytes_written

    @contextmanager
    def not_counted(self) -> Iterator[None]:
        """Keep the CPU time of the guard's reads out of the budget."""
        before_s = stacks_cpu_s()
        yield
        spent_s = stacks_cpu_s() - before_s
        self._own_cpu_s += spent_s
        self._all_cpu_s += spent_s

    def next_at(self, now: float, idle: bool) -> float:
        """Choose a random time, so that samples never fall in step with the program's loop."""
        busy_gap_s = min(max(_BUSY_GAP_S, _BUSY_GAP_PER_AGE * now), _LONGEST_BUSY_GAP_S)
        debt_s = max(-self._cpu_s / self._cpu_rate, -self._bytes / _BYTES_PER_S)
        soonest = max(now, self._settled_at + debt_s)
        return soonest + random.uniform(0, 2) * (_IDLE_GAP_S if idle else busy_gap_s)

    @property
    def _cpu_rate(self) -> float:
        return max(self._cpu_share, _LEAST_CPU_SHARE)
