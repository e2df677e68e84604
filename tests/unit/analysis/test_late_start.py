"""A recording that begins in mid-run says nothing of the time before it."""

import numpy as np
import pytest

from tests.unit.analysis.made_runs import at, busy_gpu, job, report

LATE_S = 5 * 3600


def joined(launch, **columns):
    sampler = {"launch": launch, "start_time": at(LATE_S)}
    rows = busy_gpu(since=LATE_S, seconds=1200, **columns)
    return report(job(rows, seconds=LATE_S + 1200, sampler=sampler))


@pytest.mark.parametrize("launch", ["attach", "run-job"])
def test_a_stuck_job_is_not_said_never_to_have_used_its_gpu(launch):
    result = joined(launch, util_pct=0.0)
    (finding,) = result["findings"]
    assert finding["evidence"].startswith("The GPU did no work in 20m of observed time.")
    assert finding["advice"].startswith("Recording began 5h into the job")
    assert result["sbatch"] == []
    assert "Recording began 5h into the job" in result["data_quality"]["notes"][0]


@pytest.mark.parametrize(
    ("launch", "memory_mib", "is_start_up"),
    [("attach", 0, False), ("run-job", 60_000, False), ("run-job", 0, True)],
)
def test_a_pause_at_the_beginning_is_a_start_up_only_if_a_command_starts(
    launch, memory_mib, is_start_up
):
    result = joined(
        launch,
        util_pct=lambda t: np.where(t < LATE_S + 700, 0.0, 96.0),
        memory_used_mib=lambda t: np.where(t < LATE_S + 700, memory_mib, 60_000),
    )
    assert ("slow_start" in [finding["code"] for finding in result["findings"]]) == is_start_up
    assert result["gpu_hours"]["startup"] * 3600 == pytest.approx(700 * is_start_up)
