"""Fills the `processes` table: which processes compute on a GPU, and whether they are the job's.

Listing processes takes a driver lock that the whole node's GPU work also needs. So the last list
is reused while the GPU's memory stands still: a process that starts or ends changes the memory.
"""

import os
import re
from collections.abc import Callable, Iterable
from ctypes import addressof, byref, c_uint, c_ulonglong
from typing import Any

import pynvml

from pymon.recording.journal import Row, escape
from pymon.sampler.gpu import nvml
from pymon.sampler.gpu.attribution import Device
from pymon.sampler.job_processes import JobProcesses
from pymon.system import procfs

_UNKNOWN_MEMORY = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
_FEWEST_RECORDS, _MOST_RECORDS = 128, 1 << 16
_ANSWERS = (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND)  # The second: no samples just now
_LEAST_USE_PCT = 5
_LIST_AT_LEAST_EVERY_S = 60.0
_MPS_SERVER = b"nvidia-cuda-mps"
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # The kernel's fixed inode number for it
_GPU_DEVICE = re.compile(r"/nvidia(\d+|ctl|-uvm)$")


class GpuProcesses:
    """Lists one GPU's processes, and marks the GPU as shared once one is not the job's."""

    def __init__(
        self, device: Device, job: JobProcesses, pid_check: "PidCheck", exclusive: bool
    ) -> None:
        """If `exclusive`, Slurm gave the job this GPU, so all of the user's processes count."""
        device.shared = False
        self._device, self._job = device, job
        self._pid_check, self._exclusive = pid_check, exclusive
        self._is_in_doubt = False  # Of whether the command has used it
        self._listed: dict[int, int] = {}
        self._memory_mib_at_listing: int | None = None
        self._listed_at = 0.0
        self._reuses_list = False
        # Early 535 drivers changed the record's size under the same function name (nvitop#79).
        self._has_wrong_records = nvml.has("nvmlDeviceGetConfComputeMemSizeInfo") and not nvml.has(
            "nvmlDeviceGetRunningProcessDetailList"
        )
        # On Blackwell the first of these can stay empty (Project-HAMi/HAMi-core#218).
        self._sample_calls = [_utilisation_samples, _utilisation_info]
        self.discard_samples()
        self._has_samples = any(
            call(device.handle, 0)[0] in _ANSWERS for call in self._sample_calls
        )
        if not self._has_samples:
            device.lacks.append("process_util_pct")

    def discard_samples(self) -> None:
        """Read past the samples so far. Their timestamps may count from boot, so no clock helps."""
        self._last_seen_us = 0
        self._sampled = self._read_samples().keys()

    def memory_by_pid(self, row: Row, now: float) -> tuple[int, dict[int, int]]:
        """Return NVML's return code, and the bytes that each process holds, whoever owns it."""
        if self._has_wrong_records:
            return pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, {}
        self._reuses_list = self._list_still_holds(row, now)
        if self._reuses_list:
            return pynvml.NVML_SUCCESS, self._listed
        code, found = self._list("nvmlDeviceGetComputeRunningProcesses")
        # MPS clients come with a server, which is in the first list.
        if not all(self._is_jobs_own(process.pid) for process in found):
            found += self._list("nvmlDeviceGetMPSComputeRunningProcesses")[1]
        self._listed = {process.pid: process.usedGpuMemory for process in found}
        self._listed_at = now
        self._memory_mib_at_listing = None if code else row.get("memory_used_mib")
        return code, self._listed

    def _list_still_holds(self, row: Row, now: float) -> bool:
        """A GPU that others may use is always asked, since only the list tells whose work it is."""
        return (
            self._exclusive
            and self._memory_mib_at_listing is not None
            and self._memory_mib_at_listing == row.get("memory_used_mib")
            and now < self._listed_at + _LIST_AT_LEAST_EVERY_S
            and all(map(self._is_jobs_own, self._listed))
            and (bool(self._listed) or not row.get("util_pct"))
        )

    def utilisation_by_pid(self, row: Row, whole: bool) -> dict[int, float]:
        """Return each process's share of the row. A GPU's only process has the GPU's figure."""
        is_alone = len(self._listed) == 1 and self._sampled <= self._listed.keys()
        if self._reuses_list and is_alone and self._has_samples and row.get("util_pct") is not None:
            if whole:
                self._last_seen_us += round(row["duration_s"] * 1e6)
            return dict.fromkeys(self._listed, round(row["util_pct"], 1))
        shares = self._read_samples()
        self._sampled = shares.keys()
        return shares

    def rows(self, memory_by_pid: dict[int, int], utilisation: dict[int, float]) -> list[Row]:
        """Name the processes. This is for the main thread, as it may update the job's list."""
        trusted = self._pid_check.can_look_up(memory_by_pid, self._job.workers)
        names = {pid: self._name_if_in_job(pid) if trusted else None for pid in memory_by_pid}
        if self._device.used is not None or self._is_in_doubt:
            self._note_use([*memory_by_pid], [*utilisation], trusted)
        return [
            {
                **self._device.key,
                "pid": pid,
                "name": escape(name.decode(errors="surrogateescape")) if name else None,
                "memory_used_mib": None if size == _UNKNOWN_MEMORY else round(size / nvml.MIB),
                "util_pct": utilisation.get(pid),
            }
            for pid, size in memory_by_pid.items()
            # A pid without a name may be another namespace's number for one of the job's processes.
            if (name := names[pid]) is not None or not self._device.shared
        ]

    def is_unexplained(self, row: Row) -> bool:
        """Tell whether the command may have used this GPU, though the driver lists no process."""
        is_busy = (row.get("util_pct") or 0) >= _LEAST_USE_PCT and not self._device.shared
        return self._device.used is False and (is_busy or "process_count" not in row)

    def _note_use(self, computing: list[int], sampled: list[int], trusted: bool) -> None:
        """Mark the GPU as the command's, or as in doubt if no other process explains its work.

        `sampled` also has graphics processes, and may have those that ended since the last row.
        """
        if trusted and any(pid in self._job.workers for pid in (*computing, *sampled)):
            self._device.used = True
        elif not self._device.used and not (
            trusted and (computing or any(map(procfs.read_stat, sampled)))
        ):
            self._device.used, self._is_in_doubt = None, True

    def _is_jobs_own(self, pid: int) -> bool:
        stat = self._job.workers.get(pid)
        return stat is not None and stat.name != _MPS_SERVER and self._pid_check.pids_agree

    def _list(self, name: str) -> tuple[int, list[Any]]:
        get, handle = nvml.function(f"{name}_v3", f"{name}_v2"), self._device.handle
        return _fetch(nvml.nvmlProcessInfo_t, lambda array, count: get(handle, byref(count), array))

    def _name_if_in_job(self, pid: int) -> bytes | None:
        if stat := self._job.workers.get(pid):
            return stat.name
        stat = None if self._device.shared else procfs.read_stat(pid)
        if stat is None or not stat.running:
            return None
        if stat.name == _MPS_SERVER or (self._exclusive and procfs.owner(pid) == os.getuid()):
            return stat.name
        self._job.update()  # It may have started since the host was read.
        if pid in self._job.workers or procfs.owner(pid) is None:
            return stat.name
        self._device.shared = True
        return None

    def _read_samples(self) -> dict[int, float]:
        """Average each process's new samples. One without any is unknown, not necessarily idle."""
        since_us = self._last_seen_us
        readings: dict[int, list[int]] = {}
        for call in self._sample_calls:
            for sample in call(self._device.handle, since_us)[1]:
                if sample.timeStamp > since_us and sample.smUtil <= 100:
                    readings.setdefault(sample.pid, []).append(sample.smUtil)
                    self._last_seen_us = max(self._last_seen_us, sample.timeStamp)
            if readings:
                if call is not self._sample_calls[0]:
                    self._sample_calls.reverse()  # Next time, start with the call that answers.
                break
        return {pid: round(sum(values) / len(values), 1) for pid, values in readings.items()}


