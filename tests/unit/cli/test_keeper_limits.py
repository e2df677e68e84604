"""`pymon run` keeps its sampler by the rules of the plugin's keeper."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pymon.recording.launch import Launch
from pymon.wrapper import keeper

SOURCE_FILE = Path(__file__).parents[3] / "spank/keeper/keeper.c"


@pytest.fixture
def kept(monkeypatch, tmp_path):
    """Keep a stand-in for the sampler until it is given up. Return its environments."""

    def keep(code):
        log = tmp_path / "environments"
        note = f"import json, os; print(json.dumps(dict(os.environ)), file=open({str(log)!r}, 'a'))"
        line = [sys.executable, "-Sc", f"{note}; {code}"]
        monkeypatch.setattr(keeper, "python_command_line", lambda _: line)
        warnings = []
        sampler = keeper.Keeper(warnings.append)
        sampler.start(Launch())
        while pid := sampler.pid:
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                sampler.poll()
            sampler.child_ended(*ended)
        assert ["keeps failing" in warning for warning in warnings] == [True]
        return [json.loads(line) for line in log.read_text().splitlines()]

    return keep


def test_a_sampler_that_cannot_start_is_given_up_after_two_tries(kept):
    starts = kept("print('x' * 300); raise SystemExit(3)")
    assert len(starts) == 2
    assert starts[-1]["PYMON_RESTART_REASON"] == "it exited with 3: " + "x" * 250


def test_a_sampler_that_dies_is_restarted_ten_times(kept):
    starts = kept("os.write(1, b'alive 60\\n'); os.kill(os.getpid(), 9)")
    assert len(starts) == 11
    assert starts[-1]["PYMON_RESTART_REASON"] == "it died of signal 9 (Killed)"
    assert starts[-1]["PYMON_RESTART_SIGNAL"] == "9"


def test_a_sampler_that_hangs_is_not_said_to_have_died_of_a_signal(kept):
    last = kept("import time; os.write(1, b'alive 0.001\\n'); time.sleep(60)")[-1]
    reason = re.sub(r"\d+", "0", last["PYMON_RESTART_REASON"])
    assert reason == "it hung, and was killed after 0 s"
    assert "PYMON_RESTART_SIGNAL" not in last


@pytest.mark.parametrize("end", ["os._exit(3)", "os.write(1, b'alive 0.001\\n'); time.sleep(60)"])
def test_a_samplers_child_does_not_outlive_it(kept, pymon, tmp_path, monkeypatch, end):
    monkeypatch.setattr(keeper, "MOST_RESTARTS", 0)
    note = tmp_path / "child"
    child = "os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '100')"
    kept(f"import time; print({child}, file=open({str(note)!r}, 'w'), flush=True); {end}")
    pymon.until(lambda: pymon.state(int(note.read_text())) == "Z")


def test_the_plugins_keeper_gives_the_signal_of_the_last_sampler_only(pymon, tmp_path):
    program, python, log = tmp_path / "keeper", tmp_path / "python", tmp_path / "log"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-pthread", "-o", program, SOURCE_FILE], check=True)
    python.write_text(f"""#!/bin/sh
        echo "signal $PYMON_RESTART_SIGNAL" >>{log}
        echo alive 60
        case $PYMON_RESTARTS in '') kill -9 $$ ;; 1) exit 3 ;; *) exec cat ;; esac""")
    python.chmod(0o755)
    log.touch()
    os.mkfifo(tmp_path / "lock")
    with (
        open(os.open(tmp_path / "lock", os.O_RDWR | os.O_NONBLOCK), "rb") as lock,
        subprocess.Popen([program, python], stdin=subprocess.PIPE, stdout=lock, process_group=0),
    ):
        pymon.until(lambda: log.read_text().count("signal") == 3)
    assert log.read_text().splitlines() == ["signal ", "signal 9", "signal 0"]


def test_the_command_goes_on_once_its_sampler_is_given_up(pymon):
    process = pymon.start("run", "cat")

    def kill_and_listen():
        if pid := pymon.sampler(process):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return select.select([process.stderr], [], [], 0)[0]

    pymon.until(kill_and_listen)
    assert "the sampler keeps failing: it died of signal 9" in process.stderr.readline()
    assert (process.communicate("still here")[0], process.returncode) == ("still here", 0)
