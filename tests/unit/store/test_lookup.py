"""Every way to name a job, and what a user is told when it has no recording."""

import os
import shutil
from pathlib import Path

import pytest

import pymon
from pymon import store
from pymon.errors import UsageError
from tests.unit.store.made_recordings import T0, Made, now_ms, write_json

DAY = 86_400_000


def ids(job, **options):
    return [recording.job.id for recording in store.find(job, **options)]


def refusal(job, **options):
    with pytest.raises(pymon.JobNotFoundError) as caught:
        store.find(job, **options)
    return str(caught.value)


@pytest.fixture
def array(made):
    """As in Slurm, the last task to start has the array's own id."""
    for raw_id, task in ((101, 2), (102, 10), (100, 11)):
        made(raw_id, id=f"100_{task}").sampled()
    made(1001, id="1000_2").sampled()


def test_a_job_is_found_by_id_or_folder(made, monkeypatch):
    job = made().sampled()
    monkeypatch.chdir(job.path)
    for name in (100, "100", " 0100\n", job.path, f"{job.path}/", ".", "../100"):
        assert pymon.load(name).path == job.path


def test_an_arrays_id_means_all_its_tasks_in_order(array):
    assert ids(100) == ["100_2", "100_10", "100_11"]
    assert ids("100_10") == ids(102) == ["100_10"]
    assert [len(run.gpu) for run in pymon.load_all(100)] == [6, 6, 6]
    with pytest.raises(UsageError, match=r"3 recordings.*'100_2'.*load_all"):
        pymon.load(100)


def test_an_earlier_array_of_the_same_id_is_left_out(array, made):
    made(107, id="100_7", start=T0 - 90 * DAY).sampled()
    made(108, id="100_2", start=T0 - 90 * DAY).sampled()
    made(99, id="100_10", start=T0 - 90 * DAY).sampled()
    assert ids(100) == ["100_2", "100_10", "100_11"]


def test_a_heterogeneous_job_is_found_whole_or_by_part(made):
    made(100, id="100+0").sampled()
    made(101, id="100+1").sampled()
    assert (ids(100), ids("100+1")) == (["100+0", "100+1"], ["100+1"])


def test_slurm_finds_a_task_whose_sampler_could_not_ask_it(made, slurm):
    (made(105).sampled().path / "job.0.json").unlink()
    slurm.queues(105, "RUNNING", id="100_3")
    job = pymon.load("100_3").job
    assert (job.id, job.array_task_id, job.name, job.nodes) == ("100_3", 3, "train", ("c1",))


def test_no_job_means_this_run_else_this_job_else_the_latest(array, made, monkeypatch):
    latest = made(7, start=T0 + DAY).sampled()
    made(8, start=T0 + 2 * DAY)
    os.utime(latest.path, (0, 0))
    assert ids(None) == ["7"]
    monkeypatch.setenv("SLURM_JOB_ID", "100")
    assert ids(None) == ["100_11"]
    monkeypatch.setenv("PYMON_JOB_DIR", str(latest.path))
    assert ids(None) == ["7"]


def test_inside_an_unmonitored_job_no_other_job_is_shown_instead(made, slurm, monkeypatch):
    made().sampled()
    slurm.queues(200, "RUNNING")
    monkeypatch.setenv("SLURM_JOB_ID", "200")
    assert "pymon attach 200" in refusal(None)


def test_a_job_stored_elsewhere_is_found_by_its_id(made, tmp_path):
    earlier = made(start=T0 - DAY).sampled()
    job = Made(tmp_path / "odd \udcff\n place").sampled().ended()
    earlier.path.with_suffix(".path").write_bytes(os.fsencode(job.path))
    assert len(pymon.load(100).gpu) == 6
    assert pymon.load(100).path == pymon.load(100, root=job.path.parents[1]).path == job.path
    shutil.rmtree(earlier.path)
    shutil.rmtree(job.path)
    assert f"recorded in {job.path}, which is gone" in refusal(100)


def test_two_clusters_with_the_same_id(made, tmp_path):
    made().sampled()
    made(cluster="beta").sampled()
    with pytest.raises(UsageError, match=r"alpha, beta.*--cluster"):
        pymon.load(100)
    (tmp_path / "slurm.conf").write_text("ClusterName=beta\n")
    assert pymon.load(100).job.cluster == "beta"
    assert pymon.load(100, cluster="alpha").job.cluster == "alpha"
    assert "it has alpha, beta" in refusal(100, cluster="gamma")


def test_another_clusters_job_does_not_stand_in_for_this_clusters(made, slurm):
    made(cluster="beta").sampled()
    assert pymon.load(100).job.cluster == "beta"
    slurm.queues(100, "PENDING")
    assert "is pending" in refusal(100)
    assert "--cluster beta" in refusal(100)


