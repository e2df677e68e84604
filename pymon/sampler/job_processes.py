"""Finds the job's processes, and keeps totals of their CPU time and I/O that survive their exits.

The kernel adds a reaped child's CPU time and I/O to its parent's. So a child that lived between
two updates is counted through its parent. When a known child exits, what was already counted of
it is subtracted from its ancestors' increase.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from pymon import procfs
from pymon.cgroups import JobCgroup
from pymon.recording.launch import Launch

_MOST_TRIES = 3
# The job's first process and the sampler start within this time of each other, in either order.
_SAME_MOMENT_S = 0.1
# A WORKER is the job's own. A REAPER only collects its workers' totals. A MONITOR is pymon's.
WORKER, REAPER, MONITOR = range(3)


class Process(NamedTuple):
    stat: procfs.Stat
    role: int
    # The counters that reaped children add to: CPU ticks, bytes read, bytes written
    inherited: tuple[int, int, int]


def find_job_processes(
    launch: Launch, cgroup: JobCgroup | None, start_since_boot_s: float
) -> "JobProcesses":
    """Track the cgroup's processes, or else the descendants of `pymon run` or of slurmstepd."""
    root_pid = launch.root_pid
    list_pids: Callable[[], set[int]] = _Descendants(root_pid, launch.job_id).pids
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
        self._known: dict[int, Process] = {}
        self.workers: dict[int, procfs.Stat] = {}
        self.cpu_ticks = self.bytes_read = self.bytes_written = 0
        first = self._snapshot()
        self._known = {pid: first[pid] for pid in first if first[pid].stat.start_s < count_from_s}
        # Until one of its processes is seen, zeros mean that the job is hidden, not idle.
        self.any_seen = False
        self._account(first)

    def update(self) -> None:
        self._account(self._snapshot())

    def _snapshot(self) -> dict[int, Process]:
        """Read every process. Retry if one is reaped meanwhile, as it might be counted twice."""
        for _ in range(_MOST_TRIES):
            # A process leaves its cgroup's list before it is reaped.
            pids = sorted(self._list_pids() | self._known.keys())
            present = [pid for pid in pids if self._exists(pid)]
            found = {pid: process for pid in present if (process := self._read(pid))}
            if all(map(self._exists, present)):
                break
        return found

    def _read(self, pid: int) -> Process | None:
        before = self._known.get(pid)
        stat = procfs.read_stat(pid, before.stat if before else None)
        if stat is None:
            return None
        if before and before.stat.start_s != stat.start_s:
            return None  # The pid was reused. If by the job, the next update lists it.
        same_program = before and (before.stat.name == stat.name or not stat.running)
        role = before.role if before and same_program else self._role(pid, stat)
        if role == MONITOR:
            return Process(stat, role, (0, 0, 0))
        io = procfs.read_io(f"/proc/{pid}/io")
        if io and role == REAPER:
            own = procfs.read_io(f"/proc/{pid}/task/{pid}/io") or io
            io = (io[0] - own[0], io[1] - own[1])
        if io is None:
            io = before.inherited[1:] if before else (0, 0)
        return Process(stat, role, (stat.children_cpu, *io))

    def _role(self, pid: int, stat: procfs.Stat) -> int:
        if pid == self._root_pid or stat.name == b"slurmstepd":
            return REAPER
        parent = self._known.get(stat.parent)
        ours = (
            self._own_pid in (pid, stat.parent)
            or stat.name in (procfs.SAMPLER_NAME, procfs.KEEPER_NAME)
            or (parent is not None and parent.role == MONITOR)
            or procfs.is_signal_probe(pid, stat)
            or _is_extern_placeholder(pid, stat)
        )
        return MONITOR if ours else WORKER

    def _account(self, now: dict[int, Process]) -> None:
        gains: dict[int, list[int]] = {}
        for pid, process in now.items():
            before = self._known.get(pid)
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
        self.any_seen |= any(process.role != MONITOR for process in now.values())

    def _subtract_from_ancestors(self, gone: Process, gains: dict[int, list[int]]) -> None:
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

    Each process is read only once, when it appears, so a busy node costs little.
    """

    def __init__(self, root_pid: int | None, job_id: str) -> None:
        self._root_pid = root_pid
        self._step_title = f"slurmstepd: [{job_id}.".encode()
        self._seen: set[str] = set()
        self._members: set[int] = set()
        self._newest_pids = (b"", b"")

    def pids(self) -> set[int]:
        newest_pid = procfs.read("/proc/sys/kernel/ns_last_pid")
        # Scan only after a new pid, but twice: /proc lists a process a moment after it gets one.
        if not newest_pid or self._newest_pids != (newest_pid, newest_pid):
            self._newest_pids = (self._newest_pids[1], newest_pid)
            self._scan()
        return set(self._members)

    def _scan(self) -> None:
        listed = set(os.listdir("/proc"))
        self._members = {pid for pid in self._members if str(pid) in listed}
        newcomers = [int(name) for name in listed - self._seen if name.isdigit()]
        self._seen = listed
        children: dict[int, list[int]] = {}
        for pid in newcomers:
            if stat := procfs.read_stat(pid):
                children.setdefault(stat.parent, []).append(pid)
                if self._is_root(pid, stat):
                    self._members.add(pid)
        family = list(self._members)
        for pid in family:
            family += children.pop(pid, [])
        self._members = set(family)

    def _is_root(self, pid: int, stat: procfs.Stat) -> bool:
        if self._root_pid is not None:
            return pid == self._root_pid
        if stat.name != b"slurmstepd":
            return False
        title = procfs.read(f"/proc/{pid}/cmdline")
        if not title.startswith(b"slurmstepd: ["):
            self._seen.discard(str(pid))  # Its title has no job id yet, so read it again.
        return title.startswith(self._step_title)
