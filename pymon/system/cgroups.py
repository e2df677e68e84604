"""Finds and reads the cgroup that Slurm made for the whole job on this node, under v1 or v2."""

import os
import re

from pymon.system import procfs

_UNIFIED = ""
_NO_LIMIT = 1 << 60


class JobCgroup:
    """Reads the job's figures. Each is None where the site has no controller for it."""

    def __init__(
        self, directories: dict[str, str], holding_sampler: set[str], meminfo: str = "/proc/meminfo"
    ) -> None:
        self.version = 2 if _UNIFIED in directories else 1
        cpu, memory = ("cpuacct", "memory") if self.version == 1 else (_UNIFIED, _UNIFIED)
        self._cpu, self._memory = directories.get(cpu), directories.get(memory)
        self._members = directories.get("freezer") or next(iter(directories.values()))
        self.counts_our_cpu = cpu in holding_sampler
        self.counts_our_memory = memory in holding_sampler
        self._oom_kills: dict[str, int] = {}
        self._v1_kernel = _V1KernelMemory(f"{self._memory}/memory.kmem.usage_in_bytes", meminfo)

    def pids(self) -> set[int]:
        lists = (
            procfs.read_list(f"{directory}/cgroup.procs") for directory in _subtree(self._members)
        )
        # A process of another namespace is listed as 0.
        return {int(pid) for pids in lists for pid in pids.split()} - {0}

    def cpu_s(self) -> float | None:
        if self._cpu is None:
            return None
        if self.version == 1:
            used, per_second = procfs.number_in(f"{self._cpu}/cpuacct.usage"), 1e9
        else:
            stat = procfs.read(f"{self._cpu}/cpu.stat")
            used, per_second = procfs.number_after(stat, b"usage_usec "), 1e6
        return None if used is None else used / per_second

    def memory_used(self) -> int | None:
        """Return the bytes that the kernel cannot reclaim: anonymous, shared and its own."""
        stat = self._memory_stat()
        labels = (b"total_rss ", b"total_shmem ") if self.version == 1 else (b"anon ", b"shmem ")
        anonymous, shared = (procfs.number_after(stat, label) for label in labels)
        return None if anonymous is None else anonymous + (shared or 0) + self.kernel_memory(stat)

    def kernel_memory(self, stat: bytes | None = None) -> int:
        """Return the bytes of unreclaimable kernel memory, such as CUDA's managed memory."""
        if self._memory is None:
            return 0
        if self.version == 1:
            return self._v1_kernel.unreclaimable()
        stat = stat or self._memory_stat()
        kernel = procfs.number_after(stat, b"kernel ")
        if kernel is None:
            kernel = self._unlisted_memory()
        return max(kernel - (procfs.number_after(stat, b"slab_reclaimable ") or 0), 0)

    def _unlisted_memory(self) -> int:
        """Return what memory.stat leaves unlisted. Before Linux 5.18, that is kernel memory."""
        # The page cache may grow or shrink between reads, and must not count as kernel memory.
        before, stat, after = self.memory_charged(), self._memory_stat(), self.memory_charged()
        labels = (b"anon ", b"file ", b"sock ", b"swapcached ")
        listed = sum(procfs.number_after(stat, label) or 0 for label in labels)
        return min(before or 0, after or 0) - listed if stat else 0

    def _memory_stat(self) -> bytes:
        return procfs.read(f"{self._memory}/memory.stat") if self._memory else b""

    def memory_charged(self) -> int | None:
        """Return all bytes charged to the job, page cache included."""
        return self._memory_number("memory.usage_in_bytes", "memory.current")

    def memory_charged_peak(self) -> int | None:
        return self._memory_number("memory.max_usage_in_bytes", "memory.peak")

    def memory_limit(self) -> int | None:
        limit = self._memory_number("memory.limit_in_bytes", "memory.max")
        return limit if limit and limit < _NO_LIMIT else None

    def new_oom_kills(self) -> int:
        """Count the OOM kills since the last call."""
        if self._memory is None:
            return 0
        if self.version == 1:
            # v1 counts a kill only in the victim's own cgroup, which goes when its step ends.
            paths = [f"{directory}/memory.oom_control" for directory in _subtree(self._memory)]
        else:
            paths = [f"{self._memory}/memory.events"]
        before = self._oom_kills
        self._oom_kills = {
            path: procfs.number_after(procfs.read(path), b"oom_kill ") or before.get(path, 0)
            for path in paths
        }
        return sum(max(kills - before.get(path, 0), 0) for path, kills in self._oom_kills.items())

    def _memory_number(self, v1_name: str, v2_name: str) -> int | None:
        name = v1_name if self.version == 1 else v2_name
        return procfs.number_in(f"{self._memory}/{name}") if self._memory else None


