"""The real courier, with the test in the plugin's place and made-up rows in its spool."""

import fcntl
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pytest

import pymon
from pymon import store
from pymon.config import load_config
from pymon.courier import stranded
from pymon.recording import spool
from tests.unit.courier.plugin import Courier
from tests.unit.sampler.conftest import until
from tests.unit.store.made_recordings import T0, Made, tick, ticks, write_json

DATA = Path(__file__).parents[2] / "data"


class Node:
    def __init__(self, home):
        self.home, self.root = home, home / ".local/share/pymon"
        self.spools = home / f"spool/{os.getuid()}"
        self.couriers = []

    def spool(self, job_id=100, lines=None, node="c1", **job):
        made = Made(self.spools, job_id, **job).sampled(lines, node=node, spool="/var/spool/x/y")
        path = made.path.rename(made.path.with_name(f"{job_id}@{node}.0.{T0 // 1000}"))
        made.path, made.journal = path, path / "journal" / made.journal.name
        return made

    def start(self, job_id=100, node="c1", **variables):
        variables |= {"job_id": job_id, "cluster": "alpha", "node": node, "began": T0 // 1000}
        self.couriers.append(Courier(self.home, os.environ, **variables))
        return self.couriers[-1]

    def delivered(self, job_id=100, root=None):
        journals = (root or self.root).glob(f"alpha/{job_id}/journal/*.log")
        return sum(path.read_text().count("\nhost\t") for path in journals)

    def waiting(self):
        return sorted(path.name.partition("@")[0] for path in self.spools.glob("*/[0-9]*"))

    def stall(self):
        """Opening a FIFO waits, as a file on a server that is down does."""
        (settings := self.home / ".config/pymon/config.toml").parent.mkdir(parents=True)
        os.mkfifo(settings)
        return settings


@pytest.fixture
def node(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(f'spool_dir = "{tmp_path}/spool"')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYMON_CONFIG", str(tmp_path / "site.toml"))
    node = Node(tmp_path)
    yield node
    for courier in node.couriers:
        courier.kill()


def add(made, text):
    with made.journal.open("a") as journal:
        journal.write(text)


def test_rows_arrive_while_the_job_runs_and_are_parquet_when_it_is_released(node):
    made, courier = node.spool(), node.start()
    until(lambda: node.delivered() == 3)
    add(made, tick(20) + "gpu\t17")  # The sampler is in the middle of a line.
    until(lambda: node.delivered() == 4)
    assert pymon.load(100).gpu.num_rows == 8
    courier.end().await_release()
    directory = node.root / "alpha/100"
    assert len(pandas.read_parquet(directory / "gpu")) == 8
    assert sorted(os.listdir(directory)) == ["ended", "gpu", "host", "job.0.json", "nodes"]
    assert (courier.wait(), node.waiting(), courier.said("T")) == (0, [], [])


def test_each_node_seals_its_own_rows_and_gets_the_first_nodes_description(node, tmp_path):
    chosen = {"dir": tmp_path / "chosen", "job_nodes": "c[1-2]"}
    node.spool(nodes=["c1", "c2"], cpus=8)
    second = node.spool(node="c2")
    (second.path / "job.0.json").unlink()
    couriers = [node.start(**chosen), node.start(node="c2", **chosen)]
    until(lambda: (second.path / "job.0.json").exists())
    assert couriers[1].end().wait() == 0
    assert os.listdir(tmp_path / "chosen/alpha/100/journal") == [f"c1.0.{T0}.log"]
    assert couriers[0].end().wait() == 0
    run = pymon.load(100)
    assert (run.ended, run.job.cpus, len(run.gpu)) == (True, 8, 12)


def test_a_quota_that_cuts_a_line_costs_no_row_also_after_the_jobs_end(node):
    node.spool(lines=ticks(200))
    courier = node.start(file_size_limit=5001)
    [line] = until(lambda: courier.said("T"))
    assert "File too large" in line and f"waits on c1, in {node.spools}" in line
    courier.end().await_release()
    assert node.waiting() == ["100"]
    resource.prlimit(courier.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert courier.wait() == 0
    run = pymon.load(100)
    assert (run.ended, len(run.gpu), run.quality.skipped_lines) == (True, 400, 0)


def test_a_stall_traps_one_courier_and_one_more_waits_for_all_other_jobs(node):
    settings, jobs = node.stall(), range(100, 106)
    for job in jobs:
        node.spool(job)
    couriers = [node.start(job).end() for job in jobs]
    until(lambda: sum(each.process.poll() is None for each in couriers) <= 2)
    assert len(node.waiting()) == 6 and not any(each.said("T") for each in couriers)
    with open(os.open(settings, os.O_RDWR), "w"):
        settings.unlink()
    assert {each.wait() for each in couriers} == {0}
    assert [len(pandas.read_parquet(path / "gpu")) for path in pymon.paths()] == [6] * 6


def test_delivered_rows_free_the_spool_and_survive_a_courier_that_is_killed(node):
    made, courier = node.spool(lines=ticks(20_000)), node.start()
    until(lambda: spool.held_bytes(made.path) < made.journal.stat().st_size / 10)
    courier.kill()
    add(made, tick(100_005))
    assert node.start().end().wait() == 0
    run = pymon.load(100)
    assert (len(run.host), run.quality.skipped_lines) == (20_001, 0)


@pytest.mark.parametrize("count", [3, 20_000])
def test_a_journal_that_is_sealed_under_a_running_job_loses_and_doubles_nothing(node, count):
    made, courier = node.spool(lines=ticks(count)), node.start()
    until(lambda: node.delivered() == count)
    store.seal_folder(node.root / "alpha/100")
    add(made, tick(5 * count + 5))
    assert courier.end().wait() == 0
    rows = pandas.read_parquet(node.root / "alpha/100/host")
    assert len(rows) == count + 1 and rows.time.is_unique


def test_a_dead_nodes_rows_are_parquet_at_once_and_the_rest_follows_with_the_next_job(node):
    made, courier = node.spool(), node.start()
    until(lambda: node.delivered() == 3)
    courier.kill()
    add(made, tick(20))
    write_json(node.root / "alpha/100/outcome.0.json", state="NODE_FAIL", end_ms=time.time() * 1e3)
    assert [len(pandas.read_parquet(path / "host")) for path in pymon.paths()] == [3]
    [note] = pymon.load(100).quality.notes
    assert "last rows from c1 have not arrived" in note and "/var/spool/x" in note

    live = node.spool(99)
    for path in made.path.rglob("*"):
        os.utime(path, (1e9, 1e9))  # Before the node last started
    node.spool(101)
    assert node.start(101).end().wait() == 0
    assert len(pandas.read_parquet(node.root / "alpha/100/host")) == 4
    assert pymon.load(100).quality.notes == ()
    assert node.waiting() == ["99"] and live.journal.exists()


def test_a_directory_that_cannot_be_made_is_named_and_the_usual_one_is_used(node, tmp_path):
    (tmp_path / "a\nfile").touch()
    for name in ("c1", "c2"):
        node.spool(node=name)
        courier = node.start(node=name, dir=tmp_path / "a\nfile")
        if name == "c1":
            [line] = until(lambda courier=courier: courier.said("T"))
            assert "a\\x0afile" in line and "Not a directory" in line
        assert courier.end().wait() == 0
    assert len(pandas.read_parquet(node.root / "alpha/100/gpu")) == 12
    assert os.listdir(node.root / "alpha") == ["100"]


def test_a_job_too_short_to_sample_does_not_pass_for_an_earlier_one_of_its_id(node):
    Made(node.root, start=T0 - 60_000).sampled().ended()
    assert node.start().end().wait() == 0
    with pytest.raises(pymon.JobNotFoundError, match="before its first sample"):
        pymon.load(100)
    assert pymon.load(f"100.{T0 - 60_000}").job.elapsed_s == 20


def test_the_report_comes_after_the_release_and_only_once(node, tmp_path):
    (output := tmp_path / "slurm-100.out").write_text("the job's own line\n")
    node.spool()
    courier = node.start()
    until(lambda: node.delivered())
    with spool.turn(node.spools, "reporting"):
        courier.end(report_file=output).await_release()
        assert output.read_text() == "the job's own line\n"
    assert courier.wait() == 0
    stranded.deliver_once(load_config())
    assert output.read_text().count("\nVerdict ") == 1


def test_what_release_0_2_left_in_a_spool_is_delivered_whole(node):
    shutil.copytree(DATA / "v1/spool", node.spools, copy_function=shutil.copyfile)
    address = node.spools / "testbed/2/address.json"
    address.write_text(address.read_text().replace("/scratch/user1", f"{node.home}/scratch"))
    journal = max((node.spools / "testbed/2/journal").iterdir())
    (arriving := node.home / f"scratch/testbed/2/journal/{journal.name}.part").parent.mkdir(
        parents=True
    )
    arriving.write_bytes(journal.read_bytes()[:3000])
    subprocess.run([sys.executable, "-m", "pymon", "seal"], check=True, capture_output=True)
    run = pymon.load(2)
    assert [len(it) for it in (run.gpu, run.stacks, run.metrics)] == [9, 8, 3]
    assert (run.ended, run.quality.skipped_lines, node.waiting()) == (True, 0, [])


def test_a_job_that_release_0_2_was_spooling_during_an_upgrade_is_delivered(node):
    Made(node.spools).sampled()
    assert node.start().end().wait() == 0
    assert len(pandas.read_parquet(node.root / "alpha/100/gpu")) == 6


def test_what_waits_is_bounded_in_age_and_size(node, monkeypatch):
    (node.home / ".local").touch()
    monkeypatch.setattr(spool, "most_bytes", lambda root: 150_000)
    for job_id, age_days in ((95, 31), (96, 4), (97, 3), (98, 2)):
        made = node.spool(job_id, ticks(1 if job_id == 95 else 1000)).ended()
        for path in made.path.rglob("*"):
            os.utime(path, (time.time() - age_days * 86_400,) * 2)
    running = os.open(node.spool(99, ticks(5000)).path, os.O_RDONLY)
    fcntl.flock(running, fcntl.LOCK_EX)
    stranded.deliver_once(load_config())
    os.close(running)
    assert node.waiting() == ["97", "98", "99"]
