"""Embeds a figure or a flame graph in an HTML page, with the script that draws it."""

import base64
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from pymon.arrays import Floats
from pymon.text import words
from pymon.text.words import printable
from pymon.views.figure import HEAT, SHADES, UNOBSERVED, Figure, FigurePanel, Line
from pymon.views.html import Html, element, resource
from pymon.views.idle_time import Box, colour_of, words_for


def chart(figure: Figure) -> Html:
    """Embed a figure, with Plotly and the script that draws it."""
    if not figure.panels:
        return element("p", "There are no readings to plot.")
    hint = (
        f"{figure.axis[0]}. Drag to zoom all panels. A line is a mean, and its band spans the "
        "lowest and highest reading. A break, or grey in a map, was not observed. "
    )
    return Html(
        element("p", hint, element("button", "Show all", id="whole"), class_="quiet")
        + "".join(element("p", text, class_="quiet") for text in figure.left_out)
        + element("div", id="chart")
        + _data("figure", _chart_data(figure))
        + element("script", resource("package_data/plotly.min.js", "plotly"))
        + element("script", resource("chart.js"))
        + "".join(_against_steps(figure))
    )


def _against_steps(figure: Figure) -> Iterable[Html]:
    if titles := [panel.title for panel in figure.panels if panel.by_step]:
        places = (element("figure", element("figcaption", text), element("div")) for text in titles)
        yield element("h2", "Against steps")
        yield element("section", *places, id="by-step")
        yield element("script", resource("steps.js"))


def flame_graph(graphs: dict[str, list[Box]]) -> Html:
    """Embed what `idle_time.flame_graphs` returns, with the script that draws it."""

    def box_data(box: Box, total_s: float) -> dict[str, Any]:
        share = words.percent(100 * box.gpu_s / total_s)
        return box.call._asdict() | {
            "function": printable(box.call.function),
            "file": printable(box.call.file),
            "caller": box.caller,
            "gpu_s": box.gpu_s,
            "cost": f"{words.amount(box.gpu_s / 3600)} GPU-hours, {share} of this graph",
            "activity": box.activity and f"Mostly {words_for(box.activity)}",
            "colour": box.activity and colour_of(box.activity),
        }

    data = {
        name: [box_data(box, boxes[0].gpu_s) for box in boxes] for name, boxes in graphs.items()
    }
    hint = (
        "A box is as wide as the idle GPU time in that call, and lies beneath its caller. Your own "
        "code is dark, and libraries are pale. Click a box to zoom, and the top one to go back. "
    )
    switch = Html('<input type="checkbox" id="flame-libraries">')
    return Html(
        element("p", hint, element("label", switch, "Show libraries' frames"), class_="quiet")
        + element("div", id="flame")
        + element("div", id="flame-tip", hidden="")
        + _data("flame-data", data)
        + element("script", resource("flame.js"))
    )


def _data(name: str, content: object) -> Html:
    # Inside a script, only "<" can end the element or open a comment.
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return element("script", Html(text), id=name, type="application/json")


def _chart_data(figure: Figure) -> dict[str, Any]:
    """Convert a figure to the data that chart.js reads."""
    title, unit_s = figure.axis
    axes: dict[int, tuple[int, Floats]] = {}  # A GPU's lines share their x, which is stored once.

    def line_data(line: Line, width: int) -> dict[str, Any]:
        axis, _ = axes.setdefault(id(line.x), (len(axes), line.x))
        return values_data(line, width) | {"x": axis}

    def values_data(line: Line, width: int) -> dict[str, Any]:
        parts = {"mean": line.mean, "low": line.low, "high": line.high}
        packed = {name: _packed(part, width) for name, part in parts.items() if part is not None}
        return {"label": printable(line.label), "colour": line.colour, **packed}

    def panel_data(panel: FigurePanel) -> dict[str, Any]:
        heat = panel.heat and {
            "labels": [printable(label) for label in panel.heat.labels],
            "cells": _packed(panel.heat.cells.ravel(), 1),
        }
        # Two bytes are enough for a sensor, but a loss can span many orders of magnitude.
        lines = [line_data(line, 2 if panel.unit else 4) for line in panel.lines]
        layers = [vars(layer) | {"heights": _packed(layer.heights, 2)} for layer in panel.layers]
        by_step = [values_data(line, 4) | {"x": _packed(line.x, 4)} for line in panel.by_step]
        drawn = {"lines": lines, "heat": heat, "layers": layers, "by_step": by_step}
        return vars(panel) | {"title": printable(panel.title), **drawn}

    return {
        "axisTitle": title,
        "start": figure.start / unit_s,
        "end": figure.seconds / unit_s,
        "panels": [panel_data(panel) for panel in figure.panels],
        "axes": [_packed(x / unit_s, 4) for _, x in axes.values()],
        "shades": [
            vars(shade)
            | {"label": printable(shade.label)}
            | {"start": shade.start / unit_s, "end": shade.end / unit_s}
            for shade in figure.shades
        ],
        "colours": {"heat": HEAT, "unobserved": UNOBSERVED, **SHADES},
    }


def _packed(values: Floats, width: int) -> dict[str, Any]:
    """Quantise values to integers of `width` bytes, in Base64. The largest integer means NaN."""
    known = values[np.isfinite(values)]
    least, most = (float(known.min()), float(known.max())) if len(known) else (0.0, 0.0)
    missing = 256**width - 1
    step = (most - least) / (missing - 1) or 1.0
    codes = np.where(np.isfinite(values), np.rint((values - least) / step), missing)
    data = base64.b64encode(codes.astype(f"<u{width}").tobytes()).decode()
    return {"least": least, "step": step, "width": width, "data": data}
