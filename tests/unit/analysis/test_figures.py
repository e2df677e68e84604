from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

from pymon.job import Gpu
from pymon.run import Quality, Run
from tests.unit.analysis.made_runs import at, busy_gpu, events, gpu, host, job, log, report, task


def test_means_are_weighted_by_the_time_that_each_row_covers():
    whole, last = gpu(seconds=5, util_pct=100.0), gpu(seconds=1, interval=1, since=5, util_pct=40.0)
    [found] = report(job(whole, last, seconds=6))["gpus"]
    assert (found["samples"], found["util_mean_pct"], found["util_max_pct"]) == (2, 90, 100)


def test_a_gap_is_unobserved_and_leaves_the_mean_alone():
    found = report(job(busy_gpu(seconds=100), busy_gpu(seconds=200, since=400)))
    assert found["gpus"][0]["util_mean_pct"] == 96
    assert found["gpu_hours"]["total"] == approx(600 / 3600)
    assert found["gpu_hours"]["unobserved"] == approx(300 / 3600)
    [gap] = found["data_quality"]["gaps"]
    assert (gap["node"], gap["start_s"], gap["end_s"]) == ("node1", 100, 400)


def test_the_row_after_a_suspension_does_not_stand_for_all_of_it():
    woken = gpu(seconds=300, interval=300, since=100, util_pct=0.0)
    found = report(job(busy_gpu(seconds=100), woken, busy_gpu(seconds=200, since=400)))
    assert found["gpus"][0]["util_mean_pct"] == approx(96 * 300 / 305, abs=0.01)
    assert found["gpu_hours"]["unobserved"] == approx(295 / 3600)


def test_a_late_start_and_an_early_stop_are_gaps():
    gaps = report(job(busy_gpu(seconds=100, since=200)))["data_quality"]["gaps"]
    assert [(gap["start_s"], gap["end_s"]) for gap in gaps] == [(0, 200), (300, 600)]


def test_a_running_jobs_latest_seconds_are_no_gap_but_a_quiet_node_is():
    run = job(busy_gpu(seconds=585), busy_gpu(seconds=300, node="node2"), ended=False)
    assert [gap["node"] for gap in report(run)["data_quality"]["gaps"]] == ["node2"]


def test_unknown_is_null():
    found = report(job(gpu(memory_used_mib=5)))
    [only] = found["gpus"]
    assert [only[key] for key in ("util_mean_pct", "power_mean_w", "energy_wh")] == [None] * 3
    assert found["energy_wh"] is None
    assert found["host"]["cpu_time_s"] is None


def test_impossible_readings_are_unknown():
    [only] = report(log(gpu(seconds=20, util_pct=[50.0, np.inf, -1.0, 4e9])))["gpus"]
    assert (only["util_mean_pct"], only["util_max_pct"]) == (50, 50)


def test_energy_comes_from_the_counter_and_from_power_where_that_is_missing():
    found = report(job(gpu(seconds=15, energy_j=[None, 1800.0, 1300.0], power_w=100.0), seconds=15))
    assert found["energy_wh"] == approx(1.0)
    assert found["gpus"][0]["power_mean_w"] == 240


@pytest.mark.parametrize(
    ("counter_w", "name"),
    [
        (lambda t: 0 * t, "H100"),
        (lambda t: np.select([t < 300, t < 400, t < 405], [380, 0, 21 * 380], 380), "H100"),
        (lambda t: 500 + np.sin(t), "H100"),
        (lambda t: 410 + np.sin(t), "NVIDIA GH200 480GB"),
    ],
    ids=["still", "still for a while", "more than the GPU", "GH200"],
)
def test_a_false_energy_counter_gives_way_to_the_power_readings(counter_w, name):
    rows = busy_gpu(power_w=380.0, energy_j=lambda t: 5.0 * counter_w(t))
    found = report(job(rows, sampler={"gpus": (Gpu(index=0, uuid="GPU-node1-0", name=name),)}))
    assert (found["gpus"][0]["power_mean_w"], found["energy_wh"]) == approx((380, 63.333))
    assert "energy counter of node1:0" in found["data_quality"]["notes"][0]


