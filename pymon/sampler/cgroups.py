"""The cgroup that Slurm made for the whole job on this node, under v1 or v2."""

import os
import re

from pymon.sampler import procfs

_UNIFIED = ""
_NO_LIMIT = 1 << 60


class JobCgroup:
    """Each figure is None where the site has no controller for it."""

    def __init__(self, folders: dict[str, str], holding_us: set[str]) -> None:
        self.version = 2 if _UNIFIED in folders else 1
        cpu, memory = ("cpuacct", "memory") if self.version == 1 else (_UNIFIED, _UNIFIED)
        self._cpu, self._memory = folders.get(cpu), folders.get(memory)
        self._members = folders.get("freezer") or next(iter(folders.values()))
        self.counts_our_cpu = cpu in holding_us
        self.counts_our_memory = memory in holding_us
        self._oom_kills: dict[str, int] = {}

    def pids(self) -> set[int]:
        lists = (procfs.read_list(f"{folder}/cgroup.procs") for folder in _subtree(self._members))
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
        """Bytes of anonymous and shared memory: what the kernel cannot simply drop."""
        stat = procfs.read(f"{self._memory}/memory.stat") if self._memory else b""
        labels = (b"total_rss ", b"total_shmem ") if self.version == 1 else (b"anon ", b"shmem ")
        anonymous, shared = (procfs.number_after(stat, label) for label in labels)
        return None if anonymous is None else anonymous + (shared or 0)

    def memory_charged(self) -> int | None:
        """Bytes of everything, page cache included."""
        return self._memory_number("memory.usage_in_bytes", "memory.current")

    def memory_charged_peak(self) -> int | None:
        return self._memory_number("memory.max_usage_in_bytes", "memory.peak")

    def memory_limit(self) -> int | None:
        limit = self._memory_number("memory.limit_in_bytes", "memory.max")
        return limit if limit and limit < _NO_LIMIT else None

    def new_oom_kills(self) -> int:
        """v1 counts a kill only in the victim's own cgroup, which goes when its step ends."""
        if self._memory is None:
            return 0
        if self.version == 1:
            paths = [f"{folder}/memory.oom_control" for folder in _subtree(self._memory)]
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


def find_job_cgroup(job_id: str, process: str = "/proc/self") -> JobCgroup | None:
    """From the sampler's own place, since releases differ in what they call the job's."""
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
    folders = {}
    for controller in (_UNIFIED,) if _UNIFIED in paths else ("freezer", "memory", "cpuacct"):
        # Slurm may account for the job in a hierarchy into which it has not put us.
        for path in [paths[controller]] if controller in paths else paths.values():
            for root, mount_point in mounts.get(controller, []):
                folder = mount_point + path.removeprefix(root)
                if f"{path}/".startswith(f"{root}/") and os.path.isdir(folder):
                    folders[controller] = folder
    return JobCgroup(folders, set(paths)) if folders else None


def _mounts(mountinfo: str) -> dict[str, list[tuple[str, str]]]:
    """For each controller: which part of its hierarchy is mounted where."""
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
    folders = [top]
    for folder in folders:
        try:
            # Two links mean no subfolders, which saves listing dozens of control files.
            if os.stat(folder).st_nlink != 2:
                with os.scandir(folder) as entries:
                    folders += [entry.path for entry in entries if entry.is_dir()]
        except OSError:
            continue
    return folders
