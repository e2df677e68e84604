"""Records the job's GPUs through NVML. pynvml is imported only for a job that may have some."""

import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from pymon.config import Config
from pymon.recording.journal import EventLog, Row
from pymon.recording.launch import Launch
from pymon.sampler.clock import Clock
from pymon.sampler.gpu.attribution import NO_GPUS, Allocation, Device
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import CrashMarker, start_thread
from pymon.sampler.source import Isolation, Source, SourceHungError, Tick

if TYPE_CHECKING:
    from pymon.sampler.gpu.driver import Driver

# Without persistence mode the driver takes seconds to start each GPU, at nvmlInit or at first use.
_INIT_TIMEOUT_S = 60.0
_GPU_TIMEOUT_S = 15.0
_LONGEST_STEP_S = 2.0
_DRAIN_EVERY_S = 5.5  # The driver's rings hold about 12 s of samples, and a poll may come late.


class NvmlSource(Source):
    """Fills the `gpu` and `processes` tables.

    NVML can take many seconds to start, so a thread does that while the host is already recorded.
    Afterwards only the main thread calls it, and the keeper is what catches a hung call.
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
        on_started: Callable[[], None],
    ) -> None:
        self._clock, self._marker, self._gpus_are_shared = clock, marker, gpus_are_shared
        self._allocation = allocation = Allocation(launch)
        self._driver: Driver | None = None
        self._opened: Driver | None = None  # Where the start-up thread leaves the driver
        self._started = threading.Event()
        self._last_call, self._waited_s, self._checked_at = marker.NOTHING, 0.0, time.monotonic()
        self.drained_at, self._steps_back = clock.now(), clock.steps_back
        self._processes_listed = False

        def start() -> None:
            try:
                from pymon.sampler.gpu.driver import Driver
            except (ImportError, AttributeError) as error:
                message = f"pynvml cannot be used, so reinstall nvidia-ml-py: {error}"
                log.add("driver_unavailable", message)
            else:
                self._opened = Driver(marker, log)
                with Isolation("NVML", log):
                    self._opened.open(allocation, config, processes, clock.now)
            marker.calling = marker.NOTHING
            self._started.set()
            on_started()

        if allocation.is_empty:
            self._started.set()
        elif marker.has_crashed(marker.DRIVER):
            log.add("driver_unavailable", "NVML hung or crashed, so it is no longer called")
            self._started.set()
        else:
            start_thread(start)

    def is_starting(self, timeout_s: float) -> bool:
        if self._started.wait(timeout_s):
            self._driver = self._opened
            return False
        # The main thread keeps sending heartbeats, so the keeper cannot see this hang. Time is
        # added in bounded steps, so that time in which the job was suspended does not count.
        now, call = time.monotonic(), self._marker.calling
        step_s, self._checked_at = min(now - self._checked_at, _LONGEST_STEP_S), now
        self._waited_s = self._waited_s + step_s if call == self._last_call else 0.0
        self._last_call = call
        limit_s = _INIT_TIMEOUT_S if call == CrashMarker.DRIVER else _GPU_TIMEOUT_S
        if call != CrashMarker.NOTHING and self._waited_s > limit_s:
            raise SourceHungError("the NVIDIA driver hung while starting")
        return True

    def read(self, tick: Tick) -> None:
        if driver := self._driver:
            self._prepare_to_drain(driver, tick.now)
            if self._gpus_are_shared():
                driver.mark_all_shared()
            # A partial tick lists processes only if the job might otherwise end with none listed.
            list_processes = tick.whole or not self._processes_listed
            driver.for_each(lambda reader: reader.read(tick, list_processes))
            self._processes_listed |= bool(tick.rows["processes"])
            driver.collect_xids()

    def poll(self, now: float) -> None:
        if self._driver and now >= self.drained_at + _DRAIN_EVERY_S:
            self._prepare_to_drain(self._driver, now)
            self._driver.for_each(lambda reader: reader.drain(now))

    def devices(self) -> list[Device]:
        return self._driver.devices() if self._driver else []

    def utilisation_now(self) -> dict[int, int | None]:
        """Return each GPU's point reading, by index."""
        found: dict[int, int | None] = {}
        if self._driver:
            self._driver.for_each(lambda reader: found.update(reader.utilisation_now()))
        return found

    def utilisation_at(self, moment: float, indices: Collection[int]) -> int | None:
        """Return the lowest utilisation among these GPUs at a moment of the last few seconds."""
        found: list[int | None] = []
        if self._driver and indices:
            ago_s = self._clock.now() - moment
            self._driver.for_each(
                lambda reader: found.extend(reader.utilisation_ago(ago_s, indices))
            )
        return min((util for util in found if util is not None), default=None)

    def skip_to(self, now: float) -> None:
        if self._driver:
            self._prepare_to_drain(self._driver, now)
            self._driver.for_each(lambda reader: reader.skip_to(now))

    def describe(self) -> Row:
        return {
            **dict.fromkeys(("driver_version", "attribution", "attribution_certain")),
            "gpus_allocated": self._allocation.count,
            "gpus": [],
            **(NO_GPUS if self._allocation.is_empty else {}),
            **(self._driver.describe() if self._driver else {}),
        }

    def close(self) -> None:
        if self._driver:
            self._driver.collect_xids()
            self._driver.for_each(lambda reader: reader.report_ecc_errors())

    def _prepare_to_drain(self, driver: "Driver", now: float) -> None:
        self.drained_at = now
        # Samples may be stamped by the node's clock. After a step back, none would look new.
        if self._steps_back != self._clock.steps_back:
            self._steps_back = self._clock.steps_back
            driver.for_each(lambda reader: reader.discard_samples())
