"""How the sampler appears among a job's processes, and whom it takes for the job's."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pymon.recording.launch import Launch
from pymon.sampler import job_processes
from pymon.sampler.job_processes import JobProcesses, find_job_processes

NEW_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.fixture(scope="module")
def namespaces():
    command = [*NEW_NAMESPACE, "--mount-proc", "true"]
    if not shutil.which("unshare") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")


def test_no_search_for_python_finds_it(sampler):
    process = Path(f"/proc/{sampler.start().ticks(1).process.pid}")
    names = [path.read_text() for path in process.glob("task/*/comm")]
    assert len(names) > 1
    assert set(names) == {"pymon-sampler\n"}
    assert (process / "cmdline").read_bytes().rstrip(b"\0") == b"pymon.sampler"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("pymon-sampler", []), ("pymon-keeper", []), ("pymon", [b"cat", b"pymon"])],
)
def test_a_monitor_and_its_children_are_not_the_jobs_but_a_command_is(tmp_path, name, expected):
    (tmp_path / name).symlink_to(shutil.which("sh"))
    # The outer shell keeps it from being this process's child, which would count as a monitor.
    command = ["sh", "-c", f"{tmp_path / name} -c 'echo $$; cat; :'; :"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        pid = int(shell.stdout.readline())
        shell.stdin.write(b"ready\n")
        shell.stdin.flush()
        shell.stdout.readline()
        pids = {pid}
        processes = JobProcesses(lambda: pids, None, 0)
        pids.add(int(subprocess.check_output(["pgrep", "-P", str(pid)])))
        processes.update()
    assert sorted(stat.name for stat in processes.workers.values()) == expected


def start_inside(sampler, first="sh", options=("--mount-proc",)):
    """Make a namespace with the pids 1 `first`, 2 a bystander, 3 the load and 4 the sampler."""
    (sampler.home / first).symlink_to(shutil.which("sh"))
    script = 'sleep 600 & gpu-load --util 50 & "$@"'
    under = [*NEW_NAMESPACE, *options, sampler.home / first, "-c", script, "sh"]
    sampler.start(under=under, job_gpus=0, root_pid=1, launch="run")
    sampler.until(lambda: sampler.count("processes") >= 3)
    rows = sampler.stop().table("processes")
    return set(rows.pid), set(rows.name.fillna("")), sampler.node["gpus"][0]["shared"]


def test_from_outside_a_namespace_the_jobs_process_has_its_outer_pid(sampler, namespaces):
    command = [*NEW_NAMESPACE, "--mount-proc", "gpu-load"]
    with subprocess.Popen(command, env=sampler.gpus.env) as job:
        try:
            sampler.until(lambda: sampler.gpus.sim("loads"))
            pid = int(subprocess.check_output(["pgrep", "-P", str(job.pid)]))
            rows = sampler.start(job_gpus=0, launch="run").ticks().stop().table("processes")
        finally:
            job.kill()
    assert set(zip(rows.pid, rows.name, strict=True)) == {(pid, "gpu-load")}
    assert sampler.node["gpus"][0]["shared"] is False


def test_inside_with_a_driver_that_translates_pids(sampler, namespaces):
    assert start_inside(sampler, "slurmstepd") == ({3}, {"gpu-load"}, False)


@pytest.mark.parametrize("first", ["slurmstepd", "sh"], ids=["job", "container"])
@pytest.mark.parametrize("host_pid", [1, 2, 900], ids=["not a worker", "a worker", "nobody"])
def test_inside_a_hosts_pid_is_neither_named_nor_foreign(sampler, namespaces, first, host_pid):
    sampler.gpus.fault("host-pids", host_pid)
    assert start_inside(sampler, first) == ({host_pid}, {""}, False)


def test_with_another_namespaces_proc_nobody_is_named_or_counted(sampler, namespaces):
    sampler.gpus.fault("host-pids", os.getpid())
    assert start_inside(sampler, options=()) == ({os.getpid()}, {""}, False)
    assert sampler.table("host").process_count.isna().all()


def test_a_job_of_many_processes_gets_fewer_host_rows_that_cover_all_of_its_time(sampler):
    script = "for _ in $(seq 300); do sleep 60 & done; echo; gpu-load --cpu-threads 1"
    options = {"env": sampler.gpus.env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", script], **options) as job:
        try:
            job.stdout.readline()
            sampler.start(root_pid=job.pid).until(lambda: sampler.count("gpu") >= 4 * 20)
            host, gpu = sampler.stop().table("host"), sampler.table("gpu")
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert len(host) < len(gpu) / 4 / 2
    covered_s = (gpu.time.max() - host.time.min()).total_seconds()
    assert host.duration_s[1:].sum() == pytest.approx(covered_s, abs=0.3)
    assert set(host.process_count) <= {300, 301} and host.cpu_time_s.sum() > 0.5


def test_new_processes_are_found_without_listing_the_nodes(monkeypatch):
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        pytest.skip("this kernel does not tell its newest pid")
    monkeypatch.setattr(job_processes, "_MOST_PIDS_TRIED", 10**6)
    threaded = "import threading; threading.Timer(60, print).start(); print(flush=True)"
    script = f"read _; {sys.executable} -c '{threaded}'; :"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", script], **pipes) as job:
        try:
            processes = find_job_processes(Launch(root_pid=job.pid), None, 0)
            monkeypatch.setattr(os, "listdir", None)
            job.stdin.write(b"\n")
            job.stdin.flush()
            job.stdout.readline()
            processes.update()
        finally:
            monkeypatch.undo()
            os.killpg(job.pid, signal.SIGKILL)
    assert [stat.parent for stat in processes.workers.values()] == [job.pid]  # Not its thread
