"""Stacks under a real kernel's kernel.yama.ptrace_scope of 1 and 2. `make test-yama`."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.cluster.cluster import SLOWNESS
from tests.cluster.recordings import ROOT

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not os.environ.get("TESTBED_IN_GUEST"), reason="sets the kernel's scope"),
]
PROGRAM = "/usr/bin/python3 ranks.py stop.$SLURM_JOB_ID"
AWAIT_AGENT = f"until [ -d {ROOT}/$SLURM_JOB_ID/nodes ]; do sleep 1; done"
LAUNCHES = {
    "sbatch": ("{program}", ["--gpu-monitor=2s", "--gpu-monitor-stacks={stacks}"]),
    "pymon run": ("pymon run --interval=2s --stacks={stacks} -- {program}", []),
    "pymon attach": (
        "pymon attach --interval=2s; {wait}; pymon run --stacks={stacks} {program}",
        [],
    ),
}


@pytest.fixture(scope="module")
def set_scope(cluster):
    def set_to(scope):
        cluster.in_guest(f"echo {scope} >/proc/sys/kernel/yama/ptrace_scope")

    cluster.write("ranks.py", Path(__file__).with_name("ranks.py").read_text())
    yield set_to
    set_to(0)


class Running(NamedTuple):
    cluster: object
    job: int
    pids: set[str]  # Of the two ranks and their two forked workers

    def rows(self, table):
        """The journal's rows so far."""
        text = self.cluster.run(f"cat {ROOT}/{self.job}{{,-run-*}}/journal/*", check=False).stdout
        lines = [line.split("\t") for line in text.split("\n")[:-1]]
        names = next((line for line in lines if line[0] == f"#{table}"), [])
        return [dict(zip(names, line, strict=True)) for line in lines if line[0] == table]

    def pids_in(self, table):
        return {row["pid"] for row in self.rows(table)}

    def refusals(self):
        return [
            row["message"] for row in self.rows("events") if row["kind"] == "stacks_unavailable"
        ]

    def page_faults_of_readers(self):
        """Grows with each py-spy that the sampler has run."""
        command = "cut -d' ' -f11 /proc/$(pgrep -f 'pymon[.]sampler')/stat"
        return int(self.cluster.run(command, node="c1").stdout)


@contextmanager
def running(cluster, launch, stacks):
    script, flags = LAUNCHES[launch]
    flags = [flag.format(stacks=stacks) for flag in flags]
    script = script.format(program=PROGRAM, stacks=stacks, wait=AWAIT_AGENT)
    job = cluster.submit(script, "-wc1", "--gres=gpu:2", "--mem=1G", *flags)
    try:
        cluster.until(lambda: cluster.output(job).count("\n") >= 4, "the ranks and workers")
        yield Running(cluster, job, set(cluster.output(job).split()[1::2]))
    finally:
        cluster.run(f"touch stop.{job}")
        cluster.wait(job)
    assert cluster.state(job) == "COMPLETED"


def doctor(cluster):
    report = json.loads(cluster.run("pymon doctor --json", check=False).stdout)
    [check] = [check for check in report["checks"] if check["name"] == "stacks"]
    return check


@pytest.mark.parametrize("launch", LAUNCHES)
def test_allow_reaches_ranks_and_forked_workers(cluster, set_scope, launch):
    set_scope(1)
    with running(cluster, launch, "allow") as job:
        cluster.until(lambda: job.pids <= job.pids_in("stacks"), "each process's stack")
        assert len(job.pids) == 4
        assert "wait_for_stop" in {row["function"] for row in job.rows("frames")}
        assert job.refusals() == []


@pytest.mark.parametrize("launch", LAUNCHES)
def test_without_allow_the_sampler_says_so_gives_up_and_goes_by_proc(cluster, set_scope, launch):
    set_scope(1)
    with running(cluster, launch, "on") as job:
        cluster.until(job.refusals, "the refusal")
        # One process's refusal can be told a little before the sampler gives up on all.
        cluster.until(lambda: len(job.rows("threads")) > 10, "the first rows of threads")
        faults, threads = job.page_faults_of_readers(), len(job.rows("threads"))
        time.sleep(3 * SLOWNESS)
        cluster.until(lambda: len(job.rows("threads")) > threads, "more rows of threads")
        assert job.page_faults_of_readers() == faults > 0
        [message] = job.refusals()
        assert "ptrace_scope is 1" in message
        assert "--gpu-monitor-stacks=allow" in message
        assert job.rows("stacks") == []


def test_doctor_recommends_allow(cluster, set_scope):
    set_scope(1)
    check = doctor(cluster)
    assert check["status"] == "warning"
    assert "only with `allow`" in check["detail"]
    assert "stacks=allow in plugstack.conf" in check["fix"]


def test_at_scope_2_nothing_unprivileged_works(cluster, set_scope):
    set_scope(2)
    with running(cluster, "sbatch", "allow") as job:
        [message] = cluster.until(job.refusals, "the refusal")
        assert "ptrace_scope is 2, so only root" in message
        assert job.rows("stacks") == []
    assert "nothing unprivileged" in doctor(cluster)["detail"]
