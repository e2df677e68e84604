"""Finds the job's processes, and keeps totals of their CPU time and I/O that survive their exits.

The kernel adds a reaped child's CPU time and I/O to its parent's. So a child that lived between
two updates is counted through its parent. When a known child exits, what was already counted of
it is subtracted from its ancestors' increase.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from pymon.recording.launch import Launch
from pymon.system import procfs
from pymon.system.cgroups import JobCgroup

_MOST_TRIES = 3
_LAST_PID = "/proc/sys/kernel/ns_last_pid"
# A job of more than a few processes is looked over for this share of the time at most: at ticks,
# and for other purposes.
_FEW_PROCESSES, _SHARE_AT_TICKS, _SHARE_OTHERWISE = 32, 0.0015, 0.0005
_MOST_PIDS_TRIED = 200  # With more new pids than this, listing /proc is quicker.
# The job's first process and the sampler start within this time of each other, in either order.
_SAME_MOMENT_S = 0.1
# A WORKER is the job's own. A REAPER only collects its workers' totals. A MONITOR is pymon's.
WORKER, REAPER, MONITOR = range(3)


class TrackedProcess(NamedTuple):
    stat: procfs.Stat
    role: int
    # The counters that reaped children add to: CPU ticks, bytes read, bytes written
    inherited: tuple[int, int, int]


def find_job_processes(
    launch: Launch, cgroup: JobCgroup | None, start_since_boot_s: float
) -> "JobProcesses":
    """Track the cgroup's processes, or else the descendants of `pymon run` or of slurmstepd."""
    root_pid = launch.command_pid
    list_pids: Callable[[], set[int]] = _Descendants(root_pid, launch.slurm_id or "").pids
    # If /proc is another PID namespace's, neither `root_pid` nor the cgroup's pids are valid in it.
    proc_is_ours = procfs.own_pid() == os.getpid()
    if root_pid and not proc_is_ours:
        list_pids = set
    elif cgroup and not root_pid and proc_is_ours:
        list_pids = cgroup.pids
    return JobProcesses(list_pids, root_pid, start_since_boot_s - _SAME_MOMENT_S)


class JobProcesses:
    def __init__(
        self, list_pids: Callable[[], set[int]], root_pid: int | None, count_from_s: float
    ) -> None:
        """Ignore the past usage of processes that started before `count_from_s` (since boot)."""
        self._list_pids = list_pids
        self._root_pid = root_pid
        self._own_pid = procfs.own_pid()
        self._exists = _exists if self._own_pid == os.getpid() else _exists_in_proc
        self._known: dict[int, TrackedProcess] = {}
        self._cost_s = self._ticked_at = self._updated_at = 0.0
        self.workers: dict[int, procfs.Stat] = {}
        self.cpu_ticks = self.bytes_read = self.bytes_written = 0
        first = self._snapshot()
        self._known = {pid: first[pid] for pid in first if first[pid].stat.start_s < count_from_s}
        # Until one of its processes is seen, zeros mean that the job is hidden, not idle.
        self.any_seen = self.any_stopped = False
        self._account(first)

    @property
    def are_few(self) -> bool:
        return len(self._known) <= _FEW_PROCESSES

    @property
    def pymons_own(self) -> list[int]:
        known = self._known.items()
        return [
            pid for pid, each in known if each.role != WORKER and each.stat.name != b"slurmstepd"
        ]

    def update(self) -> None:
        cpu_before = time.thread_time()
        self._account(self._snapshot())
        # A moving mean keeps the rows of a large job evenly spaced.
        self._cost_s += (time.thread_time() - cpu_before - self._cost_s) / 4
        self._updated_at = time.monotonic()

    def update_for_tick(self) -> bool:
        """Update, unless the last tick's update was too recent for its cost. Say which."""
        now = time.monotonic()
        if not self.are_few and now < self._ticked_at + self._cost_s / _SHARE_AT_TICKS:
            return False
        self._ticked_at = now
        self.update()
        return True

    def update_if_affordable(self) -> bool:
        """Update, unless that costs too much. Return whether the figures are up to date."""
        age_s = time.monotonic() - self._updated_at
        if not self.are_few and age_s < self._cost_s / _SHARE_OTHERWISE:
            return age_s < _SAME_MOMENT_S
        self.update()
        return True

    def _snapshot(self) -> dict[int, TrackedProcess]:
        """Read every process. Retry if one is reaped meanwhile, as it might be counted twice."""
        for _ in range(_MOST_TRIES):
            # A process leaves its cgroup's list before it is reaped.
            pids = sorted(self._list_pids() | self._known.keys())
            found = {pid: process for pid in pids if (process := self._read(pid))}
            if all(map(self._exists, found)):
                break
        return found

    def _read(self, pid: int) -> TrackedProcess | None:
        before = self._known.get(pid)
        stat = procfs.read_stat(pid, before.stat if before else None)
        if stat is None:
            return None
        if before and stat is before.stat and before.role != REAPER:
            return before  # It has used no CPU time to speak of. Any I/O is counted once it does.
        if before and before.stat.start_s != stat.start_s:
            return None  # The pid was reused. If by the job, the next update lists it.
        same_program = before and (before.stat.name == stat.name or not stat.running)
        role = before.role if before and same_program else self._role(pid, stat)
        if role == MONITOR:
            return TrackedProcess(stat, role, (0, 0, 0))
        io = procfs.read_io(f"/proc/{pid}/io")
        if io and role == REAPER:
            own = procfs.read_io(f"/proc/{pid}/task/{pid}/io") or io
            io = (io[0] - own[0], io[1] - own[1])
        if io is None:
            io = before.inherited[1:] if before else (0, 0)
        return TrackedProcess(stat, role, (stat.children_cpu, *io))

    def _role(self, pid: int, stat: procfs.Stat) -> int:
        if pid == self._root_pid or stat.name == b"slurmstepd" or procfs.is_supervisor(pid, stat):
            return REAPER
        parent = self._known.get(stat.parent)
        ours = (
            self._own_pid in (pid, stat.parent)
            or stat.name in procfs.MONITOR_NAMES
            or (parent is not None and parent.role == MONITOR)
            or procfs.is_signal_probe(pid, stat)
            or _is_extern_placeholder(pid, stat)
        )
        return MONITOR if ours else WORKER

    def _account(self, now: dict[int, TrackedProcess]) -> None:
        gains: dict[int, list[int]] = {}
        for pid, process in now.items():
            before = self._known.get(pid)
            if process is before:
                continue
            if process.role == WORKER:
                self.cpu_ticks += max(process.stat.cpu - (before.stat.cpu if before else 0), 0)
            earlier = before.inherited if before else (0, 0, 0)
            if process.inherited != earlier:
                pairs = zip(process.inherited, earlier, strict=True)
                gains[pid] = [max(value - old, 0) for value, old in pairs]
        for pid in self._known.keys() - now.keys():
            self._subtract_from_ancestors(self._known[pid], gains)
        for cpu_ticks, bytes_read, bytes_written in gains.values():
            self.cpu_ticks += cpu_ticks
            self.bytes_read += bytes_read
            self.bytes_written += bytes_written
        self._known = now
        self.workers = {
            pid: stat for pid, (stat, role, _) in now.items() if role == WORKER and stat.running
        }
        self.any_stopped = any(stat.stopped for stat in self.workers.values())
        self.any_seen |= any(process.role != MONITOR for process in now.values())

    def _subtract_from_ancestors(self, gone: TrackedProcess, gains: dict[int, list[int]]) -> None:
        counted = list(gone.inherited)
        counted[0] += gone.stat.cpu
        ancestor = gone.stat.parent
        for _ in self._known:  # Bounded, since reused pids can form a cycle.
            if ancestor not in self._known:
                return
            if gain := gains.get(ancestor):
                for kind, amount in enumerate(counted):
                    taken = min(amount, gain[kind])
                    gain[kind] -= taken
                    counted[kind] -= taken
            ancestor = self._known[ancestor].stat.parent


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except OSError:
        pass
    return True


