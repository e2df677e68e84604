"""Slurm's extern step can crash if a pid that it has adopted vanishes: see spank/adoption.h."""

import pytest

from tests.cluster.cluster import RELEASE
from tests.cluster.recordings import AWAIT_SAMPLER, FAST, leftovers, summary

pytestmark = [
    pytest.mark.harm,
    pytest.mark.skipif(not (23, 2) <= RELEASE < (25, 11), reason="this release does not"),
]
PARENTS = "for it in $(pgrep -f 'keeper.*-[-]adopted'); do ps -oargs= $(ps -oppid= $it); done"
WORK = f"{AWAIT_SAMPLER} gpu-load --util 70 --seconds 2; echo worked; sleep 60"


def parents_of_adopted_keepers(cluster, script, *options):
    job = cluster.submit(script, "--gres=gpu:1", "-wc1", *options)
    cluster.wait_for_output(job, "worked")
    parents = cluster.run(PARENTS, node="c1", user="root").stdout.splitlines()
    cluster.run(f"scancel {job}")
    cluster.wait(job)
    assert summary(cluster, job)["gpus"][0]["util_max_pct"] == pytest.approx(70, abs=8)
    assert leftovers(cluster) == []
    return [it.strip().replace(str(job), "JOB") for it in parents]


def test_an_inner_sruns_keeper_is_not_adopted(cluster):
    cluster.write("work.sh", WORK)
    assert parents_of_adopted_keepers(cluster, f"srun {FAST} bash work.sh") == []


@pytest.mark.parametrize("parameters", ["config_overrides", "config_overrides,contain_spank"])
def test_an_adopted_keeper_is_the_extern_steps_own_child(cluster, parameters):
    with cluster.configured(slurm={"SlurmdParameters": parameters}):
        assert parents_of_adopted_keepers(cluster, WORK, FAST) == ["slurmstepd: [JOB.extern]"]
