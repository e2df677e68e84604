"""What `pymon run` records, on simulated GPUs, and where it puts it."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pandas
import pytest

JOB = {"SLURM_JOB_ID": "4711", "SLURM_CLUSTER_NAME": "tiny", "SLURMD_NODENAME": "c1"}
SHELL = JOB | {
    "SLURM_STEP_ID": "4294967290",
    "SLURM_JOB_GPUS": "1,2",
    "CUDA_VISIBLE_DEVICES": "1,2",
}


@pytest.fixture
def gpus(pymon, gpu_node):
    pymon.env |= {key: gpu_node.env[key] for key in ("LD_LIBRARY_PATH", "GPU_SIM_DIR", "PATH")}
    return gpu_node


def table(job, name):
    return pandas.read_parquet(f"{job['path']}/{name}")


def test_the_commands_load_is_recorded_and_sealed(pymon, gpus):
    load = ["gpu-load", "--util", "80", "--memory-mib", "20000", "--seconds", "600"]
    options = ["--interval", "200ms", "--name", "sweep 1"]
    process = pymon.start("run", *options, "--", *load, env={"CUDA_VISIBLE_DEVICES": "2"})
    pymon.until(lambda: pymon.journal_rows("gpu") >= 8)
    assert pymon.jobs()[0]["state"] == "RUNNING"
    assert "not known to have ended" in pymon("path").stderr
    process.terminate()
    line = process.stderr.read()

    [directory] = pymon.root.glob("local/*")
    assert re.fullmatch(r"run-\d{8}-\d{6}", directory.name)
    assert line == f"pymon: recorded 1 GPU and the host. See: pymon summary {directory.name}\n"
    rows = pandas.read_parquet(directory / "gpu")
    assert set(rows.gpu_uuid) == {gpus.uuids[2]}
    assert rows.util_pct.median() == pytest.approx(80, abs=5)
    assert rows.duration_s.median() == pytest.approx(0.2, abs=0.1)
    assert pymon.jobs()[0]["name"] == "sweep 1"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "SLURM_JOB_GPUS": "0"}, [1, 3]),
        (JOB | {"SLURM_CONF": "GresTypes=gpu\nNodeName=c1 Gres=gpu:4"}, []),
        (JOB | {"SLURM_CONF": "NodeName=c1"}, [0, 1, 2, 3]),
        (JOB | {"SLURM_JOB_GPUS": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}, [1, 2]),
        (JOB | {"SLURM_JOB_GPUS": "1,2", "SLURM_STEP_ID": "0"}, [1, 2]),
        (SHELL, [1, 2]),
        (SHELL | {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0,3"}, [1, 2]),
    ],
    ids=[
        "all",
        "hidden",
        "chosen",
        "cpu-job",
        "no-gres",
        "gpu-job",
        "cpu-step",
        "salloc-shell",
        "submitted-from-a-step",
    ],
)
def test_only_the_commands_gpus_are_recorded(pymon, gpus, env, expected):
    if "SLURM_CONF" in env:
        (pymon.home / "slurm.conf").write_text(f"ClusterName=tiny\n{env['SLURM_CONF']}")
        env = env | {"SLURM_CONF": str(pymon.home / "slurm.conf")}
    result = pymon("run", "true", env=env)
    [job] = pymon.jobs()
    assert set(table(job, "gpu").gpu_uuid) == {gpus.uuids[index] for index in expected}
    assert job["gpus"] == (len(expected) if "SLURM_JOB_ID" in env else 0)  # `true` uses none.
    assert ("given no GPU" in result.stderr) == (not expected)


def test_tasks_that_cannot_reach_srun_each_record_their_own_gpu(pymon, gpus):
    step = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_GPUS": "1,2,3"}
    ranks = [
        pymon.start("run", "true", env=step | {"SLURM_PROCID": rank, "CUDA_VISIBLE_DEVICES": gpu})
        for rank, gpu in ("01", "12", "23")
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    recorded = {}
    for job in pymon.jobs():
        assert (job["cluster"], job["nodes"]) == ("tiny", ["c1"])
        rank = re.fullmatch(r"4711-run-\d{8}-\d{6}-r(\d)", job["id"])[1]
        recorded[int(rank)] = set(table(job, "gpu").gpu_uuid)
    assert recorded == {rank: {gpus.uuids[rank + 1]} for rank in range(3)}


def test_runs_that_start_together_are_all_found_by_id_wherever_they_are_stored(pymon):
    places = [[], [], ["--dir", "a"], ["--dir", "b c"]]
    runs = [pymon.start("run", *place, "printenv", "PYMON_JOB_DIR") for place in places]
    directories = [Path(run.communicate()[0].strip()) for run in runs]
    assert directories[3].parent == pymon.home / "b c/local"
    assert {job["id"]: Path(job["path"]) for job in pymon.jobs()} == {
        f.name: f for f in directories
    }
    assert len({directory.name for directory in directories}) == 4
    assert pymon("path", directories[3].name).stdout == f"{directories[3]}\n"


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has an NVIDIA driver")
def test_without_a_driver_a_short_command_leaves_a_host_recording(pymon):
    assert "host only, as there is no working NVIDIA driver" in pymon("run", "true").stderr
    assert len(table(pymon.jobs()[0], "host")) >= 1
    assert json.loads(pymon("summary", "--json").stdout)["job"]["state"] == "COMPLETED"


def test_the_host_rows_cover_the_command_and_its_orphans_but_not_pymon(pymon):
    work = (
        "import sys, time; data = b'x' * (200 << 20); print(flush=True); sys.stdin.readline()\n"
        "while time.process_time() < 2: pass\n"
        "print(flush=True); sys.stdin.readline()"
    )
    orphan = 'exec 3<&0; ("$0" -c "$1" <&3 &); exec sleep 600'
    process = pymon.start("run", "--interval=100ms", "sh", "-c", orphan, sys.executable, work)
    for _ in range(2):
        process.stdout.readline()
        rows = pymon.journal_rows("host")
        pymon.until(lambda rows=rows: pymon.journal_rows("host") > rows + 2)
        process.stdin.write("\n")
        process.stdin.flush()
    process.terminate()
    process.wait()
    host = table(pymon.jobs()[0], "host")
    assert host.cpu_time_s.sum() == pytest.approx(2, rel=0.1)
    assert 200 <= host.ram_peak_mib.max() <= 220
    assert host.process_count.median() == 2


def test_a_sampler_that_dies_is_replaced(pymon):
    process = pymon.start("run", "--interval", "100ms", "cat")
    pymon.until(lambda: pymon.journal_rows("host"))
    os.kill(pymon.sampler(process), signal.SIGKILL)
    pymon.until(lambda: len(list(pymon.root.glob("*/*/journal/*.log"))) == 2)
    process.communicate()
    assert process.returncode == 0
    events = table(pymon.jobs()[0], "events")
    [message] = events[events.kind == "sampler_restarted"].message
    assert "signal 9" in message


def test_a_job_with_little_memory_leaves_sealing_to_the_reader(pymon):
    pymon("run", "true", env=JOB | {"SLURM_MEM_PER_NODE": "100"})
    assert not list(pymon.root.glob("tiny/*/host/*.parquet"))
    assert len(pandas.read_parquet(f"{pymon('path').stdout.strip()}/host")) >= 1


def test_what_stays_resident_has_no_heavy_library(pymon):
    process = pymon.start("run", "cat")
    pymon.until(lambda: pymon.journal_rows("host"))
    libraries = Path(f"/proc/{process.pid}/maps").read_text()
    assert "python" in libraries
    assert "arrow" not in libraries and "numpy" not in libraries
    assert "pymon.wrapper.supervisor" in Path(f"/proc/{process.pid}/cmdline").read_text()


def test_a_mistake_in_the_settings_is_shown_and_stops_nothing(pymon):
    (pymon.home / "site.toml").write_text(f'dri = "/x"\nspool_dir = "{pymon.home}/spool"')
    result = pymon("run", "true")
    assert result.stderr.count("unknown setting 'dri'") == 1
    assert len(table(pymon.jobs()[0], "host")) >= 1
