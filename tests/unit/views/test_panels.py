"""What a figure holds: its time range, and its colours. All runs are simulated."""

import numpy as np
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.views.figure import Window
from pymon.views.panels import describe_run
from tests.unit.analysis.made_runs import busy_gpu, job
from tests.unit.views.drawing import plot
from tests.unit.views.test_comparison import trained


def test_a_task_keeps_its_colour_in_every_panel():
    runs = [trained(0, 50, gpus=2), trained(1, 50, gpus=2, loss=1.0), trained(2, 50, loss=2.0)]
    figure = describe_run(runs, summarize_all(runs), 100)
    pairs = {(line.label, line.colour) for panel in figure.panels for line in panel.lines}
    assert "loss" in [panel.title for panel in figure.panels]
    assert sorted(label for label, _ in pairs) == ["900_0", "900_1", "900_2"]
    assert len({colour for _, colour in pairs}) == 3


@pytest.mark.parametrize("gpus", [1, 9], ids=["lines", "heat map"])
def test_a_time_range_shows_only_its_rows_in_full_detail(gpus):
    def util(t):
        return np.where((t > 290) & (t < 410), t / 5, 0.0)

    runs = [job(*(busy_gpu(index, util_pct=util) for index in range(gpus)))]
    figure = describe_run(runs, summarize_all(runs), 40, Window(300, 400))
    [line] = figure.panels[0].lines
    assert (figure.start, figure.seconds, len(line.x) >= 20) == (300, 400, True)
    assert line.mean == pytest.approx(line.x / 5)
    assert (line.mean if line.low is None else line.low).min() > 55


@pytest.mark.extended
def test_a_title_leads_and_the_job_is_still_named():
    drawn = plot([job(busy_gpu())], "svg", ["util"], "$5 <run>", Window(120, 180))
    assert b"<!-- $5 &lt;run&gt; -->" in drawn and b"Job 4711" in drawn
    assert b"<!-- 150 -->" in drawn and b"<!-- 200 -->" not in drawn


@pytest.mark.extended
def test_a_page_keeps_to_the_time_range(show):
    runs = [job(*(busy_gpu(index) for index in range(9)))]
    page = show(plot(runs, panels=["util"], window=Window(120, 180)).decode())
    assert page.evaluate("() => chart.layout.xaxis.range") == [120, 180]
    heat = page.evaluate("() => chart.data.find(d => d.type === 'heatmap')")
    assert heat["x0"] + heat["dx"] * (len(heat["z"][0]) - 0.5) == pytest.approx(180)
