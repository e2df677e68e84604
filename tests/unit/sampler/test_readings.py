"""What the sampler records when all is well."""

import os
import signal
import sys
import time
from itertools import groupby

import pytest


def test_it_imports_only_the_standard_library_and_pynvml(sampler):
    sampler.gpus.load("--util", 50)
    sampler.start("-X", "importtime").ticks().stop()
    imported = [line.rpartition("|")[2].strip() for line in sampler.said("import time:")]
    # What comes before `site` is done is the environment's own start-up.
    ours = {name.partition(".")[0] for name in imported[imported.index("site") + 1 :]}
    assert ours - set(sys.stdlib_module_names) == {"pymon", "pynvml"}


def test_each_gpu_shows_its_own_load(sampler):
    sampler.gpus.create("--no-noise")
    load = sampler.gpus.load("--util", 60, "--memory-mib", 9000, "--occupancy", 20, gpus=2)
    sampler.start().ticks(6).stop()
    rows = sampler.table("gpu").groupby("gpu_index").median(numeric_only=True)
    assert list(rows.util_pct) == [0, 0, 60, 0]
    assert list(rows.process_count) == [0, 0, 1, 0]
    assert rows.memory_used_mib[2] == pytest.approx(9000, abs=10)
    assert rows.sm_occupancy_pct[2] == pytest.approx(20, abs=1)
    processes = sampler.table("processes")
    assert set(zip(processes.pid, processes.name, strict=True)) == {(load.pid, "gpu-load")}


def test_utilisation_is_the_mean_over_the_row(sampler):
    sampler.gpus.load("--util", 100, "--on", 0.5, "--every", 2, gpus=0)
    sampler.start(interval_ms=2000, job_gpus=0)
    sampler.until(lambda: sampler.count() and (sampler.table("gpu").duration_s > 1.9).any())
    rows = sampler.table("gpu").query("duration_s > 1.9")
    assert rows.util_pct.iloc[0] == pytest.approx(25, abs=9)
    assert rows.util_readings.iloc[0] >= 9


def test_work_too_slight_for_utilisation_still_shows_in_sm_activity(sampler):
    sampler.gpus.load("--util", 0.5, "--sm-active", 0.002, gpus=0)
    rows = sampler.start(job_gpus="0,1").ticks(6).stop().table("gpu").dropna(subset="sm_active_pct")
    assert set(rows.util_pct) == {0}
    slight, idle = (rows.sm_active_pct[rows.gpu_index == index].median() for index in (0, 1))
    assert (slight, idle) == (pytest.approx(0.002, rel=0.3), 0)


def test_an_a100_has_no_sm_figures_and_its_nvlink_comes_from_counters(sampler):
    sampler.gpus.create("--model", "a100", "--no-noise")
    sampler.gpus.load("--nvlink-mib-s", 1000)
    rows = sampler.start().ticks(6).stop().table("gpu")
    assert rows.sm_active_pct.isna().all()
    assert rows.pcie_rx_mib_s.isna().all()
    assert rows.nvlink_tx_mib_s.median() == pytest.approx(1000, rel=0.1)


def test_a_site_can_turn_gpm_off_and_pcie_on(sampler):
    sampler.configure("gpm = false\npcie_without_gpm = true")
    sampler.gpus.load("--pcie-mib-s", 800)
    rows = sampler.start(job_gpus=0).ticks().stop().table("gpu")
    assert rows.sm_active_pct.isna().all()
    assert rows.pcie_rx_mib_s.median() == pytest.approx(800, rel=0.1)


def test_slow_ticks_do_not_drift(sampler):
    sampler.configure("gpm = false\npcie_without_gpm = true")  # Each tick takes 80 ms.
    sampler.start(job_gpus="0,1", interval_ms=300).ticks(10).stop()
    since_start_ms = sampler.table("host").time.astype("int64")[1:-1] - sampler.node["start_ms"]
    assert (since_start_ms % 300).median() < 60


def test_signals_meant_for_the_job_pass_it_by(sampler):
    sampler.start().ticks()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
        sampler.process.send_signal(number)
    assert sampler.ticks().stop().events() == []


def test_a_kill_loses_nothing_that_was_sampled(sampler):
    sampler.start().ticks(5)
    killed_at = time.time()
    sampler.process.kill()
    assert sampler.table("gpu").time.max().timestamp() > killed_at - 1


def test_time_spent_stopped_is_a_gap(sampler):
    sampler.start().ticks()
    os.kill(sampler.process.pid, signal.SIGSTOP)
    time.sleep(3)
    os.kill(sampler.process.pid, signal.SIGCONT)
    rows = sampler.ticks().stop().table("host")
    assert rows.time.diff().max().total_seconds() > 3
    assert rows.duration_s.max() < 2


def test_a_job_that_ends_at_once_has_a_row_for_each_gpu(sampler):
    assert len(sampler.start(interval_ms=60_000).stop().table("gpu")) == 4


def test_processes_are_listed_again_only_when_the_gpus_memory_moves(sampler):
    sampler.gpus.create("--no-noise")
    first = sampler.gpus.load("--util", 30, "--memory-mib", 9000, gpus=0)
    sampler.start(job_gpus=0).ticks(4)
    sampler.gpus.fault("segfault", "Process")  # Any call that lists processes would end the test.
    sampler.ticks(5).gpus.clear()
    second = sampler.gpus.load("--util", 50, "--memory-mib", 2000, gpus=0)
    sampler.ticks(5)
    first.kill()
    rows = sampler.ticks(5).stop().table("processes")
    assert [count for count, _ in groupby(sampler.table("gpu").process_count)] == [1, 2, 1]
    medians = rows.groupby("pid")[["util_pct", "memory_used_mib"]].median()
    assert medians.loc[[first.pid, second.pid]].values.tolist() == [[30, 9000], [50, 2000]]
    assert (rows.pid == first.pid).sum() >= 12
