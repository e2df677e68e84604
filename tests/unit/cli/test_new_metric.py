"""One row in the schema is enough to show a metric everywhere."""

import json
import re
import sys

import pytest

from tests.unit.cli.test_outputs import wandb_rows
from tests.unit.store.made_recordings import T0, Made

ADD_ROWS = """
from pymon import schema
from pymon.schema import INTEGER, MEAN, REAL, SUM, Column, Panel
schema.TABLES["gpu"] += (
    Column("fan_rpm", REAL, "rpm", "", "Fan speed", MEAN, Panel(compared=True), heading="Fan"),
    Column("retries", INTEGER, "", "", "PCIe retries", SUM),
)
"""
SCREEN = """
from pymon.analysis.rules import Rules
from pymon.live.following import JobFollower
from pymon.views.terminal import Terminal
from pymon.views.watch import frame
follower = JobFollower("100", None, None)
follower.catch_up()
print(frame(follower.jobs, follower.summary_so_far(Rules()), 0, Terminal(), 40))
"""


@pytest.fixture(autouse=True)
def job_with_new_columns(pymon):
    pymon.line = (sys.executable, "-c", f"{ADD_ROWS}from pymon.cli import main; main()")
    headers = "#pymon-journal\t1\tc1\t0\n"
    headers += "#gpu\ttime\tpartial\tgpu_index\tduration_s\tutil_pct\tfan_rpm\tretries\n"
    rows = "".join(f"gpu\t{T0 + 2500 * n}\t0\t0\t2.5\t50\t1200\t3\n" for n in range(1, 9))
    Made(pymon.root).sampled(rows, headers=headers, interval_s=5).ended(state="COMPLETED")


@pytest.mark.parametrize(
    ("line", "title"),
    [("plot 100", "Fan speed"), ("compare 100 100", "Fan speed, mean of the GPUs")],
)
def test_it_is_plotted(pymon, line, title):
    page = pymon(*line.split(), "-o", "-").stdout
    figure = json.loads(re.search('<script id="figure"[^>]*>(.*?)</script>', page)[1])
    [_, panel] = figure["panels"]
    assert (panel["title"], panel["unit"]) == (title, "rpm")
    assert panel["lines"][0]["mean"]["least"] == pytest.approx(1200)


def test_it_is_watched(pymon):
    assert "c1:0 util_pct=50.0 fan_rpm=1200.0\n" in pymon("watch", "100").stdout
    pymon.line = (sys.executable, "-c", ADD_ROWS + SCREEN)
    assert re.search(r"Temp +Fan .*\nc1:0 .* 1,200 rpm", pymon().stdout)


def test_it_is_exported_as_it_aggregates(pymon):
    assert pymon("export", "100").stdout.splitlines()[1].endswith(",1200,3")
    pymon("export", "100", "--to", "wandb", "--offline")
    [path] = pymon.home.glob("wandb/offline-run-*/*.wandb")
    sent = [(row["gpu/c1:0/fan_rpm"], row["gpu/c1:0/retries"]) for row in wandb_rows(path)]
    assert sent == [(1200, 6)] * 4
