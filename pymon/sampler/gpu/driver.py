"""Starts NVML, finds the job's GPUs and calls each in turn. One that fails stops no other."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import pynvml

from pymon.config import Config
from pymon.recording.journal import EventLog, Row
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import nvml
from pymon.sampler.gpu.attribution import NO_GPUS, Allocation, Device, attribute
from pymon.sampler.gpu.calls import BLOCKED_AFTER_S, Caller, Lane
from pymon.sampler.gpu.processes import GpuProcesses, PidCheck
from pymon.sampler.gpu.reader import SHORTEST_ROW_S, GpuLostError, GpuReader
from pymon.sampler.gpu.xids import Xids
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import CrashMarker
from pymon.sampler.source import Isolation

_Result = TypeVar("_Result")

_NO_DRIVER = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
_NO_SLICES = (
    "MIG is on but the job sees no slices, so CUDA cannot use the GPU. Ask an admin to create "
    "slices (nvidia-smi mig -cgi PROFILE -C) or turn MIG off (nvidia-smi -mig 0)."
)
# How long a GPU is waited for before the next is started, at start-up and after a block
_START_WAIT_S, _RESUME_WAIT_S = 5.0, 0.05
_RING_S = 12.0  # The driver keeps its utilisation samples for at least this long.


class _Board(Lane):
    """One of the GPUs that NVML counts, with its MIG slices."""

    def __init__(self, index: int, marker: CrashMarker) -> None:
        super().__init__(marker.slot_of(index))
        self.index = index
        nameless = Device(index, self.slot)
        nameless.uuid = marker.remember_uuid(self.slot, None)
        self.visible = [nameless]
        self.is_identified = marker.has_crashed(self.slot)
        self.own: list[Device] = []  # The job's
        self.is_ready = False  # It answered in time, so ticks call it.
        self.row_is_lost = True  # Its next row must start afresh.
        self.drained_at = -math.inf

    @property
    def is_chosen(self) -> bool:
        """Say whether the job's devices were chosen after this GPU had been identified."""
        return self.is_identified and all(device in self.visible for device in self.own)


