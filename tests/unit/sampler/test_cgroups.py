"""The job's cgroup, on made trees with each Slurm release's layout and each kernel's files."""

from types import SimpleNamespace

import pytest

from pymon.sampler.host import CgroupRam, ProcessRam
from pymon.system.cgroups import JobCgroup, find_job_cgroup

MIB, GIB = 1 << 20, 1 << 30
V1_JOB = "/slurm/uid_1000/job_7"
V1_NAMED_JOB = "/slurm_c1/uid_1000/job_7"  # A build for several slurmd on a host
SCOPE = "/system.slice/slurmstepd.scope"
NO_PROCESSES = SimpleNamespace(
    update_if_affordable=lambda: True, workers={}, any_seen=True, bytes_read=0, bytes_written=0
)


def write(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, dict):
            content = "".join(f"{key} {value}\n" for key, value in content.items())
        (directory / name).write_text(f"{content}")


def find(tmp_path, cgroup, mounts):
    """`mounts` has the root, directory, type and options of each."""
    lines = [
        f"30 20 0:26 {root} {tmp_path}/{place} rw shared:4 - {kind} cgroup rw,{options}\n"
        for root, place, kind, options in mounts
    ]
    write(tmp_path / "self", {"cgroup": cgroup, "mountinfo": "".join(lines)})
    return find_job_cgroup("7", str(tmp_path / "self"))


def figures(job):
    return job.version, job.pids(), job.cpu_s(), job.memory_used(), job.memory_limit()


@pytest.mark.parametrize("job", [V1_JOB, V1_NAMED_JOB])
@pytest.mark.parametrize(
    ("freezer", "memory", "cpuacct"),
    [
        ("/step_extern", "/step_extern/task_0", "/step_extern/task_0"),
        ("", "/step_batch", None),
        ("", None, None),
    ],
    ids=["adopted", "slurmstepd's child", "only in the freezer"],
)
def test_v1_of_22_05_and_24_11(tmp_path, job, freezer, memory, cpuacct):
    write(tmp_path / f"freezer{job}", {"cgroup.procs": "10\n"})
    write(tmp_path / f"freezer{job}/step_0", {"cgroup.procs": "11\n12\n"})
    write(tmp_path / f"freezer{job}0/step_0", {"cgroup.procs": "99\n"})
    write(tmp_path / f"cpu,cpuacct{job}", {"cpuacct.usage": 2_500_000_000})
    stat = {"rss": 0, "total_cache": 900, "total_rss": 500, "total_shmem": 30}
    write(tmp_path / f"memory{job}", {"memory.stat": stat, "memory.limit_in_bytes": GIB})
    places = {"freezer": freezer, "memory": memory, "cpu,cpuacct": cpuacct}
    slurmd = "/system.slice/slurmd.service"
    lines = [
        f"4:{name}:{slurmd if place is None else job + place}\n" for name, place in places.items()
    ]
    mounts = [("/", name, "cgroup", name) for name in places] + [("/", "unified", "cgroup2", "")]
    found = find(tmp_path, "".join(lines) + f"0::{slurmd}\n", mounts)
    assert figures(found) == (1, {10, 11, 12}, 2.5, 530, GIB)
    assert found.counts_our_memory == (memory is not None)
    assert found.counts_our_cpu == (cpuacct is not None)


