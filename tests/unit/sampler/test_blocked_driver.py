"""A driver call that blocks is waited out. Only a GPU that alone stays silent is blamed."""

import os
import time

import pytest

import pymon
from pymon.analysis.summarize import summarize

# Runs the real sampler with less patience, so that these tests are quick.
IMPATIENT = """
import runpy
from pymon.sampler.gpu import calls
calls.BLOCKED_AFTER_S = calls._BLOCKED_AT_START_AFTER_S = calls._SINGLED_OUT_AFTER_S = 0.7
from pymon.sampler.gpu import driver
driver._RING_S, driver._START_WAIT_S = 1.0, 0.5
runpy.run_module("pymon.sampler", run_name="__main__")
"""


def start(sampler, **variables):
    return sampler.start("-c", IMPATIENT, **variables)


def logged(sampler, kind):
    """Count the events of a kind, without loading the recording."""
    journals = sampler.directory.glob("journal/*.log")
    return sum(path.read_text().count(f"\t{kind}\t") for path in journals)


def block(sampler, *fault, gpus):
    """Block until that many GPUs have been reported, and some ticks more."""
    goal = logged(sampler, "driver_blocked") + gpus
    sampler.gpus.fault("hang", *fault)
    sampler.until(lambda: logged(sampler, "driver_blocked") >= goal)
    sampler.ticks(6)


def release(sampler):
    sampler.gpus.clear()
    sampler.until(lambda: logged(sampler, "readings_resumed") >= logged(sampler, "driver_blocked"))
    sampler.ticks(4)


def last_read(sampler):
    rows = sampler.table("gpu")
    return list(rows[rows.time == sampler.table("host").time.max()].gpu_index)


def judge(sampler):
    summary = summarize(pymon.load(sampler.directory))
    return {finding.code for finding in summary.findings}, " ".join(summary.quality.notes)


@pytest.mark.parametrize("call", [(), ("GetProcessUtilization",), ("GpmMetricsGet",)], ids=str)
def test_a_block_of_every_gpu_is_unobserved_time_and_no_fault(sampler, call):
    sampler.gpus.create("--no-noise", "--count", 2)
    sampler.gpus.load("--util", 80, "--power", 400, gpus=1)
    sampler.gpus.load("--util", 0, gpus=1)  # With two processes, each tick asks for their shares.
    start(sampler, job_gpus="0,1").ticks(5)
    block(sampler, *call, gpus=2)
    blocked_at = sampler.table("host").time.max()
    release(sampler)
    assert last_read(sampler.stop()) == [0, 1]
    rows = sampler.table("gpu")
    later = rows[rows.time > blocked_at]
    assert ((later.time - blocked_at).dt.total_seconds() >= later.duration_s).all()
    host = sampler.table("host")
    assert host.duration_s.sum() == pytest.approx(
        (host.time.max() - host.time.min()).total_seconds() + host.duration_s[0], abs=0.1
    )
    codes, notes = judge(sampler)
    assert "gpu_skipped" not in sampler.events()
    assert "hardware_error" not in codes
    assert "The NVIDIA driver did not answer on c1 (GPUs 0-1) for " in notes


def test_blocks_leave_no_threads_behind(sampler):
    def threads():
        return len(os.listdir(f"/proc/{sampler.process.pid}/task"))

    start(sampler).ticks(5)
    usual = threads()
    for _ in range(2):
        block(sampler, gpus=4)
        assert threads() <= usual + 5  # One for each GPU, and one for the Xids
        release(sampler)
    sampler.until(lambda: threads() <= usual)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_gpu_that_alone_is_silent_is_blamed_until_it_answers(sampler, from_the_start):
    if not from_the_start:
        start(sampler).ticks()
    sampler.gpus.fault("hang", "--gpu", 1)
    if from_the_start:
        start(sampler)
    sampler.until(lambda: logged(sampler, "gpu_skipped"))
    sampler.ticks()
    rows = sampler.table("gpu")
    assert list(rows.gpu_index[-3:]) == [0, 2, 3]
    assert "hardware_error" in judge(sampler)[0]
    release(sampler)
    assert last_read(sampler.stop()) == [0, 1, 2, 3]
    assert [gpu["uuid"] for gpu in sampler.node["gpus"]] == sampler.gpus.uuids
    assert "hardware_error" not in judge(sampler)[0]


def test_a_jobs_only_gpu_is_not_blamed(sampler):
    start(sampler, job_gpus=2).ticks()
    block(sampler, "--gpu", 2, gpus=1)
    codes, notes = judge(sampler.ticks(5).stop())
    assert "hardware_error" not in codes
    assert "stopped answering on c1 (GPU 2); no readings followed" in notes


def test_a_block_at_start_up_is_waited_out(sampler):
    sampler.gpus.fault("hang")
    start(sampler).until(lambda: logged(sampler, "driver_blocked"))
    assert sampler.ticks().count("gpu") == 0
    release(sampler)
    sampler.until(lambda: sampler.count("gpu") >= 12)
    assert last_read(sampler.stop()) == [0, 1, 2, 3]
    assert "The NVIDIA driver did not answer on c1 for " in judge(sampler)[1]


def test_a_job_that_ends_as_a_block_begins_keeps_its_last_host_row(sampler):
    sampler.start(interval_ms=60_000).until(lambda: sampler.count("gpu"))
    sampler.gpus.fault("hang")
    blocked_at = time.time()
    ended = sampler.stop().table("host").time.max().timestamp()
    assert ended >= blocked_at - 0.02
    assert "driver_blocked" not in sampler.events()  # It did not wait the usual two seconds.


def test_a_short_block_does_not_inflate_the_mean_power(sampler):
    sampler.gpus.create("--no-noise", "--count", 1)
    sampler.gpus.load("--util", 80, "--power", 400)
    sampler.start(job_gpus=0, interval_ms=500).ticks()
    sampler.gpus.fault("hang", "--seconds", 1.4)
    rows = sampler.ticks(4).stop().table("gpu")
    watts = (rows.energy_j / rows.duration_s)[rows.duration_s > 0.4].dropna()
    assert len(watts) >= 4
    assert watts.between(300, 500).all()
