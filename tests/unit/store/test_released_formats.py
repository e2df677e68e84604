"""What each format version wrote, on simulated GPUs, opens whole. Never regenerate tests/data."""

import shutil
from pathlib import Path

import pytest

import pymon
from pymon import store
from pymon.analysis.summarize import summarize

DATA = Path(__file__).parents[2] / "data"


@pytest.mark.parametrize(
    ("name", "rows", "util_sum", "state"),
    [
        ("v1/sealed", [24, 12, 24, 2], 1860.0, "FAILED"),
        ("v1/journal", [12, 6, 16, 2], 901.5, None),
        ("v1/imported", [10, 0, 0, 0], 807.0, None),
    ],
)
def test_a_recording_opens_whole_before_and_after_sealing(tmp_path, name, rows, util_sum, state):
    folder = shutil.copytree(DATA / name, tmp_path / "job")
    for _ in range(2):
        run = pymon.load(folder)
        assert [len(it) for it in (run.gpu, run.host, run.processes, run.events)] == rows
        assert run.gpu.to_pandas().util_pct.sum() == pytest.approx(util_sum)
        assert (run.quality.skipped_lines, run.quality.damaged_files) == (0, ())
        assert (run.job and run.job.state) == state
        assert {gpu.name[:11] for gpu in summarize(run).gpus} <= {"NVIDIA H100", "NVIDIA A100"}
        store.seal_folder(folder)


@pytest.mark.parametrize(
    ("name", "gpu_rows", "stacks"),
    [("v1/stacks-sealed", 10, 10), ("v1/stacks-journal", 9, 10), ("v1/spool/testbed/2", 9, 8)],
)
def test_stacks_and_logged_rows_open_whole(tmp_path, name, gpu_rows, stacks):
    folder = shutil.copytree(DATA / name, tmp_path / "job")
    for _ in range(2):
        run = pymon.load(folder)
        tables = (run.gpu, run.stacks, run.threads, run.metrics, run.marks, run.params)
        assert [len(it) for it in tables] == [gpu_rows, stacks, stacks, 3, 1, 1]
        assert set(run.stacks["frame_id"].to_pylist()) <= set(run.frames["frame_id"].to_pylist())
        assert "save" in run.stacks["function"].to_pylist()
        assert (run.quality.skipped_lines, run.quality.damaged_files) == (0, ())
        store.seal_folder(folder)