def test_a_still_counter_without_power_readings_is_unknown():
    [only] = report(job(gpu(energy_j=0.0)))["gpus"]
    assert (only["power_mean_w"], only["energy_wh"]) == (None, None)


@pytest.mark.parametrize(
    "readings",
    [
        {"energy_j": 2000.0, "power_w": 90.0, "util_pct": 60.0, "util_instant_pct": 0},
        {"energy_j": [0.0, 0.0, 0.0, 320.0] * 30, "power_w": 390.0, "interval": 0.2, "seconds": 24},
    ],
    ids=["readings that fall in the dips", "a counter that is updated seldom"],
)
def test_a_true_energy_counter_is_kept(readings):
    [only] = report(job(gpu(**readings)))["gpus"]
    assert (only["power_mean_w"], only["energy_counter_ignored"]) == (400, False)


def test_slices_of_one_gpu_count_its_energy_once():
    slices = tuple(Gpu(index=0, uuid=f"MIG-{n}", mig_parent_uuid="GPU-a") for n in "ab")
    tables = [gpu(gpu_uuid=each.uuid, power_w=360.0) for each in slices]
    found = report(job(*tables, sampler={"gpus": slices}))
    assert (len(found["gpus"]), found["energy_wh"]) == (2, 60)


def test_gpus_come_in_node_order_then_by_index():
    places = [("node10", 1), ("node10", 0), ("node2", 3)]
    found = report(job(*(busy_gpu(index, node=node) for node, index in places)))["gpus"]
    assert [(each["node"], each["index"]) for each in found] == places[::-1]


def test_interleaved_rows_of_a_log_are_told_apart_by_uuid_alone():
    both = [
        gpu(None, node=None, gpu_uuid=uuid, util_pct=u) for uuid, u in (("z", 9.0), ("a", 70.0))
    ]
    table = pa.concat_tables(both).sort_by("time").slice(0, 239)
    chunked = pa.concat_tables([table.slice(0, 101), table.slice(101)])
    found = report(log(chunked))
    assert [(g["uuid"], g["samples"], g["util_mean_pct"]) for g in found["gpus"]] == [
        ("z", 120, 9),
        ("a", 119, 70),
    ]
    assert (found["job"], found["host"]) == (None, None)


def test_a_log_without_durations_uses_its_times_even_when_its_interval_changes():
    fast = gpu(seconds=300, interval=1, duration_s=None, util_pct=100.0)
    slow = gpu(seconds=900, interval=60, since=7200, duration_s=None, util_pct=20.0)
    found = report(log(fast, slow))
    assert found["gpus"][0]["util_mean_pct"] == approx(40)
    assert len(found["data_quality"]["gaps"]) == 1


def test_a_log_whose_clock_is_coarser_than_its_interval_counts_every_row():
    seconds = np.repeat(np.arange(10), 2) * 1000
    table = gpu(seconds=10, interval=0.5, time=seconds, duration_s=None, util_pct=[0.0, 80.0] * 10)
    assert report(log(table))["gpus"][0]["util_mean_pct"] == 40


def test_a_log_without_times_has_means_but_no_hours():
    found = report(log(gpu(time=None, duration_s=None, util_pct=80.0, power_w=100.0)))
    assert found["gpus"][0]["util_mean_pct"] == 80
    assert (found["gpu_hours"]["total"], found["energy_wh"], found["duration_s"]) == (None,) * 3


def test_cpu_and_ram_add_up_over_nodes():
    found = report(job(hosts=[host(2.0, ram_peak_mib=30_000), host(3.0, node="node2")]))["host"]
    assert (found["cpu_time_s"], found["cpu_cores_mean"], found["cpus_requested"]) == (3000, 5, 16)
    assert (found["ram_peak_mib"], found["ram_requested_mib"]) == (58_000, 65_536)
    assert [node["cpu_cores_mean"] for node in found["nodes"]] == [2, 3]


