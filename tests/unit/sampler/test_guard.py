"""Real samplers as the nodes of one job, with scripts in the place of scontrol and scancel.

The limit is a few seconds, which only the sampler accepts. Each test of something that is not
idleness goes on to remove it, and sees the job cancelled then.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import pymon
from tests.simulator import GpuNode
from tests.unit.sampler.conftest import Sampler, until

LIMIT_S = 2
LONG_ENOUGH_S = LIMIT_S + 5  # To have warned, if it were going to
SPINS = """
import ctypes, time, pymon
gpu = ctypes.CDLL("libgpu-load.so")
assert gpu.gpu_load_open(0) == 0 and gpu.gpu_load_set_memory(1000) == 0
gpu.gpu_load_spin(117)
def all_reduce():
    time.sleep(600)
end = time.monotonic() + {seconds}
while time.monotonic() < end:
    {work}
all_reduce()
"""


class Job:
    def __init__(self, first, stack):
        self.first, self._stack, self.home = first, stack, first.home
        self.calls = self.home / "calls"
        self.calls.touch()
        (self.home / "bin").mkdir()
        for name in ("scontrol", "scancel"):
            self.script(name, f'echo {name} "$@" >>{self.calls}')
        self.configure()

    def script(self, name, text):
        path = self.home / "bin" / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def configure(self, text=""):
        self.first.configure(f'slurm_bin = "{self.home}/bin"\n{text}')

    def describe(self, directory=None, **keys):
        directory = directory or self.first.directory
        directory.mkdir(parents=True, exist_ok=True)
        job = {"id": "7", "raw_id": "7", "partition": "main", "nodes": ["c1"], "gpus": 4} | keys
        (directory / "job.0.json").write_text(json.dumps(job))

    def start(self, sampler=None, **variables):
        variables = {"idle": f"{LIMIT_S}s,cancel", "began": 1} | variables
        return (sampler or self.first).start(**variables)

    def second_node(self):
        (self.home / "c2").mkdir()
        gpus = GpuNode(self.first.gpus.binaries, self.home / "c2")
        self._stack.callback(gpus.close)
        self.describe(nodes=["c1", "c2"], gpus=8)
        return Sampler(gpus, self.home)

    def start_second(self, sampler, **variables):
        process = self.start(sampler, node="c2", **variables).process
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def run(self, gpus, work="pass", seconds=0):
        path = self.home / "train.py"
        path.write_text(SPINS.format(work=work, seconds=seconds))
        slurm = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "tiny", "SLURMD_NODENAME": "c1"}
        env = gpus.env | slurm | {"RANK": "1", "HOME": str(self.home)}
        process = self._stack.enter_context(subprocess.Popen([sys.executable, path], env=env))
        self._stack.callback(process.kill)
        until(lambda: str(process.pid) in gpus.sim("loads"))
        return process

    def called(self, start):
        return [line for line in self.calls.read_text().splitlines() if line.startswith(start)]

    def is_left_alone(self):
        time.sleep(LONG_ENOUGH_S)
        return not self.called(("scontrol notify", "scancel"))

    def cancelled(self):
        return until(lambda: self.called("scancel"))


@pytest.fixture
def job(sampler):
    with contextlib.ExitStack() as stack:
        job = Job(sampler, stack)
        job.describe()
        yield job


def test_a_hung_task_is_warned_saved_and_cancelled_without_its_array(job):
    told = job.home / "told"
    command = job.script("tell", f'echo "$PYMON_IDLE_JOB $PYMON_IDLE_ACTION $(cat)" >{told}')
    job.configure(f'idle_command = "{command}"')
    job.describe(id="7_3", array_job_id=7, array_task_id=3)
    program = job.run(job.first.gpus)
    job.start(interval_ms=1000)
    assert job.cancelled() == ["scancel --state=RUNNING 7_3"]
    job.first.process.kill()  # As Slurm may
    [warning] = job.called("scontrol notify 7 gpu-monitor: job 7_3: ")
    assert "All 4 of the job's GPUs have been hung or idle for " in warning
    assert "train.py:7 in all_reduce, inside time.sleep (rank 1 on c1)" in warning
    assert told.read_text() == f"7_3 cancel {warning.partition('7_3: ')[2]}\n"
    stacks = job.first.table("stacks")
    assert (stacks[stacks.pid == program.pid].function == "all_reduce").sum() >= 4
    assert job.first.events()[-2:] == ["idle_warning", "idle_cancel"]


def test_an_idle_node_beside_a_busy_one(job):
    second = job.second_node()
    load = second.gpus.load("--util", 2, gpus=3)
    job.start()
    job.start_second(second)
    assert job.is_left_alone()
    load.kill()
    assert job.cancelled()
    assert "All 8 of" in job.called("scontrol notify")[0]


@pytest.mark.extended
def test_a_node_that_is_not_recorded(job):
    second = job.second_node()
    job.start()
    assert job.is_left_alone()
    job.start_second(second)
    assert job.cancelled()


@pytest.mark.extended
@pytest.mark.parametrize("node", ["c1", "c2"])
def test_a_node_whose_file_system_stalls(job, mishaps, node):
    second, unlucky = job.second_node(), {"LD_PRELOAD": mishaps, "MISHAPS": str(job.home)}
    load = second.gpus.load("--util", 90)
    job.start(env=unlucky if node == "c1" else None)
    job.start_second(second, env=unlucky if node == "c2" else None)
    job.first.ticks()
    (job.home / "stalled").touch()
    load.kill()
    assert job.is_left_alone()
    (job.home / "stalled").unlink()
    assert job.cancelled()


def test_with_a_spool_a_job_of_two_nodes_is_told_that_it_has_no_guard(job):
    job.configure(f'spool_dir = "{job.home}/spool"')
    job.describe(job.home / f"spool/{os.getuid()}/tiny/7", nodes=["c1", "c2"], gpus=4)
    job.start()
    [message] = until(lambda: job.called("scontrol notify"))
    assert "The guard is off: with spool_dir" in message


@pytest.mark.extended
def test_a_suspended_job(job):
    sampler = job.start(idle="6s,cancel").ticks()
    sampler.process.send_signal(signal.SIGSTOP)
    time.sleep(8)
    sampler.process.send_signal(signal.SIGCONT)
    time.sleep(4)
    assert not job.called("scontrol notify")
    assert job.cancelled()


@pytest.mark.extended
def test_a_program_that_is_stopped_while_its_sampler_runs(job):
    program = job.run(job.first.gpus)
    program.send_signal(signal.SIGSTOP)
    job.start()
    assert job.is_left_alone()
    program.send_signal(signal.SIGCONT)
    assert job.cancelled()


@pytest.mark.extended
def test_a_lost_gpu(job):
    load = job.first.gpus.load("--util", 90, gpus=2)
    job.start().ticks()
    job.first.gpus.fault("lost", "--gpu", 2)
    load.kill()
    assert job.is_left_alone()
    assert "gpu_lost" in job.first.events()


@pytest.mark.extended
@pytest.mark.parametrize(("model", "has_counters"), [("a100", False), ("h100", True)])
def test_a_mig_slice_counts_only_with_counters(job, model, has_counters):
    job.first.gpus.create("--model", model, "--mig", "--count", 1)
    job.describe(gpus=1)
    job.start(job_gpus="0", cuda_devices=job.first.gpus.mig_uuids[0])
    assert job.cancelled() if has_counters else job.is_left_alone()


@pytest.mark.extended
@pytest.mark.parametrize(
    "work",
    ["pymon.log(loss=1); time.sleep(0.3)", "time.sleep(0.03)\n    time.sleep(0.03)"],
    ids=["logs", "moves"],
)
def test_light_work_that_reads_like_a_hang(job, work):
    job.run(job.first.gpus, work, seconds=LONG_ENOUGH_S + 2)
    job.start(stacks="off" if "log" in work else "on")
    assert job.is_left_alone()
    assert job.cancelled()


@pytest.mark.extended
def test_work_that_resumes_after_the_warning_saves_the_job(job):
    names = ("PATH", "LD_LIBRARY_PATH", "GPU_SIM_DIR")
    variables = " ".join(f"{name}={job.first.gpus.env[name]}" for name in names)
    load = job.script("resume", f"env {variables} gpu-load --util 50 --seconds 4 &")
    job.configure(f'idle_command = "{load}"')
    job.start(interval_ms=1000)
    until(lambda: "It goes on after all" in job.calls.read_text())
    assert not job.called("scancel")


@pytest.mark.extended
def test_a_cancel_that_slurm_refuses_is_not_claimed(job):
    job.script("scancel", "echo 'scancel: error: Access denied' >&2; exit 1")
    job.start()
    until(lambda: "It goes on after all: scancel: error: Access denied" in job.calls.read_text())
    job.first.stop()
    (job.first.directory / "outcome.0.json").write_text('{"state": "CANCELLED"}')
    assert "ended_by_guard" not in json.dumps(pymon.summary(job.first.directory)["findings"])


@pytest.mark.extended
def test_one_idle_spell_gets_one_warning_and_a_heterogeneous_job_no_more(job):
    job.describe(id="7+0", het_job_id=7, het_offset=0)
    job.start()
    until(lambda: len(job.called("scontrol notify")) == 2)
    time.sleep(LONG_ENOUGH_S)
    limit, warning = job.called("scontrol notify")
    assert "only warns" in limit and warning.endswith("To end the job: scancel 7+0")
    job.first.gpus.load("--util", 90, "--seconds", 1)
    until(lambda: len(job.called("scontrol notify")) == 3)
    assert not job.called("scancel")