def test_a_jobs_id_finds_its_runs_unless_it_has_a_recording(made):
    names = [f"100-run-20260101-000000-r{rank}" for rank in (2, 10)]
    for name in (*names, "1000-run-20260101-000000"):
        made(name).sampled()
    assert (ids(100), ids(names[0])) == (names, names[:1])
    made().sampled()
    assert ids(100) == ["100"]


def test_the_list_is_newest_first_from_one_request_of_each_kind(made, slurm, root):
    for number in range(1, 5):
        made(number, start=T0 - number * DAY).sampled()
        slurm.accounts(number, "FAILED", start=T0 - number * DAY)
    write_json(made(5).sampled().path / "job.0.json", format_version=2)
    (root / "alpha/notes.txt").touch()
    (root / "alpha/.run-1.reserved").mkdir()
    newer, *others = store.list_jobs(limit=4)
    assert "format version 2" in newer.notes[0]
    assert [(it.job.id, it.job.state) for it in others] == [(str(n), "FAILED") for n in (1, 2, 3)]
    assert slurm.calls() == ["squeue", "sacct"]
    with pytest.raises(pymon.PymonError, match="format version 2"):
        pymon.load(5)


@pytest.mark.parametrize(
    ("state", "job", "expected"),
    [
        ("PENDING", {"reason": "Priority"}, "is pending (Priority)"),
        ("RUNNING", {"start": "now"}, "only just started"),
        ("RUNNING", {}, "from now on: pymon attach 100"),
        ("COMPLETED", {}, "the line `pymon attach`"),
        ("CANCELLED", {"start": None}, "before it started"),
        ("RUNNING", {"user": "someone"}, "belongs to someone"),
    ],
)
def test_a_job_without_a_recording_is_explained(slurm, state, job, expected):
    slurm.queues(100, state, **(job | {"start": now_ms()} if job.get("start") else job))
    assert expected in refusal(100)


@pytest.mark.parametrize("state", ["RUNNING", "COMPLETED"])
@pytest.mark.parametrize("flag", ["--gpu-monitor", "--gpus"])
def test_the_plugins_flag_is_named_only_where_sbatch_has_it(slurm, state, flag):
    (slurm.folder / "sbatch").write_text(f"#!/bin/sh\necho {flag}")
    (slurm.folder / "sbatch").chmod(0o755)
    slurm.queues(100, state)
    assert ("--gpu-monitor" in refusal(100)) == (flag == "--gpu-monitor")


def test_a_waiting_task_is_pending_and_one_outside_the_array_is_unknown(slurm):
    slurm.queues(100, "PENDING", id="100_[4-8:2,12%3]")
    assert ["is pending" in refusal(f"100_{task}") for task in (3, 4, 5, 8, 12)] == [0, 1, 0, 1, 1]


def test_an_unknown_job_is_told_apart_from_a_silent_slurm(slurm):
    slurm.fails("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    assert "Slurm knows no such job" in refusal(100)
    slurm.is_down()
    assert "Unable to contact" in refusal(100)
    assert "no recordings" in refusal(None)


def test_a_folder_without_samples_is_explained(made):
    job = made()
    assert "only just started" in refusal(100)
    job.ended()
    assert "before its first sample" in refusal(100)


def test_a_colleagues_job_is_found_where_the_site_shares_it(slurm, tmp_path):
    (tmp_path / "site.toml").write_text(f'dir = "{tmp_path}/%u"')
    job = Made(tmp_path / "someone", user="someone").sampled()
    slurm.queues(100, "RUNNING", user="someone")
    assert pymon.load(100).path == job.path


@pytest.mark.parametrize("job", ["", "train", "100_", "100.batch", "-1", "١٢", "a/\0", True, 1.5])
def test_what_is_not_a_job_is_refused(job):
    with pytest.raises(UsageError, match="is not a job"):
        pymon.load(job)


def test_a_wrong_folder_is_explained(made, root):
    job = made().sampled()
    assert f"whole directory: {job.path}" in refusal(job.path / "journal")
    assert "--dir" in refusal(root)
    assert "no file or directory" in refusal(Path("/no/such"))


def test_damaged_small_files_cost_only_what_they_held(made):
    job = made(cpus="many", gpus=True, ram_mib=float("nan"), start_ms=1e300, nodes=[1])
    job.sampled(gpus=[{"uuid": "GPU-0", "index": "x"}, 3], interval_s=5).sampled(node="c2")
    (job.path / f"nodes/c2.0.{T0}.json").write_text('{"node": "c')
    run = pymon.load(100)
    assert (run.job.cpus, run.job.gpus, run.job.ram_mib) == (None, None, None)
    assert run.job.nodes == ("c1", "c2")
    assert [(gpu.uuid, gpu.index) for gpu in run.nodes[0].gpus] == [("GPU-0", None)]
    assert (len(run.gpu), run.quality.damaged_files) == (12, (f"nodes/c2.0.{T0}.json",))
