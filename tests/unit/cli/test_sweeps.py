"""Naming some of an array's tasks, and the files that compare and usage write."""

import json
import os
import re
from datetime import UTC, datetime

import pandas
import pytest

from pymon import PymonError, api, store
from pymon.analysis.summarize import summarize_all
from pymon.views.document import to_json
from tests.unit.cli.test_usage import ended
from tests.unit.store.made_recordings import T0, Made, now_ms, ticks


@pytest.fixture
def array(pymon, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for n in range(12):
        made = Made(pymon.root, 9 if n == 11 else 10 + n, id=f"9_{n}", array_job_id=9)
        made.sampled(ticks(40, 50 + n)).ended(state="COMPLETED", end_ms=T0 + 200_000)
    return lambda job: [found.job.id for found in store.find(job, root=pymon.root)]


def test_tasks_are_named_as_in_slurm(array):
    assert array("9_[0,2,9-11]") == ["9_0", "9_2", "9_9", "9_10", "9_11"]
    assert array("9_[7-9999999999:2%4]") == ["9_7", "9_9", "9_11"]
    for bad in ("9_[2-0]", "9_[]", "9_[a]", "9_[1,,2]"):
        with pytest.raises(PymonError, match=r"like '9_\[0,2,5-7\]'"):
            array(bad)
    with pytest.raises(PymonError, match="no recording of job 9_20"):
        array("9_[20-30]")


def test_part_of_an_array_is_sorted_and_written(pymon, array):
    result = pymon("compare", "9_[0-2]", "--sort", "util", "-n", "2", "-o", "x.csv")
    assert [line.split()[0] for line in result.stdout.splitlines()[2:5]] == ["9_2", "9_1", "1"]
    assert pandas.read_csv(pymon.home / "x.csv").util_mean_pct.tolist() == [52, 51, 50]


@pytest.mark.extended
def test_usage_by_month_in_order_with_the_empty_ones(pymon):
    pymon.env.pop("XDG_CACHE_HOME", None)
    ended(pymon.root, 1, 0, days_ago=1, name="a-long-name-" * 9)
    ended(pymon.root, 2, 100, days_ago=100, gpus=4)  # Two of its GPUs are unobserved.
    rows = json.loads(pymon("usage", "--by", "month", "--json").stdout)["rows"]
    last = datetime.fromtimestamp(now_ms() / 1000 - 86400 + 1800, UTC)
    assert [row["jobs"] for row in rows] == [1, *[0] * (len(rows) - 2), 1]
    assert (len(rows) > 3, rows[-1]["month"], rows[-1]["lost_gpu_hours"]) == (
        True,
        f"{last:%Y-%m}",
        1,
    )
    text = pymon("usage", "--since", "1y").stdout
    assert "1.0 (50% of observed)" in text
    assert ("a-long-name" in text, max(map(len, text.splitlines())) <= 80) == (True, True)
    pymon("usage", "--by", "month", "-o", "x.svg", "--title", "Renewal")
    drawn = (pymon.home / "x.svg").read_text()
    assert all(
        f"<!-- {text} -->" in drawn for text in (f"{last:%Y-%m}", "100%", "Renewal", "lost: unused")
    )


def test_seal_finishes_ended_jobs_and_leaves_running_ones(pymon, array):
    running = Made(pymon.root, 50).sampled()
    done = pymon("seal")
    assert done.stderr == "Sealed 12 of your recordings. Left 1 not known to have ended.\n"
    assert len(done.stdout.splitlines()) == len(list(pymon.root.glob("*/*/gpu/*.parquet"))) == 12
    assert list(pymon.root.glob("*/*/journal/*")) == [running.journal]


def test_a_large_arrays_summary_is_the_same_on_all_cores_and_cached_until_it_changes(
    pymon, monkeypatch
):
    def add_task(number, util):
        made = Made(pymon.root, 1000 + number, id=f"1000_{number}", array_job_id=1000)
        made.sampled(ticks(30, util)).ended(state="COMPLETED", end_ms=T0 + 150_000)

    def summary(*options):
        return pymon("summary", "1000", "--json", *options)

    monkeypatch.setenv("PYMON_CONFIG", pymon.env["PYMON_CONFIG"])
    pymon.env.pop("XDG_CACHE_HOME", None)
    for number in range(100):
        add_task(number, number % 2 * 90)
    first = summary().stdout
    whole = to_json(summarize_all(api.load_all(1000, root=pymon.root)))
    assert json.loads(first) == json.loads(whole)

    for path in pymon.root.glob("*/*/gpu/*"):  # From here on, only the cache has the readings.
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    again = summary("--check")
    assert (again.stdout, again.returncode) == (first, 3)
    compared = json.loads(pymon("compare", "1000", "--json").stdout)["runs"]
    assert [run["util_mean_pct"] for run in compared] == [0, 90] * 50
    assert "█" not in (text := pymon("summary", "1000").stdout) and re.search("[▇%]{12}", text)

    running = Made(pymon.root, 1100, id="1000_100", array_job_id=1000).sampled(ticks(30))
    next(pymon.root.glob("*/1001/gpu/*")).touch()
    for count in (30, 40):
        running.sampled(ticks(count))
        changed = json.loads(summary().stdout)
        assert len(changed["data_quality"]["damaged_files"]) == 1
        assert changed["data_quality"]["samples"] == 2 * (99 * 30 + count)