def _fetch(record_type: Any, call: Callable[[Any, c_uint], int]) -> tuple[int, list[Any]]:
    """Call `call(array, count)` until the array is large enough; return its code and records."""
    room = _FEWEST_RECORDS
    while True:
        # Allocate twice what NVML is told, since drivers have written larger records than declared.
        array, count = (record_type * (2 * room))(), c_uint(room)
        code = call(array, count)
        if code != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or room >= _MOST_RECORDS:
            return code, [] if code else array[: min(count.value, room)]
        room *= 2


def _utilisation_samples(handle: Any, since_us: int) -> tuple[int, list[Any]]:
    get = nvml.function("nvmlDeviceGetProcessUtilization")
    return _fetch(
        nvml.nvmlProcessUtilizationSample_t,
        lambda array, count: get(handle, array, byref(count), c_ulonglong(since_us)),
    )


def _utilisation_info(handle: Any, since_us: int) -> tuple[int, list[Any]]:
    def call(array: Any, count: c_uint) -> int:
        request = nvml.nvmlProcessesUtilizationInfo_v1_t(
            nvml.nvmlProcessesUtilizationInfo_v1, count.value, since_us, addressof(array)
        )
        code = nvml.function("nvmlDeviceGetProcessesUtilizationInfo")(handle, byref(request))
        count.value = request.processSamplesCount
        return code

    return _fetch(nvml.nvmlProcessUtilizationInfo_v1_t, call)


class PidCheck:
    """Tells whether a pid from the driver means the same process in the sampler's /proc.

    Recent drivers translate pids into the caller's PID namespace. Older ones give the host's, and
    inside a job's or a container's namespace such a number may belong to any process, or to none.
    """

    def __init__(self) -> None:
        self._proc_is_ours = procfs.own_pid() == os.getpid()
        self.pids_agree = self._proc_is_ours and _in_host_namespace()
        init = procfs.read_stat(1)
        self._in_job_namespace = init is not None and init.name == b"slurmstepd"
        self._last_answer: tuple[set[int], set[int], bool] = (set(), set(), False)

    def can_look_up(self, listed: Iterable[int], workers: Iterable[int]) -> bool:
        """Decide by open files: a process that computes has a GPU's device file open."""
        if self.pids_agree or not self._proc_is_ours:
            return self.pids_agree
        listed, workers = set(listed), set(workers)
        if any(map(_has_gpu_open, listed)):
            self.pids_agree = True
            return True
        # A job's own namespace holds only its processes, whose open files are all visible.
        if self._in_job_namespace:
            return False
        # The listed pids may be other users', unless a GPU process of the job is not among them.
        if (listed, workers) != self._last_answer[:2]:
            self._last_answer = (listed, workers, not any(map(_has_gpu_open, workers)))
        return self._last_answer[2]


def _in_host_namespace() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    except OSError:
        return True  # The kernel has no PID namespaces.


def _has_gpu_open(pid: int) -> bool:
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    return any(_GPU_DEVICE.search(procfs.link(f"/proc/{pid}/fd/{fd}")) for fd in descriptors)
