"""Fills the `host` table: the job's own CPU, RAM and I/O on this node. Sizes are in bytes."""

import math
import os
import time
from typing import NamedTuple

from pymon.recording.journal import EventLog, Row
from pymon.recording.launch import Launch
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.source import Source, Tick
from pymon.slurm.commands import expand_counts, expand_hostlist
from pymon.system import procfs
from pymon.system.cgroups import JobCgroup

_KIB, _MIB = 1 << 10, 1 << 20
# Finding shared pages makes the kernel walk page tables, so it gets 1/1000 of the time at most.
_PAUSE_PER_SECOND_OF_WALKING = 1000
# RAM is polled between ticks for this long after it has moved by this share.
_RESTLESS_S, _MOVED = 120.0, 0.01
_WALK_UNCHANGED_EVERY_S = 30.0


class _Totals(NamedTuple):
    cpu_s: float | None
    bytes_read: int = 0
    bytes_written: int = 0
    sampler_cpu_s: float = 0.0


class HostSource(Source):
    """Reads the job's cgroup where it can, and otherwise sums over the job's processes."""

    def __init__(
        self, launch: Launch, job_cgroup: JobCgroup | None, processes: JobProcesses, log: EventLog
    ) -> None:
        self._processes, self._log = processes, log
        self._ram_moved_at, self._ram_then = -math.inf, 0
        self._is_behind = False
        # Where one command is recorded by itself, the job's cgroup may hold others.
        self._job_cgroup, cgroup = job_cgroup, None if launch.command_pid else job_cgroup
        # Only without the plugin does pymon's own RAM count against the job's limit.
        self._weigh_monitor_at = 0.0 if launch.root_pid and job_cgroup else math.inf
        self._cpu_cgroup = cgroup if cgroup and cgroup.cpu_s() is not None else None
        self._ram: CgroupRam | ProcessRam
        if cgroup and cgroup.memory_used() is not None:
            self._ram = CgroupRam(cgroup, processes)
        else:
            self._ram = ProcessRam(processes, job_cgroup)
        self._sums_processes = not self._cpu_cgroup or isinstance(self._ram, ProcessRam)
        limit = launch.ram_limit or (cgroup.memory_limit() if cgroup else None)
        source = f"cgroup_v{cgroup.version}" if cgroup and not self._sums_processes else "processes"
        self._description: Row = {
            "cpus": len(os.sched_getaffinity(0)) if launch.command_pid else _cpus_on_node(launch),
            "ram_limit_mib": limit // _MIB if limit else None,
            "host_source": source,
        }
        if job_cgroup:
            job_cgroup.new_oom_kills()  # Earlier kills are not this sampler's to report.
        # The first row also covers what the job did while Python was loading.
        cpu_s, head_start_s = self._totals().cpu_s, processes.cpu_ticks / procfs.TICKS_PER_S
        self._base, self._row_start = _Totals(cpu_s - head_start_s if cpu_s else 0.0), 0.0

    def describe(self) -> Row:
        return self._description

    def poll(self, now: float) -> None:
        """Catch RAM peaks, and the counters that would vanish with a process or a step."""
        self._report_oom_kills()
        if not self._sums_processes:
            self._update_ram(now)
        elif self._processes.are_few:
            self._processes.update()
            self._update_ram(now)

    def needs_polls(self, now: float) -> bool:
        return now < self._ram_moved_at + _RESTLESS_S

    def is_behind(self) -> bool:
        return self._is_behind

    def _update_ram(self, now: float) -> None:
        self._ram.update()
        used, before = self._ram.used or 0, self._ram_then or self._ram.used or 0
        if has_moved := abs(used - before) > _MOVED * before:
            self._ram_moved_at = now
        self._ram_then = used if has_moved else before

    def read(self, tick: Tick) -> None:
        """Add a row. A job of very many processes gets fewer, each of which covers more time."""
        self._is_behind = tick.whole and not self._processes.update_for_tick()
        if not tick.whole:
            self._processes.update()
        elif self._is_behind:
            self.poll(tick.now)
            return
        self._report_oom_kills()
        self._weigh_monitor(tick.now)
        self._update_ram(tick.now)
        totals, base, duration_s = self._totals(), self._base, tick.now - self._row_start
        row: Row = {
            "duration_s": round(duration_s, 3),
            "monitor_cpu_s": round(totals.sampler_cpu_s - base.sampler_cpu_s, 4),
        }
        if totals.cpu_s is not None and base.cpu_s is not None:
            # The sampler's time and the cgroup's are not read at one instant, so the total can dip.
            used_s = max(totals.cpu_s - base.cpu_s, 0.0)
            totals = totals._replace(cpu_s=base.cpu_s + used_s)
            row["cpu_time_s"] = round(used_s, 3)
            row["cpu_cores"] = round(used_s / duration_s, 2)
        if self._ram.used is not None:
            row["ram_used_mib"] = round(self._ram.used / _MIB)
            row["ram_peak_mib"] = round(self._ram.peak / _MIB)
        if self._processes.any_seen:
            read, written = totals.bytes_read, totals.bytes_written
            row["read_mib_s"] = round((read - base.bytes_read) / _MIB / duration_s, 2)
            row["write_mib_s"] = round((written - base.bytes_written) / _MIB / duration_s, 2)
            row["process_count"] = len(self._processes.workers)
        tick.rows["host"].append(row)
        if tick.whole:
            self._base, self._row_start = totals, tick.now

    def skip_to(self, now: float) -> None:
        self._processes.update()
        self._base, self._row_start = self._totals(), now

    def _totals(self) -> _Totals:
        processes, spent = self._processes, os.times()
        sampler_cpu_s = time.process_time() + spent.children_user + spent.children_system
        if self._cpu_cgroup:
            cpu_s = self._cpu_cgroup.cpu_s()
            if cpu_s is not None and self._cpu_cgroup.counts_our_cpu:
                cpu_s -= sampler_cpu_s
        else:
            cpu_s = processes.cpu_ticks / procfs.TICKS_PER_S if processes.any_seen else None
        return _Totals(cpu_s, processes.bytes_read, processes.bytes_written, sampler_cpu_s)

    def _weigh_monitor(self, now: float) -> None:
        """Note the RAM of pymon's own processes, ever more seldom."""
        if now >= self._weigh_monitor_at:
            self._weigh_monitor_at = 2 * now
            held = sum(map(_proportional_share, self._processes.pymons_own))
            self._description["monitor_ram_mib"] = round(held / _MIB) or None
            if isinstance(self._ram, CgroupRam):
                self._ram.leave_out(held)

    def _report_oom_kills(self) -> None:
        if self._job_cgroup and (kills := self._job_cgroup.new_oom_kills()):
            message = f"The kernel killed {kills} of the job's processes for lack of RAM"
            self._log.add("oom_kill", message, kills)


