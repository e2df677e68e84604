"""A job that fits its request without pymon fits with it, and one that does not still fails."""

import pytest

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, leftovers, summary, table

OPTIONS = ("--mem=200M", "--gres=gpu:1")


def holding(mib):
    return f"exec python3 -Sc 'import time; data = b\"x\" * ({mib} << 20); time.sleep(4)'"


@pytest.mark.parametrize("flags", ["Contain", ""], ids=["adopted", "in the step"])
def test_the_flag_takes_none_of_the_jobs_ram(cluster, flags):
    with cluster.configured(slurm={"PrologFlags": flags}):
        plain = cluster.submit(holding(188), *OPTIONS)
        monitored = cluster.submit(AWAIT_SAMPLER + holding(188), FAST, *OPTIONS)
        too_large = cluster.submit(AWAIT_SAMPLER + holding(215), FAST, *OPTIONS)
        states = [cluster.state(job) for job in (plain, monitored, too_large)]
        assert leftovers(cluster) == []
    assert states == ["COMPLETED", "COMPLETED", "OUT_OF_MEMORY"]
    assert 188 <= table(cluster, monitored, "host").ram_peak_mib.max() <= 200
    assert summary(cluster, monitored)["host"]["nodes"][0]["ram_requested_mib"] == 200