def test_attempts_are_one_history_and_the_wait_between_them_costs_nothing():
    later = {"since": 5000, "attempt": 1, "node": "node2"}
    found = report(
        job(
            busy_gpu(),
            busy_gpu(**later),
            hosts=[host(2.0), host(4.0, **later)],
            attempts=2,
            start_time=at(5000),
            end_time=at(5600),
        )
    )
    assert found["gpu_hours"]["total"] == approx(1200 / 3600)
    assert found["data_quality"]["gaps"] == []
    assert (found["host"]["cpu_cores_mean"], found["host"]["ram_peak_mib"]) == (3, 28_000)
    assert [each["nodes"] for each in found["attempts"]] == [["node1"], ["node2"]]


def test_a_node_that_recorded_nothing_is_unobserved_with_its_gpus():
    found = report(job(busy_gpu(), nodes=("node1", "node2"), gpus=2))
    assert found["data_quality"]["unobserved_nodes"] == ["node2"]
    assert found["gpu_hours"]["unobserved"] == approx(found["gpu_hours"]["total"] / 2)


def test_a_gpu_that_gave_no_rows_is_still_listed():
    found = report(job(hosts=[host()], sampler={"gpus": (Gpu(index=0, uuid="GPU-a"),)}))
    assert [(each["samples"], each["util_mean_pct"]) for each in found["gpus"]] == [(0, None)]


def test_an_array_is_one_object_with_its_tasks():
    failed = task(1, busy_gpu(), hosts=[host(2.0)], state="FAILED")
    found = report(task(0, busy_gpu(), hosts=[host(4.0)]), failed)
    assert found.keys() == report(job(busy_gpu())).keys()
    assert (found["job"]["id"], found["job"]["state"]) == ("900", "MIXED")
    assert [each["job"]["state"] for each in found["tasks"]] == ["COMPLETED", "FAILED"]
    assert [each["job_id"] for each in found["gpus"]] == ["900_0", "900_1"]
    assert (found["host"]["cpu_cores_mean"], found["host"]["cpus_requested"]) == (3, 8)


def test_a_heterogeneous_jobs_components_add_up():
    parts = [job(hosts=[host(2.0)], id=f"70+{n}", het_job_id=70, het_offset=n) for n in (0, 1)]
    found = report(*parts)
    assert (found["job"]["id"], found["job"]["cpus"]) == ("70", 16)
    assert (found["host"]["cpu_cores_mean"], found["host"]["cpus_requested"]) == (4, 16)


def test_repeated_events_are_counted():
    table = events(*[{"kind": "ecc_corrected", "code": 2}] * 3, {"kind": "sampler_restarted"})
    found = report(job(busy_gpu(), events=table))["data_quality"]["events"]
    assert [(each["kind"], each["count"], each["code"]) for each in found] == [
        ("ecc_corrected", 3, 6),
        ("sampler_restarted", 1, None),
    ]


@pytest.mark.parametrize(
    ("sampler", "remark"),
    [
        ({"attribution": "slurm_index", "attribution_certain": False}, "uncertain on node1"),
        ({"attribution": "unattributed", "attribution_certain": False}, "someone else's"),
        ({"gpus": (Gpu(index=0, uuid="GPU-node1-0", shared=True),)}, "Shared with other jobs"),
    ],
)
def test_doubt_about_whose_load_it_was_is_stated(sampler, remark):
    [note] = report(job(busy_gpu(), sampler=sampler))["data_quality"]["notes"]
    assert remark in note


def test_what_could_not_be_read_is_passed_on():
    quality = Quality(skipped_lines=2, damaged_files=("gpu/a.parquet",), notes=("A guess.",))
    found = report(job(busy_gpu(), quality=quality))["data_quality"]
    assert (found["skipped_lines"], found["damaged_files"]) == (2, ["gpu/a.parquet"])
    assert found["notes"] == ["A guess."]


def test_a_job_that_has_recorded_nothing_yet_has_a_summary():
    pending = replace(job(busy_gpu()).job, start_time=None, end_time=None, elapsed_s=None)
    found = report(Run.from_tables({}, job=pending, ended=False))
    assert (found["verdict"], found["gpus"], found["gpu_hours"]["total"]) == ("unknown", [], None)
