"""`pymon run` keeps its sampler by the rules of the plugin's keeper."""

import contextlib
import ctypes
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
SOURCE = SOURCE_FILE.read_text()
DEFINED = {name: int(value) for name, value in re.findall(r"#define (\w+) (\d+)", SOURCE)}


def c_reason(start, *arguments):
    """Format the C keeper's reason that starts with these words."""
    [form] = re.findall(rf'snprintf\(reason, size, "({start}[^"]*)"', SOURCE)
    text = ctypes.create_string_buffer(400)
    ctypes.CDLL(None).snprintf(text, ctypes.c_size_t(400), form.encode(), *arguments)
    return text.value.decode()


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


def test_the_timeouts_are_the_same():
    assert DEFINED["START_PATIENCE_MS"] == keeper.START_TIMEOUT_S * 1000
    assert DEFINED["STOP_PATIENCE_MS"] == keeper.STOP_TIMEOUT_S * 1000


def test_a_sampler_that_cannot_start_is_given_up_as_soon(kept):
    starts = kept("print('x' * 300); raise SystemExit(3)")
    assert len(starts) == DEFINED["MOST_FAILED_STARTS"]
    assert starts[-1]["PYMON_RESTART_REASON"] == c_reason("it exited", 3, b"x" * 300)


def test_a_sampler_that_dies_is_restarted_as_often(kept):
    starts = kept("os.write(1, b'alive 60\\n'); os.kill(os.getpid(), 9)")
    assert len(starts) == DEFINED["MOST_RESTARTS"] + 1
    assert starts[-1]["PYMON_RESTART_REASON"] == c_reason("it died", 9, b"Killed")
    assert starts[-1]["PYMON_RESTART_SIGNAL"] == "9"


def test_a_sampler_that_hangs_is_not_said_to_have_died_of_a_signal(kept):
    last = kept("import time; os.write(1, b'alive 0.001\\n'); time.sleep(60)")[-1]
    reason = re.sub(r"\d+", "0", last["PYMON_RESTART_REASON"])
    assert reason == c_reason("it hung", ctypes.c_long(0))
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
