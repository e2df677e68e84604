"""The real sampler and the real py-spy, on real processes."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pymon
from pymon.classifiers.frames import Frame
from pymon.sampler.stacks import pacing
from pymon.sampler.stacks.programs import Programs
from pymon.sampler.stacks.reader import _trimmed, called_names
from pymon.system import procfs

PROGRAM = Path(__file__).with_name("program.py")


@pytest.fixture
def program(sampler, tmp_path):
    env = sampler.gpus.env | {"RANK": "3", "API_KEY": "in the environment"}
    command = [sys.executable, PROGRAM]
    with subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


def fake_py_spy(sampler, script):
    path = sampler.home / "py-spy"
    path.write_text(f"#!/bin/sh\necho $$ >> {sampler.home}/calls\n{script}\n")
    path.chmod(0o755)
    sampler.configure(f'py_spy = "{path}"')
    calls = sampler.home / "calls"
    calls.touch()
    return lambda: [int(pid) for pid in calls.read_text().split()]


def test_the_line_is_recorded_and_nothing_else_of_the_program(sampler, program):
    sampler.start().until(lambda: sampler.count("stacks") >= 4)
    sampler.stop()
    journal = "".join(path.read_text() for path in sampler.directory.glob("journal/*.log"))
    assert "in a" not in journal and "in the" not in journal and "secret" not in journal
    stacks = sampler.table("stacks")
    row = stacks[stacks.pid == program.pid].iloc[-1]
    assert (row.file, row.function, row["rank"], row.gpus) == (str(PROGRAM), "prepare", 3, "0")
    threads = sampler.table("threads")
    assert threads[threads.pid == program.pid].iloc[-1].workers == 2
    place = pymon.summary(sampler.directory)["idle_in"][0]
    assert (place["function"], place["line"], place["activity"]) == ("prepare", 17, "sleeping")
    assert place["inside"] == "time.sleep"


@pytest.mark.extended
def test_a_busy_gpu_gets_few_samples(sampler, program):
    sampler.start().until(lambda: sampler.count("stacks") >= 3)
    (sampler.home / "go").touch()
    before = sampler.ticks(10).count("threads")
    assert sampler.ticks(50).count("threads") - before <= 5


@pytest.mark.parametrize("who", ["site", "user", "flag"])
def test_turned_off_it_goes_by_proc_alone(sampler, program, who):
    calls = fake_py_spy(sampler, "exit 1")
    files = {"site": "site.toml", "user": ".config/pymon/config.toml"}
    for name, file in files.items():
        (sampler.home / file).parent.mkdir(parents=True, exist_ok=True)
        with (sampler.home / file).open("a") as settings:
            settings.write(f"\nstacks = {'false' if name == who else 'true'}\n")
    sampler.start(stacks="off" if who == "flag" else "on")
    sampler.until(lambda: sampler.count("threads") >= 2)
    assert (calls(), sampler.stop().events()) == ([], [])


def test_a_py_spy_that_hangs_costs_no_sample_and_is_not_left_behind(sampler, program):
    calls = fake_py_spy(sampler, "exec sleep 600")
    (pid,) = sampler.start().until(calls)
    sampler.ticks(8).stop()
    assert sampler.table("gpu").duration_s.iloc[4:].max() < 1
    sampler.until(lambda: not ((stat := procfs.read_stat(pid)) and stat.running))


@pytest.mark.parametrize(
    ("script", "reason", "most_calls"),
    [
        ("echo 'Permission Denied: Try running again' >&2; exit 1", "the kernel refused", 2),
        pytest.param("kill -SEGV $$", "py-spy keeps failing", 10, marks=pytest.mark.extended),
        pytest.param("echo '[{}]'", "py-spy keeps failing", 10, marks=pytest.mark.extended),
        pytest.param("exec sleep 600", "no answer within 5 s", 3, marks=pytest.mark.extended),
    ],
)
def test_it_stops_trying_and_says_why(sampler, program, script, reason, most_calls):
    if reason == "the kernel refused" and procfs.number_in("/proc/sys/kernel/yama/ptrace_scope"):
        reason = "ptrace_scope"
    calls = fake_py_spy(sampler, script)
    sampler.start().until(lambda: sampler.count("events"))
    rows = sampler.count("threads")
    sampler.until(lambda: sampler.count("threads") >= rows + 2)
    (event,) = sampler.stop().table("events").itertuples()
    assert event.kind == "stacks_unavailable" and reason in event.message
    assert len(calls()) <= most_calls + 1
    assert pymon.summary(sampler.directory)["idle_in"] == []


def test_a_program_in_another_language_has_thread_states(sampler):
    load = sampler.gpus.load("--util", 20, "--seconds", 60, gpus=0)
    sampler.start().until(lambda: sampler.count("threads") >= 3)
    threads = sampler.stop().table("threads")
    row = threads[threads.pid == load.pid].iloc[-1]
    assert (row["name"], row.gpus, row.workers) == ("gpu-load", "0", 0)
    assert load.pid not in set(sampler.table("stacks").pid)


def test_forked_children_are_workers_unless_they_have_a_gpu(program):
    def children():
        return Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text().split()

    while len(children()) < 2:
        time.sleep(0.02)
    first, second = map(int, children())
    stats, programs = (
        {pid: procfs.read_stat(pid) for pid in (program.pid, first, second)},
        Programs(),
    )
    programs.update(stats, {0: [program.pid], 1: [second]})
    found = {each.pid: [worker.pid for worker in each.workers] for each in programs.main}
    assert found == {program.pid: [first], second: []}


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("total += loss.item() * len(x)", "loss.item len"),
        ("""login("hunter2(", key='it\\'s secret(')  # note(this)""", "login"),
        ('text = """open(', ""),
    ],
)
def test_only_the_names_of_calls_are_kept_of_a_line(line, names):
    assert called_names(line) == names


