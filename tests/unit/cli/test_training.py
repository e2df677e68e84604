"""pymon.log, pymon.mark, `pymon mark` and `pymon tee`, from real processes."""

import json
import signal
import subprocess
import sys

import pandas
import pytest

from pymon import load

JOB = {"SLURM_JOB_ID": "100", "SLURM_CLUSTER_NAME": "alpha", "SLURMD_NODENAME": "c1"}
PATTERN = r"step (?P<step>\d+)/\d+ loss (?P<loss>\S+) (?P<seconds>[0-9.]+)s/rec"


def python(pymon, code, env=None):
    command = [sys.executable, "-W", "error", "-c", f"import pymon\n{code}"]
    options = {"capture_output": True, "text": True, "cwd": pymon.home, "timeout": 60}
    result = subprocess.run(command, env=pymon.env | (env or {}), **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def recorded(pymon, table):
    return pandas.read_parquet(f"{pymon('path').stdout.strip()}/{table}")


def test_outside_a_job_nothing_is_loaded_or_written(pymon):
    code = "import sys; had = set(sys.modules); pymon.log(loss=1); pymon.mark('x')\n"
    assert python(pymon, code + "print(set(sys.modules) - had)") == "set()\n"
    python(pymon, "pymon.log(loss=1); pymon.mark('x')", JOB)
    assert pymon("mark", "x", env=JOB).returncode == 0
    assert list(pymon.home.iterdir()) == []


def test_many_ranks_at_once_lose_and_mix_nothing(pymon):
    rank = (
        "import os, pymon\nfor step in range(300): pymon.log(step=step, loss=1/(step+1), lr=.1)\n"
    )
    script = 'for rank in 0 1 2 3 4 5; do RANK=$rank "$0" -c "$1" & done; wait'
    pymon("run", "sh", "-c", script, sys.executable, rank + "os._exit(0)")
    rows = recorded(pymon, "metrics")
    assert rows.groupby(["rank", "name"]).step.nunique().tolist() == [300] * 12
    assert (rows.query("name == 'loss'").eval("value * (step + 1)") - 1).abs().max() < 1e-12
    result = json.loads(pymon("summary", "--json").stdout)
    assert (result["training"]["steps"], result["data_quality"]["skipped_lines"]) == (300, 0)


def test_no_value_raises_into_training(pymon):
    code = """
import numpy, os, pymon
class Angry:
    def __float__(self): raise RuntimeError
    __str__ = __float__
pymon.log(step=1, text="x", none=None, angry=Angry(), many=numpy.ones(3), huge=10**400)
pymon.log({"val/a\\tb\\n": numpy.float32(0.5), 7: True}, step=numpy.int64(2), loss=float("nan"))
pymon.log(42); pymon.log(step="soon"); pymon.mark(Angry()); pymon.mark("\\udcff\\x1b[2J\\ud800")
if os.fork() == 0: pymon.mark("child"); os._exit(0)
os.wait()
"""
    result = pymon("run", sys.executable, "-c", code)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)
    rows = recorded(pymon, "metrics").fillna({"name": "-", "value": -1})
    assert list(zip(rows.step, rows.name, rows.value, strict=True)) == [
        (1, "-", -1),
        (2, "val/a\\x09b\\x0a", 0.5),
        (2, "7", 1),
        (2, "loss", -1),
    ]
    assert list(recorded(pymon, "marks").text) == ["\\xff\\x1b[2J?", "child"]


def test_storage_that_hangs_or_fails_does_not_stop_training(pymon):
    made = pymon.spooled()
    fifo = made.path / "journal/c1.0.0.log"
    subprocess.run(["mkfifo", fifo], check=True)  # Opening it blocks for ever.
    loop = "for step in range(20_000): pymon.log(step=step)\nprint('done')"
    assert python(pymon, loop, JOB) == "done\n"
    fifo.unlink()
    fifo.symlink_to("/dev/full")
    assert python(pymon, loop, JOB) == "done\n"


def test_without_a_sampler_a_mark_goes_to_the_spool_until_the_job_has_ended(pymon):
    made = pymon.spooled(attempt=1)
    pymon("mark", "epoch", "-1", env=JOB | {"PYMON_JOB_DIR": "/an/outer/run"})
    made.ended(attempt=1)
    pymon("mark", "too late", env=JOB)
    marks = load(made.path).marks.to_pandas()
    assert list(zip(marks.text, marks.attempt, strict=True)) == [("epoch -1", 1)]


def test_rows_that_nothing_takes_for_too_long_are_counted(pymon):
    made = pymon.spooled()
    hidden = made.path.rename(pymon.home / "hidden")
    show = f"os.rename({str(hidden)!r}, {str(made.path)!r})"
    python(pymon, f"import os\nfor step in range(10_500): pymon.log(step=step)\n{show}", JOB)
    run = load(made.path)
    assert run.metrics["step"].to_pylist() == list(range(500, 10_500))
    assert run.events.select(["kind", "code"]).to_pylist() == [
        {"kind": "storage_trouble", "code": 500}
    ]


OUTPUT = (
    b"loading \xff\0\n\x1b[32mep0 step 10/100 loss 0.914 1.510s/rec\x1b[0m\r"
    + b"x" * 200_000
    + b"\nep0 step 20/100 loss 8e-1 1.490s/rec"
)


def test_tee_passes_every_byte_and_records_the_groups(pymon):
    tee = [*pymon.line, "tee", "--pattern", PATTERN]
    assert pymon("run", *tee, input=OUTPUT, text=False).stdout == OUTPUT
    rows = recorded(pymon, "metrics")
    assert list(zip(rows.step, rows.name, rows.value, strict=True)) == [
        (10, "loss", 0.914),
        (10, "seconds", 1.51),
        (20, "loss", 0.8),
        (20, "seconds", 1.49),
    ]


@pytest.mark.parametrize("options", [[], ["--pattern", "("], ["--pattern", r"loss (\S+)"]])
def test_a_bad_pattern_does_not_break_the_pipe(pymon, options):
    result = pymon("tee", *options, input=OUTPUT, text=False)
    assert (result.returncode, result.stdout) == (2, OUTPUT)
    assert b"nothing is recorded" in result.stderr


def test_tee_holds_nothing_back_and_outlives_the_jobs_signals(pymon):
    tee = pymon.start("tee", "--pattern", PATTERN, bufsize=0, text=False)
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        tee.stdin.write(b"50%")
        assert tee.stdout.read(3) == b"50%"
        tee.send_signal(number)
    tee.stdin.close()
    assert tee.wait() == 0