class Driver:
    """Only one thread at a time may use it. Only `open` waits for a call that blocks."""

    def __init__(
        self,
        allocation: Allocation,
        config: Config,
        job: JobProcesses,
        clock: Clock,
        marker: CrashMarker,
        caller: Caller,
        log: EventLog,
    ) -> None:
        self._allocation, self._config, self._job = allocation, config, job
        self._clock, self._marker, self._caller, self._log = clock, marker, caller, log
        self._isolation = Isolation("NVML", log)
        self._description: Row = {}
        self._boards: list[_Board] = []
        self._attributed: list[Device] | None = None  # The visible devices at the last attribution
        self._devices: dict[Device, Isolation] = {}  # All of the job's
        self._opened: set[Device] = set()
        self._readers: dict[Device, GpuReader] = {}  # Those that are not lost
        self._pid_check = PidCheck()
        self._xids, self._xid_lane = Xids(log), Lane(CrashMarker.XID_EVENTS)

    def open(self, lane: Lane) -> None:
        """Start NVML in that lane, and then the job's GPUs. If NVML does not start, log why."""
        self._start(lane, self._initialise, 0).wait()
        if "driver_version" not in self._description:
            return
        for board in self._boards:
            if not board.is_identified:
                self._start(board, partial(self._identify, board), _START_WAIT_S)
        if self._marker.has_crashed(CrashMarker.XID_EVENTS):
            message = "Asking for Xid errors crashed, so they are no longer recorded"
            self._log.add("metric_unavailable", message)
        else:
            self._start(self._xid_lane, self._xids.open, _START_WAIT_S)
        self._attribute()
        self._resume(_START_WAIT_S)
        time.sleep(SHORTEST_ROW_S)  # So that every GPU has a row, even if the job ends at once

    def describe(self) -> Row:
        description = {**self._description, "gpus": [gpu.describe() for gpu in self._devices]}
        if self._devices and all(device.used is not None for device in self._devices):
            description["attribution_certain"] = True
            if description["attribution"] == "unattributed":
                description["attribution"] = "processes"
        return description

    def devices(self) -> list[Device]:
        return list(self._devices)

    def readers(self) -> list[GpuReader]:
        """List the readers that no other thread is using. The caller must not call the driver."""
        return [reader for _, _, reader in self._ready()]

    def mark_all_shared(self) -> None:
        for device in self._devices:
            if device.shared is not None:
                device.shared = True

    def for_each(
        self, action: Callable[[GpuReader], _Result], drains: bool = False, ends_row: bool = False
    ) -> list[_Result]:
        """Apply `action` to each GPU that answers, and return the results that came in time."""
        now, ready = self._clock.now(), self._ready()
        results = self._caller.call_in_turn(
            [(board, partial(self._call, device, action)) for board, device, _ in ready]
        )
        for board, _, _ in ready[: len(results)] if drains else ():
            board.drained_at = now
        if len(results) < len(ready):
            ready[len(results)][0].row_is_lost |= ends_row
            self._test_every_gpu()
        elif ready:
            self._blame_silent_gpus(now)
        return [result for result in results if result is not None]

    def collect_xids(self) -> None:
        """Log new Xid errors. While no GPU answers, this call is not waited for either."""
        if self._devices and self._xids.events and self._xid_lane.is_free:
            collect = partial(self._isolated, self._xids.collect)
            if any(board.is_ready for board in self._boards):
                self._caller.call_in_turn([(self._xid_lane, collect)])
            elif not self._caller.has_given_up:
                self._caller.start(self._xid_lane, collect, _RESUME_WAIT_S)

    def skip_to(self, now: float) -> None:
        """Start every row afresh after a suspension, which is no part of any call's duration."""
        for board in self._boards:
            board.row_is_lost = True
            board.forget_time_until(now)
        self._test_every_gpu()

    def tend(self) -> None:
        """Go on with the GPUs whose blocked calls have returned, and log blocks and their ends."""
        if "driver_version" in self._description and not self._caller.has_given_up:
            self._attribute()
            self._resume(_RESUME_WAIT_S)
        self._report_blocks()

    def _report_blocks(self) -> None:
        now = self._clock.now()
        for board in self._boards:
            if board.is_ready or (board.is_identified and not board.own):
                board.report_answer(self._log)
            elif board.own:
                board.report_block(now, self._log, [device.key for device in board.own])
            elif not self._description.get("attribution_certain"):  # It may be the job's.
                board.report_block(now, self._log, [None])

    def _ready(self) -> list[tuple[_Board, Device, GpuReader]]:
        return [
            (board, device, reader)
            for board in self._boards
            if board.is_ready and board.is_free
            for device in board.own
            if (reader := self._readers.get(device))
        ]

    def _test_every_gpu(self) -> None:
        """Find out which GPUs answer, without a tick's having to wait for each in turn."""
        for board in self._boards:
            board.is_ready = False
        self.tend()

    def _resume(self, wait_s: float) -> None:
        for board in self._boards:
            if board.is_free and board.own and not board.is_ready and board.is_chosen:
                self._start(board, partial(self._prepare, board), wait_s)

    def _prepare(self, board: _Board) -> None:
        """Open a board's devices, or try all of their calls. If that is quick, ticks may follow."""
        began = self._clock.now()
        keeps_row = not board.row_is_lost and began - board.drained_at < _RING_S
        in_time = True
        for device in board.own:
            called_at = self._clock.now()
            if device not in self._opened:
                self._open(device)
            else:
                self._call(device, GpuReader.try_calls if keeps_row else GpuReader.start_row)
            in_time &= self._clock.now() - called_at < BLOCKED_AFTER_S
        board.row_is_lost = not (in_time or keeps_row)
        if in_time:
            board.drained_at, board.is_starting, board.is_ready = began, False, True

    def _blame_silent_gpus(self, now: float) -> None:
        """Note that some GPUs have just answered, and log any whose call blocks in spite of it."""
        for board in self._boards:
            for device in board.own if board.is_singled_out(now) else ():
                message = "A driver call on this GPU does not return, while other GPUs answer"
                self._log.add("gpu_skipped", message, None, device.key)
        if self._xid_lane.is_singled_out(now):
            message = "The call for Xid errors does not return, so none is recorded until it does"
            self._log.add("metric_unavailable", message)

    def _initialise(self) -> None:
        try:
            pynvml.nvmlInit()
            version = nvml.optional(pynvml.nvmlSystemGetDriverVersion)
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            has_gpu = os.path.exists("/dev/nvidia0")
            if error.value in _NO_DRIVER and self._allocation.is_unscheduled and not has_gpu:
                self._description = NO_GPUS  # This is an ordinary CPU node.
            else:
                message = f"NVML did not start: {nvml.explain(error.value)}"
                self._log.add("driver_unavailable", message, error.value)
            return
        self._boards = [_Board(index, self._marker) for index in range(count)]
        self._description = {"driver_version": version}

    def _identify(self, board: _Board) -> None:
        board.visible = _visible_devices(board.index, self._marker)
        board.is_identified = True

    def _attribute(self) -> None:
        """Choose the job's devices, and choose again when a GPU that was blocked is identified."""
        visible = [device for board in self._boards for device in board.visible]
        if visible == self._attributed:
            return
        self._attributed = visible
        devices, rule, certain = attribute(self._allocation, visible)
        self._description |= {"attribution": rule, "attribution_certain": certain}
        self._devices = {
            gpu: self._devices.get(gpu) or Isolation("this GPU", self._log, gpu.key)
            for gpu in devices
        }
        for board in self._boards:
            if (own := [gpu for gpu in devices if gpu.index == board.index]) != board.own:
                board.own, board.is_ready = own, False
        if not devices and any(device.lacks_slices for device in visible):
            self._log.add("mig_without_slices", _NO_SLICES)

    def _open(self, device: Device) -> None:
        """Make a device's reader, or log why it can have none."""
        self._opened.add(device)
        if device.lacks_slices:
            self._log.add("mig_without_slices", _NO_SLICES, None, device.key)
        if self._marker.has_crashed(device.slot):
            message = "A driver call on this GPU crashed, so it is no longer recorded"
            self._log.add("gpu_skipped", message, None, device.key)
        elif device.board is None:
            self._report_loss(device, device.error_code)
        else:
            is_attributed = self._description["attribution"] != "unattributed"
            exclusive = self._allocation.is_whole_job and is_attributed
            with self._calling(device):
                self._xids.watch(device)
                processes = GpuProcesses(device, self._job, self._pid_check, exclusive)
                device.used = False if self._allocation.goes_by_use else None
                reader = GpuReader(device, processes, self._config, self._log, self._clock)
                self._readers[device] = reader

    def _call(self, device: Device, action: Callable[[GpuReader], _Result]) -> _Result | None:
        if reader := self._readers.get(device):
            with self._calling(device):
                self._xids.watch(device)  # In case the event set came late
                return action(reader)
        return None

    @contextmanager
    def _calling(self, device: Device) -> Iterator[None]:
        """Put an exception in the block down to this GPU alone."""
        with self._devices.get(device, self._isolation):
            try:
                yield
            except GpuLostError:
                self._readers.pop(device, None)
                self._report_loss(device, pynvml.NVML_ERROR_GPU_IS_LOST)

    def _start(self, lane: Lane, work: Callable[[], None], wait_s: float) -> threading.Event:
        return self._caller.start(lane, partial(self._isolated, work), wait_s)

    def _isolated(self, work: Callable[[], None]) -> None:
        with self._isolation:
            work()

    def _report_loss(self, device: Device, code: int) -> None:
        message = f"The GPU does not answer: {nvml.explain(code)}"
        self._log.add("gpu_lost", message, code, device.key)


def _visible_devices(index: int, marker: CrashMarker) -> list[Device]:
    """List the GPU at that index of NVML's, or its MIG slices in its place."""
    gpu = Device(index, marker.slot_of(index))
    try:
        _identify(gpu, pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return []  # NVML counts it, but it is outside the job's cgroup.
        gpu.error_code = error.value
    gpu.uuid = marker.remember_uuid(gpu.slot, gpu.uuid)
    mode = nvml.optional(pynvml.nvmlDeviceGetMigMode, gpu.handle) if gpu.handle else None
    uses_mig = mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    slices = list(_slices(gpu)) if uses_mig else []
    gpu.lacks_slices = uses_mig and not slices
    return slices or [gpu]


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
