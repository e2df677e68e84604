"""Draws a figure as PNG, SVG or PDF, the width of a page. Lengths ending in _in are inches."""

import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from pymon.analysis.model import Summary
from pymon.text.words import printable
from pymon.views import content
from pymon.views.figure import HEAT, SHADES, UNOBSERVED, Figure, FigurePanel, Heat, Shade

_WIDTH_IN, _PAGE_IN, _TITLE_IN, _LEFT_IN, _RIGHT_IN = 7.5, 10.0, 0.24, 0.85, 0.65
_KEY_IN, _KEY_COLUMNS = 0.13, 3
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.formatter.useoffset": False,
    "grid.color": "#eeeeee",
    "pdf.fonttype": 42,
}


def to_image(figure: Figure, summary: Summary, kind: str, header: content.Header) -> bytes:
    return render(lambda: _draw(figure, summary, header), kind)


def render(draw: Callable[[], Canvas], kind: str) -> bytes:
    """Draw and save a canvas in pymon's style, whatever the user's matplotlib settings are."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        output = io.BytesIO()
        draw().savefig(output, format=kind, dpi=200)
    return output.getvalue()


def _draw(figure: Figure, summary: Summary, header: content.Header) -> Canvas:
    title, details = printable(header.title), [*header.details, *map(" ".join, header.attempts)]
    texts = ["; ".join(details), str(content.hours(summary) or ""), content.verdict(summary)]
    texts += figure.left_out
    heading = [line for text in texts for line in textwrap.wrap(printable(text), 104)]
    lines = (line for panel in figure.panels for line in panel.lines)
    named = {line.label: line.colour for line in lines if line.label}
    legend_in = 0.17 * -(-len(named) // 6) if len(named) > 1 else 0.0
    top_in = 0.42 + 0.15 * len(heading) + legend_in + (0.3 if figure.shades else 0.0)
    keys_in = sum(map(_key_in, figure.panels))
    to_fit_in = (_PAGE_IN - top_in - keys_in) / max(len(figure.panels), 1) - _TITLE_IN
    panel_in = min(max(to_fit_in, 0.3), 1.0)
    heights = [
        min(max(0.13 * len(panel.heat.labels), 0.15), 1.2 * panel_in) if panel.heat else panel_in
        for panel in figure.panels
    ]
    whole_in = top_in + keys_in + sum(heights) + _TITLE_IN * len(heights) + 0.45
    canvas = Canvas(figsize=(_WIDTH_IN, whole_in))
    left = _LEFT_IN / _WIDTH_IN
    shown = textwrap.shorten(title, 75, placeholder="...") if " " in title[60:] else title[:75]
    canvas.text(left, 1 - 0.12 / whole_in, shown, va="top", size=11, weight="bold")
    canvas.text(left, 1 - 0.34 / whole_in, "\n".join(heading), va="top", linespacing=1.35)

    axis_title, unit_s = figure.axis
    ends = figure.start / unit_s, figure.seconds / unit_s
    above_in, axes = top_in, []
    for panel, height_in in zip(figure.panels, heights, strict=True):
        above_in += _TITLE_IN + _key_in(panel) + height_in
        width = 1 - (_LEFT_IN + _RIGHT_IN) / _WIDTH_IN
        own = canvas.add_axes((left, 1 - above_in / whole_in, width, height_in / whole_in))
        label = printable(panel.title)[:80] + (f" ({panel.unit})" if panel.unit else "")
        own.set_title(label, loc="left", size=8, weight="bold", pad=3 + 72 * _key_in(panel))
        if panel.heat:
            _draw_heat(own, panel, panel.heat, *ends)
        else:
            _draw_layers(own, panel, *ends)
            _draw_lines(own, panel, unit_s)
        for shade in figure.shades:
            _draw_shade(own, shade, unit_s, tint=panel.heat is None)
        own.set_xlim(*ends)
        own.tick_params(length=2, labelbottom=panel is figure.panels[-1])
        axes.append(own)
    if axes:
        axes[-1].set_xlabel(axis_title)
        _label_shades(axes[0], figure, unit_s)
    if legend_in:
        handles = [axes[0].plot([], [], color=colour)[0] for colour in named.values()]
        place = (left - 0.01, 1 - (0.34 + 0.15 * len(heading)) / whole_in)
        labels = [printable(name)[:18].lstrip("_") for name in named]
        canvas.legend(
            handles,
            labels,
            loc="upper left",
            bbox_to_anchor=place,
            ncols=6,
            frameon=False,
            handlelength=1.2,
            columnspacing=1.2,
            labelspacing=0.2,
        )
    return canvas


def _key_in(panel: FigurePanel) -> float:
    return _KEY_IN * -(-len(panel.layers) // _KEY_COLUMNS)


def _draw_layers(axes: Axes, panel: FigurePanel, start: float, end: float) -> None:
    if not panel.layers:
        return
    below = np.zeros_like(panel.layers[0].heights)
    edges = np.linspace(start, end, len(below) + 1)
    for layer in panel.layers:
        above = below + layer.heights
        style: dict[str, Any] = {"color": layer.colour, "label": layer.label, "linewidth": 0}
        axes.stairs(above, edges, baseline=below, fill=True, zorder=2, **style)
        below = above
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=_KEY_COLUMNS,
        frameon=False,
        fontsize=7,
        borderpad=0,
        borderaxespad=0.1,
        handlelength=0.8,
        labelspacing=0.25,
    )


def _draw_lines(axes: Axes, panel: FigurePanel, unit_s: float) -> None:
    for line in panel.lines:
        x, colour = line.x / unit_s, line.colour
        if line.low is not None and line.high is not None:
            alpha = 0.25 / len(panel.lines) ** 0.8
            axes.fill_between(x, line.low, line.high, color=colour, alpha=alpha, linewidth=0.3)
        axes.plot(x, line.mean, color=colour, linewidth=0.9)
        known = np.pad(~np.isnan(line.mean), 1)
        alone = known[1:-1] & ~known[:-2] & ~known[2:]
        axes.plot(x[alone], line.mean[alone], ".", color=colour, markersize=3)
    if panel.limit:
        name, level = panel.limit
        axes.axhline(level, color="#777777", linewidth=0.7, linestyle="--")
        beside = axes.get_yaxis_transform()
        axes.text(1.005, level, name, transform=beside, va="center", size=7, color="#777777")
    axes.grid(True)
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    if panel.top:
        axes.set_ylim(-0.03 * panel.top, 1.05 * panel.top)
    elif panel.from_zero:
        top = max(axes.dataLim.y1, panel.limit[1] if panel.limit else 0.0, 1e-9)
        axes.set_ylim(-0.03 * top, 1.08 * top)


def _draw_heat(axes: Axes, panel: FigurePanel, heat: Heat, start: float, end: float) -> None:
    colours = LinearSegmentedColormap.from_list("heat", HEAT)
    top = panel.top or (panel.limit[1] if panel.limit else None)
    rows = len(heat.labels)
    drawn = axes.imshow(
        heat.cells,
        cmap=colours.with_extremes(bad=UNOBSERVED),
        vmin=0 if top else None,
        vmax=top,
        aspect="auto",
        interpolation="nearest",
        extent=(start, end, rows - 0.5, -0.5),
    )
    # Label as many rows as fit, rounded down to a power of two to line up with nodes.
    room = max(int(axes.bbox.height / axes.figure.dpi / 0.11), 1)
    ticks = range(0, rows, -(-rows // (1 << room.bit_length() - 1)))
    axes.set_yticks(ticks, [printable(heat.labels[row])[-15:] for row in ticks], size=6)
    if rows > 3:
        bar = axes.figure.colorbar(drawn, cax=axes.inset_axes((1.01, 0, 0.012, 1)))
        bar.ax.tick_params(length=2, labelsize=7)


def _draw_shade(axes: Axes, shade: Shade, unit_s: float, tint: bool) -> None:
    colour = SHADES[shade.kind]
    if shade.end == shade.start or shade.kind in ("attempt", "trace"):
        axes.axvline(shade.start / unit_s, color=colour, linewidth=0.6, linestyle=":")
    if tint and shade.end > shade.start:
        alpha = 0.04 if shade.kind == "attempt" else 0.11
        axes.axvspan(
            shade.start / unit_s, shade.end / unit_s, color=colour, alpha=alpha, linewidth=0
        )


def _label_shades(axes: Axes, figure: Figure, unit_s: float) -> None:
    """Write the labels in two rows above the first panel, without those that would collide."""
    row_ends, labelled = [-np.inf, -np.inf], set()
    for shade in sorted(figure.shades, key=lambda shade: shade.start):
        text = printable(shade.label)[:24]
        width = (len(text) + 2) * (figure.seconds - figure.start) / 105
        left = min(max(shade.start, figure.start), figure.seconds - 0.8 * width)
        free = [row for row, end in enumerate(row_ends) if end <= left]
        if free and (shade.kind == "mark" or text not in labelled):
            labelled.add(text)
            row_ends[free[0]] = left + width
            axes.annotate(
                text,
                (left / unit_s, 1),
                (0, 15 + 72 * _key_in(figure.panels[0]) + 9 * free[0]),
                xycoords=axes.get_xaxis_transform(),
                textcoords="offset points",
                color=SHADES[shade.kind],
                size=7,
            )
