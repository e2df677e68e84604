"""Watches the job's processes for signs of life, through the whole time that its GPUs are quiet.

Each sign forbids a cancel until a whole limit has passed without it.
"""

import math
import random
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from pymon.interval import IdleRule
from pymon.recording.evidence import Reason
from pymon.recording.journal import EventLog, Row
from pymon.recording.launch import Launch
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import NvmlSource
from pymon.sampler.guard.other_gpus import uses_other_gpus
from pymon.sampler.guard.spells import Spells
from pymon.sampler.inbox import Inbox
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.source import Isolation
from pymon.sampler.stacks import StackSource
from pymon.sampler.stacks.threads import thread_state
from pymon.sampler.states import StateSource
from pymon.sampler.storage import Storage
from pymon.slurm import environment
from pymon.system import procfs

# The processes are looked at this often in one limit, with a mean pause within these bounds.
_LOOKS, _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20, 0.5, 15.0
_LOOK_TIMEOUT_S = 10.0
_COMPUTING_CORES = 0.2  # Launchers and loader workers that only poll use far less.
# A mapped page that holds only a lock or a counter is dirtied again after each write-back. Data
# dirties more than this between two looks, or some in this many looks in a row.
_MAPPED_DATA_BYTES, _MAPPED_DATA_LOOKS = 4 << 20, 3
_NO_OTHER_GPUS = ("all_visible", "unattributed", "processes", "none")  # Kinds of attribution
# These start work that is no descendant of `pymon run`.
_REMOTE_LAUNCHERS = (b"ssh", b"srun", b"docker", b"kubectl")
_WORLD_SIZE = re.compile(rb"(?:^|\0)(?:OMPI_COMM_)?WORLD_SIZE=(\d{1,9})")
_LOCAL_SIZE = re.compile(rb"(?:^|\0)(?:LOCAL_WORLD_SIZE|OMPI_COMM_WORLD_LOCAL_SIZE)=(\d{1,9})")


class Sampler(NamedTuple):
    """The parts of the sampler that the guard works with."""

    clock: Clock
    gpus: NvmlSource
    states: StateSource
    stacks: StackSource | None
    processes: JobProcesses
    inbox: Inbox
    storage: Storage
    log: EventLog
    ask_for_rows: Callable[[], None]


class _ProcessCounters(NamedTuple):
    cpu_ticks: int = 0
    written: int | None = 0  # None if the kernel does not tell
    dirtied: int = 0  # Bytes of files' pages, also through a memory map
    state: str | None = None  # Of its main thread


class _Look(NamedTuple):
    at: float
    processes: dict[int, _ProcessCounters]
    stacks: dict[int, int | None]


