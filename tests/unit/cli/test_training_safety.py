"""`pymon.log` and `pymon.mark` in signal handlers, in bursts, and by way of the sampler."""

import subprocess
import sys

import pandas
import pytest

JOB = {"SLURM_JOB_ID": "100", "SLURM_CLUSTER_NAME": "alpha", "SLURMD_NODENAME": "c1"}
AWAIT_SAMPLER = """
import glob, os, time
while not glob.glob(os.environ["PYMON_JOB_DIR"] + "/nodes/*.json"): time.sleep(0.02)
"""
# The handler interrupts every line of pymon's in turn, those of its imports too.
INTERRUPTED = """
import signal, sys, pymon
count = 0
def handler(number, frame):
    global count
    count += 1
    pymon.mark(count)
signal.signal(signal.SIGUSR1, handler)
def trace(frame, event, argument):
    if count < (3000 if step else 500):
        signal.raise_signal(signal.SIGUSR1)
    return trace
for step in range(200):
    sys.settrace(trace)
    pymon.log(step=step)
    sys.settrace(None)
print(count)
"""


def recorded(pymon, table):
    return pandas.read_parquet(f"{pymon('path').stdout.strip()}/{table}")


@pytest.mark.parametrize("route", ["sampler", "file"])
def test_a_signal_handler_may_log_at_any_moment(pymon, route):
    if route == "sampler":
        result = pymon("run", sys.executable, "-c", AWAIT_SAMPLER + INTERRUPTED)
    else:
        made = pymon.spooled()
        options = {"capture_output": True, "text": True, "timeout": 60, "cwd": pymon.home}
        result = subprocess.run([sys.executable, "-c", INTERRUPTED], env=pymon.env | JOB, **options)
        made.ended()
        pymon("seal")
    assert (result.returncode, result.stdout) == (0, "3000\n"), result.stderr
    assert sorted(map(int, recorded(pymon, "marks").text)) == list(range(1, 3001))
    assert sorted(recorded(pymon, "metrics").step) == list(range(200))


def test_what_the_programs_own_handler_raises_gets_through(pymon):
    code = """
import signal, pymon
class Preempted(Exception): pass
def stop(*arguments): raise Preempted
signal.signal(signal.SIGUSR1, stop)
class SlowTensor:
    def item(self): signal.raise_signal(signal.SIGUSR1)
try:
    pymon.log(loss=SlowTensor())
except Preempted:
    print("stopped")
"""
    assert pymon("run", sys.executable, "-c", code).stdout == "stopped\n"


def test_with_a_sampler_training_opens_no_file_and_a_burst_loses_nothing(pymon):
    code = """
import sys, pymon
pymon.mark("loaded")
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
for step in range(30_000): pymon.log(step=step, loss=1)
pymon.log({f"layer{number}": 2 for number in range(5000)}, step=30_000)
"""
    result = pymon("run", sys.executable, "-c", AWAIT_SAMPLER + code)
    assert (result.returncode, result.stdout) == (0, "")
    rows = recorded(pymon, "metrics")
    assert list(rows.query("name == 'loss'").step) == list(range(30_000))
    assert rows.query("step == 30_000").name.nunique() == 5000


def test_a_signal_that_the_program_blocks_and_waits_for_does_not_kill_it(pymon):
    pymon.spooled()
    code = """
import os, signal, time, pymon
pymon.mark("starts the thread")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
time.sleep(0.2)
signal.sigwait([signal.SIGUSR1])
"""
    assert subprocess.run([sys.executable, "-c", code], env=pymon.env | JOB).returncode == 0
