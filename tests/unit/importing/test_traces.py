"""Profiler traces in a recording and in its report."""

import gzip
import json

import pandas
import pytest

import pymon
from tests.unit.importing.made_files import ended, trace
from tests.unit.views.drawing import plot


def test_a_trace_is_added_once_with_its_top_operations(made, add, tmp_path):
    job, traces = ended(made()), tmp_path / "traces"
    path = trace(traces, 4)
    trace(traces, 900)
    (traces / "cut.pt.trace.json").write_text(path.read_text()[:-30])
    said = add(traces, "--into", 100)
    assert f"{path}: added the trace." in said
    assert "cut.pt.trace.json: left out.\n  It is cut short." in said
    assert "Left out 1 file from outside the job's time" in said
    (copy := tmp_path / "copy.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert "nothing new" in add(copy, "--into", 100)
    rows = pandas.read_parquet(job.path / "traces").query("kind == 'kernel'")
    assert rows[["name", "count", "total_s"]].values.tolist() == [["gemm", 2, 1], ["add", 1, 0.25]]
    assert set(rows.time) == {pandas.Timestamp("2026-01-01 00:00:06Z")}
    assert (set(rows.duration_s), set(rows.kernel_busy_s)) == ({2}, {1.25})


def test_the_report_has_it_at_its_time(made, add, tmp_path):
    job = ended(made())
    add(trace(tmp_path, 4, top="<b>gemm"), "--into", 100)
    page = plot([pymon.load(job)]).decode()
    figure = json.loads(page.split('id="figure" type="application/json">')[1].split("</")[0])
    [shade] = [shade for shade in figure["shades"] if shade["kind"] == "trace"]
    assert (shade["start"], shade["end"]) == pytest.approx((4, 6))
    assert "(c1, rank 3) at 4s, for 2s. Kernels ran for 62% of it." in page
    assert "&lt;b&gt;gemm</span></td><td>2</td><td>1s</td>" in page
