"""Readings that a real driver is known to get wrong never become a wrong number."""

import json
import subprocess
import sys

import pytest

import pymon
from pymon.doctor import gpus as doctor
from pymon.sampler.gpu.reader import EnergyCheck


@pytest.fixture
def steady(sampler):
    """One GPU at 50% and 380 W, without noise."""

    def start(*options):
        sampler.gpus.create("--no-noise", "--count", 1, *options)
        sampler.gpus.load("--util", 50, "--power", 380)
        return sampler

    return start


def command(sampler, *arguments):
    env = sampler.gpus.env | {"HOME": str(sampler.home)}
    line = [sys.executable, "-m", "pymon", *map(str, arguments)]
    return subprocess.run(line, env=env, capture_output=True, text=True).stdout


def test_a_still_energy_counter_is_null_and_the_summary_has_the_power(steady):
    sampler = steady()
    sampler.gpus.fault("energy-still")
    sampler.start(job_gpus=0).until(lambda: sampler.count("events"))
    assert sampler.ticks(2).stop().table("gpu").energy_j.isna().all()
    assert sampler.events() == ["energy_unreliable"]
    [gpu] = json.loads(command(sampler, "summary", "--json", sampler.directory))["gpus"]
    assert gpu["power_mean_w"] == pytest.approx(380, rel=0.15)  # Its first second ramps up.


def test_a_gh200s_counter_includes_the_cpu_and_is_never_used(steady):
    sampler = steady("--model", "gh200").start(job_gpus=0).ticks(4).stop()
    rows = sampler.table("gpu")
    assert rows.energy_j.isna().all()
    assert rows.power_w.notna().all()
    [event] = sampler.table("events").itertuples()
    assert (event.kind, "includes the CPU" in event.message) == ("energy_unreliable", True)


def test_any_counter_that_the_power_readings_contradict_is_dropped(steady):
    sampler = steady()
    sampler.gpus.fault("energy-extra", 150)
    sampler.start(job_gpus=0).until(lambda: sampler.count("events"))
    assert sampler.ticks(4).stop().table("gpu").energy_j.tail(3).isna().all()
    assert sampler.events() == ["energy_unreliable"]


def checked(gains_j, **readings):
    reports, energies = [], []
    check = EnergyCheck("NVIDIA H100", reports.append)
    for gain_j in gains_j:
        row = {"duration_s": 5.0, "util_readings": 30, **readings}
        check.apply(row, gain_j * 1000, whole=True)
        energies.append(row.get("energy_j"))
    return energies, len(reports)


def test_a_counter_is_believed_when_bursts_fall_between_the_power_readings():
    readings = {"power_w": 112, "util_pct": 20, "util_instant_pct": 0}
    assert checked([1110] * 9, **readings) == ([1110] * 9, 0)


def test_a_counter_that_catches_up_is_not_counted_twice():
    readings = {"power_w": 380, "util_pct": 50, "util_instant_pct": 50}
    assert checked([1900, 0, 0, 5700, 1900], **readings) == ([1900, None, None, None, 1900], 1)


@pytest.mark.parametrize("faults", [["ring-holes"], ["ring-holes", "boot-stamps"]])
def test_a_ring_without_its_idle_samples_still_gives_the_mean(sampler, faults):
    for fault in faults:
        sampler.gpus.fault(fault)
    sampler.gpus.load("--util", 100, "--on", 0.4, "--every", 2, gpus=0)
    sampler.start(interval_ms=2000, job_gpus=0)
    sampler.until(lambda: sampler.count() and (sampler.table("gpu").duration_s > 1.9).any())
    row = sampler.table("gpu").query("duration_s > 1.9").iloc[0]
    assert row.util_pct == pytest.approx(20, abs=9)
    assert 0 < row.util_readings < 8


def test_a_sparse_ring_reads_a_steady_load_as_it_is(steady):
    sampler = steady()
    sampler.gpus.fault("sparse-ring", 4)
    rows = sampler.start(job_gpus=0, interval_ms=700).ticks(5).stop().table("gpu").iloc[1:]
    assert set(rows.util_pct) == {50}
    assert 0 < rows.util_readings.sum() < 3 * rows.duration_s.sum()


@pytest.mark.parametrize("model", ["h100", "b200"])
@pytest.mark.parametrize("stamps", ["from 1970", "from boot"])
def test_a_process_has_its_utilisation_whichever_call_gives_it(steady, model, stamps):
    sampler = steady("--model", model)
    if stamps == "from boot":
        sampler.gpus.fault("boot-stamps")
    second = sampler.gpus.load("--util", 20)
    rows = sampler.start(job_gpus=0).ticks(4).stop().table("processes")
    assert set(zip(rows.pid == second.pid, rows.util_pct, strict=True)) == {(False, 50), (True, 20)}


@pytest.mark.parametrize(("fault", "bit"), [("board-limit", 0x200), ("reliability", 0x400)])
def test_the_newer_clock_reasons_are_kept(steady, fault, bit):
    sampler = steady()
    sampler.gpus.fault(fault)
    assert set(sampler.start(job_gpus=0).ticks(2).stop().table("gpu").throttle_reasons) == {bit}


def test_a_harmless_xid_is_recorded_without_a_verdict(sampler):
    sampler.start(job_gpus=0).ticks(1).gpus.fault("xid", 63)
    [event] = sampler.ticks(2).stop().table("events").itertuples()
    assert (event.kind, event.code, event.message) == ("xid", 63, "Xid 63")


@pytest.mark.parametrize(
    "launch", [{"job_gpus": 0}, {"launch": "run", "job_gpus": None, "cuda_devices": 0}]
)
def test_a_gpu_with_mig_on_and_no_slices_is_recorded_and_explained(sampler, launch):
    sampler.gpus.create("--mig=0", "--count", 1)
    rows = sampler.start(**launch).ticks(2).stop().table("gpu")
    assert set(rows.gpu_uuid) == set(sampler.gpus.uuids)
    assert rows.power_w.notna().all()
    assert rows.util_pct.isna().all()
    assert sampler.events() == ["mig_without_slices"]
    summary = " ".join(command(sampler, "summary", sampler.directory).split())
    assert "nvidia-smi -mig 0" in summary
    assert "no GPUs" not in summary


def test_a_slice_that_is_gone_is_explained_too(sampler):
    sampler.gpus.create("--mig", "--count", 1)
    ours = sampler.gpus.mig_uuids[0]
    sampler.gpus.create("--mig=0", "--count", 1)
    assert sampler.start(cuda_devices=ours).ticks(1).stop().events() == ["mig_without_slices"]


def test_doctor_says_what_to_do_about_mig_without_slices(sampler):
    sampler.gpus.create("--mig=0", "--count", 1)
    run = pymon.load(sampler.start(job_gpus=0).ticks(1).stop().directory)
    [check] = [check for check in doctor._describe(run) if "MIG is on" in check.detail]
    assert (check.status, "nvidia-smi -mig 0" in check.fix) == ("warning", True)
