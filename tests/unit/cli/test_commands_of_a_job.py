"""The recordings of a job's commands, read together. Each GPU counts once."""

import json
import shutil
from pathlib import Path

import pytest

from tests.unit.store.made_recordings import Made, now_ms, ticks

# Release 0.2.0 made these of `srun pymon run`: four tasks that each saw all four simulated GPUs.
TASKS = Path(__file__).parents[2] / "data/v1/tasks"
GPUS = [{"index": number, "uuid": f"GPU-{number}"} for number in range(2)]


def command(pymon, name, start, seconds=600, util=50, launch="run-job"):
    made = Made(pymon.root, f"100-run-{name}", start=start, name=name)
    lines = ticks(seconds // 5, util, start=start)
    return made.sampled(lines, gpus=GPUS, launch=launch, interval_s=5.0)


def read(pymon, *arguments):
    return json.loads(pymon(*arguments, "--json").stdout)


def test_the_tasks_that_a_release_recorded_count_each_gpu_once(pymon):
    shutil.copytree(TASKS, pymon.root / "testbed")
    ids = sorted(path.name for path in TASKS.iterdir())
    job = ids[0].partition("-")[0]
    result, text = read(pymon, "summary", job), pymon("summary", job).stdout
    assert [round(gpu["util_max_pct"] / 20) for gpu in result["gpus"]] == [1, 2, 3, 4]
    assert len({gpu["uuid"] for gpu in result["gpus"]}) == 4
    assert result["job"]["id"] == job and "4 x H100" in text
    assert "Heterogeneous" not in text and "Shared" not in text
    alone = read(pymon, "summary", ids[0])
    assert len(ids) == 4
    assert len(alone["gpus"]) == 4
    total = read(pymon, "usage", "--since", "2020-01-01")["total"]
    for hours, energy_wh in (
        (result["gpu_hours"]["total"], result["energy_wh"]),
        (total["gpu_hours"], total["energy_kwh"] * 1000),
    ):
        assert hours == pytest.approx(alone["gpu_hours"]["total"], rel=0.05)
        assert energy_wh == pytest.approx(alone["energy_wh"], rel=0.05)


@pytest.mark.parametrize(("later_s", "turns"), [(700, 2), (10, 1)])
def test_commands_add_up_only_when_they_take_turns(pymon, later_s, turns):
    start = now_ms() - 3_600_000
    for name, began in (("a", start), ("b", start + later_s * 1000)):
        command(pymon, name, began).ended(end_ms=began + 600_000, state="COMPLETED")
    result, text = read(pymon, "summary", "100"), pymon("summary", "100").stdout
    assert result["gpu_hours"]["total"] * 3600 == pytest.approx(2 * 600 * turns)
    assert result["host"]["cpu_time_s"] == pytest.approx(1200 * turns)
    assert result["host"]["cpu_cores_mean"] == pytest.approx(2)
    assert read(pymon, "usage")["total"]["gpu_hours"] * 3600 == pytest.approx(2 * 600 * turns)
    assert "2 commands recorded" in text and "2 GPUs on c1" in text and "#2  100-run-b" in text
    assert "attempts" not in text


def test_top_counts_the_gpus_of_running_tasks_once(pymon):
    for rank in range(3):
        command(pymon, f"a-r{rank}", now_ms() - 600_000, launch="run")
    assert [job["gpu_count"] for job in read(pymon, "top")["jobs"]] == [2]
