"""When the sampler reads: on a fixed grid, when asked, and often enough in between."""

import math

from pymon.sampler import keeper_link
from pymon.sampler.clock import Clock
from pymon.sampler.keeper_link import Listener
from pymon.sampler.recorder import Recorder

_GLANCE_EVERY_S = 2.5
# Waking is most of what a glance costs. A young job, which may end at any moment, gets more.
_YOUNG_S, _YOUNG_GLANCE_EVERY_S = 10.0, 1.0
_DRAIN_EVERY_S = 5.5  # The driver's ring holds about 12 s, and we may wake late.
# A young job may be killed before its first tick, so it gets partial rows at these ages.
_EARLY_ROWS_AT_S = (0.25, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_SHORTEST_PARTIAL_ROW_S = 0.05  # The kernel counts CPU time in hundredths.
_BETWEEN_PARTIAL_ROWS_S = 0.02
# Both keepers kill us soon after asking us to stop; the C one after 1.2 s.
_LAST_WAIT_FOR_DRIVER_S = 0.4
_STOP_WITHIN_S = 0.95


class DriverHungError(Exception):
    pass


class Ticker:
    def __init__(
        self, recorder: Recorder, listener: Listener, clock: Clock, interval_s: float
    ) -> None:
        self._recorder, self._listener, self._clock = recorder, listener, clock
        self._interval_s = interval_s
        # Waking later than this means that the job was suspended, and we with it.
        self._frozen_after_s = min(max(interval_s, 2.0), 5.0)
        self._hung_after_s = min(max(3 * interval_s, 5.0), 15.0)
        now = clock.now()
        self._whole_at = self._read_at = -math.inf
        self._awake_at = self._glanced_at = self._drained_at = now
        self._tick_at = self._next_tick(now)
        self._early = [max(age, now) for age in _EARLY_ROWS_AT_S if age < self._tick_at - 0.2]
        self._said_alive_at = -math.inf
        self._driver_pending = True

    def run(self) -> None:
        while not self._listener.stop_asked:
            self._say_alive()
            frozen = self._sleep()
            if not self._listener.stop_asked or frozen:
                self._act(frozen)
        self._finish()

    @property
    def _glance_s(self) -> float:
        return _YOUNG_GLANCE_EVERY_S if self._awake_at < _YOUNG_S else _GLANCE_EVERY_S

    def _next_tick(self, now: float) -> float:
        """Always a multiple of the interval, so that lateness never adds up."""
        soonest = now + min(self._interval_s / 4, 0.5)
        return math.ceil(soonest / self._interval_s) * self._interval_s

    def _say_alive(self) -> None:
        now = self._clock.now()
        if now - self._said_alive_at >= _YOUNG_GLANCE_EVERY_S / 2:
            self._said_alive_at = now
            longest_sleep_s = min(_GLANCE_EVERY_S, self._interval_s) + _YOUNG_GLANCE_EVERY_S
            keeper_link.say("alive", f"{longest_sleep_s + self._hung_after_s:g}")

    def _sleep(self) -> bool:
        """Until something is due. Returns whether we were frozen meanwhile."""
        wake_at = self._glanced_at + self._glance_s
        if wake_at > self._tick_at - self._glance_s / 4:
            wake_at = self._tick_at
        if self._early:
            wake_at = min(wake_at, self._early[0])
        if self._listener.rows_asked:
            wake_at = min(wake_at, self._partial_allowed_at())
        now = self._clock.now()
        self._listener.wait(wake_at - now)
        return self._clock.now() - max(wake_at, self._awake_at) > self._frozen_after_s

    def _partial_allowed_at(self) -> float:
        return max(
            self._whole_at + _SHORTEST_PARTIAL_ROW_S, self._read_at + _BETWEEN_PARTIAL_ROWS_S
        )

    def _act(self, frozen: bool) -> None:
        self._follow_driver_start()
        now = self._clock.now()
        while self._early and self._early[0] <= now:
            self._listener.rows_asked = bool(self._early.pop(0))
        if frozen:
            self._leave_gap()
        elif now >= self._tick_at:
            self._read(now, whole=True)
        elif self._listener.rows_asked and now >= self._partial_allowed_at():
            self._read(now, whole=False)
        elif now >= self._glanced_at + self._glance_s:
            self._glanced_at = now
            self._recorder.glance()
            if now >= self._drained_at + _DRAIN_EVERY_S:
                self._drained_at = now
                self._recorder.drain(now)
        self._awake_at = self._clock.now()
        # Had a call really taken this long, the keeper would have killed us.
        if self._awake_at - now > self._hung_after_s:
            self._leave_gap()

    def _read(self, now: float, whole: bool) -> None:
        self._listener.rows_asked = False
        readings = self._recorder.read(now, whole)
        self._read_at = self._glanced_at = self._drained_at = now
        done_at = self._clock.now()
        if done_at - now <= self._hung_after_s:
            self._recorder.write(now, readings, whole)
        if whole:
            self._whole_at, self._tick_at = now, self._next_tick(done_at)

    def _leave_gap(self) -> None:
        now = self._clock.now()
        self._recorder.leave_gap(now)
        self._whole_at = self._glanced_at = self._drained_at = now
        self._awake_at = self._clock.now()
        self._tick_at = self._next_tick(self._awake_at)

    def _follow_driver_start(self) -> None:
        start = self._recorder.driver_start
        if not self._driver_pending:
            return
        if not start.pending:
            self._driver_pending = False
            self._recorder.take_up_driver()
            if start.driver and self._clock.now() + 0.4 < self._tick_at:
                self._early = sorted([*self._early, self._clock.now() + 0.15])
        elif start.has_hung():
            self._recorder.close(_STOP_WITHIN_S)
            raise DriverHungError("the NVIDIA driver hung while starting")

    def _finish(self) -> None:
        deadline = self._clock.now() + _STOP_WITHIN_S
        self._recorder.driver_start.wait(_LAST_WAIT_FOR_DRIVER_S)
        self._recorder.take_up_driver()
        now = self._clock.now()
        if now >= self._whole_at + _SHORTEST_PARTIAL_ROW_S:
            self._read(now, whole=False)
        self._recorder.close(deadline - self._clock.now())
