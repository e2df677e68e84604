"""A job that runs through an upgrade comes to no harm, and all of its rows open."""

import base64
import subprocess

import pytest

from tests.cluster.cluster import TESTBED
from tests.cluster.recordings import FAST, ROOT, leftovers, summary, table

pytestmark = pytest.mark.harm
RELEASES = ["a84f993"]


@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_keeper_runs_todays_sampler_and_todays_epilog_delivers(cluster, commit):
    archive = ["git", "-C", TESTBED.parents[1], "archive", commit, "Makefile", "spank"]
    if (source := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip("needs the project's git history")
    place = f"/usr/local/released-{commit}"
    build = f"mkdir -p {place} && cd {place} && base64 -d | tar -x && make && chmod -R a+rX ."
    cluster.run(build, user="root", input=base64.b64encode(source.stdout).decode())
    plugin = f"optional {place}/build/gpu_monitor.so keeper={place}/build/pymon-keeper"
    script = """srun gpu-load --util 70 --seconds 8 &
        sleep 3; pkill -KILL -x pymon-sampler; sleep 3; pymon mark restarted >/dev/null; wait
        echo up; until [ -e upgraded-$SLURM_JOB_ID ]; do sleep 0.2; done"""
    with cluster.configured(plugstack=plugin):
        job = cluster.submit(script, FAST, "-N2", "--gres=gpu:1")
        cluster.wait_for_output(job, "up")
        cluster.testbed("configure")
        cluster.run(f"touch upgraded-{job}")
        assert (cluster.state(job), cluster.output(job)) == ("COMPLETED", "up\n")
    assert leftovers(cluster) == []
    assert cluster.run(f"find {ROOT}/{job} -name '*.log'").stdout == ""
    result = summary(cluster, job)
    assert [round(gpu["util_max_pct"], -1) for gpu in result["gpus"]] == [70, 70]
    assert result["job"]["nodes"] == ["c1", "c2"]
    assert list(table(cluster, job, "events").kind) == ["sampler_restarted"]
    assert list(table(cluster, job, "marks").text) == ["restarted"]
