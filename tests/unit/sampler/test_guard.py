"""Real samplers and couriers as the nodes of one job, with scripts for scontrol and scancel.

The limit is a few seconds, which no command accepts. Most scenarios go on to remove what
spared the job, and see it cancelled then. They mostly sleep, so they run side by side.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pymon
from pymon.recording import files
from tests.simulator import GpuNode
from tests.unit.courier.plugin import Courier
from tests.unit.sampler.conftest import Sampler, until

LIMIT_S = 3
LONG_ENOUGH_S = LIMIT_S + 5  # To have acted, if it were going to
AT_ONCE = 6
PROGRAM = """
import ctypes, mmap, os, select, threading, time, pymon
gpu = ctypes.CDLL("libgpu-load.so")
assert gpu.gpu_load_open(0) == 0 and gpu.gpu_load_set_memory(1000) == 0
gpu.gpu_load_spin({watts}) if {watts} else None
def all_reduce():
    time.sleep(600)
def work():
    while not os.path.exists("done"):
        {work}
if {in_background}:
    threading.Thread(target=work, daemon=True).start()
else:
    work()
all_reduce()
"""
SCENARIOS = {}


def scenario(**variants):
    """Register a function of a `Job`: once, or once with each variant's arguments."""

    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            SCENARIOS[f"{function.__name__} {name}".strip()] = (function, arguments)

    return register


