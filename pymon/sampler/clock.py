"""Keeps the sampler's time, which counts from the start of its process and never jumps."""

import os
import time

from pymon.system import procfs

_SMALLEST_STEP_S = 1.0


def _since_boot() -> float:
    """Read CLOCK_BOOTTIME, which unlike CLOCK_MONOTONIC runs on while a workstation sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Clock:
    def __init__(self, from_now: bool = False) -> None:
        now = _since_boot()
        own = None if from_now else procfs.read_stat(procfs.own_pid() or os.getpid())
        # The job has been running while Python loaded, and the first row covers that too.
        self.start_since_boot_s = min(own.start_s, now) if own else now
        self._wall_offset_s = time.time() - self.now()
        self.start_ms = round(self._wall_offset_s * 1000)
        self.steps_back = 0  # How often the node's clock has been set back

    def now(self) -> float:
        return _since_boot() - self.start_since_boot_s

    def unix_ms(self, seconds: float) -> int:
        return self.start_ms + round(seconds * 1000)

    def wall_step_s(self) -> float:
        """Return how far the node's clock has jumped since the last call, or 0."""
        before, wall, after = self.now(), time.time(), self.now()
        if after - before > _SMALLEST_STEP_S / 4:
            return 0.0  # The process was interrupted between reading the two clocks.
        step, self._wall_offset_s = wall - after - self._wall_offset_s, wall - after
        self.steps_back += step <= -_SMALLEST_STEP_S
        return step if abs(step) >= _SMALLEST_STEP_S else 0.0
