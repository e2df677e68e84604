"""Under default settings, a destination that freezes or fills harms no job, node or row."""

import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.cluster.cluster import COMPUTE_NODES, OUTPUTS, SLOWNESS
from tests.cluster.recordings import (
    FAST,
    ROOT,
    leftovers,
    longest_gap_s,
    monitor_processes,
    spools,
    summary_text,
    table,
)

pytestmark = pytest.mark.harm
DISK = "/home/user1/.local"
NODES = ("login", *COMPUTE_NODES)
# The jobs themselves never touch the disk.
AWAIT_END = f"until [ -e {OUTPUTS}/end.$SLURM_JOB_ID ]; do sleep 0.2; done; date +%s.%N"
LOGGING = "/opt/pymon/bin/python -c 'import pymon; [pymon.log(step=n) for n in range(50)]'"
FLAGS = (FAST, "--gpu-monitor-report", "--gres=gpu:1")


def with_loop_devices(cluster, node, command):
    """Run a line of sh among the node's mounts, with the right to use loop devices."""
    image = cluster.testbed("image").stdout.strip()
    options = ["--rm", f"--pid=container:{cluster.container(node)}"]
    options += ["--cap-add=SYS_ADMIN", "--cap-add=SYS_PTRACE", "--security-opt=apparmor:unconfined"]
    options += ["--device-cgroup-rule=b 7:* rwm", "--device-cgroup-rule=c 10:237 rwm"]
    options += ["--network=none", "--entrypoint=nsenter"]
    words = ["docker", "run", *options, image, "-t1", "-m", "sh", "-ec", command]
    return subprocess.check_output(words, text=True, timeout=60 * SLOWNESS).strip()


@pytest.fixture(scope="module", autouse=True)
def disk(cluster):
    """A small ext4 of the test's own, which holds user1's recordings on every node."""
    cluster.wait(*cluster.queue())
    cluster.run(f"mkdir -p {DISK}")
    make = """rm -f /home/.disk; truncate -s 32M /home/.disk
        mkfs.ext4 -q -m0 -E root_owner=2001:2001 /home/.disk
        [ -e /dev/loop-control ] || mknod /dev/loop-control c 10 237
        number=$(losetup -f | tr -dc 0-9); rm -f /dev/disk0; mknod /dev/disk0 b 7 $number
        losetup /dev/disk0 /home/.disk; echo $number"""
    number = with_loop_devices(cluster, "login", make)
    for node in NODES:
        mount = f"[ {node} = login ] || {{ rm -f /dev/disk0; mknod /dev/disk0 b 7 {number}; }}"
        # A device that is detached while in use goes once it is unmounted.
        detach = "losetup -d /dev/disk0" if node == NODES[-1] else ""
        with_loop_devices(cluster, node, f"{mount}; mount /dev/disk0 {DISK}; {detach}")
    yield
    cluster.cancel_all()
    for node in NODES:
        with_loop_devices(cluster, node, f"umount --lazy {DISK}; rm -f /home/.disk")


@contextmanager
def frozen(cluster):
    try:
        cluster.run(f"fsfreeze --freeze {DISK}", node="c1", user="root")
        yield "the file system does not answer"
    finally:
        cluster.run(f"fsfreeze --unfreeze {DISK}", node="c1", user="root", check=False)


@contextmanager
def full(cluster):
    try:
        fill = "for size in 1M 1k; do dd if=/dev/zero bs=$size >>filler; sync -f .; done"
        cluster.run(f"cd {DISK} && {fill}", check=False)
        yield "no space left on device"
    finally:
        cluster.run(f"rm -f {DISK}/filler")


@pytest.mark.parametrize("outage", [frozen, full])
def test_jobs_end_as_usual_and_everything_arrives_afterwards(cluster, outage):
    spanning = cluster.submit(AWAIT_END + f"; {LOGGING}", *FLAGS, "--nodes=2")
    both = f"grep -ls ^gpu {ROOT}/{spanning}/journal/* | wc -l"
    cluster.until(lambda: cluster.run(both).stdout == "2\n", "both nodes' rows")
    # A sealer that is at work as the outage begins would be trapped too, and counted below.
    cluster.until(lambda: len(spools(cluster, "c1")) == 1, "earlier jobs to be sealed")
    with outage(cluster) as cause:
        within = [cluster.submit("sleep 2; date +%s.%N", *FLAGS, "-wc1") for _ in range(3)]
        began = time.monotonic()
        run = cluster.run("pymon run --interval 200ms -- sh -c 'sleep 1; exit 3'", check=False)
        assert time.monotonic() - began < 15 * SLOWNESS
        assert run.returncode == 3 and "The last rows wait in" in run.stderr
        cluster.run(f"touch {OUTPUTS}/end.{spanning}")
        cluster.wait(spanning, *within, timeout=30)
        assert cluster.drained() == []
        assert {cluster.state(job) for job in (spanning, *within)} == {"COMPLETED"}
        text = summary_text(cluster, spanning)
        assert "last rows from c1, c2 have not arrived" in text
        assert "/var/spool/pymon/2001" in text and cause in text
        refusal = " ".join(cluster.run(f"pymon summary {within[0]}", check=False).stderr.split())
        assert "rows wait on its nodes" in refusal and cause in refusal
        cluster.until(lambda: len(monitor_processes(cluster, "c1")) <= 2, "couriers to hand over")
    assert leftovers(cluster, patience_s=90) == []
    for job in (spanning, *within):
        output = cluster.output(job)
        assert output.count("\nVerdict ") == 1 and "have not arrived" not in output
        [ended] = [float(line) for line in output.splitlines() if line[:10].isdigit()]
        for _, rows in table(cluster, job, "gpu").groupby("node"):
            assert longest_gap_s(rows) < 0.1 and rows.time.max().timestamp() > ended - 1.5
    assert list(table(cluster, spanning, "metrics").step) == list(range(50))
    name = run.stderr.split()[-1]
    cluster.until(lambda: not monitor_processes(cluster, "login"), "pymon run's courier")
    assert table(cluster, name, "host").duration_s.sum() > 0.9


def test_no_process_inside_the_job_has_written_to_the_destination(cluster):
    job = cluster.submit(f"{LOGGING}; {AWAIT_END}", FAST, "--gres=gpu:1", "-wc1")
    logged = f"grep -qs ^metrics {ROOT}/{job}/journal/*"
    cluster.until(lambda: cluster.run(logged, check=False).returncode == 0, "a metric")
    look = "for p in $(pgrep -x pymon-{0}); do cat /proc/$p/cgroup; readlink /proc/$p/fd/*; done"
    sampler, courier = (
        cluster.run(look.format(name), node="c1", user="root", check=False).stdout
        for name in ("sampler", "courier")
    )
    cluster.run(f"touch {OUTPUTS}/end.{job}")
    cluster.wait(job)
    assert "/step_" in sampler and "/var/spool/pymon/2001/" in sampler and "/home" not in sampler
    assert courier and "/step_" not in courier and "/job_" not in courier
