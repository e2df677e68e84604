"""A spool that fails stops no tick, and what was sampled meanwhile arrives later."""

import os
import resource
import shutil
import time

import pytest

from pymon.recording import spool


def longest_gap_s(rows):
    return (rows.time.diff().dt.total_seconds() - rows.duration_s).max()


@pytest.fixture
def unlucky(sampler, mishaps):
    return sampler.start(env={"LD_PRELOAD": mishaps, "MISHAPS": str(sampler.home)}).ticks()


def test_a_spool_that_is_full_is_named_once_and_the_jobs_end_still_fits(sampler):
    sampler.start().ticks()
    waiting = sampler.directory / "journal/undelivered"
    with waiting.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, spool.most_bytes(sampler.directory))
    [line] = sampler.until(lambda: sampler.said("trouble"))
    assert str(sampler.directory) in line and "MiB already wait there" in line
    before = sampler.count()
    time.sleep(1)
    assert sampler.count() == before
    rows = sampler.stop().table("host")
    waiting.unlink()
    assert len(rows) > before and longest_gap_s(rows) < 0.01


def test_a_directory_that_is_removed_in_mid_run_is_made_again(sampler):
    sampler.start().ticks()
    shutil.rmtree(sampler.directory)
    time.sleep(1)
    assert len(sampler.stop().table("host")) >= 4
    assert len(sampler.node["gpus"]) == 4


def test_a_quota_that_cuts_a_line_in_two_loses_nothing(sampler):
    sampler.start().ticks()
    [journal] = sampler.directory.glob("journal/*.log")
    limit = (journal.stat().st_size + 1001, resource.RLIM_INFINITY)
    resource.prlimit(sampler.process.pid, resource.RLIMIT_FSIZE, limit)
    sampler.until(lambda: sampler.said("trouble"))
    time.sleep(1)
    resource.prlimit(sampler.process.pid, resource.RLIMIT_FSIZE, limit[1:] * 2)
    sampler.until(lambda: sampler.said("recovered"))
    rows = sampler.ticks().stop().table("gpu").query("gpu_index == 0")
    assert longest_gap_s(rows) < 0.01
    assert rows.time.is_unique
    assert list(sampler.table("events").code) == [0]


def test_a_stalled_file_system_stops_no_tick(unlucky):
    (unlucky.home / "stalled").touch()
    time.sleep(0.5)
    before = unlucky.count()
    time.sleep(2)
    assert unlucky.count() == before
    (unlucky.home / "stalled").unlink()
    rows = unlucky.ticks().stop().table("host")
    assert longest_gap_s(rows) < 0.01
    assert rows.duration_s.max() < 1.5


def test_a_stalled_file_system_does_not_hold_up_the_jobs_end(unlucky):
    (unlucky.home / "stalled").touch()
    time.sleep(0.5)
    [line] = unlucky.stop().said()
    assert "the file system does not answer" in line


def test_times_run_on_when_the_clock_steps_back(unlucky):
    (unlucky.home / "clock-back").touch()
    rows = unlucky.ticks(5).stop().table("host")
    assert rows.time.is_monotonic_increasing
    assert rows.time.max().timestamp() == pytest.approx(time.time(), abs=30)
    assert unlucky.events().count("clock_stepped") == 1


def test_the_sampler_writes_nowhere_but_in_the_spool(sampler):
    sampler.start().ticks().stop()
    assert sorted(path.name for path in sampler.home.iterdir()) == ["said", "site.toml", "spool"]
