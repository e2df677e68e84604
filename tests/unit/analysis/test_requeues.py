"""A requeued job is one job, whichever GPUs its attempts got."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

from pymon.analysis.comparison.rows import compare
from pymon.analysis.summarize import summarize
from pymon.analysis.training import read_logged
from pymon.job import PastAttempt
from pymon.usage.records import record_of
from pymon.views.panels import describe_run
from pymon.views.summary import to_text
from tests.unit.analysis.made_runs import at, busy_gpu, host, job, report

EVERY_S = 3600  # From one attempt's start to the next one's
# For each attempt, its GPUs' nodes and UUIDs
PLACES = {
    "same GPU": [[("c1", "a")], [("c1", "a")]],
    "same index": [[("c1", "a")], [("c1", "b")]],
    "other node": [[("c2", "a")], [("c1", "b")]],
    "several nodes": [[("c1", "a"), ("c2", "b")], [("c2", "c"), ("c3", "d")]],
}


def requeued(places, steps=(), seconds=90, state="PREEMPTED", loads=None, ending=None):
    """Make a job of equally long attempts. Each logs its `steps`, one a second, on every node."""
    gpus, hosts, logged, past = [], [], [], []
    for attempt, own in enumerate(places):
        since, nodes = attempt * EVERY_S, tuple(node for node, _ in own)
        for rank, (node, uuid) in enumerate(own):
            when = {"seconds": seconds, "since": since, "attempt": attempt, "node": node}
            load = {"power_w": 500.0, **(loads or {}).get(attempt, {})}
            gpus.append(busy_gpu(gpu_uuid=uuid, **when, **load))
            hosts.append(host(**when))
            row = {"node": node, "attempt": attempt, "rank": rank, "name": "loss"}
            its_steps = list(steps[attempt]) if steps else []
            times = since + np.cumsum(np.maximum(np.diff(its_steps, prepend=np.inf), 1))
            for time, step in zip(times.tolist(), its_steps, strict=True):
                logged.append({**row, "time": at(time), "step": step, "value": step})
        times = {"start_time": at(since), "end_time": at(since + seconds)}
        past.append(PastAttempt(attempt=attempt, nodes=nodes, state=state, **times))
    return job(
        *gpus,
        hosts=hosts,
        logged={"metrics": pa.Table.from_pylist(logged)} if logged else None,
        attempts=len(places),
        past_attempts=tuple(past[:-1]),
        **{**times, "elapsed_s": seconds, "time_limit_s": 600, **(ending or {})},
    )


def text_of(run):
    return " ".join(to_text(summarize(run)).split())


def findings_of(run):
    return {it["code"]: it for it in report(run)["findings"]}


@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
def test_the_figures_are_those_of_one_job(places):
    run, count = requeued(places, [range(1, 81), range(41, 121)]), len(places[0])
    found, summary = report(run), summarize(run)
    assert (found["run_time_s"], found["data_quality"]["gaps"]) == (180, [])
    assert found["gpu_hours"]["total"] == approx(count * 180 / 3600)
    assert found["gpu_hours"]["unobserved"] == 0
    assert [(it["state"], it["elapsed_s"]) for it in found["attempts"]] == [
        ("PREEMPTED", 90),
        ("COMPLETED", 90),
    ]
    training = found["training"]
    assert (training["steps"], training["steps_redone"]) == (120, 40)
    assert (training["time_per_step_s"], training["energy_per_step_j"]) == approx((1, count * 500))
    assert [(it["count"], it["last"]) for it in training["metrics"]] == [(160, 120)]
    [finding] = found["findings"]
    assert (
        finding["evidence"]
        == "40 steps ran again after a requeue, for 40s: 41 to 80, in attempt 2."
    )
    assert finding["lost_gpu_hours"] == approx(count * 40 / 3600)
    [compared] = compare([summary])
    assert (compared.gpus, compared.elapsed_s) == (count, 180)
    assert record_of(summary, 0)["findings"] == {"steps_redone": finding["lost_gpu_hours"]}
    text = text_of(run)
    assert "COMPLETED, 3m of run time" in text
    assert f" {count} x H100" in text
    assert "2 attempts, 1 preempted, with 58m 30s in the queue between them" in text
    assert "120 steps at 1s" in text


@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
def test_no_two_gpus_share_a_name_and_the_plot_has_every_attempt(places):
    run = requeued(places, [range(1, 81), range(41, 121)])
    summary = summarize(run)
    rows = [it.split()[0] for it in to_text(summary).splitlines() if " 96% " in it and "500W" in it]
    panels = {panel.title: panel for panel in describe_run([run], summary, 100).panels}
    assert len(set(rows)) == len(summary.gpus)
    assert sorted(line.label for line in panels["Utilisation"].lines) == sorted(rows)
    [loss] = panels["loss"].lines
    assert (np.nanmax(loss.high), np.isnan(loss.mean).sum()) == (120, 1)


def test_the_timeline_leaves_out_the_queue():
    lines = to_text(summarize(requeued(PLACES["same GPU"]))).splitlines()
    assert set(next(it for it in lines if it.startswith("c1:0")).split("66C  ")[1]) == {"█"}
    assert next(it for it in lines if it.startswith("GPU ")).endswith(". 3m")


@pytest.mark.parametrize("state", ["REQUEUED", None])
def test_preemption_is_said_only_on_slurms_word(state):
    text = text_of(requeued(PLACES["other node"], state=state))
    assert "#1 1m 30s on c2, requeued at" in text
    assert "#2 1m 30s of 10m on c1" in text
    assert "preempted" not in text


@pytest.mark.parametrize(
    ("steps", "counts"),
    [
        ([range(1, 81), range(21, 41), range(21, 101)], (100, 80)),
        ([range(1, 41), range(1, 41), range(1, 61)], (60, 80)),
        ([range(40), range(40, 80), range(80, 120)], (120, 0)),
        ([range(10, 81, 10), range(60, 101, 10), range(110, 151, 10)], (150, 30)),
        ([[*range(20), *range(20)], range(20), range(20)], (80, None)),
    ],
    ids=["from checkpoints", "from the top", "nothing lost", "every tenth", "each epoch anew"],
)
def test_three_attempts_count_each_step_once(steps, counts):
    run = requeued([[("c1", "a")], [("c2", "b")], [("c1", "c")]], steps)
    found = report(run)
    assert (found["training"]["steps"], found["training"]["steps_redone"]) == counts
    assert read_logged(run).steps.done[-1] == counts[0]
    assert ("steps_redone" in findings_of(run)) == bool(counts[1])
    assert ("steps_redone" in found["data_quality"]["checks_not_run"]) == (counts[1] is None)


def test_a_one_gpu_job_has_no_both_gpus():
    low = {"util_pct": 20.0}
    run = requeued(PLACES["same index"], loads={0: low, 1: low})
    assert findings_of(run)["gpu_underfilled"]["evidence"].startswith(
        "The GPU of each attempt worked"
    )


@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
def test_an_attempt_that_was_preempted_before_any_work_left_no_gpu_unused(places):
    found = report(requeued(places, loads={0: {"util_pct": 0.0}}))
    assert found["findings"] == []
    assert found["gpu_hours"]["startup"] == approx(found["gpu_hours"]["total"] / 2)


def test_the_gpus_of_other_attempts_are_no_peers():
    run = requeued(PLACES["other node"], loads={0: {"sm_clock_mhz": 1400}})
    assert findings_of(run) == {}


@pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)
def test_a_running_job_is_not_told_to_cancel_for_an_earlier_attempts_tail(places):
    tail = {"util_pct": lambda t: np.where(t < 300, 96.0, 0.0)}
    run = requeued(places, seconds=600, loads={0: tail}, ending={"ended": False, "end_time": None})
    finding = findings_of(run)["idle_tail"]
    assert "for the last 5m of attempt 1" in finding["evidence"]
    assert "cancel" not in finding["advice"]


def test_the_end_is_the_last_attempts():
    run = requeued(PLACES["other node"], loads={0: {"util_pct": 10.0}})
    run.job = replace(run.job, state="FAILED")
    assert "In the last 30s recorded, utilisation was 96%" in text_of(run)


def test_the_end_is_no_longer_than_the_job():
    run = job(busy_gpu(seconds=10))
    run.job = replace(run.job, state="FAILED")
    assert "In the last 10s recorded" in text_of(run)


def test_a_moment_is_given_within_its_attempt():
    pause = {"util_pct": lambda t: np.where(abs(t - EVERY_S - 300) < 120, 0.0, 96.0)}
    run = requeued(PLACES["same GPU"], seconds=600, loads={1: pause})
    assert "starting 3m into attempt 2" in findings_of(run)["long_pause"]["evidence"]


def test_an_attempt_that_recorded_nothing_is_unobserved():
    first = PastAttempt(attempt=0, nodes=("node1",), start_time=at(0), end_time=at(600))
    later = {"start_time": at(EVERY_S), "end_time": at(EVERY_S + 300), "elapsed_s": 300}
    run = job(busy_gpu(), past_attempts=(first,), **later)
    found = report(run)
    assert (found["run_time_s"], found["gpu_hours"]["unobserved"]) == approx((900, 300 / 3600))
    assert "#2 5m of 13m, no samples" in text_of(run)


def test_steps_that_arrived_in_bursts_are_redone_at_no_known_cost():
    rows = [
        {"time": at(n * EVERY_S + 40 * (1 + step // 20)), "attempt": n, "step": step}
        for n in (0, 1)
        for step in range(40)
    ]
    gpus = (busy_gpu(attempt=n, since=n * EVERY_S) for n in (0, 1))
    run = job(*gpus, logged={"metrics": pa.Table.from_pylist(rows)}, start_time=None)
    assert findings_of(run)["steps_redone"]["lost_gpu_hours"] is None
    assert "Training 40 steps; 40 redone" in text_of(run)