@pytest.mark.parametrize("step", ["step_extern/user/task_special", "step_batch/slurm"])
@pytest.mark.parametrize(
    ("root", "job"),
    [
        pytest.param("/", f"{SCOPE}/job_7", id="22.05 to 25.11, and CgroupJobIdPaths"),
        pytest.param("/", "/system.slice/c1_slurmstepd.scope/job_7", id="several slurmd"),
        pytest.param("/", f"{SCOPE}/s8G5M22WGXB100", id="26.05, by SLUID"),
        pytest.param("/docker/ab12", f"{SCOPE}/job_7", id="a subtree is mounted"),
    ],
)
def test_v2(tmp_path, root, job, step):
    directory = tmp_path / f"cgroup{job}"
    stat = {"anon": 500, "file": 900, "kernel": 70, "shmem": 30, "slab_reclaimable": 50}
    write(directory, {"cpu.stat": {"usage_usec": 2_500_000}, "memory.stat": stat})
    write(directory, {"memory.max": GIB, "memory.events": {"oom": 3, "oom_kill": 2}})
    write(directory / step, {"cgroup.procs": "10\n"})
    # A process outside the reader's PID namespace is listed as 0.
    write(directory / "step_0/user/task_1", {"cgroup.procs": "11\n0\n"})
    write(directory.parent / "job_8/step_0", {"cgroup.procs": "99\n"})
    own = f"0::{root.rstrip('/')}{job}/{step}\n"
    found = find(tmp_path, own, [(root, "cgroup", "cgroup2", "nsdelegate")])
    assert figures(found) == (2, {10, 11}, 2.5, 550, GIB)
    assert (found.new_oom_kills(), found.new_oom_kills()) == (2, 0)


@pytest.mark.parametrize("path", ["/user.slice/session-3.scope", f"{SCOPE}/system", "/job_70"])
def test_outside_the_job_there_is_none(tmp_path, path):
    write(tmp_path / f"cgroup{path}", {})
    assert find(tmp_path, f"0::{path}\n", [("/", "cgroup", "cgroup2", "")]) is None


def write_v2(directory, managed, has_kernel_line=True):
    """4 GiB of the processes' own, 10 GiB of page cache and 2 GiB of cached inodes."""
    stat = {"anon": 4 * GIB, "file": 10 * GIB, "kernel": managed + 2 * GIB, "kernel_stack": 0}
    stat |= {"sock": 0, "shmem": 0, "slab_reclaimable": 2 * GIB}
    if not has_kernel_line:
        del stat["kernel"]
    charged = 16 * GIB + managed
    write(directory, {"memory.stat": stat, "memory.current": charged, "memory.peak": charged})


@pytest.mark.parametrize("has_kernel_line", [True, False], ids=["Linux 5.18", "Linux 5.14"])
def test_managed_memory_is_ram_under_v2_and_its_peak_stays(tmp_path, has_kernel_line):
    write_v2(tmp_path, 0, has_kernel_line)
    ram = CgroupRam(JobCgroup({"": str(tmp_path)}, set()), NO_PROCESSES)
    seen = [(ram.used, ram.peak)]
    for managed in (56 * GIB, 0):
        write_v2(tmp_path, managed, has_kernel_line)
        ram.update()
        seen.append((ram.used, ram.peak))
    assert seen == [(4 * GIB, 4 * GIB), (60 * GIB, 60 * GIB), (4 * GIB, 60 * GIB)]


def test_a_wrapped_command_has_the_kernel_memory_gained_since_it_began(tmp_path):
    write_v2(tmp_path, GIB)
    ram = ProcessRam(NO_PROCESSES, JobCgroup({"": str(tmp_path)}, set()))
    write_v2(tmp_path, 57 * GIB)
    ram.update()
    assert (ram.used, ram.peak) == (56 * GIB, 56 * GIB)


def test_under_v1_cached_inodes_are_told_from_managed_memory(tmp_path):
    job = JobCgroup({"memory": str(tmp_path)}, set(), meminfo=str(tmp_path / "meminfo"))

    def used_gib(kernel_gib, nodes_reclaimable_gib):
        files = {
            "memory.stat": {"total_rss": 4 * GIB},
            "memory.kmem.usage_in_bytes": kernel_gib * GIB + MIB,
            "meminfo": f"MemTotal: 1 kB\nSReclaimable: {nodes_reclaimable_gib << 20} kB\n",
        }
        write(tmp_path, files)
        return job.memory_used() // GIB

    assert used_gib(0, 20) == 4
    assert used_gib(3, 23) == 4  # The job opens millions of files.
    assert used_gib(3, 40) == 4  # So does another job.
    assert used_gib(59, 40) == 60
    assert used_gib(56, 25) == 60  # The kernel drops the job's and others' inodes.
    assert used_gib(0, 25) == 4