def _exists_in_proc(pid: int) -> bool:
    return procfs.owner(pid) is not None


def _is_extern_placeholder(pid: int, stat: procfs.Stat) -> bool:
    """Recognise the `sleep` that Slurm runs as root to keep the extern step alive."""
    if stat.name != b"sleep" or procfs.owner(pid) != 0:
        return False
    return b"/step_extern" in procfs.read(f"/proc/{pid}/cgroup")


class _Descendants:
    """Lists one process, or else each slurmstepd of the job, with all descendants.

    It looks only at the pids that were given out since the last call, so the node's other
    processes cost nothing.
    """

    def __init__(self, root_pid: int | None, job_id: str) -> None:
        self._root_pid = root_pid
        self._exists = _exists if procfs.own_pid() == os.getpid() else _exists_in_proc
        self._step_title = f"slurmstepd: [{job_id}.".encode()
        self._seen: set[int] = set()  # Of those that a whole listing finds, the ones already read
        self._members: set[int] = set()
        self._untitled: set[int] = set()  # slurmstepds that do not show their job's id yet
        self._newest_pids: tuple[int | None, int | None] = (None, None)

    def pids(self) -> set[int]:
        self._members = set(filter(self._exists, self._members))
        # Each new pid is tried twice: /proc shows a process a moment after it gets its pid.
        (first, previous), last = self._newest_pids, self._last_pid()
        self._newest_pids = (previous or last, last)
        if first and last and 0 <= last - first <= _MOST_PIDS_TRIED:
            self._adopt({*range(first + 1, last + 1), *self._untitled} - self._members)
        else:
            listed = {int(name) for name in os.listdir("/proc") if name.isdigit()}
            self._adopt((listed - self._seen | self._untitled) - self._members)
            self._seen = listed
        return set(self._members)

    def _last_pid(self) -> int | None:
        """Return the newest pid, unless /proc numbers processes as another namespace does."""
        return procfs.number_in(_LAST_PID) if self._exists is _exists else None

    def _adopt(self, newcomers: set[int]) -> None:
        self._untitled = set()
        children: dict[int, list[int]] = {}
        for pid in newcomers:
            if (stat := procfs.read_stat(pid)) and not stat.is_thread:
                children.setdefault(stat.parent, []).append(pid)
                if self._is_root(pid, stat):
                    self._members.add(pid)
        family = list(self._members.intersection(children))
        for pid in family:
            family += children.pop(pid, [])
        self._members.update(family)

    def _is_root(self, pid: int, stat: procfs.Stat) -> bool:
        if self._root_pid is not None:
            return pid == self._root_pid
        if stat.name != b"slurmstepd":
            return False
        title = procfs.read(f"/proc/{pid}/cmdline")
        if not title.startswith(b"slurmstepd: ["):
            self._untitled.add(pid)
        return title.startswith(self._step_title)