class Signs:
    def __init__(self, rule: IdleRule, launch: Launch, sampler: Sampler, spells: Spells) -> None:
        self._rule, self._launch, self._sampler, self._spells = rule, launch, sampler, spells
        self._pause_s = min(max(rule.seconds / _LOOKS, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._seen_at = dict.fromkeys(Reason, -math.inf)
        self._lock = threading.Lock()
        self._gpus: list[Row] | None = None  # Those recorded, if the job can reach others too
        self._last: _Look | None = None
        self._dirtying_looks = 0
        self._has_told = False
        # Time before this is not called idle: it was not watched, or another GPU was in use.
        self.watched_from = 0.0

    def note(self, reason: Reason) -> None:
        self._seen_at[reason] = self._sampler.clock.now()

    def take_node(self, node: Row) -> None:
        """Take in the GPUs' description. This is for the main thread."""
        self._gpus = None if node["attribution"] in _NO_OTHER_GPUS else node["gpus"]
        # Where nothing says which GPUs are the job's, all are recorded, so the job's are too.
        if not node["attribution_certain"] and node["attribution"] != "unattributed":
            self.note(Reason.UNCERTAIN if node["gpus"] else Reason.UNOBSERVED)
        # Ctrl-Z, a debugger and `scancel --signal=STOP` suspend a job, but not its sampler.
        if self._sampler.processes.any_stopped:
            self.note(Reason.STOPPED)

    def reasons(self) -> list[Reason]:
        """List what was seen within the last limit."""
        now = self._sampler.clock.now()
        if self._is_overdue(now):
            self.note(Reason.UNWATCHED)
        found = {each for each, at in self._seen_at.items() if now - at < self._rule.seconds}
        if time.monotonic() - self._sampler.inbox.received_at < self._rule.seconds:
            found.add(Reason.LOGS)
        return sorted(found)

    def watch(self) -> None:
        """Look at random moments, so as never to fall in step with the program's loop."""
        failures = Isolation("the guard's evidence", self._sampler.log)
        while True:
            time.sleep(random.uniform(0.5, 1.5) * self._pause_s)
            with failures:
                self.look()

    def look(self) -> None:
        """Compare the processes with the last look. Reading a stuck process can block."""
        with self._lock:
            quiet, now = self._spells.quiet, self._sampler.clock.now()
            if quiet.works:
                self._last = None
                return
            if self._last is None or self._last.at < quiet.since:
                self._last, self.watched_from = None, now
            elif self._is_overdue(now):
                self.note(Reason.UNWATCHED)
            workers = self._sampler.processes.workers
            if self._gpus is not None and uses_other_gpus(workers, self._gpus):
                self._last, self.watched_from = None, now
                self._tell_of_other_gpus()
            elif self._rule.cancel:
                # srun passes on what other nodes' tasks write, and the guard's own warning.
                own = [pid for pid, stat in workers.items() if stat.name != b"srun"]
                look = _Look(now, _read_processes(own), self._read_stacks())
                for reason in (*self._blind_spots(look), *self._changes(look)):
                    self.note(reason)
                self._last = look
            else:
                self._last = _Look(now, {}, {})

    def _is_overdue(self, now: float) -> bool:
        last_at = self._last.at if self._last else self.watched_from
        return now - last_at > 2 * self._pause_s + _LOOK_TIMEOUT_S

    def _tell_of_other_gpus(self) -> None:
        if not self._has_told:
            self._has_told = True
            message = "The guard waits while the job's processes use a GPU that is not recorded."
            self._sampler.log.add("guard_limited", message)

    def _read_stacks(self) -> dict[int, int | None]:
        pids = {pid for owners in self._sampler.states.owners.values() for pid in owners}
        stacks = self._sampler.stacks
        found = stacks.fingerprints(pids, _LOOK_TIMEOUT_S) if stacks and pids else {}
        return {pid: found.get(pid) for pid in pids}

    def _blind_spots(self, look: _Look) -> Iterator[Reason]:
        processes, owners = self._sampler.processes, self._sampler.states.owners
        if not processes.any_seen:
            yield Reason.UNWATCHED
        if None in look.stacks.values() or not all(map(owners.get, self._spells.quiet.may_work)):
            yield Reason.NO_STACKS
        if self._launch.guards_command:
            names = {stat.name for stat in processes.workers.values()}
            names -= {b"srun"} if self._launch.has_agent else set()  # An agent sees its tasks.
            if names.intersection(_REMOTE_LAUNCHERS) or _has_ranks_elsewhere(processes.workers):
                yield Reason.ELSEWHERE

    def _changes(self, look: _Look) -> Iterator[Reason]:
        if (last := self._last) is None:
            return
        ticks, dirtied, spinning = 0, 0, self._sampler.states.spinning_pids
        for pid, process in look.processes.items():
            before = last.processes.get(pid, _ProcessCounters())
            used = max(process.cpu_ticks - before.cpu_ticks, 0)
            ticks += 0 if pid in spinning else used  # CUDA's own wait keeps a CPU busy.
            dirtied += max(process.dirtied - before.dirtied, 0)
            if process.written is None:
                if used:
                    yield Reason.UNWATCHED
            elif process.written != before.written:
                yield Reason.WRITES
            if process.state == before.state == "io":
                yield Reason.WAITS_FOR_IO
            # On a crowded node, a process that computes may get little CPU time.
            if process.state == before.state == "running" and pid not in spinning:
                yield Reason.COMPUTES
        self._dirtying_looks = self._dirtying_looks + 1 if dirtied else 0
        if dirtied > _MAPPED_DATA_BYTES or self._dirtying_looks >= _MAPPED_DATA_LOOKS:
            yield Reason.WRITES
        if ticks / procfs.TICKS_PER_S > _COMPUTING_CORES * max(look.at - last.at, self._pause_s):
            yield Reason.COMPUTES
        for pid, stack in look.stacks.items():
            if stack is not None and stack != last.stacks.get(pid):
                yield Reason.MOVES if last.stacks.get(pid) else Reason.NO_STACKS


def _read_processes(pids: Collection[int]) -> dict[int, _ProcessCounters]:
    found = {}
    for pid in pids:
        text = procfs.read(f"/proc/{pid}/io")
        if (stat := procfs.read_stat(pid)) and stat.running:
            found[pid] = _ProcessCounters(
                cpu_ticks=stat.cpu + stat.children_cpu,
                written=procfs.number_after(text, b"wchar:"),
                dirtied=procfs.number_after(text, b"write_bytes:") or 0,
                state=thread_state(pid),
            )
    return found


def _has_ranks_elsewhere(pids: Collection[int]) -> bool:
    """Say whether a launcher inside the command has told of more ranks than this node has."""
    ranks, world, local = set(), 0, 0
    for pid in pids:
        variables = procfs.read_list(f"/proc/{pid}/environ")
        if found := _WORLD_SIZE.search(variables):
            ranks.add(environment.rank_in(variables))
            world = max(world, int(found[1]))
            local = max([local, *map(int, _LOCAL_SIZE.findall(variables))])
    return world > max(local, len(ranks))
