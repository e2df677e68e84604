"""A source that raises or is slow costs only its own figures, and that is reported once."""

from itertools import groupby

import pytest

import pymon
from pymon.analysis.summarize import summarize

# Runs the real sampler, with one method raising while a file exists and a condition holds.
WITH_A_BUG = """
import os, runpy
from pymon.sampler.{module} import {owner} as owner
works = owner.{method}
def buggy(self, *arguments, **options):
    if os.path.exists({switch!r}) and {condition}:
        raise ZeroDivisionError("a bug")
    return works(self, *arguments, **options)
owner.{method} = buggy
runpy.run_module("pymon.sampler", run_name="__main__")
"""


def start_with_a_bug(sampler, target, condition="True"):
    module, owner, method = target.rsplit(".", 2)
    switch = str(sampler.home / "bug")
    return sampler.start("-c", WITH_A_BUG.format(**locals()))


def wait_for_rows(sampler, table, count):
    goal = sampler.count(table) + count
    sampler.until(lambda: sampler.count(table) >= goal)


def the_one_event(sampler, name):
    events = sampler.table("events")
    # The source of stacks asks NVML whether the GPUs idle, so it may report NVML's failure too.
    [event] = events[~events.message.str.startswith("Reading stacks failed")].itertuples()
    assert event.kind == "metric_unavailable"
    assert f"Reading {name} failed" in event.message
    assert "ZeroDivisionError: a bug" in event.message
    return event


@pytest.mark.parametrize(
    ("target", "name", "broken", "healthy", "rows_per_tick"),
    [
        ("host.ProcessRam.update", "the host", "host", "gpu", 4),
        ("gpu.driver.Driver.for_each", "NVML", "gpu", "host", 1),
    ],
)
def test_the_other_source_goes_on_and_the_broken_one_comes_back(
    sampler, target, name, broken, healthy, rows_per_tick
):
    start_with_a_bug(sampler, target).ticks()
    (sampler.home / "bug").touch()
    wait_for_rows(sampler, healthy, 5 * rows_per_tick)
    (sampler.home / "bug").unlink()
    wait_for_rows(sampler, broken, 8)
    sampler.stop()
    present = sampler.table(healthy).time.isin(sampler.table(broken).time)
    assert "+-+" in "".join("+" if there else "-" for there, _ in groupby(present))
    the_one_event(sampler, name)


@pytest.mark.parametrize(
    ("target", "name", "broken", "healthy"),
    [
        ("host.HostSource.__init__", "the host", "host", "gpu"),
        ("gpu.NvmlSource.__init__", "NVML", "gpu", "host"),
        ("gpu.driver.Driver.open", "NVML", "gpu", "host"),
    ],
)
def test_a_source_that_cannot_start_leaves_a_recording_that_can_be_summarised(
    sampler, target, name, broken, healthy
):
    (sampler.home / "bug").touch()
    start_with_a_bug(sampler, target)
    sampler.until(lambda: sampler.count("events"))
    wait_for_rows(sampler, healthy, 8)
    assert sampler.stop().table(broken).empty
    event = the_one_event(sampler, name)
    [summarised] = summarize(pymon.load(sampler.directory)).quality.events
    assert summarised.message == event.message


def test_an_exception_on_one_gpu_spares_the_others(sampler):
    start_with_a_bug(sampler, "gpu.reader.GpuReader.read", "self._device.index == 1").ticks()
    (sampler.home / "bug").touch()
    rows = sampler.ticks().stop().table("gpu")
    assert list(rows[rows.time == rows.time.max()].gpu_index) == [0, 2, 3]
    assert the_one_event(sampler, "this GPU").gpu_uuid == sampler.gpus.uuids[1]


def test_a_source_that_is_slower_than_the_interval_is_named_to_the_admins_once(sampler):
    sampler.configure("gpm = false\npcie_without_gpm = true")  # Each GPU then takes 40 ms.
    sampler.start(interval_ms=100).ticks(8).stop()
    assert len(sampler.said("warning reading NVML takes")) == 1
