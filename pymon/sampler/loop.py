"""Runs the sampler's main loop: `Loop` decides when to read, and `Collector` reads and stores."""

import math
import os
import time

import pymon
from pymon.config import load_config
from pymon.recording import journal
from pymon.recording.journal import EventLog, Row
from pymon.recording.launch import Launch
from pymon.sampler import keeper_link
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import NvmlSource
from pymon.sampler.host import HostSource
from pymon.sampler.inbox import Inbox
from pymon.sampler.job_processes import find_job_processes
from pymon.sampler.keeper_link import CrashMarker, Listener
from pymon.sampler.source import Sources, Tick
from pymon.sampler.stacks import StackSource
from pymon.sampler.states import StateSource
from pymon.sampler.storage import Storage
from pymon.system.cgroups import find_job_cgroup

_POLL_EVERY_S = 2.5
# Waking costs more than most of the work, so ticks this close need no poll unless a source asks.
_LONGEST_SLEEP_S = 5.0
# A job that has just started may end at any moment, so it is polled more often,
_YOUNG_S, _YOUNG_POLL_EVERY_S = 10.0, 1.0
# and it gets partial rows at these ages, as long as they come before its first tick.
_EARLY_ROWS_AT_S = (0.25, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_SHORTEST_PARTIAL_ROW_S = 0.05  # The kernel counts CPU time in hundredths of a second.
_BETWEEN_PARTIAL_ROWS_S = 0.02
# The keeper kills the sampler 1.2 s after asking it to stop. Both of these fit within that.
_STOP_TIMEOUT_S = 0.95
_LAST_WAIT_FOR_SOURCES_S = 0.4


class Collector:
    """Reads the sources, and hands their rows and the node's description to `Storage`."""

    def __init__(
        self, launch: Launch, clock: Clock, marker: CrashMarker, listener: Listener
    ) -> None:
        self._clock = clock
        self._log = log = EventLog()
        if launch.restarts:
            message = f"The sampler was restarted: {launch.restart_reason or 'it stopped'}"
            log.add("sampler_restarted", message, launch.restarts)
        config = load_config(with_users_file=False)  # The home directory may be on a hung server.
        cgroup = find_job_cgroup(launch.slurm_id or "")
        processes = find_job_processes(launch, cgroup, clock.start_since_boot_s)
        self._storage = storage = Storage(launch, config, clock, log)
        self._inbox = Inbox(launch, lambda: storage.directory)
        self.sources = sources = Sources({}, launch.interval_ms / 1000, log)
        sources.add("the host", lambda: HostSource(launch, cgroup, processes, log))
        gpus = sources.add(
            "NVML",
            lambda: NvmlSource(
                launch,
                config,
                clock,
                marker,
                processes,
                log,
                storage.gpus_are_shared,
                listener,
            ),
        )
        states = sources.add("the GPUs' states", StateSource)
        if gpus and states:
            stacks = sources.add(
                "stacks",
                lambda: StackSource(
                    launch, config, clock, processes, gpus, states, log, storage.append
                ),
            )
        if gpus and states and (rule := launch.idle_rule(config)):
            from pymon.sampler.guard import GuardSource  # Other jobs save its memory.
            from pymon.sampler.guard.signs import Sampler

            parts = Sampler(
                clock,
                gpus,
                states,
                stacks,
                processes,
                self._inbox,
                storage,
                log,
                listener.ask_for_rows,
            )
            sources.add("the guard", lambda: GuardSource(rule, launch, parts))
        if gpus and (url := config.dcgm_exporter):
            from pymon.sampler.exporter import ExporterSource  # Other sites save its memory.

            # It comes after the stacks and the guard, which must not go by figures that lag.
            sources.add(
                "dcgm-exporter",
                lambda: ExporterSource(
                    url, launch.interval_ms / 1000, clock.now, gpus.devices, log
                ),
            )
        self._node: Row = {
            "node": launch.node,
            "attempt": launch.attempt,
            "start_ms": clock.start_ms,
            "began_ms": launch.began_ms,
            "pid": os.getpid(),
            "interval_s": launch.interval_ms / 1000,
            "launch": launch.launcher,
            "pymon_version": pymon.__version__,
        }
        self._last_partial: Tick | None = None

    def is_starting(self, timeout_s: float = 0) -> bool:
        return any(self.sources.call(lambda source: source.is_starting(timeout_s)))

    def poll(self, now: float) -> None:
        self._check_clock()
        self.sources.call(lambda source: source.poll(now))
        if events := self._log.take():
            self._append(journal.lines("events", self._clock.unix_ms(self._clock.now()), events))

    def needs_polls(self, now: float) -> bool:
        return any(self.sources.call(lambda source: source.needs_polls(now)))

    def wake_at(self) -> float:
        return min(self.sources.call(lambda source: source.wake_at()), default=math.inf)

    def wake(self, now: float) -> None:
        self.sources.call(lambda source: source.wake(now) if now >= source.wake_at() else None)

    def read(self, tick: Tick) -> None:
        self._check_clock()
        self.sources.read(tick)

    def write(self, tick: Tick) -> None:
        tick.rows["events"] = self._log.take()
        time_ms, partial = self._clock.unix_ms(tick.now), not tick.whole
        texts = (journal.lines(table, time_ms, rows, partial) for table, rows in tick.rows.items())
        self._append("".join(texts))
        self._last_partial = tick if partial else None

    def leave_gap(self, now: float) -> None:
        """Record nothing for the time until `now`, except what partial rows already cover."""
        if self._last_partial:
            # Readers drop a partial row that has a successor, so write it again as a whole one.
            tick = Tick(self._last_partial.now, whole=True)
            tick.rows |= {table: self._last_partial.rows[table] for table in ("gpu", "host")}
            self.write(tick)
        self.sources.call(lambda source: source.skip_to(now))

    def close(self, timeout_s: float) -> None:
        self.sources.call(lambda source: source.close())
        self.poll(self._clock.now())
        self._describe_node()
        deadline = time.monotonic() + timeout_s
        self._storage.close(timeout_s)
        self._inbox.close(deadline - time.monotonic())

    def _append(self, text: str) -> None:
        self._describe_node()
        self._storage.append(text)

    def _check_clock(self) -> None:
        if step_s := self._clock.wall_step_s():
            way = "forward" if step_s > 0 else "back"
            self._log.add("clock_stepped", f"The node's clock jumped {abs(step_s):.1f} s {way}")

    def _describe_node(self) -> None:
        """Update the node's description, which grows as the driver and Slurm answer."""
        node = dict(self._node)
        for description in self.sources.call(lambda source: source.describe()):
            node |= description
        for share in self._storage.job_description.get("node_shares") or []:
            if node["node"] in share["nodes"]:
                node["cpus"] = share["cpus"] or node.get("cpus")
                node["ram_limit_mib"] = share["ram_mib"] or node.get("ram_limit_mib")
        self._storage.node_description = node


class Loop:
    """Reads on a fixed grid and when the keeper asks, and polls in between."""

    def __init__(self, launch: Launch, clock: Clock) -> None:
        marker = CrashMarker(launch.restart_signal)
        self._clock, self._listener = clock, Listener()
        self._collector = Collector(launch, self._clock, marker, self._listener)
        self._interval_s = interval_s = launch.interval_ms / 1000
        # Waking later than this means that the job was suspended, and the sampler with it.
        self._suspended_after_s = min(max(interval_s, 2.0), 5.0)
        self._hung_after_s = min(max(3 * interval_s, 5.0), 15.0)
        now = self._clock.now()
        self._whole_at = self._read_at = self._heartbeat_at = -math.inf
        self._awake_at = self._polled_at = now
        self._tick_at = self._next_tick(now)
        self._early = [max(age, now) for age in _EARLY_ROWS_AT_S if age < self._tick_at - 0.2]
        self._starting = self._collector.is_starting()

    def run(self) -> None:
        """Sample until the keeper closes stdin."""
        while not self._listener.stop_asked:
            self._poll_s = self._choose_poll_s()
            self._send_heartbeat()
            suspended = self._sleep()
            if not self._listener.stop_asked or suspended:
                self._check_start_up()
                self._do_what_is_due(suspended)
        self._finish()

    def _choose_poll_s(self) -> float:
        if self._awake_at < _YOUNG_S:
            return _YOUNG_POLL_EVERY_S
        needed = self._interval_s > _LONGEST_SLEEP_S or self._collector.needs_polls(self._awake_at)
        return _POLL_EVERY_S if needed else _LONGEST_SLEEP_S

    def _next_tick(self, now: float) -> float:
        """Return a multiple of the interval, so that lateness never adds up."""
        soonest = now + min(self._interval_s / 4, 0.5)
        return math.ceil(soonest / self._interval_s) * self._interval_s

    def _next_partial_row(self) -> float:
        return max(
            self._whole_at + _SHORTEST_PARTIAL_ROW_S, self._read_at + _BETWEEN_PARTIAL_ROWS_S
        )

    def _send_heartbeat(self) -> None:
        """Tell the keeper after how long a silence it should kill the sampler as hung."""
        now = self._clock.now()
        if now - self._heartbeat_at >= _YOUNG_POLL_EVERY_S / 2:
            self._heartbeat_at = now
            longest_sleep_s = min(max(self._poll_s, _POLL_EVERY_S), self._interval_s)
            longest_sleep_s += _YOUNG_POLL_EVERY_S
            keeper_link.send("alive", f"{longest_sleep_s + self._hung_after_s:g}")

    def _sleep(self) -> bool:
        """Sleep until something is due, and return whether the job was suspended meanwhile."""
        wake_at = self._polled_at + self._poll_s
        if wake_at > self._tick_at - self._poll_s / 4:
            wake_at = self._tick_at
        wake_at = min(wake_at, self._collector.wake_at(), *self._early[:1])
        if self._listener.rows_asked:
            wake_at = min(wake_at, self._next_partial_row())
        self._listener.wait(wake_at - self._clock.now())
        return self._clock.now() - max(wake_at, self._awake_at) > self._suspended_after_s

    def _check_start_up(self) -> None:
        """Plan a partial row for just after the sources have started, unless a tick is near."""
        if self._starting and not self._collector.is_starting():
            self._starting = False
            if self._clock.now() + 0.4 < self._tick_at:
                self._early = sorted([*self._early, self._clock.now() + 0.15])

    def _do_what_is_due(self, suspended: bool) -> None:
        now = self._clock.now()
        while self._early and self._early[0] <= now:
            del self._early[0]
            self._listener.rows_asked = True
        if suspended:
            self._leave_gap()
        elif now >= self._tick_at:
            self._record(Tick(now, whole=True))
        elif self._listener.rows_asked and now >= self._next_partial_row():
            self._record(Tick(now, whole=False))
        elif now >= self._polled_at + self._poll_s:
            self._polled_at = now
            self._collector.poll(now)
        self._collector.wake(now)
        self._awake_at = self._clock.now()
        # The job was suspended: the keeper would have killed a sampler that really took this long.
        if self._awake_at - now > self._hung_after_s:
            self._leave_gap()

    def _record(self, tick: Tick) -> None:
        self._listener.rows_asked = False
        self._collector.read(tick)
        self._read_at = self._polled_at = tick.now
        done_at = self._clock.now()
        if done_at - tick.now <= self._hung_after_s:
            self._collector.write(tick)
        if tick.whole:
            self._whole_at, self._tick_at = tick.now, self._next_tick(done_at)

    def _leave_gap(self) -> None:
        self._whole_at = self._polled_at = now = self._clock.now()
        self._collector.leave_gap(now)
        self._awake_at = self._clock.now()
        self._tick_at = self._next_tick(self._awake_at)

    def _finish(self) -> None:
        deadline = self._clock.now() + _STOP_TIMEOUT_S
        self._collector.is_starting(_LAST_WAIT_FOR_SOURCES_S)
        if any(self._collector.sources.call(lambda source: source.is_behind())):
            time.sleep(_SHORTEST_PARTIAL_ROW_S)
        now = self._clock.now()
        if now >= self._whole_at + _SHORTEST_PARTIAL_ROW_S:
            self._record(Tick(now, whole=False))
        self._collector.close(deadline - self._clock.now())
