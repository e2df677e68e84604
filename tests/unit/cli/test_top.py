"""`pymon top` on recordings that have not ended. tests/cluster has it on real jobs."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest

from pymon.analysis.thresholds import Thresholds
from pymon.exporters import prometheus
from pymon.live.running import RunningJobs
from pymon.recording import journal
from pymon.recording.tail import JournalEnds
from pymon.views import top
from pymon.views.terminal import Terminal
from tests.unit.store.made_running import AT_WORK, IDLE, SPINNING, UNOBSERVED, Running, uuid

BUSY = [(1000, AT_WORK)]
RESTING = [(400, AT_WORK), (600, IDLE)]
WAITING = [(400, AT_WORK), (600, SPINNING)]


@pytest.fixture(autouse=True)
def without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


def snapshot(root):
    return RunningJobs([str(root)], False, None, Thresholds()).snapshot()


def only_job(root):
    [job] = snapshot(root).jobs
    return job


@pytest.mark.parametrize(
    ("gpus", "code", "idle_s", "wasted"),
    [
        ([BUSY, BUSY], None, 0, 0.1),
        ([RESTING, [(700, AT_WORK), (300, IDLE)]], "all_idle", 300, 2),
        ([RESTING, BUSY], "some_idle", 0, 1.05),
        ([WAITING, RESTING], "possible_hang", 600, 2),
        ([[(940, AT_WORK), (60, SPINNING)]], None, 0, 0.025),
        ([[(990, IDLE), (10, SPINNING)]], "low_utilisation", 0, 0.92),
        ([[(1000, SPINNING | {"memory_util_pct": 30.0})]], None, 0, 0),
        ([[(1000, SPINNING | {"sm_clock_mhz": 210})]], None, 0, 0),
        ([[(1000, AT_WORK | {"util_pct": 30.0})]], "low_utilisation", 0, 0.7),
        ([[(900, IDLE), (50, UNOBSERVED), (50, IDLE)]], None, 50, 1),
        ([RESTING, [(900, IDLE), (100, UNOBSERVED)]], "unobserved", None, 1),
        ([RESTING, [(1000, {"power_w": 70.0})]], "unobserved", None, 1),
        ([[(1000, {"sm_active_pct": 0.0})]], "all_idle", 1000, 1),
    ],
    ids=[
        *("busy", "idle", "one idle", "hung", "spins briefly", "just begins", "light work"),
        *("low clock", "low", "a gap", "one lost", "a slice without counters"),
        "a slice with them",
    ],
)
def test_what_the_last_minutes_show(tmp_path, gpus, code, idle_s, wasted):
    Running(tmp_path).node(*gpus)
    job = only_job(tmp_path)
    assert (job.finding and job.finding.code, job.idle_s) == (code, idle_s)
    assert job.wasted_gpus == pytest.approx(wasted, abs=0.01)


def test_an_idle_node_beside_a_busy_or_a_silent_one_is_not_an_idle_job(tmp_path):
    made = Running(tmp_path, nodes=["c1", "c2"], gpus=2).node(RESTING)
    assert (only_job(tmp_path).idle_s, only_job(tmp_path).unobserved_gpus) == (None, 1)
    made.node(BUSY, name="c2")
    assert (only_job(tmp_path).idle_s, only_job(tmp_path).util_pct) == (0, 47.5)


def test_a_starting_job_and_doubtful_gpus_get_no_blame(tmp_path):
    Running(tmp_path / "young", age_s=200).node([(200, IDLE)])
    assert (only_job(tmp_path / "young").finding, only_job(tmp_path / "young").idle_s) == (
        None,
        200,
    )
    Running(tmp_path / "doubt").node(RESTING, BUSY, attribution_certain=False)
    assert only_job(tmp_path / "doubt").finding.code == "uncertain_gpus"


def test_a_job_that_logs_steps_has_not_hung(tmp_path):
    Running(tmp_path).node(WAITING).logged([(900 - n, n) for n in range(900)])
    assert only_job(tmp_path).finding is None


def test_a_long_idle_time_is_a_lower_bound_and_the_middle_is_not_read(tmp_path):
    made = Running(tmp_path, age_s=40_000).node([(40_000, IDLE)])
    before = only_job(tmp_path)
    assert before.idle_longer and 3600 < before.idle_s < 40_000
    assert " >" in top.to_text(snapshot(tmp_path), None, Terminal(), 9)
    with made.journal.open("r+b") as file:
        file.seek(50_000)
        file.write(b"\0" * (made.journal.stat().st_size - 700_000))
    assert only_job(tmp_path).idle_s == before.idle_s


def test_many_jobs_share_the_look_back_and_say_so(tmp_path):
    made = Running(tmp_path).node([(1000, IDLE)], interval_s=600)
    assert (only_job(tmp_path).idle_s, only_job(tmp_path).idle_longer) == (1000, False)
    for number in range(200, 500):
        shutil.copytree(made.path, made.path.with_name(str(number)))
    assert {(job.idle_s, job.idle_longer) for job in snapshot(tmp_path).jobs} == {(600, True)}


def test_a_partial_row_counts_only_until_it_is_replaced(tmp_path):
    made = Running(tmp_path).node([(1000, UNOBSERVED)])
    row = {"gpu_index": 0, "gpu_uuid": None, "duration_s": 2.0, "util_pct": 10.0}
    with made.journal.open("a") as file:
        file.write(journal.lines("gpu", made.now - 3000, [row], partial=True))
        file.flush()
        assert only_job(tmp_path).util_pct == 10
        file.write(journal.lines("gpu", made.now, [row | {"duration_s": 5.0, "util_pct": 50.0}]))
        file.write("gpu\tdamaged" + "\t" * 24 + "\ngpu\t17")
    assert only_job(tmp_path).util_pct == 50


def test_every_whole_row_is_read_once_wherever_the_blocks_end(tmp_path):
    chance = random.Random(1)
    rows = [(b"%d" % n, b"x" * chance.choice([0, 9, 700])) for n in range(2000)]
    text = b"\n#marks\ttime\ttext\n" + b"".join(b"marks\t%b\t%b\n" % row for row in rows)
    for cut in range(1, 400, 7):
        (tmp_path / "journal").write_bytes(text + b"marks\t1\t" + b"y" * cut)
        with (tmp_path / "journal").open("rb") as file:
            assert (
                list(JournalEnds(file, "").last("marks", ["time", "text"], 1 << 30)) == rows[::-1]
            )


@pytest.mark.parametrize(
    ("steps", "total", "remaining_s", "in_time"),
    [
        ([(900 - n / 10, n) for n in range(9001)], 10_000, 100, True),
        ([(900 - n / 10, n) for n in range(9001)], 90_000, 8100, False),
        ([(900 - n / 10, n) for n in range(9001)], None, None, None),
        ([(900 - n / 10, n) for n in range(4000)], 10_000, None, None),
        ([(900 - n / 10, n % 2000) for n in range(9001)], 10_000, None, None),
        ([(900 - n / 10, 5000 + n) for n in range(9001)], 15_000, 100, True),
    ],
    ids=["in time", "too slow", "no total", "stopped", "counts each epoch anew", "resumed"],
)
def test_the_forecast(tmp_path, steps, total, remaining_s, in_time):
    Running(tmp_path, time_limit_s=3600).node(BUSY).logged(steps, total)
    job = only_job(tmp_path)
    assert job.remaining_s == (remaining_s and pytest.approx(remaining_s, abs=20))
    assert job.finishes_in_time is in_time


def test_only_running_jobs_are_listed_and_the_most_wasteful_is_first(pymon):
    Running(pymon.root, 1).node(BUSY, interval_s=600)
    oddly_named = Running(pymon.root, 2, name="\x1b[31m[bold]", nodes=["c2"])
    oddly_named.node(RESTING, BUSY, name="c2", interval_s=600)
    Running(pymon.root, 3).node(RESTING).ended()
    Running(pymon.root, 4).node()
    for path in Running(pymon.root, 5).node(RESTING).path.rglob("*"):
        os.utime(path, (0, 1000))
    (pymon.root / "alpha/6.path").write_text(str(pymon.home / "deleted"))
    listed = json.loads(pymon("top", "--json").stdout)
    assert [job["job"] for job in listed["jobs"]] == ["2", "1"] and not listed["skipped"]
    only_these = ("--dir", pymon.root)  # Otherwise this machine's real homes are read too.
    screen = pymon("top", "--node", "c2", *only_these).stdout
    assert "1 job on c2, with 2 GPUs" in screen and r"\x1b[31m[bold]" in screen
    assert screen.splitlines()[-2].split()[3:] == ["0%", "20/80", "70W", "10m"]
    assert (
        "No recorded job that has GPUs is running on c9"
        in pymon("top", "--node", "c9", *only_these).stdout
    )


def test_the_user_is_named_however_few_jobs_are_shown(tmp_path):
    Running(tmp_path).node(RESTING)

    def screen(*users):
        jobs = [replace(only_job(tmp_path), user=user) for user in users]
        return top.to_text(replace(snapshot(tmp_path), jobs=jobs), None, Terminal(), most_jobs=2)

    assert "2 jobs of user2, with" in screen("user2", "user2")
    assert screen("user2", "user2", "user3").count("user2") == 2


def test_a_narrow_screen_loses_columns_but_no_sentence(tmp_path):
    for number in range(5):
        Running(tmp_path, number, name="n" * 40, time_limit_s=9000).node(WAITING)
    lines = top.to_text(snapshot(tmp_path), None, Terminal(60), 3).splitlines()
    assert sum(line.endswith("Seems to have hung") for line in lines) == 3
    assert lines[-1].startswith("And 2 more") and max(map(len, lines)) <= 60


@pytest.mark.parametrize("trap", ["symlink", "fifo"])
def test_a_journal_that_is_not_a_plain_file_is_never_opened(tmp_path, trap):
    made = Running(tmp_path).node(BUSY)
    moved = made.journal.rename(tmp_path / "secret")
    made.journal.symlink_to(moved) if trap == "symlink" else os.mkfifo(made.journal)
    assert (snapshot(tmp_path).jobs, snapshot(tmp_path).skipped) == (
        [],
        {"unsafe": [str(made.path)]},
    )


def test_prometheus_gets_text_as_text_and_no_sample_for_an_unknown(tmp_path):
    Running(tmp_path, name='a"} 1\nfake{b="\\\udcff').node(BUSY, [(1000, UNOBSERVED)])
    lines = prometheus.to_text(snapshot(tmp_path)).encode().decode().splitlines()
    assert all(line.startswith(("# ", "pymon_")) for line in lines)
    assert any(r'name="a\"} 1\\nfake{b=\"\\\\xff"' in line for line in lines)
    [util] = [line for line in lines if line.startswith("pymon_gpu_utilisation_ratio")]
    assert util.endswith(f'node="c1",gpu="0",uuid="{uuid(0)}"}} 0.95')
    assert not any(line.startswith("pymon_job_idle_seconds") for line in lines)


def test_a_file_that_cannot_be_written_is_explained(pymon):
    result = pymon("top", "--prometheus", "missing/pymon.prom")
    assert result.returncode == 1 and "Change --prometheus" in result.stderr
