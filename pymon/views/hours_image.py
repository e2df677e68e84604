"""Draws working against lost GPU-hours, on a page with a title and notes. Lengths are inches."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.figure import SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter

from pymon import words
from pymon.analysis.model import GpuHours
from pymon.views.content import PART_NAMES
from pymon.views.figure import COLOURS, UNOBSERVED
from pymon.views.image import render
from pymon.words import printable

MOST_BARS = 24
# Lost hours are warm, so that they read as one against the blue.
_PART_COLOURS = {
    "working": COLOURS[0],
    "startup": "#f6d38a",
    "stalled": "#e69f00",
    "idle_tail": "#cc79a7",
    "unused": "#b34700",
    "unobserved": UNOBSERVED,
}
_WIDTH_IN, _LINE_IN, _LINE_LETTERS, _LONGEST_LABEL = 7.5, 0.155, 112, 34

Bars = Sequence[tuple[str, GpuHours]]


def page(
    title: str, notes: Sequence[str], heights_in: Sequence[float]
) -> tuple[Canvas, list[Axes]]:
    """Make a page with a title, a chart of each height, and notes at its foot."""
    titles = textwrap.wrap(printable(title), 78, max_lines=3)
    lines = [line for note in notes for line in textwrap.wrap(printable(note), _LINE_LETTERS)]
    heights = [0.15 + 0.2 * len(titles), *heights_in, 0.15 + _LINE_IN * len(lines)]
    canvas = Canvas(figsize=(_WIDTH_IN, sum(heights)), layout=ConstrainedLayoutEngine(w_pad=0.11))
    grid = canvas.add_gridspec(len(heights), 1, height_ratios=heights)
    parts: list[SubFigure] = [canvas.add_subfigure(grid[row]) for row in range(len(heights))]
    parts[0].text(0.015, 0.5, "\n".join(titles), va="center", size=11, weight="bold")
    parts[-1].text(0.015, 0.95, "\n".join(lines), va="top", linespacing=1.35, color="#444444")
    return canvas, [part.add_subplot() for part in parts[1:-1]]


def rows_in(count: int) -> float:
    """Give the height of a chart with this many horizontal bars."""
    return 1.0 + 0.22 * max(count, 2)


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Name horizontal bars, with the first at the top."""
    texts = [printable(label) for label in labels]
    cut = [t if len(t) <= _LONGEST_LABEL else f"{t[: _LONGEST_LABEL - 3]}..." for t in texts]
    axes.set_yticks(range(len(cut)), cut)
    axes.set_ylim(max(len(cut), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def draw_hours(axes: Axes, title: str, bars: Bars, upright: bool = False) -> None:
    """Stack each bar's hours by where they went, and label it with the lost share."""
    below = np.zeros(len(bars))
    for part, colour in _PART_COLOURS.items():
        hours = np.array([getattr(spent, part) for _, spent in bars])
        if hours.any():
            lead = "" if part in ("working", "unobserved") else "lost: "
            draw = axes.bar if upright else axes.barh
            draw(range(len(bars)), hours, 0.7, below, color=colour, label=lead + PART_NAMES[part])
            below += hours
    for place, (_, spent) in enumerate(bars):
        if spent.observed:
            share = words.percent(100 * spent.lost / spent.observed)
            if upright:
                axes.text(place, spent.total, f"{share}\nlost", ha="center", va="bottom", size=7)
            else:
                axes.text(spent.total, place, f" {share} lost", va="center", size=7)
    labels, top = [label for label, _ in bars], 1.14 * float(below.max(initial=0)) or 1.0
    if upright:
        axes.set_xticks(range(len(bars)), labels, rotation=90 if len(bars) > 12 else 0, size=7)
        axes.set(ylim=(0, top), ylabel="GPU-hours")
    else:
        label_rows(axes, labels)
        axes.set(xlim=(0, top), xlabel="GPU-hours")
    amounts = axes.yaxis if upright else axes.xaxis
    amounts.set_major_formatter(FuncFormatter(lambda hours, _: f"{hours:,.10g}"))
    amounts.grid(True)
    axes.set_axisbelow(True)
    axes.set_title(title, loc="left", size=9, weight="bold")
    if below.any():
        axes.figure.legend(
            loc="outside lower center", ncols=6, frameon=False, handlelength=0.9, columnspacing=1.2
        )


def usage_image(title: str, by: str, bars: Bars, notes: Sequence[str], kind: str) -> bytes:
    """Draw many jobs' hours as png, svg or pdf. Months run from left to right."""

    def draw() -> Canvas:
        upright = by == "month"
        canvas, [axes] = page(title, notes, [3.4 if upright else rows_in(len(bars))])
        draw_hours(axes, f"Working and lost GPU-hours by {by}", bars, upright)
        return canvas

    return render(draw, kind)
