"""No suggested line, pasted alone or with the advice beside it, gets the next run killed."""

import numpy as np
import pytest

from pymon.job import Gpu
from tests.unit.analysis.made_runs import busy_gpu, events, host, job, report, task

IDLE = {"util_pct": 0.0, "memory_used_mib": 0, "power_w": 70.0}
BURSTS = {"util_pct": lambda t: np.where(t % 15 < 10, 0.0, 95.0)}


def modest(*gpus, cores=1.5, **facts):
    """Make a job that uses little of its 8 CPUs, 32 GiB and 10 hours."""
    hosts = [host(cores, ram_used_mib=5000)]
    return job(*(gpus or [busy_gpu()]), hosts=hosts, time_limit_s=36_000, **facts)


def lines(*runs):
    return [line.removeprefix("#SBATCH ") for line in report(*runs)["sbatch"]]


def test_a_job_that_may_start_more_processes_keeps_its_cpus_and_ram():
    assert lines(modest(busy_gpu(0), busy_gpu(1, **IDLE))) == ["--gres=gpu:1", "--time=00:15:00"]


def test_fewer_gpus_keep_what_was_counted_by_gpu():
    run = job(busy_gpu(0), busy_gpu(1, **IDLE), ram_per="gpu", cpus_per="gpu")
    assert lines(run) == ["--gres=gpu:1", "--cpus-per-gpu=8", "--mem-per-gpu=32G"]


@pytest.mark.parametrize(
    "facts",
    [
        {"state": "FAILED"},
        {"state": "TIMEOUT"},
        {"state": "CANCELLED"},
        {"gpus": 4},
        {"seconds": 6000},
        {"sampler": {"attribution_certain": False}},
        {"sampler": {"gpus": tuple(Gpu(uuid=f"GPU-node1-{n}", shared=True) for n in (0, 1))}},
        {"events": events({"kind": "oom_kill", "code": 1})},
    ],
)
def test_no_gpu_is_given_up_without_seeing_a_whole_run(facts):
    found = report(job(busy_gpu(0), busy_gpu(1, **IDLE), **facts))["findings"]
    assert [it["sbatch"] for it in found if it["code"] == "gpu_unused"] == [[]]


def test_a_sampler_that_starts_a_few_seconds_late_has_seen_the_run():
    late = {"since": 10, "seconds": 25}
    assert lines(job(busy_gpu(0, **late), busy_gpu(1, **late, **IDLE), seconds=35)) == [
        "--gres=gpu:1"
    ]


def test_no_gpu_is_given_up_that_the_program_may_name_or_keep_data_on():
    assert lines(job(busy_gpu(0, **IDLE), busy_gpu(1))) == []
    assert lines(job(busy_gpu(0), busy_gpu(1, util_pct=0.0))) == []


@pytest.mark.parametrize("gpus", [None, 0])
def test_a_site_without_gpu_gres_is_not_told_to_request_gpus(gpus):
    sampler = {"attribution": "unattributed", "attribution_certain": False}
    found = report(job(busy_gpu(0), busy_gpu(1, **IDLE), gpus=gpus, sampler=sampler))
    [finding] = found["findings"]
    assert (found["sbatch"], "Request" in finding["advice"]) == ([], False)


def test_only_one_finding_resizes_the_job():
    gpus = busy_gpu(0, **BURSTS), busy_gpu(1, **IDLE)
    run = job(*gpus, hosts=[host(7.9)], cpus_per="gpu")
    assert lines(run) == ["--gres=gpu:1", "--cpus-per-gpu=8"]


def test_more_workers_come_with_a_warning_where_ram_is_tight():
    def advice(ram_mib):
        run = job(busy_gpu(**BURSTS), hosts=[host(7.9, ram_used_mib=ram_mib)])
        return report(run)["findings"][0]["advice"]

    assert ("needs RAM" in advice(28_000), "needs RAM" in advice(5000)) == (True, False)


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (IDLE, []),
        ({"util_pct": 20.0, "memory_used_mib": 2000}, []),
        (
            {"util_pct": lambda t: np.where(t % 150 > 100, 0.0, 95.0)},
            ["--cpus-per-task=2", "--time=00:15:00"],
        ),
        (
            {"memory_used_mib": lambda t: np.where(t < 50, 30_000, 81_000)},
            ["--cpus-per-task=2", "--mem=6G"],
        ),
    ],
    ids=["never started", "a bigger batch", "asynchronous checkpoints", "gradient checkpointing"],
)
def test_nothing_is_cut_that_other_advice_would_need(load, expected):
    assert lines(modest(busy_gpu(**load))) == expected


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"sampler": {"host_source": "processes"}}, "managed memory"),
        ({"state": "TIMEOUT"}, "interrupted"),
        ({"attempts": 2}, "interrupted"),
    ],
)
def test_ram_stays_where_the_peak_may_not_have_been_seen(facts, why):
    found = {it["code"]: it for it in report(modest(**facts))["findings"]}
    assert found["ram_overrequested"]["sbatch"] == []
    assert why in found["ram_overrequested"]["advice"]
    assert lines(modest(ram_per="cpu", **facts))[:2] == ["--cpus-per-task=2", "--mem-per-cpu=16G"]


def test_a_whole_node_gets_no_ram_for_each_cpu():
    assert lines(modest(ram_per="cpu", cpus_per_task=3)) == ["--time=00:15:00"]


def test_the_year_that_backfill_writes_for_no_limit_is_no_limit():
    unlimited, limited = (
        job(busy_gpu(), hosts=[host(7.5)], time_limit_s=days * 86400) for days in (365, 364)
    )
    assert report(unlimited)["job"]["time_limit_s"] is None
    assert (lines(unlimited), lines(limited)) == ([], ["--time=00:15:00"])


def test_the_time_limit_allows_for_peaks_on_fewer_cpus():
    run = modest(cores=lambda t: np.where(t < 25, 8.0, 1.0))
    assert lines(run) == ["--cpus-per-task=2", "--mem=6G", "--time=00:20:00"]


def test_an_array_gets_each_options_largest_value():
    tasks = [
        task(n, busy_gpu(), hosts=[host(cores, ram_used_mib=ram_mib)], ram_per="cpu")
        for n, (cores, ram_mib) in enumerate([(3.0, 1000), (1.0, 5000)])
    ]
    assert lines(*tasks) == ["--cpus-per-task=4", "--mem-per-cpu=3100M"]
