"""Averages a GPU's utilisation over a whole row, from the driver's ring buffers of samples.

A sample covers one period, which ends at its timestamp. Some GPUs leave idle periods out
(polarsignals/gpu-metrics-agent#37), so a plain mean of the samples would cover only the busy time.
Timestamps may count from boot or from 1970, so the mean uses only their differences.
"""

import threading
import time
from bisect import bisect_left
from ctypes import byref, c_uint, c_ulonglong
from itertools import pairwise
from operator import mul, sub
from typing import Any

import pynvml

from pymon.classifiers.waiting import round_share
from pymon.recording.journal import Row
from pymon.sampler.gpu import nvml

# nvml.h puts the period between these, depending on the product.
_SHORTEST_PERIOD_S, _LONGEST_PERIOD_S = 1 / 6, 1.0
_HOLE_PERIODS = 1.75  # One missing sample makes a gap of 2 periods; less is jitter.
_GAPS_KEPT = 64
_SAMPLES_KEPT = 200  # Over half a minute's, for the stacks of a burst that has just ended
# Rings hold 71 to 120 samples. One that gives about as many may have overwritten others.
_NEARLY_FULL = 64


class _Buffer(threading.local):
    """Rings are read into this. Each thread has its own, since a blocked call writes to it late."""

    def __init__(self) -> None:
        self.samples = (nvml.nvmlSample_t * 1024)()


_BUFFER = _Buffer()


class Utilisation:
    """Fills one GPU's utilisation columns."""

    def __init__(self, handle: Any, check: nvml.Check, now: float) -> None:
        self._handle, self._check = handle, check
        self._gpu = _Ring(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES)
        self._memory = _Ring(handle, pynvml.NVML_MEMORY_UTILIZATION_SAMPLES)
        self._drained_at = now

    def point(self) -> tuple[int | None, int | None]:
        """Return the point readings for GPU and memory."""
        point = nvml.nvmlUtilization_t()
        code = nvml.function("nvmlDeviceGetUtilizationRates")(self._handle, byref(point))
        valid = self._check("util_instant_pct", code) and max(point.gpu, point.memory) <= 100
        return (point.gpu, point.memory) if valid else (None, None)

    def ago(self, seconds: float) -> int | None:
        return self._gpu.ago(seconds)

    def drain(self, now: float) -> tuple[int | None, int | None]:
        """Take in the rings' new samples, and return the point readings."""
        gpu, memory = self.point()
        seconds, self._drained_at = now - self._drained_at, now
        self._check("util_readings", self._gpu.drain(seconds, gpu))
        self._memory.drain(seconds, memory)
        return gpu, memory

    def fill(self, row: Row, now: float, whole: bool) -> None:
        gpu, memory = self.drain(now)
        row["util_instant_pct"] = gpu
        row["util_pct"] = mean = self._gpu.mean(gpu)
        row["util_readings"] = None if mean is None else self._gpu.count
        row["memory_util_pct"] = self._memory.mean(memory)
        if whole:
            self._gpu.clear()
            self._memory.clear()

    def discard_samples(self) -> None:
        self._gpu.discard_samples()
        self._memory.discard_samples()


