"""The `processes` table: who computes on a GPU, and whether they are the job's."""

import os
import struct
import time
from ctypes import byref, c_uint, c_ulonglong, create_string_buffer
from typing import Any

from pymon.sampler import procfs
from pymon.sampler.gpu import nvml
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.rows import Row, escape

_PROCESS = struct.Struct("IQ8x")  # nvmlProcessInfo_t: pid, bytes
_SAMPLE = struct.Struct("IQI12x")  # nvmlProcessUtilizationSample_t: pid, time in µs, percent
_UNKNOWN_SIZE = (1 << 64) - 1
_MOST_RECORDS = 1 << 16
_MPS_SERVER = b"nvidia-cuda-mps"
_RECORD_SIZE = 32


class _Records:
    """One buffer for every GPU's lists. It grows when the driver asks for more."""

    def __init__(self) -> None:
        self._count = c_uint()
        self._count_place = byref(self._count)
        self._buffer = create_string_buffer(128 * _RECORD_SIZE)

    def fetch(
        self, get: nvml.Function, handle: Any, record: struct.Struct, since: object = None
    ) -> tuple[int, list[tuple[Any, ...]]]:
        while True:
            self._count.value = room = len(self._buffer) // _RECORD_SIZE
            if since is None:
                code = get(handle, self._count_place, self._buffer)
            else:
                code = get(handle, self._buffer, self._count_place, since)
            if code != nvml.INSUFFICIENT_SIZE or room >= _MOST_RECORDS:
                break
            self._buffer = create_string_buffer(2 * len(self._buffer))
        size = 0 if code else min(self._count.value, room) * record.size
        return code, list(record.iter_unpack(memoryview(self._buffer)[:size])) if size else []


_RECORDS = _Records()


class Clients:
    def __init__(self, handle: Any, check: nvml.Check, job: JobProcesses, exclusive: bool) -> None:
        """`exclusive`: Slurm gave the GPU to the job, so the user's other processes are its too."""
        self.shared = False
        self._handle, self._check, self._job, self._exclusive = handle, check, job, exclusive
        self._list, self._list_mps = (
            nvml.function(f"{name}_v3", f"{name}_v2")
            for name in (
                "nvmlDeviceGetComputeRunningProcesses",
                "nvmlDeviceGetMPSComputeRunningProcesses",
            )
        )
        # Early 535 drivers changed the record's size under the same name.
        if nvml.has("nvmlDeviceGetConfComputeMemSizeInfo") and not nvml.has(
            "nvmlDeviceGetRunningProcessDetailList"
        ):
            self._list = nvml.function()
        self._get_samples = nvml.function("nvmlDeviceGetProcessUtilization")
        self._last_seen = c_ulonglong()
        self.skip_to_now()

    def skip_to_now(self) -> None:
        self._last_seen.value = time.time_ns() // 1000

    def sizes(self) -> dict[int, int] | None:
        """Bytes held by each process, whoever's it is."""
        code, found = _RECORDS.fetch(self._list, self._handle, _PROCESS)
        if not self._check("process_count", code):
            return None
        if found:  # MPS clients come with a server, which is in the first list.
            found += _RECORDS.fetch(self._list_mps, self._handle, _PROCESS)[1]
        return dict(found)

    def rows(self, sizes: dict[int, int], gpu: Row) -> list[Row]:
        names = {pid: self._name_if_ours(pid) for pid in sizes}
        percents = self._percents()
        return [
            {
                **gpu,
                "pid": pid,
                "name": escape(name.decode(errors="surrogateescape")) if name else None,
                "memory_used_mib": None if size == _UNKNOWN_SIZE else round(size / nvml.MIB),
                "util_pct": percents.get(pid),
            }
            for pid, size in sizes.items()
            # A pid that we cannot look up may be of another namespace, and the job's all the same.
            if (name := names[pid]) is not None or not self.shared
        ]

    def _name_if_ours(self, pid: int) -> bytes | None:
        if stat := self._job.workers.get(pid):
            return stat.name
        stat = None if self.shared else procfs.read_stat(pid)
        if stat is None or not stat.running:
            return None
        if stat.name == _MPS_SERVER or (self._exclusive and procfs.owner(pid) == os.getuid()):
            return stat.name
        self._job.update()  # It may have been born since the host's row.
        if pid in self._job.workers or procfs.owner(pid) is None:
            return stat.name
        self.shared = True
        return None

    def _percents(self) -> dict[int, float]:
        """The driver leaves idle processes out, but so it does those that it has not sampled."""
        since = self._last_seen.value
        _, samples = _RECORDS.fetch(self._get_samples, self._handle, _SAMPLE, self._last_seen)
        readings: dict[int, list[int]] = {}
        for pid, time_us, percent in samples:
            if time_us > since and percent <= 100:
                readings.setdefault(pid, []).append(percent)
                self._last_seen.value = max(self._last_seen.value, time_us)
        return {pid: round(sum(values) / len(values), 1) for pid, values in readings.items()}