def _cpus_on_node(launch: Launch) -> int | None:
    """Return how many CPUs the job has on this node, if the plugin could tell."""
    nodes, counts = expand_hostlist(launch.job_nodes), expand_counts(launch.job_cpus)
    if len(set(counts)) == 1:
        return counts[0]
    shares = dict(zip(nodes, counts, strict=True)) if len(nodes) == len(counts) else {}
    return shares.get(launch.node)


class CgroupRam:
    """Tracks the job's RAM without page cache, and its peak, from the memory cgroup."""

    def __init__(self, cgroup: JobCgroup, processes: JobProcesses) -> None:
        self._cgroup = cgroup
        self._processes = processes
        self.used: int | None = None
        self.peak = 0
        self._charged_peak = cgroup.memory_charged_peak()
        self._cache = self._io = 0
        self._monitor_bytes = 0  # Of all of pymon's processes, where they have been weighed
        self.update()

    def update(self) -> None:
        used = self._cgroup.memory_used()
        if used is None:
            self.used = None
            return
        sampler_bytes = self._monitor_bytes
        if self._cgroup.counts_our_memory and not sampler_bytes:
            sampler_bytes = _kib(procfs.read("/proc/self/status"), b"RssAnon:")
        self.used = max(used - sampler_bytes, 0)
        self.peak = max(self.peak, self.used, self._peak_since_update(used) - sampler_bytes)

    def leave_out(self, monitor_bytes: int) -> None:
        if not self._monitor_bytes:
            self.peak = 0  # It included them.
        self._monitor_bytes = monitor_bytes

    def _peak_since_update(self, used: int) -> int:
        """Return the kernel's high-water mark, less all the page cache that it may include."""
        charged_peak = self._cgroup.memory_charged_peak()
        cache = max((self._cgroup.memory_charged() or 0) - used, 0)
        risen = charged_peak != self._charged_peak
        # Without the processes' I/O up to now, the mark cannot be told from page cache.
        if risen and not self._processes.update_if_affordable():
            return 0
        # A file may have been written and removed again between two updates.
        io = self._processes.bytes_read + self._processes.bytes_written
        most_cache = max(cache, self._cache + io - self._io)
        self._charged_peak, self._cache, self._io = charged_peak, cache, io
        return charged_peak - most_cache if charged_peak and risen else 0