class RingMean:
    """Weights each sample by the time that it covers, and fills in the time that none covers."""

    def __init__(self) -> None:
        self._gaps_us: list[int] = []
        self._period_s = _SHORTEST_PERIOD_S
        self._records_idle = self._had_zero_sample = self._had_zero_reading = False
        self.count = 0
        self._sum = self._seconds = 0.0
        self.restart([], [])

    def clear(self) -> None:
        """Start the next row."""
        if not self._seconds:  # The point reading stood for this row.
            self._skip_uncovered()
        self.count = 0
        self._sum = self._seconds = 0.0

    def restart(self, stamps_us: list[int], values: list[int]) -> None:
        """Learn the ring's period from old samples, and count from the last of them."""
        self._newest = (stamps_us[-1], values[-1]) if values else None
        self._uncovered_s = 0.0  # Time that neither a sample nor a point reading has covered
        self._filled_s = 0.0  # Time since the newest sample that point readings have covered
        self._learn(list(map(sub, stamps_us[1:], stamps_us)), values)

    def add(
        self, seconds: float, stamps_us: list[int], values: list[int], point_reading: int | None
    ) -> None:
        """Take in the last `seconds`: their samples, oldest first, and the reading at their end."""
        self._uncovered_s += seconds
        self._had_zero_reading |= point_reading == 0
        if values:
            self._add_samples(stamps_us, values)
        if self._uncovered_s > _HOLE_PERIODS * max(self._period_s, _SHORTEST_PERIOD_S):
            if point_reading is not None:
                self._weigh(point_reading, self._uncovered_s)
            if point_reading == 0 and self._newest and self._newest[1]:
                self._records_idle = False
            self._skip_uncovered()

    def mean(self, point_reading: int | None) -> float | None:
        if not self._seconds:
            return point_reading
        return round_share(self._sum / self._seconds)

    def _add_samples(self, stamps_us: list[int], values: list[int]) -> None:
        previous = self._newest if len(values) < _NEARLY_FULL else None
        gaps_us = list(map(sub, stamps_us[1:], stamps_us))
        if previous:
            gaps_us.insert(0, stamps_us[0] - previous[0])
        self._learn(gaps_us, [previous[1], *values] if previous else values)
        period_s = self._period_s
        if not previous:
            gaps_us.insert(0, round(period_s * 1e6))
        hole_us = _HOLE_PERIODS * max(period_s, _SHORTEST_PERIOD_S) * 1e6

        # In a ring that records idle time, a hole after a busy sample is unknown, not idle.
        idle_s = unknown_s = covered_s = 0.0
        filled_s, before = self._filled_s, previous[1] if previous else 0
        has_holes = max(gaps_us) > hole_us
        if not has_holes:
            self._sum += sum(map(mul, gaps_us, values)) / 1e6
            covered_s = sum(gaps_us) / 1e6
        for gap_us, value in zip(gaps_us, values, strict=True) if has_holes else ():
            cover_s = gap_us / 1e6
            if gap_us > hole_us:
                hole_s, cover_s = max(cover_s - period_s - filled_s, 0), period_s
                if self._records_idle and before:
                    unknown_s += hole_s
                else:
                    idle_s += hole_s
            self._sum += value * cover_s
            covered_s += cover_s
            filled_s, before = 0.0, value
        self._seconds += covered_s
        # The sampler's clock bounds the holes, since the driver's may have jumped.
        left_s = self._uncovered_s - covered_s
        if self._newest is None and not self._records_idle:
            idle_s = left_s if left_s > hole_us / 1e6 else idle_s
        elif len(values) >= _NEARLY_FULL:
            unknown_s = left_s
        self._weigh(0, max(min(idle_s, left_s), 0))
        self._uncovered_s = max(left_s - idle_s - unknown_s, 0)
        self._newest, self._filled_s = (stamps_us[-1], values[-1]), 0.0
        self.count += len(values)

    def _learn(self, gaps_us: list[int], values: list[int]) -> None:
        """Take the period as the gaps' 10th percentile: holes make long gaps, and jitter short."""
        self._gaps_us = [*self._gaps_us, *filter(None, gaps_us)][-_GAPS_KEPT:]
        if not self._records_idle and 0 in values:
            self._had_zero_sample = True
            self._records_idle = (0, 0) in pairwise(values)
        if self._gaps_us:
            self._period_s = sorted(self._gaps_us)[len(self._gaps_us) // 10] / 1e6
        missed_idle = self._had_zero_reading and not self._had_zero_sample
        if missed_idle and self._period_s > 1.25 * _LONGEST_PERIOD_S:
            self._period_s = _SHORTEST_PERIOD_S  # These are lone busy samples, not a slow ring's.

    def _skip_uncovered(self) -> None:
        self._filled_s += self._uncovered_s
        self._uncovered_s = 0.0

    def _weigh(self, value: int, seconds: float) -> None:
        self._sum += value * seconds
        self._seconds += seconds


class _Ring(RingMean):
    """Feeds the mean from one of the driver's rings."""

    def __init__(self, handle: Any, sample_type: int) -> None:
        super().__init__()
        self._handle, self._sample_type = handle, sample_type
        self.discard_samples()

    def discard_samples(self) -> None:
        self._last_seen_us = 0
        self._stamps_us: list[int] = []
        self._values: list[int] = []
        self.restart(*self._fetch()[1:])

    def drain(self, seconds: float, point_reading: int | None) -> int:
        """Take in the last `seconds`, and return NVML's return code. An empty ring is no error."""
        code, stamps_us, values = self._fetch()
        self.add(seconds, stamps_us, values, point_reading)
        self._stamps_us = (self._stamps_us + stamps_us)[-_SAMPLES_KEPT:]
        self._values = (self._values + values)[-_SAMPLES_KEPT:]
        return pynvml.NVML_SUCCESS if code == pynvml.NVML_ERROR_NOT_FOUND else code

    def ago(self, seconds: float) -> int | None:
        """Return the drained sample that covers that moment, by either clock that it may be on."""
        for now in (time.time(), time.monotonic()):
            moment_us = (now - seconds) * 1e6
            place = bisect_left(self._stamps_us, moment_us)
            for stamp_us in self._stamps_us[place : place + 1]:
                if stamp_us - moment_us <= 1.1e6 * self._period_s:
                    return self._values[place]
        return None

    def _fetch(self) -> tuple[int, list[int], list[int]]:
        """Return NVML's return code, and the new samples' timestamps and values, oldest first."""
        samples = _BUFFER.samples
        since_us, value_type, count = self._last_seen_us, c_uint(), c_uint(len(samples))
        outputs = (byref(value_type), byref(count), samples)
        get = nvml.function("nvmlDeviceGetSamples")
        code = get(self._handle, self._sample_type, c_ulonglong(since_us), *outputs)
        if code or not count.value or value_type.value != pynvml.NVML_VALUE_TYPE_UNSIGNED_INT:
            return code, [], []
        # Take each nvmlSample_t's timeStamp and uiVal by stride: a tick reads hundreds of samples.
        raw = memoryview(samples)[: count.value].cast("B")
        stamps_us, values = raw.cast("Q")[0::2].tolist(), raw.cast("I")[2::4].tolist()
        self._last_seen_us = max(since_us, *stamps_us)
        if stamps_us[0] <= since_us or max(values) > 100 or stamps_us != sorted(stamps_us):
            pairs = sorted(zip(stamps_us, values, strict=True))
            pairs = [(stamp, value) for stamp, value in pairs if stamp > since_us and value <= 100]
            stamps_us, values = [stamp for stamp, _ in pairs], [value for _, value in pairs]
        return code, stamps_us, values
