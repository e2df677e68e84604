"""Steps, and runs side by side."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from pymon.analysis import metrics as reader
from pymon.analysis.comparison.rows import compare
from pymon.analysis.summarize import summarize
from tests.unit.analysis.made_runs import at, busy_gpu, gpu, job, log


def stepped(times, steps, gpus=1, rank=None, **facts):
    rows = {
        "time": [at(float(it)) for it in times],
        "step": steps,
        "rank": rank or [0] * len(steps),
    }
    tables = (busy_gpu(n, power_w=500.0) for n in range(gpus))
    return summarize(job(*tables, logged={"metrics": pa.table(rows)}, **facts))


def paced(step_s, gpus, **facts):
    steps = np.arange(0, 500 / step_s, 10).astype(int)
    return stepped(50 + step_s * steps, steps, gpus, **facts)


def test_steps_give_time_and_energy_for_each():
    training = paced(2.0, gpus=4).training
    assert (training.steps, training.time_per_step_s) == (240, 2)
    assert training.energy_per_step_j == pytest.approx(4 * 500 * 2)


@pytest.mark.parametrize(
    ("times", "steps", "rank"),
    [
        ([10, 20, 30, 100, 110, 120], [10, 20, 30, 10, 20, 30], None),
        ([10, 11, 20, 21, 30, 31], [10, 10, 20, 20, 30, 30], [0, 1] * 3),
        ([10, 20, 21, 30, 31, 40], [10, 20, 19, 30, 29, 40], None),
    ],
    ids=["each epoch anew", "many ranks", "a writer that lags"],
)
def test_no_step_counts_twice(times, steps, rank):
    assert stepped(times, steps, rank=rank).training.time_per_step_s == 1


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (range(1, 146), 145),
        (range(145), 145),
        (range(1001, 1146), 145),
        (range(10, 151, 10), 150),
        (range(9, 150, 10), 150),
        ([1, *range(10, 151, 10)], 150),
        (range(0, 151, 10), 150),
        ([*range(50), *range(50), *range(45)], 145),
    ],
)
def test_the_first_logged_step_counts_too(steps, count):
    assert stepped(range(len(steps)), list(steps)).training.steps == count


def test_energy_for_each_step_needs_all_of_the_jobs_gpus():
    run = job(busy_gpu(), logged={"metrics": pa.table({"time": [at(9), at(19)], "step": [1, 2]})})
    assert summarize(run).training.energy_per_step_j is not None
    run.job = replace(run.job, gpus=2)
    assert summarize(run).training.energy_per_step_j is None


def test_scaling_is_against_the_first_run():
    runs = [paced(2.0, 1), paced(1.25, 2), paced(1.0, 4)]
    assert [(it.speedup, it.scaling_efficiency_pct) for it in compare(runs)] == [
        (1, 100),
        (1.6, 80),
        (2, 50),
    ]
    weak = compare([paced(1.0, 1), paced(1.25, 4)], weak=True)[1]
    assert (weak.speedup, weak.scaling_efficiency_pct) == (3.2, 80)


def test_a_finding_is_gone_only_if_it_was_checked_for():
    before = job(busy_gpu(0, sm_occupancy_pct=3.0), gpu(1, util_pct=0.0))
    after = log(gpu(util_pct=lambda t: np.where(t < 300, 95.0, 0.0)))
    _, changed = compare([summarize(before), summarize(after)])
    assert (changed.findings_gone, changed.findings_new, changed.findings_not_checked) == (
        ("gpu_unused",),
        ("idle_tail",),
        ("low_sm_activity",),
    )
    assert changed.speedup is None


def test_a_long_log_that_is_read_in_parts_gives_each_metric_its_fullest_rank(monkeypatch):
    logged = [
        {"time": at(float(step)), "rank": rank, "step": step, "name": name, "value": 10.0 * rank}
        for step in range(60)
        for rank, name in ((0, "loss"), (1, "loss"), (2, "loss"), (2, "lr"))
        if rank or step < 50
    ]
    run = job(busy_gpu(), logged={"metrics": pa.Table.from_pylist(logged)})
    whole = summarize(run).training
    assert [(each.name, each.count, each.last) for each in whole.metrics] == [
        ("loss", 60, 10.0),
        ("lr", 60, 20.0),
    ]

    def in_parts(table, columns):
        for node, rows in run.scan(table, columns):
            yield from ((node, rows[start : start + 7]) for start in range(0, len(rows), 7))

    monkeypatch.setattr(run, "scan_parts", in_parts)
    monkeypatch.setattr(reader, "_MOST_ROWS_KEPT", 20)
    assert summarize(run).training == whole and whole.steps == 60
