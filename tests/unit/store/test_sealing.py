"""Sealing loses nothing and doubles nothing, whoever else is at it and wherever it is killed."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pymon
from pymon import store
from pymon.store import parquet, sealing
from tests.unit.store.made_recordings import T0, tick, ticks

SEALED = [f"{table}/c1.0.{T0}.parquet" for table in ("gpu", "host")]

KILLED_AT_STEP = """
import os, sys, pymon.store
steps = iter(range(int(sys.argv[2])))
def count(event, arguments):
    if event in ("os.rename", "os.remove") and next(steps, None) is None:
        os.kill(os.getpid(), 9)
import pymon.store.journal, pymon.store.parquet, pymon.store.sealing
sys.addaudithook(count)
pymon.store.seal_folder(sys.argv[1])
"""


def data_files(job):
    return [name for name in job.files() if not name.endswith(".json")]


def test_pandas_duckdb_and_polars_read_a_sealed_job(made):
    job = made().sampled(ticks(3, 40)).sampled(ticks(3, 80), node="c2")
    job.sampled(ticks(3, gpus=0), node="a-node-without-gpus")
    store.seal_folder(job)
    frame = pd.read_parquet(f"{job.path}/gpu")
    assert frame.groupby("node").util_pct.mean().to_dict() == {"c1": 40, "c2": 80}
    assert str(frame.time.dtype) == "datetime64[ms, UTC]"
    query = f"select count(*), avg(util_pct) from '{job.path}/gpu/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(12, 60)]
    assert pl.read_parquet(f"{job.path}/gpu")["util_pct"].mean() == 60


def test_a_job_without_gpus_has_an_empty_gpu_table(made):
    job = made().sampled(ticks(3, gpus=0))
    store.seal_folder(job)
    assert pd.read_parquet(job.path / "gpu").util_pct.tolist() == []
    assert pl.read_parquet(job.path / "gpu")["util_pct"].to_list() == []
    assert duckdb.sql(f"select util_pct from '{job.path}/gpu/*.parquet'").fetchall() == []


def test_the_first_reader_seals_an_ended_job_and_no_other(made):
    job = made().sampled().sampled(node="c2").ended("c2")
    assert not pymon.load(job).ended
    assert len(data_files(job)) == 2
    assert pymon.load(job.ended("c1")).ended
    assert len(data_files(job)) == 4


@pytest.mark.parametrize("step", [0, 2, 4, 5])
def test_a_kill_at_any_step_loses_and_doubles_nothing(made, step):
    job = made().sampled()
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP, job.path, str(step)])
    assert killed.returncode == -signal.SIGKILL
    assert {name for name in data_files(job) if not name.startswith("journal/")} <= set(SEALED)
    assert len(pymon.load(job).gpu) == 6
    store.sealed_paths(job.ended())
    assert data_files(job) == SEALED
    assert len(pd.read_parquet(job.path / "gpu")) == 6


def test_many_readers_seal_and_read_at_once(made):
    for number in range(8):
        job = made(number).sampled(ticks(200))
        live = pymon.load(job)
        job.ended()

        def read(turn, job=job, live=live):
            if turn % 2:
                return {len(rows) for _ in range(10) for _, rows in live.scan("gpu")}
            (sealed,) = store.sealed_paths(job)
            return {len(pq.read_table(sealed.path / "gpu"))}

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(read, range(6))) == [{400}] * 6
        assert data_files(job) == SEALED
        assert live.quality.damaged_files == ()


def test_a_journal_that_grows_meanwhile_is_kept(made, monkeypatch):
    job = made().sampled().ended()
    finish = parquet.TableWriter.finish

    def finish_late(*arguments):
        with job.journal.open("a") as file:
            file.write(tick(20))
        finish(*arguments)

    monkeypatch.setattr(parquet.TableWriter, "finish", finish_late)
    with pytest.raises(pymon.PymonError, match="still being written"):
        store.sealed_paths(job)
    assert data_files(job) == [f"journal/{job.journal.name}"]


def test_a_requeue_after_the_job_was_looked_at_keeps_its_live_journal(made):
    job = made().sampled().ended()
    (recording,) = store.find(job)
    job.sampled(attempt=1, start=T0 + 60_000)
    sealing.seal_recording(recording)
    assert data_files(job) == sorted([*SEALED, f"journal/{job.journal.name}"])


def test_on_a_full_disk_the_journal_is_read_and_path_says_why(made):
    job = made().sampled().ended()
    script = "import pymon.store; print(len(pymon.load(100).gpu)); pymon.store.sealed_paths(100)"
    result = subprocess.run(
        [sys.executable, "-B", "-c", script],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert result.stdout == "6\n"
    assert "File too large. Nothing is lost" in result.stderr.splitlines()[-1]
    assert data_files(job) == [f"journal/{job.journal.name}"]
    store.sealed_paths(100)
    assert data_files(job) == SEALED


def test_another_users_recording_is_read_and_never_written(made, slurm, monkeypatch):
    job = made().sampled().ended()
    slurm.accounts(100, "COMPLETED")
    before, someone_else = job.files(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert len(pymon.load(job).gpu) == 6
    with pytest.raises(pymon.PymonError, match="only its owner"):
        store.sealed_paths(job)
    assert job.files() == before


@pytest.mark.parametrize(("folders", "files"), [(0o700, 0o600), (0o750, 0o640)])
def test_sealed_files_are_as_open_as_their_folder(made, folders, files):
    job = made().sampled()
    for folder in (job.path, job.journal.parent):
        folder.chmod(folders)
    store.seal_folder(job)
    assert (job.path / "gpu").stat().st_mode & 0o777 == folders
    assert {(job.path / name).stat().st_mode & 0o777 for name in SEALED} == {files}


@pytest.mark.parametrize("left", [b"", b"PAR1 cut short", b"\0" * 4096, None])
def test_a_damaged_file_is_named_and_the_good_ones_are_read(made, left):
    job = made().sampled().sampled(node="c2")
    store.seal_folder(job)
    path = job.path / SEALED[0]
    path.unlink() if left is None else path.write_bytes(left)
    run = pymon.load(job)
    assert run.quality.damaged_files == (SEALED[0],)
    assert run.gpu["node"].to_pylist() == ["c2"] * 6
    assert len(run.host) == 6


def test_a_flipped_bit_costs_its_row_group_and_gives_no_wrong_number(made, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_ROWS", 1)
    job = made().sampled(tick(5, 10) + tick(10, 20) + tick(11, 30, partial=1))
    store.seal_folder(job)
    path = job.path / SEALED[0]
    column = pq.read_metadata(path).row_group(0).column(6)
    assert column.path_in_schema == "util_pct"
    content = bytearray(path.read_bytes())
    content[column.data_page_offset - 2] ^= 1
    path.write_bytes(content)
    run = pymon.load(job)
    assert run.gpu["util_pct"].to_pylist() == [30, 30]
    assert run.quality.damaged_files == (SEALED[0],)


def test_parquet_with_other_columns_is_read_and_a_newer_format_is_refused(made):
    job = made().sampled()
    store.seal_folder(job)
    path = job.path / SEALED[0]
    rows = pq.read_table(path).drop_columns("power_w").append_column("fan_pct", pa.array([1] * 6))
    pq.write_table(rows, path)
    run = pymon.load(job)
    assert (run.gpu["power_w"].null_count, run.gpu["util_pct"].null_count) == (6, 0)
    assert "gpu.fan_pct" in run.quality.notes[-1]
    pq.write_table(rows.replace_schema_metadata({"pymon.format_version": "2"}), path)
    with pytest.raises(pymon.PymonError, match="format version 2"):
        list(pymon.load(job).scan("gpu"))
