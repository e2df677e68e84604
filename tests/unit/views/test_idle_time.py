"""The report's table, panel and flame graph of idle time, in a real browser."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

from pymon.analysis.model import IdleStacks, Place
from pymon.analysis.summarize import summarize
from pymon.classifiers.frames import ACTIVITIES, Frame, read_stack
from pymon.views import report
from pymon.views.idle_time import ACTIVITY_COLOURS, activity_panel, flame_graphs
from tests.unit.analysis.made_runs import START, busy_gpu, job

HOSTILE = "</script><b>x</b><img src=x> &amp; %{x} \" '"
TORCH = "/env/lib/python3.12/site-packages/torch/"
MAIN = Frame("/home/u/train.py", "<module>", 90)
SAVING = (
    MAIN,
    Frame("/home/u/train.py", "save_checkpoint", 212),
    Frame(f"{TORCH}serialization.py", "save", 944),
    Frame(f"{TORCH}serialization.py", "_save", 1216),
)
WAITING = (
    MAIN,
    Frame("/home/u/train.py", "save_checkpoint", 214),
    Frame(f"{TORCH}distributed/distributed_c10d.py", "barrier", 4640),
)
ODD = (MAIN, Frame(f"/home/u/{HOSTILE.replace('/', '')}.py", HOSTILE, 7, HOSTILE.split()[0]))
SECONDS = {SAVING: 120.0, WAITING: 60.0, ODD: 20.0}


def place(stack, gpu_s):
    frame, inside, activity, *_ = read_stack(stack)
    where = {"file": frame.file, "line": frame.line, "function": frame.function}
    cost = {"gpu_hours": gpu_s / 3600, "share_pct": gpu_s / 2, "samples": int(gpu_s / 5)}
    return Place(inside=inside, activity=activity, **where, **cost)


@pytest.fixture
def plot():
    """Draws a job whose summary is given the idle time above, all of it from 200 s to 300 s."""
    run = job(*(busy_gpu(n, util_pct=lambda t: 96.0 * (t // 100 != 2)) for n in range(2)))
    places = tuple(place(*each) for each in SECONDS.items())
    spent = {each.activity: np.array([0, 3600 * each.gpu_hours, 0]) for each in places}
    summary = summarize(run)
    summary = replace(
        summary,
        idle_in=places,
        idle_stacks=IdleStacks(SECONDS, START.timestamp() + np.array([0, 200, 300, 600]), spent),
        findings=(replace(summary.findings[0], where_text=HOSTILE),),
    )
    return lambda kind="html": report.draw([run], summary, kind)


def widths(page):
    whole = page.locator("#flame").bounding_box()["width"]
    boxes = page.locator("#flame button").all()
    return {box.text_content(): round(box.bounding_box()["width"] / whole, 2) for box in boxes}


@pytest.mark.extended
def test_lines_and_activities_are_listed_and_drawn_in_the_same_colours(show, plot):
    page = show(plot().decode())
    assert f"Where {HOSTILE}" in page.locator(".finding p").all_text_contents()
    rows = [row.locator("td").all_text_contents() for row in page.locator(".places tr").all()]
    assert rows[1] == [
        *("train.py:212 in save_checkpoint", "torch.save", "saving a checkpoint"),
        *("0.033", "60%", "24"),
    ]
    assert (rows[3][0], rows[3][-2:]) == (str(ODD[1]), ["about 10%", "only 4"])
    bars = page.evaluate("() => chart.data.filter(d => d.type == 'bar')")
    # The axis is in minutes, and the bars are idle GPUs.
    assert {bar["name"]: 60 * bar["dx"] * sum(filter(None, bar["y"])) for bar in bars} == (
        pytest.approx(
            {"saving a checkpoint": 120, "waiting for other ranks": 60, "running CPU code": 20}
        )
    )
    assert [bool(height) for height in bars[0]["y"]] == [200 <= n < 300 for n in range(600)]
    keys = [key.get_attribute("style") for key in page.locator(".places .key").all()]
    assert keys == [f"background:{bar['marker']['color']}" for bar in bars]
    assert page.locator("img, td b, #flame b").count() == 0


def test_the_flame_graph_explains_zooms_and_unfolds_libraries(show, plot):
    page = show(plot().decode())
    saving, before = "save_checkpoint train.py:212", widths(page)
    assert (before[saving], before["torch.save"], before["<module> train.py:90"]) == (0.6, 0.6, 1)
    assert page.locator("#flame .own").count() == 4
    page.locator("#flame .own", has_text="<img").hover()
    assert page.locator("#flame-tip > *").all_text_contents() == [
        *(HOSTILE, f"{ODD[1].file}:7"),
        *("0.006 GPU-hours, 10% of this graph", "Mostly running CPU code"),
    ]
    page.get_by_text(saving).click()
    assert list(widths(page).values()) == [1, 1, 1, 1]
    page.locator("#flame button").first.click()
    assert widths(page) == before
    page.check("#flame-libraries")
    assert widths(page)["_save serialization.py:1216"] == 0.6


@pytest.mark.extended
def test_an_image_has_the_activities_too(plot):
    image = Image.open(io.BytesIO(plot("png"))).convert("RGB")
    pixels = {colour: count for count, colour in image.getcolors(1 << 24)}
    saving, waiting = (
        pixels[ImageColor.getrgb(ACTIVITY_COLOURS[activity])]
        for activity in ("saving_checkpoint", "waiting_for_ranks")
    )
    assert saving / waiting == pytest.approx(2, rel=0.15)


def test_a_flame_graph_of_very_many_stacks_keeps_the_widest_and_their_totals():
    deep = tuple(Frame("/u/" + "x" * 9000, "f" * 9000, line) for line in range(2000))
    rare = {(MAIN, Frame("/u/a.py", "f", line)): 0.1 for line in range(4000)}
    idle = IdleStacks({**rare, deep: 50.0, SAVING: 120.0}, np.zeros(1), {})
    for boxes in flame_graphs(idle, ()).values():
        assert len(boxes) == 1500
        assert max(len(box.call.file + box.call.function) for box in boxes) <= 320
        assert [box.gpu_s for box in boxes[:3]] == pytest.approx([570, 520, 120])


def test_an_arrays_tasks_add_up_from_their_own_starts():
    def task(start):
        return IdleStacks({}, start + np.array([0.0, 10.0]), {"importing": np.array([10.0])}), start

    [layer] = activity_panel([task(100), task(5000)], 20, 4).layers
    assert layer.heights.tolist() == [2, 2, 0, 0]


def test_every_activity_has_a_colour_of_its_own():
    assert len({ACTIVITY_COLOURS[activity] for activity in ACTIVITIES}) == len(ACTIVITIES)
