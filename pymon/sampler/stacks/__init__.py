"""Fills `stacks`, `frames` and `threads`: what the job's programs do while its GPUs wait.

A thread of its own does all the reading, so that a py-spy or a /proc file that hangs costs no
tick. The main thread only tells it about the GPUs, and writes the rows that it has left.
"""

import math
import random
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from pymon.classifiers import frames
from pymon.config import Config, load_config
from pymon.recording.journal import EventLog, Row, lines
from pymon.recording.launch import Launch
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import NvmlSource
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.sampler.stacks.attention import Attention
from pymon.sampler.stacks.pacing import Pacing
from pymon.sampler.stacks.programs import Program, Programs
from pymon.sampler.stacks.reader import StackReader, StackSample
from pymon.sampler.states import StateSource
from pymon.system import procfs, py_spy
from pymon.system.cgroups import JobCgroup, find_job_cgroup

_MIB = 1 << 20
# py-spy takes 10 to 30 MiB. It is not started with less free than this share of the job's limit,
# kept within these sizes.
_FREE_SHARE, _LEAST_FREE, _MOST_FREE = 0.1, 64 * _MIB, 512 * _MIB
_RING_DELAY_S = 0.25  # The driver's sample of a moment appears only once its period has ended.
_LIST_PROCESSES_EVERY_S = 6.0
_YOUNGEST_S = 0.2  # A Python that has only just started has no stack yet.
# How often a worker is read after its program: if this share of that one's samples waited for
# workers, and otherwise
_AWAITED_SHARE, _WORKER_CHANCE_IF_AWAITED, _WORKER_CHANCE = 0.15, 0.5, 0.05
_WORKER_BURST_S = 1
# How much of the visits a program gets. A bystander gets single samples, and no bursts.
_AWAITED_WEIGHT, _WAITING_WEIGHT, _BYSTANDER_WEIGHT = 1.0, 0.25, 0.05
_NEWCOMER_OVERDUE_S = 20.0
_LAST_SAMPLES_S = 0.3  # As the sampler stops, it waits this long for the burst in progress.
_TRIES, _BETWEEN_TRIES_S = 2, 0.1  # At the stack of each rank, for the guard's warning
_MOST_REQUESTS = 2  # One from each of the guard's threads


class CurrentPlace(NamedTuple):
    """Says where one of the job's processes is now."""

    rank: int | None
    pid: int
    place: str


class StackSource(Source):
    def __init__(
        self,
        launch: Launch,
        site: Config,
        clock: Clock,
        processes: JobProcesses,
        gpus: NvmlSource,
        states: StateSource,
        log: EventLog,
        append: Callable[[str], None],
    ) -> None:
        self._clock, self._processes, self._gpus, self._append = clock, processes, gpus, append
        self._attention = Attention(states)
        self._watcher = _Watcher(launch, site, clock, processes, self._attention, log)
        self._started, self._listed_at = False, 0.0

    def read(self, tick: Tick) -> None:
        self._listed_at = tick.now
        if rows := tick.rows["gpu"]:
            was_needed = self._attention.is_needed
            self._attention.take_rows(tick.now, rows)
            self._alert(was_needed)
            if not self._started:  # Without a GPU, nothing waits for the program.
                self._started = True
                start_thread(self._watcher.run)
        # A partial tick may be the last thing that the sampler gets to do.
        self._write(tick.now - _RING_DELAY_S if tick.whole else self._clock.now())

    def poll(self, now: float) -> None:
        self._write(self._gpus.drained_at - _RING_DELAY_S)
        if self._attention.is_needed and now > self._listed_at + _LIST_PROCESSES_EVERY_S:
            self._listed_at = now
            self._processes.update_if_affordable()

    def needs_polls(self, now: float) -> bool:
        return self._attention.is_needed

    def wake_at(self) -> float:
        return self._attention.check_at

    def wake(self, now: float) -> None:
        was_needed = self._attention.is_needed
        self._attention.check_at = math.inf  # So that a failure is not retried at once
        self._attention.take_readings(now, self._gpus.utilisation_now())
        self._alert(was_needed)

    def read_every_rank(self, timeout_s: float) -> list[CurrentPlace]:
        """Record each rank's stack now, whatever the budgets. This is for the guard's threads."""
        found: list[CurrentPlace] = []
        self._ask(lambda: found.extend(self._watcher.visit_all()), timeout_s)
        return found[:]

    def fingerprints(self, pids: Collection[int], timeout_s: float) -> dict[int, int | None]:
        """Give each process a number that changes if its Python code runs. Nothing is recorded."""
        found: dict[int, int | None] = {}
        self._ask(lambda: found.update(self._watcher.fingerprints(pids)), timeout_s)
        return dict(found)

    def _ask(self, work: Callable[[], None], timeout_s: float) -> None:
        """Have the thread that reads stacks do this next, unless it is stuck."""
        if self._started and len(self._watcher.requests) < _MOST_REQUESTS:
            self._watcher.requests.append((work, done := threading.Event()))
            self._watcher.changed.set()
            self._watcher.end_burst()
            done.wait(timeout_s)

    def close(self) -> None:
        self._watcher.stop()
        self._write(self._clock.now())

    def _alert(self, was_needed: bool) -> None:
        if self._attention.is_needed != was_needed:
            self._watcher.changed.set()

    def _write(self, until: float) -> None:
        waiting, text = self._watcher.rows, ""
        while waiting and waiting[0][0] <= until:
            moment, table, row, gpus = waiting.popleft()
            if table == "stacks":
                row["util_pct"] = self._gpus.utilisation_at(moment, gpus)
            text += lines(table, self._clock.unix_ms(moment), [row])
        if text:
            self._append(text)


