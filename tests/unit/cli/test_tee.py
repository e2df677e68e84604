"""`pymon tee` keeps the pipe whole, and records no number or time that it cannot stand by."""

import json
import signal
import subprocess
import sys

import pytest

from pymon import load

PATTERN = r"step (?P<step>\S+) loss (?P<loss>\S+)"


def recorded(pymon, text, *options):
    """Return the steps and values that tee records of this text, and its own messages."""
    result = pymon("run", *pymon.line, "tee", *(options or ("--pattern", PATTERN)), input=text)
    assert (result.returncode, result.stdout) == (0, text)
    rows = load(pymon("path").stdout.strip()).metrics.to_pydict()
    said = [line for line in result.stderr.splitlines() if line.startswith("pymon: tee")]
    return list(zip(rows["step"], rows["value"], strict=True)), "\n".join(said)


@pytest.mark.parametrize(
    ("losses", "values", "words"),
    [
        (["0,123", "1,234"], [0.123, 1.234], "'0,123' is a guess: It is read as 0.123"),
        (["1,234,567", "1,234", "1,234.5"], [1234567, 1234, 1234.5], "It is read as 1234."),
        (["1.234,5", "1,5e-3", "-12,34"], [1234.5, 0.0015, -12.34], "--decimal-mark"),
        (["1,234", "2.5"], [None, 2.5], "point for 1234, or comma for 1.234"),
        (["0.5,0.6", "1,2,3", "45%"], [None] * 3, "'0.5,0.6' is left out: It is not one number"),
    ],
)
def test_a_comma_is_never_guessed_in_silence(pymon, losses, values, words):
    rows, said = recorded(pymon, "".join(f"step 7 loss {it}\n" for it in losses))
    assert [value for _, value in rows] == values
    assert said.count(words) == 1


def test_plain_numbers_and_a_steps_thousands_need_no_remark(pymon):
    text = "step 1,000 loss 1.234,\nstep 1000 loss 2e-3;\nstep 1000 loss 1'234.5.\n"
    assert recorded(pymon, text) == ([(1000, 1.234), (1000, 0.002), (1000, 1234.5)], "")


@pytest.mark.parametrize(("mark", "values"), [("point", [1234, 1.234]), ("comma", [1.234, 1234])])
def test_the_decimal_mark_can_be_given(pymon, mark, values):
    text = "step 1 loss 1,234\nstep 1 loss 1.234\n"
    result = recorded(pymon, text, "--pattern", PATTERN, "--decimal-mark", mark)
    assert result == ([(1, value) for value in values], "")


def test_a_number_that_a_long_lines_cut_runs_through_is_left_out(pymon):
    rows, said = recorded(pymon, 2 * ("step 1 loss 123456".rjust(10_003) + "\n"))
    assert (rows, said.count("only the first 10,000 bytes of a line")) == ([], 1)


@pytest.mark.parametrize(("flags", "is_buffered"), [([], True), (["-u"], False)])
def test_buffered_lines_give_a_warning_and_no_time_for_each_step(pymon, flags, is_buffered):
    # It prints each step once the last has passed through tee, unless its buffer holds it back.
    trainer = f"""
import os, time
for step in range(30):
    print("step", step, "loss 0.5", "x" * 800)
    while not {is_buffered} and open("out").read().count("\\n") <= step:
        time.sleep(0.01)
    time.sleep(0.01)
"""
    (pymon.home / "out").touch()
    (pymon.home / "train.py").write_text(trainer)
    pymon.env.pop("PYTHONUNBUFFERED", None)
    script = f'"$0" {" ".join(flags)} train.py | "$0" -m pymon tee --pattern "$1" >out'
    result = pymon("run", "sh", "-c", script, sys.executable, PATTERN)
    training = json.loads(pymon("summary", "--json").stdout)["training"]
    assert result.stderr.count("python -u") == is_buffered
    assert (training["time_per_step_s"] is None) == is_buffered
    assert training["metrics"][0]["count"] == 30


@pytest.mark.parametrize(
    "options", [["--patern", "x"], ["--pattern"], ["--decimal-mark=dot"], ["x"]]
)
def test_a_mistaken_option_does_not_break_the_pipe(pymon, options):
    result = pymon("tee", *options, input="a\nb")
    assert (result.returncode, result.stdout) == (2, "a\nb")
    assert "nothing is recorded" in result.stderr


def test_a_pattern_that_never_finishes_does_not_block_the_pipe(pymon):
    text = "loss 1\n" + ("a" * 100 + "\n") * 1000
    rows, said = recorded(pymon, text, "--pattern", r"(?:a+)+b|loss (?P<loss>\d)")
    assert rows == [(None, 1)]
    assert "stops recording" in said


def test_a_full_disk_does_not_break_the_pipe(pymon):
    with open("/dev/full", "wb") as full:
        tee = pymon.start("tee", "--pattern", PATTERN, stdout=full, stderr=full)
    tee.stdin.write("step 1 loss 1,234\n" * 20_000)  # Far more than a pipe holds
    tee.stdin.close()
    assert tee.wait() == 1


def test_a_failure_to_record_does_not_break_the_pipe(pymon):
    broken = "from pymon.training import outbox; outbox.send = None; import pymon.__main__"
    pymon.line = (sys.executable, "-c", broken)
    text = "step 1 loss 1\n" * 10_000
    result = pymon("tee", "--pattern", PATTERN, input=text, env={"SLURM_JOB_ID": "1"})
    assert (result.returncode, result.stdout) == (0, text)
    assert result.stderr.count("could not record") == 1


def test_a_reader_that_leaves_still_ends_the_pipeline(pymon):
    tee = pymon.start("tee", "--pattern", PATTERN, stderr=subprocess.DEVNULL)
    tee.stdout.close()
    tee.stdin.write("x\n")
    tee.stdin.flush()
    assert tee.wait() == -signal.SIGPIPE
