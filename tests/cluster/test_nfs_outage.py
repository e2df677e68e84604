"""With homes on NFS and the server down, jobs end as usual and no row is lost. `make test-nfs`."""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.cluster.recordings import FAST, ROOT, leftovers, longest_gap_s, table

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not os.environ.get("TESTBED_IN_GUEST"), reason="needs the guest's server"),
]
PYTHON = "/opt/pymon/bin/python"
# Nothing of the jobs' own lies on NFS, so without pymon they would end at once.
ON_C1 = ("-wc1", "--chdir=/tmp", "--gres=gpu:1")
LOGGING = f"""{PYTHON} -I -c '
import itertools, time, pymon
for step in itertools.count():
    pymon.log(step=step, loss=1)
    time.sleep(0.2)'"""
# The user's processes that are still in a job's cgroups
IN_A_JOB = "for pid in $(pgrep -u user1); do grep -qs /step_ /proc/$pid/cgroup && ps h $pid; done"


@pytest.fixture(scope="module", params=["3", "4.2"])
def version(cluster, request):
    """Mount user1's home on c1 from the guest, which holds the volume that other nodes see."""
    show = [
        "docker",
        "inspect",
        "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}",
    ]
    client = subprocess.check_output([*show, cluster.container("c1")], text=True).strip()
    server = client.rpartition(".")[0] + ".1"
    path = f"/{cluster.container('c1').removesuffix('-c1')}_home/_data/user1"
    if request.param == "3":
        path, more = f"/var/lib/docker/volumes{path}", "nolock,mountproto=tcp"
    else:
        more = f"clientaddr={client}"
    options = f"hard,vers={request.param},proto=tcp,addr={server},{more}"
    cluster.run(f"mount -t nfs -o {options} {server}:{path} /home/user1", node="c1", user="root")
    yield request.param
    cluster.run("umount --lazy /home/user1", node="c1", user="root")


@contextmanager
def outage(cluster):
    try:
        cluster.in_guest("rpc.nfsd 0")
        yield
    finally:
        cluster.in_guest("rpc.nfsd --grace-time 10 --lease-time 30 4")
        cluster.run("touch .served && rm .served", node="c1")
        cluster.cancel_all()


def holds(cluster, pattern, files):
    return cluster.run(f"grep -qs '{pattern}' {files}", check=False).returncode == 0


def test_jobs_end_during_an_outage_and_no_node_drains(cluster, version):
    writing = cluster.submit(LOGGING, FAST, *ON_C1)
    between_ticks = cluster.submit("sleep 1000", "--gpu-monitor=10m", *ON_C1)
    cluster.until(lambda: holds(cluster, "^metrics", f"{ROOT}/{writing}/journal/*"), "a metric")
    cluster.until(lambda: holds(cluster, "^gpu", f"{ROOT}/{between_ticks}/journal/*"), "a row")
    with outage(cluster):
        begun_during = [cluster.submit(f"timeout 8 {LOGGING}", FAST, *ON_C1) for _ in range(2)]
        wrapped = cluster.submit(f"pymon run --interval 500ms -- timeout 8 {LOGGING}", *ON_C1)
        cluster.run(f"sleep 5; scancel {writing} {between_ticks}")
        cluster.wait(writing, between_ticks, *begun_during, wrapped, timeout=30)
        assert cluster.run(IN_A_JOB, node="c1", user="root", check=False).stdout == ""
        assert cluster.drained() == []
    cluster.wait(cluster.submit("sleep 5", FAST, *ON_C1))  # It delivers what `pymon run` has left.
    assert leftovers(cluster, patience_s=120) == []
    for job in (writing, *begun_during, wrapped):
        rows, steps = table(cluster, job, "gpu"), table(cluster, job, "metrics").step
        assert len(rows) > 5 and longest_gap_s(rows) < 0.1
        assert list(steps) == list(range(len(steps)))


def test_a_job_that_outlasts_an_outage_loses_nothing(cluster, version):
    job = cluster.submit(LOGGING, FAST, *ON_C1)
    journals = f"{ROOT}/{job}/journal/*"
    cluster.until(lambda: holds(cluster, "^metrics", journals), "a metric")
    cluster.in_guest("rpc.nfsd 0")
    time.sleep(15)
    size = cluster.run(f"cat {journals} | wc -c").stdout
    cluster.in_guest("rpc.nfsd --grace-time 10 --lease-time 30 4")
    cluster.until(lambda: cluster.run(f"cat {journals} | wc -c").stdout != size, "more rows")
    time.sleep(5)
    cluster.run(f"scancel {job}")
    cluster.wait(job)
    rows, steps = table(cluster, job, "gpu"), table(cluster, job, "metrics").step
    assert longest_gap_s(rows) < 0.1
    assert list(steps) == list(range(len(steps)))
    assert len(steps) > 50
