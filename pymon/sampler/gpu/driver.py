"""Starts NVML, finds the job's GPUs and calls each in turn. One that fails stops no other."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_ulonglong, c_void_p, cast
from typing import Any

import pynvml

from pymon.config import Config
from pymon.recording.journal import EventLog, Row
from pymon.sampler.gpu import nvml
from pymon.sampler.gpu.attribution import NO_GPUS, Allocation, Device, attribute
from pymon.sampler.gpu.processes import GpuProcesses, PidCheck
from pymon.sampler.gpu.reader import SHORTEST_ROW_S, GpuLostError, Reader
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import CrashMarker
from pymon.sampler.source import Isolation

_NO_DRIVER = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
_NO_SLICES = (
    "MIG is on but the job sees no slices, so CUDA cannot use the GPU. Ask an admin to create "
    "slices (nvidia-smi mig -cgi PROFILE -C) or turn MIG off (nvidia-smi -mig 0)."
)
_WHOLE_GPU = 0xFFFFFFFF  # In place of a MIG instance's id, in an event
_MOST_XIDS_PER_TICK = 100


class Driver:
    def __init__(self, marker: CrashMarker, log: EventLog) -> None:
        self._marker, self._log = marker, log
        self._description: Row = {}
        self._devices: dict[Device, Isolation] = {}  # All of the job's
        self._readers: dict[Device, Reader] = {}  # Those that still answer
        self._xid_events: Any = None
        self._devices_by_board: dict[int | None, list[Device]] = {}

    def open(
        self, allocation: Allocation, config: Config, job: JobProcesses, now: Callable[[], float]
    ) -> None:
        """Start NVML and a reader for each of the job's GPUs. If NVML does not start, log why."""
        self._marker.calling = CrashMarker.DRIVER
        try:
            pynvml.nvmlInit()
            version = nvml.optional(pynvml.nvmlSystemGetDriverVersion)
            visible = _visible_devices(self._marker)
        except pynvml.NVMLError as error:
            has_gpu = os.path.exists("/dev/nvidia0")
            if error.value in _NO_DRIVER and allocation.is_unscheduled and not has_gpu:
                self._description = NO_GPUS  # This is an ordinary CPU node.
            else:
                message = f"NVML did not start: {nvml.explain(error.value)}"
                self._log.add("driver_unavailable", message, error.value)
            return
        devices, rule, certain = attribute(allocation, visible)
        self._description = {
            "driver_version": version,
            "attribution": rule,
            "attribution_certain": certain,
        }
        self._devices = {gpu: Isolation("this GPU", self._log, gpu.key) for gpu in devices}
        if not devices and any(device.lacks_slices for device in visible):
            self._log.add("mig_without_slices", _NO_SLICES)
        usable = list(filter(self._check_usable, devices))
        self._watch_xids(usable)
        exclusive, pid_check = allocation.from_plugin and rule != "unattributed", PidCheck()
        for device in usable:
            with self._calling(device):
                processes = GpuProcesses(device, job, pid_check, exclusive)
                self._readers[device] = Reader(device, processes, config, self._log, now())
        time.sleep(SHORTEST_ROW_S)  # So that every GPU has a row, even if the job ends at once

    def describe(self) -> Row:
        return {**self._description, "gpus": [device.describe() for device in self._devices]}

    def devices(self) -> list[Device]:
        return list(self._devices)

    def mark_all_shared(self) -> None:
        for device in self._devices:
            if device.shared is not None:
                device.shared = True

    def for_each(self, action: Callable[[Reader], object]) -> None:
        for device, reader in list(self._readers.items()):
            with self._calling(device):
                action(reader)

    def collect_xids(self) -> None:
        """Log the Xid errors that the driver has queued since the last call."""
        if not self._xid_events:
            return
        wait, event = nvml.function("nvmlEventSetWait_v2"), nvml.nvmlEventData_t()
        counts: Counter[tuple[Device, int]] = Counter()
        self._marker.calling = CrashMarker.XID_EVENTS
        for _ in range(_MOST_XIDS_PER_TICK):
            if wait(self._xid_events, byref(event), 0) != pynvml.NVML_SUCCESS:
                break
            for device in self._devices_by_board.get(event.device, []):
                instance = device.gpu_instance
                if instance is None or event.gpuInstanceId in (instance, _WHOLE_GPU):
                    counts[device, event.eventData] += 1
        self._marker.calling = CrashMarker.NOTHING
        for (device, xid), count in counts.items():
            message = f"Xid {xid}" + (f", {count} times" if count > 1 else "")
            self._log.add("xid", message, xid, device.key)

    def _watch_xids(self, devices: list[Device]) -> None:
        if self._marker.has_crashed(CrashMarker.XID_EVENTS):
            message = "Asking for Xid errors hung or crashed, so they are no longer recorded"
            self._log.add("metric_unavailable", message)
        elif devices:
            self._marker.calling = CrashMarker.XID_EVENTS
            self._xid_events = events = nvml.optional(pynvml.nvmlEventSetCreate)
            # Only this one type: a type that the GPU lacks would fail the whole registration.
            xid, watched = pynvml.nvmlEventTypeXidCriticalError, set()
            for device in devices:
                address = cast(device.board, c_void_p).value
                if events and address not in self._devices_by_board:
                    with self._calling(device):
                        register = nvml.function("nvmlDeviceRegisterEvents")
                        if register(device.board, c_ulonglong(xid), events) == pynvml.NVML_SUCCESS:
                            watched.add(address)
                if address not in watched:
                    device.lacks.append("xid_events")
                self._devices_by_board.setdefault(address, []).append(device)

    def _check_usable(self, device: Device) -> bool:
        """Log what is wrong with a device, and return whether it can be called."""
        if device.lacks_slices:
            self._log.add("mig_without_slices", _NO_SLICES, None, device.key)
        if self._marker.has_crashed(device.slot):
            message = "A driver call on this GPU hung or crashed, so it is no longer recorded"
            self._log.add("gpu_skipped", message, None, device.key)
        elif device.board is None:
            self._report_loss(device, device.error_code)
        return device.board is not None

    @contextmanager
    def _calling(self, device: Device) -> Iterator[None]:
        """Put a crash, a hang or an exception in the block down to this GPU alone."""
        self._marker.calling = device.slot
        with self._devices[device]:
            try:
                yield
            except GpuLostError:
                self._readers.pop(device, None)
                self._report_loss(device, pynvml.NVML_ERROR_GPU_IS_LOST)
        self._marker.calling = CrashMarker.NOTHING

    def _report_loss(self, device: Device, code: int) -> None:
        message = f"The GPU does not answer: {nvml.explain(code)}"
        self._log.add("gpu_lost", message, code, device.key)


