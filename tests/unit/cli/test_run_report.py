"""`pymon run --report` and `--idle`."""

import json
import signal

import pytest

STEP = {"SLURM_JOB_ID": "4711", "SLURM_CLUSTER_NAME": "tiny", "SLURM_STEP_ID": "0"}
STEP |= {"SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def gpus(pymon, gpu_node):
    pymon.env |= {key: gpu_node.env[key] for key in ("LD_LIBRARY_PATH", "GPU_SIM_DIR", "PATH")}
    return gpu_node


def test_the_report_ends_stderr_and_keeps_the_exit_code(pymon, gpus):
    done = pymon("run", "--report", "--", "sh", "-c", "echo out; gpu-load --seconds 1; exit 7")
    assert (done.returncode, done.stdout) == (7, "out\n")
    assert done.stderr.endswith(f"\n\n{pymon('summary').stdout}")
    assert "FAILED (exit code 7)" in done.stderr


def test_the_last_task_of_a_step_reports_for_all_and_none_may_cancel(pymon, gpus):
    def task(rank):
        env = STEP | {"SLURM_PROCID": rank, "CUDA_VISIBLE_DEVICES": rank}
        return pymon("run", "--report", "--idle=1m,cancel", "--", "sleep", "0.5", env=env).stderr

    first, last = task("0"), task("1")
    assert "Verdict" not in first and "--idle will only warn" in first
    assert last.count("Verdict") == 1 and "2 x H100" in last


@pytest.mark.parametrize("value", ["30s", "15", "15m,kill"])
def test_a_bad_limit_is_refused_before_the_command_runs(pymon, value):
    done = pymon("run", "--idle", value, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert "15m,cancel" in done.stderr


@pytest.mark.harm
def test_an_idle_command_is_ended_with_all_that_it_started(pymon, gpus):
    script = "(trap '' TERM; exec sleep 600) & echo $!; sleep 600"
    run = pymon.start("run", "--idle=1m,cancel", "--report", "--", "sh", "-c", script)
    stubborn, said = run.communicate(timeout=150)
    assert run.returncode == -signal.SIGTERM and pymon.state(int(stubborn)) == "Z"
    assert "pymon: All 4 of the command's GPUs have been idle for 1m." in said
    assert "Verdict   pymon ended the job" in said
    assert json.loads(pymon("summary", "--json").stdout)["findings"][0]["code"] == "ended_by_guard"