class Node(Sampler):
    """A sampler, its courier, and the shell whose descendants are the job's processes there."""

    def __init__(self, job, name):
        (job.home / name).mkdir()
        super().__init__(GpuNode(job.binaries, job.home / name), job.home)
        self.name, self._job, self._stack = name, job, job.stack
        job.stack.callback(self.gpus.close)
        self.configure(f'slurm_bin = "{job.home}/bin"')
        slurm = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "tiny", "SLURMD_NODENAME": name}
        env = self.gpus.env | slurm | {"RANK": "1", "HOME": str(job.home)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._shell = subprocess.Popen(
            ["sh"], env=env, cwd=job.home, start_new_session=True, **pipes
        )
        job.stack.enter_context(self._shell)
        job.stack.callback(os.killpg, self._shell.pid, signal.SIGKILL)

    def guard(self, **variables):
        usual = {"idle": f"{LIMIT_S}s,cancel", "interval_ms": 500, "dir": self.home / "runs"}
        self.start(node=self.name, root_pid=self._shell.pid, **usual | variables)
        self._stack.enter_context(self.process)
        self._stack.callback(self.process.kill)
        spool = until(lambda: list(self.home.glob(f"spool/*/tiny/7@{self.name}.*")))
        self.directory = spool[0]
        files.write_json(self.directory / "job.0.json", self._job.description)
        self.courier = Courier(self.home, self.env)
        self._stack.callback(self.courier.kill)
        return self

    def count(self, table="host"):
        self.courier.hurry()
        texts = [path.read_text() for path in self._job.directory.glob(f"journal/{self.name}.*")]
        return sum(text.count(f"\n{table}\t") for text in texts)

    def table(self, name):
        if self.process.poll() is None:
            self.ticks(1)
        return getattr(pymon.load(self._job.directory), name).to_pandas()

    def launch(self, command):
        print(f"{command} >>output & echo $!", file=self._shell.stdin, flush=True)
        return int(self._shell.stdout.readline())

    def on_gpu(self, command):
        pid = self.launch(command)
        until(lambda: str(pid) in self.gpus.sim("loads").split())
        return pid

    def train(self, work="break", watts=117, in_background=False):
        path = self.home / self.name / "train.py"
        path.write_text(PROGRAM.format(work=work, watts=watts, in_background=in_background))
        return self.on_gpu(shlex.join([sys.executable, "-B", str(path)]))


class Job:
    def __init__(self, binaries, home, stack, mishaps):
        self.binaries, self.home, self.stack = binaries, home, stack
        self.unlucky = {"LD_PRELOAD": mishaps, "MISHAPS": str(home)}
        self.directory = home / "runs/tiny/7"
        self.first = Node(self, "c1")
        self.calls = home / "calls"
        self.calls.touch()
        (home / "bin").mkdir()
        for name in ("scontrol", "scancel"):
            self.script(name, f'echo {name} "$@" >>{self.calls}')
        self.describe()

    def script(self, name, text):
        path = self.home / "bin" / name
        # Another thread's child could inherit a file that is open for writing, and make it busy.
        subprocess.run(
            ["sh", "-c", 'cat >"$0"; chmod +x "$0"', path],
            input=f"#!/bin/sh\n{text}\n",
            text=True,
            check=True,
        )
        return path

    def configure(self, text):
        self.first.configure(f'slurm_bin = "{self.home}/bin"\n{text}')

    def describe(self, **keys):
        job = {"id": "7", "raw_id": "7", "partition": "main", "nodes": ["c1"], "gpus": 4}
        self.description = job | keys

    def second_node(self):
        self.describe(nodes=["c1", "c2"], gpus=8)
        return Node(self, "c2")

    def called(self, start):
        return [line for line in self.calls.read_text().splitlines() if line.startswith(start)]

    def is_left_alone(self):
        self.first.ticks()
        time.sleep(LONG_ENOUGH_S)
        return not self.called(("scontrol notify", "scancel"))

    def spared(self):
        """Wait for a warning, see that nothing follows it, and return it."""
        warning = until(lambda: self.called("scontrol notify"))[0]
        time.sleep(LIMIT_S + 1)
        assert not self.called("scancel") and "was not cancelled, because" in warning
        return warning

    def cancelled(self):
        return until(lambda: self.called("scancel"))

    def finish_work(self):
        (self.home / "done").touch()


@scenario()
def a_hung_task_is_warned_saved_and_cancelled_without_its_array(job):
    told = job.home / "told"
    command = job.script("tell", f'echo "$PYMON_IDLE_JOB $PYMON_IDLE_ACTION $(cat)" >{told}')
    job.configure(f'idle_command = "{command}"')
    job.describe(id="7_3", array_job_id=7, array_task_id=3)
    pid = job.first.train(watts=235)  # From its first step, and at a third of the limit
    job.first.guard()
    assert job.cancelled() == ["scancel --state=RUNNING 7_3"]
    job.first.process.kill()  # As Slurm may
    job.first.courier.end().wait()
    warning = job.called("scontrol notify 7 gpu-monitor: job 7_3: ")[-1]
    assert "All 4 of the job's GPUs have been hung or idle for " in warning
    assert "train.py:7 in all_reduce, inside time.sleep (rank 1 on c1)" in warning
    assert told.read_text() == f"7_3 cancel {warning.partition('7_3: ')[2]}\n"
    stacks = job.first.table("stacks")
    assert stacks[stacks.pid == pid].function.iloc[-1] == "all_reduce"
    assert job.first.events()[-2:] == ["idle_warning", "idle_cancel"]
    [node_file] = job.directory.glob("nodes/*.json")
    assert json.loads(node_file.read_text())["gpu_levels"]["0"]["working_w"] == pytest.approx(
        235, abs=15
    )


PRINTS = "time.sleep(0.5); print('step', flush=True)"
SAVES = "f = open('checkpoint', 'ab'); f.write(b'x'); f.close(); time.sleep(1)"
MAPS = (
    "f = open(f'part{time.time()}', 'w+b'); f.truncate(5 << 20); "
    "mmap.mmap(f.fileno(), 0).write(bytes(5 << 20)); os.unlink(f.name); time.sleep(1)"
)


@scenario(
    prints=(PRINTS, {}, "written output or files"),
    polls_on_one_line=("select.select([], [], [], 0.5)", {}, "Python code has lately run"),
    prints_in_the_background=(PRINTS, {"in_background": True}, "written output or files"),
    saves_through_a_map=(MAPS, {"watts": 0}, "written output or files"),
    saves_while_its_gpu_idles=(SAVES, {"watts": 0}, "written output or files"),
)
def a_sign_of_life_spares_a_job_until_it_stops(job, work, options, reason):
    job.first.train(work, **options)
    job.first.guard()
    assert reason in job.spared()
    job.finish_work()
    assert job.cancelled()
    assert "pymon is ending the job" in job.called("scontrol notify")[-1]


@scenario()
def logged_steps_spare_a_job(job):
    node = Node(job, f"n{os.getpid()}")  # The socket for steps is named after the job and the node.
    job.describe(nodes=[node.name])
    load = node.gpus.load("--util", 90, gpus=1)
    node.guard().ticks()
    node.train("pymon.log(loss=1); time.sleep(0.3)", watts=0)
    until(lambda: node.count("metrics"))
    load.kill()
    assert "logged steps" in job.spared()
    job.finish_work()
    assert job.cancelled()


@scenario(main=(False,), background=(True,))
def only_a_main_threads_writes_are_recorded_as_progress(job, in_background):
    job.first.train(PRINTS, in_background=in_background)
    job.first.guard(idle=None).ticks(10)
    writes = job.first.table("host").spinning_writes.dropna()
    assert len(writes) and (writes.sum() == 0) == in_background


@scenario()
def proof_covers_the_whole_time(job):
    job.first.train("time.sleep(4)")  # Any one second mostly shows no movement.
    job.first.guard(idle="8s,cancel")
    assert "Python code has lately run" in job.spared()


@scenario(off=("off",), not_python=("on",))
def without_stacks_a_spinning_job_is_only_warned(job, stacks):
    if stacks == "off":
        job.first.train()
    else:
        job.first.on_gpu("gpu-load --power 117 --sm-active 18 --tensor 0 --memory-util 0")
    job.first.guard(stacks=stacks)
    assert "Python stacks could not be read" in job.spared()


@scenario()
def a_rank_that_computes_spares_the_ranks_that_wait_for_it(job):
    second = job.second_node()
    job.first.train()
    pid = second.launch("nice sh -c 'while :; do :; done'")
    job.first.guard()
    second.guard()
    assert "computed on the CPU (c2)" in job.spared()
    os.kill(pid, signal.SIGKILL)
    assert job.cancelled()


@scenario(
    every_sm=("--util 100 --power 122 --sm-active 90 --tensor 0",),
    brief_requests=("--util 40 --on 0.01 --every 2",),
)
def light_work_gets_no_warning(job, options):
    pid = job.first.on_gpu(f"gpu-load {options}")
    job.first.guard()
    assert job.is_left_alone()
    os.kill(pid, signal.SIGKILL)
    assert job.cancelled()


@scenario(python=("on", "Python code has lately run"), no_stacks=("off", "could not be read"))
def work_that_utilisation_rounds_away_spares_a_job(job, stacks, reason):
    job.first.gpus.create("--model", "a100", "--no-noise")
    pid = job.first.train("gpu.gpu_load_launch(500); time.sleep(0.5)", watts=0)
    job.first.guard(stacks=stacks)
    assert reason in job.spared()
    assert job.first.table("gpu").util_pct.max() == 0
    job.finish_work() if stacks == "on" else os.kill(pid, signal.SIGKILL)
    assert job.cancelled()


@scenario()
def a_replayed_log_is_cancelled_only_once_it_has_ended(job):
    """Heavy work, a stall, a wait for another rank, and then decoding at nearly idle power."""
    rows = ["1,97,55,610", "1,0,0,118", "1,100,0,121", "0.5,96,50,590", "9,100,4,124"]
    log = "duration_s,util_pct,memory_util_pct,power_w\n" + "\n".join(rows)
    (job.home / "log.csv").write_text(log)
    job.first.gpus.create("--model", "a100", "--count", 1)
    job.describe(gpus=1)
    job.first.on_gpu("gpu-load --replay log.csv")
    job.first.guard(job_gpus="0")
    until(lambda: job.first.count("gpu") and "been idle" in job.calls.read_text())
    assert job.cancelled() and "hung" not in job.calls.read_text()
    rows = job.first.table("gpu")
    assert rows[rows.util_pct == 100].power_w.median() == pytest.approx(124, abs=4)


@scenario()
def a_program_that_chose_another_gpu_is_not_idle(job):
    pid = job.first.on_gpu("CUDA_VISIBLE_DEVICES=3 gpu-load --util 90")
    job.describe(gpus=1)
    job.first.guard(job_gpus="0")
    assert job.is_left_alone() and "guard_limited" in job.first.events()
    os.kill(pid, signal.SIGKILL)
    # CUDA may open the file of a GPU that another job uses.
    job.first.gpus.load("--util", 90, gpus=3)
    job.first.launch("sleep 600 <c1/nvidia3")
    assert job.cancelled()


@scenario()
def a_command_whose_launcher_tells_of_other_machines_is_only_warned(job):
    pid = job.first.launch("WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 sleep 600")
    job.first.guard(launch="run", folder=job.directory)
    [warning] = until(lambda: job.first.courier.said("G"))
    assert "The command was not cancelled, because it may have started work on other" in warning
    assert not job.first.courier.said("C")
    os.kill(pid, signal.SIGKILL)
    assert until(lambda: job.first.courier.said("C"))


@scenario()
def an_idle_node_beside_a_busy_one_gets_no_warning(job):
    second = job.second_node()
    load = second.gpus.load("--util", 2, gpus=3)
    second.guard().ticks()
    job.first.guard()
    until((job.directory / "guard/c2.0.json").exists)  # It says that it works.
    assert job.is_left_alone()
    load.kill()
    assert job.cancelled()
    assert "All 8 of" in job.called("scontrol notify")[-1]


@scenario()
def a_node_that_does_not_answer(job):
    second = job.second_node()
    job.first.guard()
    warning = job.spared()
    assert "job 7: 4 of the job's GPUs" in warning and "a node did not answer (c2)" in warning
    second.guard()
    assert job.cancelled()


@scenario(first=("c1",), second=("c2",))
def a_node_whose_spool_stalls(job, name):
    nodes = [job.first, job.second_node()]
    load = nodes[1].gpus.load("--util", 90)
    for node in nodes:
        node.guard(env=job.unlucky if node.name == name else None)
    job.first.ticks()
    (job.home / "stalled").touch()
    load.kill()
    time.sleep(LONG_ENOUGH_S)
    assert not job.called("scancel")
    (job.home / "stalled").unlink()
    assert job.cancelled()


@scenario()
def a_job_of_one_node_needs_no_destination(job):
    (job.home / "runs").touch()
    job.first.guard()
    assert job.cancelled()


@scenario()
def a_job_that_has_ended_is_not_cancelled_in_its_next_attempt(job):
    slow = job.script("slow", f"touch {job.home}/warned; sleep 3")
    job.configure(f'idle_command = "{slow}"')
    os.makedirs(job.home / ".config/pymon")
    os.mkfifo(job.home / ".config/pymon/config.toml")  # Traps the courier, past the job's end
    job.first.guard()
    until((job.home / "warned").exists)
    job.first.courier.end()
    time.sleep(LONG_ENOUGH_S)
    assert job.first.courier.process.poll() is None and not job.called("scancel")


@scenario()
def a_suspended_job_starts_its_count_again(job):
    sampler = job.first.guard(idle="8s,cancel").ticks()
    sampler.process.send_signal(signal.SIGSTOP)
    time.sleep(8)
    sampler.process.send_signal(signal.SIGCONT)
    resumed = time.monotonic()
    until(lambda: job.called("scontrol notify"))
    assert time.monotonic() - resumed >= 8


@scenario()
def a_program_that_is_stopped_while_its_sampler_runs(job):
    pid = job.first.train()
    os.kill(pid, signal.SIGSTOP)
    job.first.guard()
    assert "a process was stopped" in job.spared()
    os.kill(pid, signal.SIGCONT)
    assert job.cancelled()


@scenario()
def a_lost_gpu(job):
    load = job.first.gpus.load("--util", 90, gpus=2)
    job.first.guard().ticks()
    job.first.gpus.fault("lost", "--gpu", 2)
    until(lambda: "gpu_lost" in job.first.events())
    load.kill()
    warning = job.spared()
    assert "3 of the job's GPUs" in warning and "a GPU could not be observed" in warning


@scenario()
def gpus_that_may_be_another_jobs(job):
    job.first.gpus.create("--model", "h100,a100")
    job.describe(gpus=1)
    job.first.guard(job_gpus="1")
    assert "it is not certain which GPUs" in job.spared()


@scenario(without=("a100", False), with_them=("h100", True))
def a_mig_slice_counts_only_with_counters(job, model, has_counters):
    job.first.gpus.create("--model", model, "--mig", "--count", 1)
    job.describe(gpus=1)
    job.first.guard(job_gpus="0", cuda_devices=job.first.gpus.mig_uuids[0])
    assert job.cancelled() if has_counters else job.is_left_alone()


@scenario()
def work_that_resumes_after_the_warning_saves_the_job(job):
    names = ("PATH", "LD_LIBRARY_PATH", "GPU_SIM_DIR")
    variables = shlex.join(f"{name}={job.first.gpus.env[name]}" for name in names)
    load = job.script("resume", f"env {variables} gpu-load --util 50 --seconds 2")
    job.configure(f'idle_command = "{load}"')
    job.first.guard()
    until(lambda: "not cancelled, because a GPU is no longer seen" in job.calls.read_text())
    assert not job.called("scancel")


@scenario()
def a_cancel_that_slurm_refuses_is_not_claimed(job):
    job.script("scancel", "echo 'scancel: error: Access denied' >&2; exit 1")
    job.first.guard()
    until(lambda: "because scancel failed: scancel: error: Access" in job.calls.read_text())
    job.first.stop().courier.end().wait()
    (job.directory / "outcome.0.json").write_text('{"state": "CANCELLED"}')
    assert "ended_by_guard" not in json.dumps(pymon.summary(job.directory)["findings"])


@scenario()
def one_idle_spell_gets_one_warning_and_a_heterogeneous_job_no_more(job):
    job.describe(id="7+0", het_job_id=7, het_offset=0)
    job.first.guard()
    warning = job.spared()
    assert "heterogeneous" in warning and warning.endswith("To end the job: scancel 7+0")
    assert len(job.called("scontrol notify")) == 1
    job.first.gpus.load("--util", 90, "--seconds", 1)
    until(lambda: len(job.called("scontrol notify")) == 2)
    assert not job.called("scancel")


@pytest.fixture(scope="module")
def outcomes(request, simulator_build, mishaps, tmp_path_factory):
    """Start the selected scenarios, and give the future of each."""

    def play(name, home):
        function, arguments = SCENARIOS[name]
        with contextlib.ExitStack() as stack:
            function(Job(simulator_build, home, stack, mishaps), *arguments)

    items = (item for item in request.session.items if item.path == request.path)
    names = [item.callspec.params["name"] for item in items]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {name: pool.submit(play, name, tmp_path_factory.mktemp("guard")) for name in names}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_guard(outcomes, name):
    outcomes[name].result()
