"""Draws compared runs: speed-up beside the ideal, and working against lost GPU-hours."""

from collections.abc import Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter

from pymon import words
from pymon.analysis.comparison import Compared
from pymon.analysis.model import GpuHours
from pymon.analysis.settings import differing
from pymon.views.figure import COLOURS, GREY
from pymon.views.hours_image import MOST_BARS, draw_hours, label_rows, page, rows_in
from pymon.views.image import render
from pymon.views.sweep_table import setting_text

_WIDEST_LINEAR = 8  # Over a larger growth in GPUs, the first points would crowd together.


def draw(
    title: str,
    runs: Sequence[Compared],
    baseline: Compared,
    hours: Sequence[GpuHours | None],
    notes: Sequence[str],
    kind: str,
) -> bytes:
    """Draw a curve if the runs differ in GPUs, or else a bar for each run's speed-up."""
    shown = runs[:MOST_BARS]
    scaled = [run for run in runs if run.scaling_efficiency_pct]
    scales = len({run.gpus for run in scaled}) > 1
    labels = _labels(runs, scales)[:MOST_BARS]
    notes = [*notes, "A lost share is of the observed GPU-hours."]
    if len(shown) < len(runs):
        notes.append(f"The bars show the first {len(shown)} of {len(runs):,} runs.")
    heights = [rows_in(len(shown))]
    if scales or any(run.speedup for run in shown):
        heights.insert(0, 3.4 if scales else heights[0] - 0.3)

    def on_canvas() -> Canvas:
        canvas, charts = page(title, notes, heights)
        if scales:
            _draw_curve(charts[0], scaled, baseline)
        elif charts[1:]:
            _draw_speedups(charts[0], shown, labels)
        bars = [(label, spent or GpuHours()) for label, spent in zip(labels, hours, strict=False)]
        draw_hours(charts[-1], "Working and lost GPU-hours", bars)
        return canvas

    return render(on_canvas, kind)


def _labels(runs: Sequence[Compared], scales: bool) -> list[str]:
    """Label each run with what sets it apart: its GPUs, or its first differing setting."""
    if scales:
        return [f"{run.label}, {words.count(run.gpus, 'GPU')}" for run in runs]
    names = differing([run.params for run in runs])[:1]
    return [", ".join([r.label, *(f"{n}={setting_text(r, n)}" for n in names)]) for r in runs]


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
    label_rows(axes, labels)
    axes.margins(x=0.14)
    axes.set_title("Speed-up", loc="left", size=9, weight="bold")
