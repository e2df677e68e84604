"""The commands that run inside a job outlive its signals, and are not taken for its Python."""

import signal
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
TEE = ("tee", "--pattern", r"loss (?P<loss>\S+)")
# This stands in for Click, and holds the command in the middle of its imports.
SLOW_CLICK = """
import os, sys
os.write(1, b"loading\\n")
os.read(0, 1)
sys.path.remove(os.path.dirname(__file__))
del sys.modules["click"]
import click
"""


@pytest.fixture(params=["module", "console script"])
def loading(request, pymon):
    """Start a command, and return it while it imports Click. A byte of input lets it go on."""
    (pymon.home / "slow").mkdir()
    (pymon.home / "slow/click.py").write_text(SLOW_CLICK)
    if request.param == "console script":
        pymon.line = (Path(sys.executable).with_name("pymon"),)

    def start(*arguments, **options):
        env = {"PYTHONPATH": str(pymon.home / "slow")}
        options |= {"process_group": None, "start_new_session": True}
        process = pymon.start(*arguments, env=env, **options)
        assert process.stdout.readline() == "loading\n"
        return process

    return start


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


@pytest.mark.parametrize(("arguments", "output"), [(TEE, "loss 1\n"), (("mark", "x"), "")])
def test_no_signal_ends_tee_or_mark_while_it_loads(loading, arguments, output):
    process = loading(*arguments)
    assert name_of(process.pid) == "pymon"
    for number in SIGNALS:
        process.send_signal(number)
    assert (*process.communicate("!loss 1\n"), process.returncode) == (output, "", 0)


def test_no_signal_ends_tee_at_work(pymon):
    tee = pymon.start(*TEE, bufsize=0, text=False, process_group=None, start_new_session=True)
    for number in SIGNALS:
        tee.stdin.write(b"loss 1\n")
        assert tee.stdout.read(7) == b"loss 1\n"
        tee.send_signal(number)
    assert (*tee.communicate(), tee.returncode) == (b"", b"", 0)


def test_a_signal_that_comes_while_run_loads_goes_to_the_command(pymon, loading):
    process = loading("run", "sleep", "60")
    process.send_signal(signal.SIGTERM)
    process.communicate("!")
    assert process.returncode == -signal.SIGTERM
    assert [job["state"] for job in pymon.jobs()] == ["CANCELLED"]


def test_run_is_not_called_python(pymon):
    process = pymon.start("run", "sh", "-c", "echo; read line")
    process.stdout.readline()
    assert name_of(process.pid) == "pymon"


@pytest.mark.parametrize(("name", "is_guarded"), [("tee", True), ("mark", True), ("run", False)])
def test_the_installed_launcher_guards_pythons_own_start(pymon, name, is_guarded):
    """`pymon run` must ignore nothing: its command would inherit that."""
    python = pymon.home / "bin/pymon-launch"
    python.parent.mkdir()
    python.write_text("#!/bin/sh\nexec cat /proc/self/status\n")
    python.chmod(0o755)
    launcher = (ROOT / "packaging/launcher.sh").read_text().replace("@PYMON_ENV@", str(pymon.home))
    pymon.line = ("sh", "-c", launcher, "pymon")

    def ignored(command):
        mask = int(pymon(command, input="").stdout.partition("SigIgn:")[2].split()[0], 16)
        return {number for number in SIGNALS if mask >> number - 1 & 1}

    harmless = {signal.SIGCHLD, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    assert ignored(name) == ignored("summary") | (SIGNALS - harmless if is_guarded else set())