class _Footprint:
    """One process's memory. `counted_elsewhere` is the part that other processes account for."""

    def __init__(self, stat: procfs.Stat) -> None:
        self.stat = stat
        self.resident = self.shared = self.files = self.counted_elsewhere = 0


class ProcessRam:
    """Tracks the job's RAM and its peak as a sum over its processes, counting shared pages once.

    Kernel memory is in no process's figures. Inside a Slurm job, its growth is added.
    """

    def __init__(self, processes: JobProcesses, cgroup: JobCgroup | None = None) -> None:
        self._processes = processes
        self._cgroup = cgroup
        self._least_kernel = cgroup.kernel_memory() if cgroup else 0
        self._footprints: dict[int, _Footprint] = {}
        self.used: int | None = None
        self.peak = 0
        self._may_walk_at = self._walked_at = 0.0
        self._resident_at_walk: dict[int, int] = {}
        self.update()

    def update(self) -> None:
        self._footprints = {
            pid: self._footprint(pid, stat) for pid, stat in self._processes.workers.items()
        }
        footprints = self._footprints.values()
        may_share = any(footprint.stat.forked or footprint.shared for footprint in footprints)
        if may_share and len(footprints) > 1:
            self._find_shared_pages()
        else:
            for footprint in footprints:
                footprint.counted_elsewhere = 0
        if self._processes.any_seen:
            self.used = self._kernel_growth() + sum(
                max(footprint.resident - footprint.counted_elsewhere, 0) for footprint in footprints
            )
            self.peak = max(self.peak, self.used)

    def _kernel_growth(self) -> int:
        kernel = self._cgroup.kernel_memory() if self._cgroup else 0
        self._least_kernel = min(self._least_kernel, kernel)
        return kernel - self._least_kernel

    def _footprint(self, pid: int, stat: procfs.Stat) -> _Footprint:
        known = self._footprints.get(pid)
        if known and known.stat is stat:
            return known
        footprint = known or _Footprint(stat)
        status = procfs.read(f"/proc/{pid}/status")
        footprint.shared = _kib(status, b"RssShmem:")
        footprint.resident = _kib(status, b"RssAnon:") + footprint.shared
        footprint.files = max(footprint.files, _kib(status, b"RssFile:"))
        if stat.forked and not known:
            # Until they are measured, a forked child's pages count as its parent's.
            footprint.counted_elsewhere = footprint.resident
        elif footprint.stat.forked and not stat.forked:
            footprint.counted_elsewhere = 0
        footprint.stat = stat
        self.peak = max(self.peak, _kib(status, b"VmHWM:") - footprint.files)
        return footprint

    def _find_shared_pages(self) -> None:
        now = time.monotonic()
        resident = {pid: footprint.resident for pid, footprint in self._footprints.items()}
        recent = now < self._walked_at + _WALK_UNCHANGED_EVERY_S
        if (recent and resident == self._resident_at_walk) or now < self._may_walk_at:
            return
        cpu_before = time.thread_time()
        for pid, footprint in self._footprints.items():
            if share := _proportional_share(pid):
                footprint.counted_elsewhere = max(footprint.resident - share, 0)
        self._resident_at_walk, self._walked_at = resident, now
        self._may_walk_at = now + (time.thread_time() - cpu_before) * _PAUSE_PER_SECOND_OF_WALKING


def _proportional_share(pid: int) -> int:
    """Measure a process's RAM, with shared pages split among their users. It is 0 if unknown."""
    rollup = procfs.read(f"/proc/{pid}/smaps_rollup")
    share = _kib(rollup, b"Pss_Anon:") + _kib(rollup, b"Pss_Shmem:")
    # Kernels before 5.3 give only the share of everything, mapped files too.
    return share or _kib(rollup, b"Pss:")


def _kib(text: bytes, label: bytes) -> int:
    return (procfs.number_after(text, label) or 0) * _KIB