@pytest.fixture
def pace(monkeypatch):
    """Pace bursts on a made-up clock, at what they cost with PyTorch loaded. Yield their times."""

    def visits(kind_at, until_s):
        random.seed(0)
        now = cpu_s = 0.0
        monkeypatch.setattr(pacing, "stacks_cpu_s", lambda: cpu_s)
        monkeypatch.setattr(pacing, "_sampler_cpu_s", lambda: cpu_s + 0.004 * now)
        paced = pacing.Pacing(now)
        while (now := paced.next_at(now, gpus_wait=True)) < until_s:
            if paced.takes_turn(kind := kind_at(now)):
                began, seconds = now, paced.burst_s
                now, cpu_s = now + seconds, cpu_s + 0.06 + 7 * 0.002 * seconds
                paced.settle(began, now, 1500 * seconds, kind)
                yield began, seconds, cpu_s + 0.004 * now

    return visits


def test_waiting_is_watched_fully_at_first_within_three_percent_of_a_core(pace):
    *_, (_, _, cpu_s) = visits = list(pace(lambda now: "idle", 600))
    assert sum(seconds for _, seconds, _ in visits) > 0.95 * 600
    assert cpu_s < 0.03 * 600


@pytest.mark.parametrize("kinds", [1, 100])
def test_a_week_of_waiting_stays_under_30_mb(pace, kinds):
    visits = list(pace(lambda now: now // 60 % kinds, 7 * 86400))
    assert 5e6 < 1500 * sum(seconds for _, seconds, _ in visits) < 30e6
    assert visits[-1][0] > 6.9 * 86400


def test_a_new_kind_of_wait_is_watched_fully_after_a_day_of_another(pace):
    visits = pace(lambda now: now > 86400, 86400 + 120)
    assert sum(seconds for began, seconds, _ in visits if began > 86400) > 100


@pytest.fixture
def queued(sampler, tmp_path):
    """Run a loop of queued.py under the sampler until it has that many stacks."""
    libraries = tmp_path / "site-packages"
    (libraries / "torch/autograd").mkdir(parents=True)
    sleep = "    ctypes.CDLL(None).sleep(600)\n"
    (libraries / "torch/__init__.py").touch()
    (libraries / "torch/autograd/__init__.py").write_text(
        f"import ctypes\ndef backward():\n{sleep}"
    )
    (libraries / "launcher.py").write_text(
        "import ctypes, threading\ndef run_beside_a_sleeping_main_thread(work):\n"
        f"    threading.Thread(target=work, name='worker').start()\n{sleep}"
    )

    def run(loop, stacks):
        command = [sys.executable, PROGRAM.with_name("queued.py"), loop]
        env = sampler.gpus.env | {"PYTHONPATH": str(libraries)}
        with subprocess.Popen(command, env=env, start_new_session=True) as process:
            try:
                sampler.until(lambda: sampler.gpus.sim("loads"))
                sampler.start(job_gpus=0, interval_ms=2000)
                sampler.until(lambda: sampler.count("stacks") >= stacks)
                return sampler.stop().table("stacks")
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    return run


@pytest.mark.parametrize(
    ("loop", "function", "inside"),
    [("steps", "prepare", "time.sleep"), ("solver", "match", "libc.usleep")],
)
def test_the_gpus_state_decides_which_line_it_waited_for(sampler, queued, loop, function, inside):
    stacks = queued(loop, 50)
    assert {function, "copy"} <= set(stacks.function)
    assert stacks.time.diff().median().total_seconds() < 0.3
    first, *others = pymon.summary(sampler.directory)["idle_in"]
    assert (first["function"], first["inside"]) == (function, inside)
    assert sum(place["gpu_hours"] for place in others) < first["gpu_hours"] / 4


def test_the_thread_that_works_is_followed_and_not_one_that_sleeps(queued):
    stacks = queued("main", 35).tail(10)
    assert set(stacks.thread) == {"worker"} and "heartbeat" not in set(stacks.function)


def test_the_backward_pass_is_followed_into_the_devices_thread(sampler, queued):
    assert queued("in_backward", 5).function.mode()[0] == "prepare"
    assert {"in_backward", "backward", "hook"} <= set(sampler.table("frames").function)


def test_a_fork_servers_children_are_workers(sampler, queued):
    queued("with_a_fork_server", 20)
    assert sampler.table("threads").dropna(subset="gpus").workers.iloc[-1] == 2


def test_a_py_spy_that_cannot_burst_still_gives_stacks(sampler, program):
    real = Path(sys.executable).with_name("py-spy")
    refusal = "echo \"error: unexpected argument '--capture'\"; exit 2"
    fake_py_spy(sampler, f'[ $1 = dump ] && exec {real} "$@"; {refusal}')
    sampler.start().until(lambda: sampler.count("stacks") >= 3 and sampler.count("events"))
    assert "only every few seconds" in sampler.stop().table("events").message[0]


def test_a_burst_that_hangs_costs_no_sample_and_is_not_left_behind(sampler, program):
    real = Path(sys.executable).with_name("py-spy")
    hang = f"touch {sampler.home}/hangs; exec sleep 600"
    calls = fake_py_spy(sampler, f'[ $1 = dump ] && exec {real} "$@"; {hang}')
    sampler.start().until((sampler.home / "hangs").exists)
    sampler.ticks(8).stop()
    assert sampler.table("gpu").duration_s.iloc[4:].max() < 1
    sampler.until(lambda: not ((stat := procfs.read_stat(calls()[-1])) and stat.running))


def test_the_frame_that_python_3_13_puts_around_a_constructor_is_not_the_users():
    stack = [Frame("/home/train.py", "main", 9), Frame("/lib/python3.13/enum.py", "__init__", 2)]
    assert _trimmed([stack[0], Frame("__init__", "__init__", 0), stack[1]]) == stack


def test_a_torn_stack_of_importlibs_frames_alone_is_dropped():
    assert _trimmed([Frame("<frozen importlib._bootstrap_external>", "_path_stat", 152)]) == []


@pytest.mark.extended
def test_a_slow_read_is_not_given_a_utilisation(sampler, program):
    fake_py_spy(sampler, f'sleep 0.3; exec {Path(sys.executable).with_name("py-spy")} "$@"')
    sampler.start().until(lambda: sampler.count("stacks") >= 2)
    assert sampler.stop().table("stacks").util_pct.isna().all()
