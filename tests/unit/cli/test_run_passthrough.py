"""Under `pymon run`, a command behaves as it does without it."""

import os
import signal
import subprocess
import sys

import pytest


def test_input_output_and_exit_code_are_the_commands(pymon):
    data = bytes(range(256)) * 1000
    result = pymon("run", "sh", "-c", "cat; echo oops >&2; exit 42", input=data, text=False)
    assert (result.returncode, result.stdout) == (42, data)
    first, *ours = result.stderr.splitlines()
    assert first == b"oops"
    assert [line[:7] for line in ours] == [b"pymon: "]
    [job] = pymon.jobs()
    assert (job["state"], job["exit_code"], job["name"]) == ("FAILED", 42, "sh")


def test_arguments_arrive_exactly(pymon):
    words = [b"--help", b"--", b"--interval", b"", b"a b", b"*", b"~", b"$HOME", b"\xff\n"]
    result = pymon("run", "printf", r"%s\0", *words, text=False)
    assert result.stdout.split(b"\0")[:-1] == words


def test_environment_gains_only_the_job_directory(pymon):
    # In the C locale Python adds LC_CTYPE to its own environment.
    pymon.env = {key: pymon.env[key] for key in ("HOME", "PATH", "PYMON_CONFIG")}
    seen = dict(line.split("=", 1) for line in pymon("run", "env").stdout.splitlines())
    assert seen == pymon.env | {"PYMON_JOB_DIR": pymon("path").stdout.strip()}


def test_ignored_and_blocked_signals_are_inherited(pymon):
    def arrange():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    show = ["grep", "^Sig[BI]", "/proc/self/status"]
    alone = subprocess.check_output(show, preexec_fn=arrange, text=True)
    assert pymon("run", *show, preexec_fn=arrange).stdout == alone


def test_open_and_closed_descriptors_are_inherited(pymon):
    show = 'for n in 0 1 2 3 4 5 6 7 8 9; do [ -e /proc/$$/fd/$n ] && s="$s$n"; done; echo $s'
    shell = ["sh", "-c", 'exec "$@" <&- 2>&- 7</dev/null', "sh"]
    pymon.line = (*shell, *pymon.line)
    assert pymon("run", "sh", "-c", show).stdout == "17\n"


def test_a_reader_sees_the_end_when_the_command_closes_its_output(pymon):
    process = pymon.start("run", "sh", "-c", "echo done; exec >&-; read line")
    assert process.stdout.read() == "done\n"
    assert process.poll() is None


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGTERM, "CANCELLED"), (signal.SIGKILL, "FAILED")]
)
def test_death_by_a_signal_is_passed_on(pymon, number, state):
    assert pymon("run", "sh", "-c", f"kill -{int(number)} $$").returncode == -number
    [job] = pymon.jobs()
    assert (job["state"], job["exit_code"]) == (state, None)


def test_a_command_that_cannot_start_exits_as_in_a_shell_and_leaves_no_recording(pymon):
    (pymon.home / "notes.txt").write_text("")
    missing = pymon("run", "--dir", "elsewhere", "no-such\x1b[2J")
    forbidden = pymon("run", "./notes.txt")
    assert (missing.returncode, forbidden.returncode) == (127, 126)
    assert r"'no-such\x1b[2J' was not found" in missing.stderr
    assert "chmod +x" in forbidden.stderr
    assert list(pymon.root.glob("*/*")) == list(pymon.home.glob("elsewhere/*/*")) == []


def test_a_script_without_a_first_line_runs_as_in_a_shell(pymon):
    (pymon.home / "script").write_text("echo ran\n")
    (pymon.home / "script").chmod(0o755)
    assert pymon("run", "./script").stdout == "ran\n"


def test_a_run_whose_directory_cannot_be_made_goes_to_the_usual_one(pymon):
    (pymon.home / "file").write_text("")
    result = pymon("run", "--dir", "file/x", "sh", "-c", "echo ran; sleep 1; exit 3")
    assert (result.returncode, result.stdout) == (3, "ran\n")
    [job] = pymon.jobs()
    assert job["path"].startswith(str(pymon.root)) and job["exit_code"] == 3
    trouble, recorded = result.stderr.splitlines()
    assert "file/x" in trouble and "Not a directory" in trouble and "usual directory" in trouble
    assert recorded.endswith(f"pymon summary {job['id']}")


def test_a_projects_own_modules_do_not_replace_pymons(pymon):
    for name in ("click", "signal", "json", "pynvml"):
        (pymon.home / f"{name}.py").write_text("raise SystemExit('shadowed')")
    pymon.line = (os.path.join(os.path.dirname(sys.executable), "pymon"),)
    result = pymon("run", "true")
    assert result.returncode == 0
    assert result.stderr.startswith("pymon: recorded")


def test_pymon_does_not_wait_for_what_the_command_leaves_behind(pymon):
    result = pymon("run", "sh", "-c", "sleep 300 >/dev/null 2>&1 & echo $!")
    left = int(result.stdout)
    assert pymon.state(left) != "Z"
    os.kill(left, signal.SIGKILL)
