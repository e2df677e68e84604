"""Records the job's GPUs through NVML. pynvml is imported only for a job that may have some."""

import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from pymon.config import Config
from pymon.recording.journal import EventLog, Row
from pymon.recording.launch import Launch
from pymon.sampler.clock import Clock
from pymon.sampler.gpu.attribution import NO_GPUS, Allocation, Device
from pymon.sampler.gpu.calls import Caller, Lane
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import CrashMarker, Listener, start_thread
from pymon.sampler.source import Isolation, Source, Tick

if TYPE_CHECKING:
    from pymon.sampler.gpu.driver import Driver

_DRAIN_EVERY_S = 5.5  # The driver's rings hold 12 to 14 s of samples, and a poll may come late.


class NvmlSource(Source):
    """Fills the `gpu` and `processes` tables.

    NVML can take many seconds to start, so a thread does that while the host is already recorded.
    Afterwards only the main thread may use this source. No method waits long for a blocked driver.
    """

    def __init__(
        self,
        launch: Launch,
        config: Config,
        clock: Clock,
        marker: CrashMarker,
        processes: JobProcesses,
        log: EventLog,
        gpus_are_shared: Callable[[], bool],
        listener: Listener,
    ) -> None:
        self._clock, self._log, self._gpus_are_shared = clock, log, gpus_are_shared
        self._allocation = allocation = Allocation(launch)
        self._driver: Driver | None = None
        self._opened: Driver | None = None  # Where the start-up thread leaves the driver
        self._started = threading.Event()
        self._init_lane = Lane(CrashMarker.DRIVER)
        self.drained_at = clock.now()
        self._processes_listed = self._is_closed = False

        def start() -> None:
            try:
                from pymon.sampler.gpu.driver import Driver
            except (ImportError, AttributeError) as error:
                message = f"pynvml cannot be used, so reinstall nvidia-ml-py: {error}"
                log.add("driver_unavailable", message)
            else:
                with Isolation("NVML", log):
                    caller = Caller(marker, clock.now, listener.is_stopping)
                    self._opened = Driver(allocation, config, processes, clock, marker, caller, log)
                    self._opened.open(self._init_lane)
            self._started.set()
            listener.wake()

        if allocation.is_empty:
            self._started.set()
        elif marker.has_crashed(marker.DRIVER):
            log.add("driver_unavailable", "NVML crashed, so it is no longer called")
            self._started.set()
        else:
            start_thread(start)

    def is_starting(self, timeout_s: float) -> bool:
        if self._started.wait(timeout_s):
            self._driver = self._opened
            return False
        return True

    def read(self, tick: Tick) -> None:
        self._tend(tick.now)
        if driver := self._driver:
            self.drained_at = tick.now
            if self._gpus_are_shared():
                driver.mark_all_shared()
            # A partial tick lists processes only if the job might otherwise end with none listed.
            list_processes = tick.whole or not self._processes_listed
            readings = driver.for_each(
                lambda reader: reader.read(tick.now, tick.whole, list_processes),
                drains=True,
                ends_row=tick.whole,
            )
            tick.rows["gpu"] += (reading.row for reading in readings if reading)
            for reading in filter(None, readings):
                tick.rows["processes"] += reading.process_rows()
            self._processes_listed |= bool(tick.rows["processes"])
            driver.collect_xids()

    def poll(self, now: float) -> None:
        if self._is_closed:
            return
        self._tend(now)
        if self._driver and now >= self.drained_at + _DRAIN_EVERY_S:
            self.drained_at = now
            self._driver.for_each(lambda reader: reader.drain(now), drains=True)

    def devices(self) -> list[Device]:
        return self._driver.devices() if self._driver else []

    def utilisation_now(self) -> dict[int, int | None]:
        """Return each GPU's point reading, by index."""
        found = self._driver.for_each(lambda r: r.utilisation_now()) if self._driver else []
        return {index: util for reading in found for index, util in reading.items()}

    def utilisation_at(self, moment: float, indices: Collection[int]) -> int | None:
        """Return the lowest utilisation among these GPUs at a moment of the last few seconds."""
        found: list[int | None] = []
        if self._driver and indices:
            ago_s = self._clock.now() - moment
            for reader in self._driver.readers():
                found += reader.utilisation_ago(ago_s, indices)
        return min((util for util in found if util is not None), default=None)

    def skip_to(self, now: float) -> None:
        self._init_lane.forget_time_until(now)
        if self._driver:
            self.drained_at = now
            self._driver.skip_to(now)

    def describe(self) -> Row:
        return {
            **dict.fromkeys(("driver_version", "attribution", "attribution_certain")),
            "gpus_allocated": self._allocation.count,
            "gpus": [],
            **(NO_GPUS if self._allocation.is_empty else {}),
            **(self._driver.describe() if self._driver else {}),
        }

    def close(self) -> None:
        self._is_closed = True
        self._init_lane.is_starting = False  # A short job is told of a shorter wait too.
        self._init_lane.report_block(self._clock.now(), self._log, [None])
        if self._driver:
            self._driver.collect_xids()
            self._driver.for_each(lambda reader: reader.report_ecc_errors())

    def _tend(self, now: float) -> None:
        self._init_lane.report_block(now, self._log, [None])
        self._init_lane.report_answer(self._log)
        if self._driver:
            self._driver.tend()