def _visible_devices(marker: CrashMarker) -> list[Device]:
    """List the GPUs in NVML's order, with MIG slices in place of their GPU. Raises NVMLError."""
    devices: list[Device] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu = Device(index, marker.slot_of(index))
        marker.calling = gpu.slot
        if not marker.has_crashed(gpu.slot):
            try:
                _identify(gpu, pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                    continue  # NVML counts it, but it is outside the job's cgroup.
                gpu.error_code = error.value
        gpu.uuid = marker.remember_uuid(gpu.slot, gpu.uuid)
        mode = nvml.optional(pynvml.nvmlDeviceGetMigMode, gpu.handle) if gpu.handle else None
        uses_mig = mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        slices = list(_slices(gpu)) if uses_mig else []
        gpu.lacks_slices = uses_mig and not slices
        devices += slices or [gpu]
    return devices


def _slices(gpu: Device) -> Iterator[Device]:
    for index in range(nvml.optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu.handle) or 0):
        if handle := nvml.optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu.handle, index):
            part = Device(gpu.index, gpu.slot, parent=gpu)
            _identify(part, handle)
            part.gpu_instance = nvml.optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            part.compute_instance = nvml.optional(pynvml.nvmlDeviceGetComputeInstanceId, handle)
            yield part


def _identify(device: Device, handle: Any) -> None:
    device.handle = handle
    device.uuid = nvml.optional(pynvml.nvmlDeviceGetUUID, handle)
    device.name = nvml.optional(pynvml.nvmlDeviceGetName, handle)
