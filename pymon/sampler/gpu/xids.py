"""Logs the Xid errors of the job's GPUs."""

from collections import Counter
from ctypes import byref, c_ulonglong, c_void_p, cast
from typing import Any

import pynvml

from pymon.recording.journal import EventLog
from pymon.sampler.gpu import nvml
from pymon.sampler.gpu.attribution import Device

_WHOLE_GPU = 0xFFFFFFFF  # In place of a MIG instance's id, in an event
_MOST_XIDS_PER_TICK = 100  # The rest stay in the driver's queue until the next tick.


class Xids:
    """Every method calls the driver."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._is_open = False
        self.events: Any = None
        self._seen: set[Device] = set()
        self._watched: dict[int | None, list[Device]] = {}  # By the address of their board

    def open(self) -> None:
        self.events = nvml.optional(pynvml.nvmlEventSetCreate)
        self._is_open = True

    def watch(self, device: Device) -> None:
        """Register a device's board, once. This does nothing until `open` has returned."""
        if not self._is_open or device in self._seen:
            return
        self._seen.add(device)
        address = cast(device.board, c_void_p).value
        # Only this one type: a type that the GPU lacks would fail the whole registration.
        xid = c_ulonglong(pynvml.nvmlEventTypeXidCriticalError)
        register = nvml.function("nvmlDeviceRegisterEvents")
        if address in self._watched or (
            self.events and register(device.board, xid, self.events) == pynvml.NVML_SUCCESS
        ):
            self._watched.setdefault(address, []).append(device)
        else:
            device.lacks.append("xid_events")

    def collect(self) -> None:
        """Log the Xid errors that the driver has queued since the last call."""
        wait, event = nvml.function("nvmlEventSetWait_v2"), nvml.nvmlEventData_t()
        counts: Counter[tuple[Device, int]] = Counter()
        for _ in range(_MOST_XIDS_PER_TICK):
            if wait(self.events, byref(event), 0) != pynvml.NVML_SUCCESS:
                break
            for device in self._watched.get(event.device, []):
                instance = device.gpu_instance
                if instance is None or event.gpuInstanceId in (instance, _WHOLE_GPU):
                    counts[device, event.eventData] += 1
        for (device, xid), count in counts.items():
            message = f"Xid {xid}" + (f", {count} times" if count > 1 else "")
            self._log.add("xid", message, xid, device.key)
