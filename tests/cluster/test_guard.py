"""`--gpu-monitor-idle` on real Slurm. The shortest limit is a minute, so jobs run side by side."""

import time

import pytest

from tests.cluster.recordings import leftovers, summary, summary_text, table

pytestmark = pytest.mark.harm
CANCEL = "--gpu-monitor-idle=1m,cancel"
TWO_NODES = ("--nodes=2", "--gres=gpu:1")
HANG = """
import ctypes, os, time
gpu = ctypes.CDLL("libgpu-load.so")
assert gpu.gpu_load_open(0) == 0 and gpu.gpu_load_set_memory(1000) == 0
def save():
    time.sleep(600)
def barrier():
    gpu.gpu_load_spin(117)
    time.sleep(600)
save() if os.environ["SLURM_PROCID"] == "0" else barrier()
"""
BUSY = "gpu-load --util 90 --seconds 600"


def test_only_a_job_that_does_nothing_anywhere_is_ended(cluster):
    cluster.write("hang.py", HANG)
    hung = cluster.submit("srun /opt/pymon/bin/python hang.py", CANCEL, *TWO_NODES)
    half_busy = cluster.submit(f"srun -N1 -n1 -w c2 {BUSY}", CANCEL, *TWO_NODES)
    warned = cluster.submit("sleep 600", "--gpu-monitor-idle=1m", *TWO_NODES)
    # The last task has the array's own id.
    script = f'if [ "$SLURM_ARRAY_TASK_ID" = 1 ]; then {BUSY}; else sleep 600; fi'
    array = cluster.submit(script, CANCEL, "--gres=gpu:1", "--array=1-2")
    try:
        cluster.wait(hung, f"{array}_2", timeout=150)
        cluster.wait_for_output(warned, f"To end the job: scancel {warned}")
        assert cluster.queue() == dict.fromkeys(
            [f"{half_busy}", f"{warned}", f"{array}_1"], "RUNNING"
        )
        assert cluster.output(half_busy) == ""
    finally:
        cluster.cancel_all()
    assert cluster.state(hung) == "CANCELLED"
    places = (
        "hang.py:6 in save, inside time.sleep (rank 0 on c1); "
        "hang.py:9 in barrier, inside time.sleep (rank 1 on c2)."
    )
    seen = f"All 2 of the job's GPUs have been hung or idle for 1m. The program is at: {places}"
    assert f"{seen} pymon is ending the job, as {CANCEL} asks." in cluster.output(hung)
    text = summary_text(cluster, hung)
    assert "Verdict pymon ended the job" in text and seen in text
    last = table(cluster, hung, "stacks").sort_values("time").groupby("rank").last()
    assert list(last.function) == ["save", "barrier"]
    assert "ended_by_guard" not in [each["code"] for each in summary(cluster, warned)["findings"]]
    assert leftovers(cluster) == []


def test_a_sites_default_its_exemptions_its_command_and_a_suspended_job(cluster):
    tell = '#!/bin/sh\necho "$(id -un) $PYMON_IDLE_JOB $PYMON_IDLE_JOB_NAME: $(cat)" >>~/told\n'
    cluster.write("tell", tell)
    cluster.run("chmod +x tell; rm -f told")
    config = 'idle = "1m,cancel"\nidle_exempt_partitions = ["urgent"]\nidle_command = "~/tell"'
    plugstack = "optional /usr/local/lib/slurm/gpu_monitor.so default=on"
    with cluster.configured(config=config, plugstack=plugstack):
        suspended = cluster.submit("sleep 600", *TWO_NODES)
        exempt = cluster.submit("sleep 600", "--gres=gpu:1", "--partition=urgent", "-w", "c1")
        refusing = cluster.submit("sleep 600", "--gres=gpu:1", "--gpu-monitor-idle=off", "-w", "c2")
        no_gpus = cluster.submit("sleep 600", "--gpu-monitor")
        idle = cluster.submit("sleep 600", *TWO_NODES, "--job-name=$(id)")
        cluster.wait_running(suspended, idle)
        time.sleep(5)
        cluster.run(f"scontrol suspend {suspended}", user="root")
        cluster.wait(idle, timeout=150)
        cluster.run(f"scontrol resume {suspended}", user="root")
        time.sleep(25)
        left = [suspended, exempt, refusing, no_gpus]
        assert cluster.queue() == dict.fromkeys(map(str, left), "RUNNING")
        assert [cluster.output(job) for job in left] == [""] * 4
        assert "by this site's default" in cluster.output(idle)
        assert cluster.run("cat told").stdout.startswith(f"user1 {idle} $(id): All 2 of the job's")
        assert cluster.state(suspended) == "CANCELLED"


def test_srun_shows_why_its_job_is_ended(cluster):
    done = cluster.run(f"srun {CANCEL} --gres=gpu:1 sleep 600", check=False, timeout=150)
    assert "The job's GPU has been idle for 1m" in done.stderr