class _V1KernelMemory:
    """Subtracts cached directory entries and inodes from v1's single figure for kernel memory.

    Only the node's total of those caches is known. So a change in the job's figure counts as cache
    as far as the node's total changed in the same way at the same time. The rest counts as in use.
    """

    def __init__(self, usage_path: str, meminfo_path: str) -> None:
        self._usage_path, self._meminfo_path = usage_path, meminfo_path
        self._previous: tuple[int, int] | None = None
        self._reclaimable = 0

    def unreclaimable(self) -> int:
        usage = procfs.number_in(self._usage_path)
        if not usage:
            return 0
        on_node = procfs.number_after(procfs.read(self._meminfo_path), b"SReclaimable:") or 0
        on_node *= 1024
        if self._previous:
            change, node_change = usage - self._previous[0], on_node - self._previous[1]
            if change * node_change > 0:
                self._reclaimable += min(change, node_change, key=abs)
        self._previous = (usage, on_node)
        self._reclaimable = max(min(self._reclaimable, usage, on_node), 0)
        return usage - self._reclaimable


def find_job_cgroup(job_id: str, process: str = "/proc/self") -> JobCgroup | None:
    """Find the job's cgroup above the sampler's own, as its name varies with Slurm's release."""
    mounts = _mounts(os.fsdecode(procfs.read_list(f"{process}/mountinfo")))
    paths: dict[str, str] = {}
    for line in os.fsdecode(procfs.read_list(f"{process}/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        # Under v1, slurmstepd and so its children sit in the job's freezer, not in the step's.
        job = re.match(rf"(.*)/step_|(.*/job_{re.escape(job_id)})$", path)
        if job:
            paths.update(dict.fromkeys(controllers.split(","), job[1] or job[2] or "/"))
    if not paths:
        return None
    directories = {}
    for controller in (_UNIFIED,) if _UNIFIED in paths else ("freezer", "memory", "cpuacct"):
        # Slurm may account for the job in a hierarchy that the sampler is not in.
        for path in [paths[controller]] if controller in paths else paths.values():
            for root, mount_point in mounts.get(controller, []):
                directory = mount_point + path.removeprefix(root)
                if f"{path}/".startswith(f"{root}/") and os.path.isdir(directory):
                    directories[controller] = directory
    return JobCgroup(directories, set(paths)) if directories else None


def _mounts(mountinfo: str) -> dict[str, list[tuple[str, str]]]:
    """Map each controller to the mounted roots of its hierarchy, and their mount points."""
    mounts: dict[str, list[tuple[str, str]]] = {}
    for line in mountinfo.split("\n"):
        place, _, kind = line.partition(" - ")
        if kind.startswith(("cgroup ", "cgroup2 ")):
            root, mount_point = (_unescape(field) for field in place.split(" ")[3:5])
            options = kind.split(" ")[-1].split(",")
            for controller in options if kind.startswith("cgroup ") else [_UNIFIED]:
                mounts.setdefault(controller, []).append((root.rstrip("/"), mount_point))
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _subtree(top: str) -> list[str]:
    directories = [top]
    for directory in directories:
        try:
            # Two links mean no subdirectories, which saves listing dozens of control files.
            if os.stat(directory).st_nlink != 2:
                with os.scandir(directory) as entries:
                    directories += [entry.path for entry in entries if entry.is_dir()]
        except OSError:
            continue
    return directories