class _Watcher:
    """The thread that visits one program at a time."""

    def __init__(
        self,
        launch: Launch,
        site: Config,
        clock: Clock,
        processes: JobProcesses,
        attention: Attention,
        log: EventLog,
    ) -> None:
        self._launch, self._site, self._clock, self._log = launch, site, clock, log
        self._processes, self._attention = processes, attention
        self.rows: deque[tuple[float, str, Row, list[int]]] = deque()  # With their times and GPUs
        self.changed = threading.Event()
        self.requests: deque[tuple[Callable[[], None], threading.Event]] = deque()
        self._programs = Programs()
        self._reader: StackReader | None = None
        self._cgroup: JobCgroup | None = None
        self._listed: tuple[object, object] = (None, None)
        self._stopping = self._told_of_ram = False
        self._at_rest = threading.Event()  # Clear while py-spy samples
        self._at_rest.set()
        self._bytes = 0

    def stop(self) -> None:
        self._stopping = True
        self.end_burst()
        self._at_rest.wait(_LAST_SAMPLES_S)
        if self._reader:
            self._reader.spy.send(signal.SIGKILL)

    def end_burst(self) -> None:
        if self._reader:
            self._reader.spy.send(signal.SIGINT)  # A single dump ignores it, as the sampler does.

    def run(self) -> None:
        isolation = Isolation("stacks", self._log)
        with isolation:
            cgroup = find_job_cgroup(self._launch.slurm_id or "")
            if cgroup and cgroup.counts_our_memory and not self._launch.ram_limit:
                self._cgroup = cgroup  # py-spy would take from the job's own RAM.
            self._reader = self._open_reader()
        pacing = Pacing(self._clock.now(), self._launch.interval_ms)
        while not self._stopping:
            now = self._clock.now()
            if self.changed.wait(pacing.next_at(now, self._attention.is_needed) - now):
                self.changed.clear()
                while self.requests:
                    work, done = self.requests.popleft()
                    with pacing.not_counted(), isolation:
                        work()
                    done.set()
                continue
            self._bytes, began = 0, self._clock.now()
            kind = self._attention.kind_of_wait(began)
            if kind is None or pacing.takes_turn(kind):
                with isolation:
                    self._visit(0 if kind is None else pacing.burst_s)
                pacing.settle(began, self._clock.now(), self._bytes, kind)

    def _open_reader(self) -> StackReader | None:
        if self._launch.stacks == "off" or not self._site.stacks or not load_config().stacks:
            return None
        if program := py_spy.find(self._site):
            return StackReader(program, self._launch.stacks == "allow", self._log)
        message = "py-spy was not found. Reinstall pymon, or set py_spy in its config.toml."
        self._log.add("stacks_unavailable", f"Python stacks cannot be read: {message}")
        return None

    def _list_programs(self) -> None:
        stats, owners = self._processes.workers, self._attention.owners
        if self._listed[0] is not stats or self._listed[1] is not owners:
            self._listed = (stats, owners)
            self._programs.update(stats, owners)

    def visit_all(self) -> list[CurrentPlace]:
        self._list_programs()
        found = []
        for program in self._programs.main:
            if (row := program.threads_row(self._clock.now())) is None:
                continue
            self._keep("threads", row)
            reading = self._try_to_read(program)
            if reading and reading.detail == frames.LAUNCHER:
                continue
            place = f"{row['name']}, {row['state']}"
            if reading:
                place = f"{reading.frame}{f', inside {reading.inside}' if reading.inside else ''}"
            found.append((program, bool(reading), CurrentPlace(program.rank, program.pid, place)))
        # Shells and helpers are named only if there is nothing better.
        telling = [seen for program, has_stack, seen in found if program.gpus or has_stack]
        return telling or [seen for *_, seen in found]

    def fingerprints(self, pids: Collection[int]) -> dict[int, int | None]:
        self._list_programs()
        return {
            program.pid: self._reader.fingerprint(program)
            for program in self._programs.main
            if program.pid in pids and self._reader and self._may_read(program)
        }

    def _try_to_read(self, program: Program) -> frames.StackMeaning | None:
        for _ in range(_TRIES):
            if (found := self._read_stacks(program, program, 0)) or not self._may_read(program):
                return found[0].meaning if found else None
            time.sleep(_BETWEEN_TRIES_S)
        return None

    def _visit(self, burst_s: int) -> None:
        """Read the program that is most overdue. With a burst, note the other ranks' threads."""
        self._list_programs()
        now, overdue = self._clock.now(), {}
        weights = {program: self._weight(program) for program in self._programs.main}
        for program, weight in weights.items():
            if program.visited_at is None:
                program.visited_at = now - _NEWCOMER_OVERDUE_S
            overdue[program] = weight * (now - program.visited_at)
        if not overdue:
            return
        chosen = max(overdue, key=overdue.__getitem__)
        chosen.visited_at = now
        if weights[chosen] == _BYSTANDER_WEIGHT or not self._may_read(chosen):
            burst_s = 0
        for program, weight in weights.items():
            if program is chosen or (burst_s and weight > _BYSTANDER_WEIGHT):
                if (row := program.threads_row(now)) is None:
                    self._programs.main.remove(program)
                else:
                    self._keep("threads", row)
        if chosen in self._programs.main:
            self._read_program(chosen, burst_s)

    def _read_program(self, program: Program, burst_s: int) -> None:
        meanings = [sample.meaning for sample in self._read_stacks(program, program, burst_s)]
        if not meanings:
            return
        program.is_launcher = meanings[-1].detail == frames.LAUNCHER
        for_ranks = sum(each.activity == "waiting_for_ranks" for each in meanings)
        program.waits_for_ranks = 2 * for_ranks > len(meanings)
        for_workers = sum(
            each.detail == frames.WORKERS or each.activity in ("waiting", "exiting")
            for each in meanings
        )
        is_awaited = for_workers >= _AWAITED_SHARE * len(meanings)
        chance = _WORKER_CHANCE_IF_AWAITED if is_awaited else _WORKER_CHANCE
        if program.workers and random.random() < chance:
            self._read_stacks(random.choice(program.workers), program, burst_s and _WORKER_BURST_S)

    def _weight(self, program: Program) -> float:
        """Favour the programs that the GPUs are likely to wait for."""
        attention = self._attention
        if program.gpus:
            idles = (attention.low - attention.spinning).intersection(program.gpus)
            return _AWAITED_WEIGHT if idles and not program.waits_for_ranks else _WAITING_WEIGHT
        drivers = (each for each in self._programs.main if each.gpus and each.is_python)
        if program.is_launcher or not program.is_python:
            return _BYSTANDER_WEIGHT
        # Unless its rank has a GPU already, it may be a rank that has not reached its GPU yet.
        is_extra = any(each.rank in (None, program.rank) for each in drivers)
        return _BYSTANDER_WEIGHT if is_extra else _AWAITED_WEIGHT

    def _may_read(self, program: Program) -> bool:
        age_s = self._clock.start_since_boot_s + self._clock.now() - program.stat.start_s
        if not self._reader or not self._reader.can_read(program) or age_s < _YOUNGEST_S:
            return False
        return not self._stopping and self._has_ram()

    def _read_stacks(self, program: Program, served: Program, burst_s: int) -> list[StackSample]:
        """Read a program's stack, or that of a worker of `served`: once, or in a burst."""
        if not self._reader or not self._may_read(program):
            return []
        self._at_rest.clear()
        try:
            if burst_s:
                found = self._reader.read_burst(program, burst_s, self._is_wanted_elsewhere)
            else:
                found = self._reader.read(program)
            offset_s = self._clock.now() - time.monotonic()
            for moment, is_timed, _, row, new_frames in found:
                row["worker_of"] = None if program is served else served.pid
                for frame in new_frames:
                    self._keep("frames", frame, moment + offset_s)
                self._keep("stacks", row, moment + offset_s, served.gpus if is_timed else [])
        finally:
            self._at_rest.set()
        return found

    def _is_wanted_elsewhere(self) -> bool:
        return self._stopping or bool(self.requests)

    def _keep(
        self, table: str, row: Row, moment: float | None = None, gpus: list[int] | None = None
    ) -> None:
        moment = self._clock.now() if moment is None else moment
        text = lines(table, self._clock.unix_ms(moment), [row])
        self._bytes += len(text.encode(errors="replace"))
        self.rows.append((moment, table, row, gpus or []))

    def _has_ram(self) -> bool:
        """Say whether py-spy fits with room to spare, in the job's limit and on the node."""
        available_kib = procfs.number_after(procfs.read("/proc/meminfo"), b"MemAvailable:")
        fits = available_kib is None or available_kib * 1024 > _LEAST_FREE
        if self._cgroup and (limit := self._cgroup.memory_limit()):
            margin = min(max(_FREE_SHARE * limit, _LEAST_FREE), _MOST_FREE)
            fits &= limit - (self._cgroup.memory_used() or 0) > margin
        if not fits and not self._told_of_ram:
            self._told_of_ram = True
            message = "Python stacks were not read while the job was close to its RAM limit."
            self._log.add("stacks_unavailable", f"{message} Request more RAM to have them.")
        return fits
