"""Draws the images of `usage` and `compare`: GPU-hours and speed-up. Lengths are inches."""

import textwrap
from collections.abc import Sequence
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.figure import SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter

from pymon.analysis.comparison import Comparison
from pymon.analysis.comparison.rows import Compared
from pymon.analysis.model import GpuHours
from pymon.analysis.settings import differing
from pymon.text import words
from pymon.text.words import printable
from pymon.views.content import PART_NAMES
from pymon.views.figure import COLOURS, GREY, UNOBSERVED
from pymon.views.image import render

_MOST_BARS = 24
_WIDEST_LINEAR = 8  # Over a larger growth in GPUs, the first points would crowd together.
# Lost hours are warm, so that they read as one against the blue.
_PART_COLOURS = {
    "working": COLOURS[0],
    "startup": "#f6d38a",
    "stalled": "#e69f00",
    "idle_tail": "#cc79a7",
    "unused": "#b34700",
    "unobserved": UNOBSERVED,
}
_WIDTH_IN, _LINE_IN, _LINE_LETTERS, _LONGEST_LABEL = 7.5, 0.155, 112, 31

Bars = Sequence[tuple[str, GpuHours]]


def _page(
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


def _rows_in(count: int) -> float:
    """Give the height of a chart with this many horizontal bars."""
    return 1.0 + 0.22 * max(count, 2)


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Name horizontal bars, with the first at the top."""
    cut = [words.cut(printable(label), _LONGEST_LABEL) for label in labels]
    axes.set_yticks(range(len(cut)), cut)
    axes.set_ylim(max(len(cut), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _draw_hours(axes: Axes, title: str, bars: Bars, upright: bool = False) -> None:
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
        _label_rows(axes, labels)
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
        canvas, [axes] = _page(title, notes, [3.4 if upright else _rows_in(len(bars))])
        _draw_hours(axes, f"Working and lost GPU-hours by {by}", bars, upright)
        return canvas

    return render(draw, kind)


def comparison_image(title: str, comparison: Comparison, kind: str) -> bytes:
    """Draw a curve if the runs differ in GPUs, or else a bar for each run's speed-up."""
    runs, baseline = comparison.runs, comparison.baseline
    hours = [comparison.summaries[run.label].gpu_hours for run in runs]
    shown = runs[:_MOST_BARS]
    scaled = [run for run in runs if run.scaling_efficiency_pct]
    scales = len({run.gpus for run in scaled}) > 1
    labels = _labels(runs, scales)[:_MOST_BARS]
    notes = [*comparison.speed_notes(hints=False), "A lost share is of the observed GPU-hours."]
    if len(shown) < len(runs):
        notes.append(f"The bars show the first {len(shown)} of {len(runs):,} runs.")
    heights = [_rows_in(len(shown))]
    if scales or any(run.speedup for run in shown):
        heights.insert(0, 3.4 if scales else heights[0] - 0.3)

    def on_canvas() -> Canvas:
        canvas, charts = _page(title, notes, heights)
        if scales:
            _draw_curve(charts[0], scaled, baseline)
        elif charts[1:]:
            _draw_speedups(charts[0], shown, labels)
        bars = [(label, spent or GpuHours()) for label, spent in zip(labels, hours, strict=False)]
        _draw_hours(charts[-1], "Working and lost GPU-hours", bars)
        return canvas

    return render(on_canvas, kind)


def _labels(runs: Sequence[Compared], scales: bool) -> list[str]:
    """Label each run with what sets it apart: its GPUs, or its first differing setting."""
    if scales:
        return [f"{run.label}, {words.count(run.gpus, 'GPU')}" for run in runs]
    names = differing([run.params for run in runs])[:1]
    return [", ".join([r.label, *(f"{n}={r.setting_text(n)}" for n in names)]) for r in runs]


def _draw_curve(axes: Axes, runs: Sequence[Compared], baseline: Compared) -> None:
    counts = sorted({run.gpus for run in runs})
    ideal = [count / baseline.gpus for count in counts]
    typical = [median(run.speedup or 0 for run in runs if run.gpus == count) for count in counts]
    repeated = len(runs) > len(counts)
    axes.plot(counts, ideal, "--", color=GREY, linewidth=1, label="Ideal")
    label = "Measured: each run, and the median" if repeated else "Measured"
    axes.plot(counts, typical, "o-", color=COLOURS[0], markersize=5, label=label)
    if repeated:
        points = [run.gpus for run in runs], [run.speedup or 0 for run in runs]
        axes.plot(*points, ".", color=COLOURS[0], alpha=0.4)
    for count, speedup, best in zip(counts, typical, ideal, strict=True):
        text = f"{speedup:.2f}x\n{words.percent(100 * speedup / best)}"
        axes.annotate(text, (count, speedup), (5, -3), textcoords="offset points", va="top", size=7)
    axes.margins(0.07, 0.14)
    if counts[-1] > _WIDEST_LINEAR * counts[0]:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.minorticks_off()
    else:
        axes.set_ylim(bottom=0)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda speedup, _: f"{speedup:g}x"))
    axes.set(xlabel="GPUs", ylabel=f"Speed-up over {words.count(baseline.gpus, 'GPU')}")
    axes.set_title("Speed-up and scaling efficiency", loc="left", size=9, weight="bold")
    axes.grid(True)
    axes.legend(loc="upper left", frameon=False)


def _draw_speedups(axes: Axes, runs: Sequence[Compared], labels: Sequence[str]) -> None:
    bars = axes.barh(range(len(runs)), [run.speedup or 0 for run in runs], 0.7, color=COLOURS[2])
    texts = [f"{run.speedup:.2f}x" if run.speedup else "unknown" for run in runs]
    axes.bar_label(bars, texts, padding=2, size=7)
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    _label_rows(axes, labels)
    axes.margins(x=0.14)
    axes.set_title("Speed-up", loc="left", size=9, weight="bold")
