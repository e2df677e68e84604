"""Lays out many compared runs with a row for each, as text cells or as an Arrow table."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from rich.cells import cell_len

from pymon import words
from pymon.analysis.comparison import Compared
from pymon.analysis.ranking import Order
from pymon.analysis.settings import differing
from pymon.analysis.throughput import unit_of
from pymon.views.terminal import Page

MOST_SETTINGS = 8
_WIDEST_CELL = 24
_NOT_JUDGED, _NO_FINDING = "not judged", "none"


class Column(NamedTuple):
    heading: str
    cells: list[str]
    kind: str = "figure"  # Or "text", "setting", "finding", or "extra" if it may be left out


def setting_text(run: Compared, name: str) -> str:
    if name not in run.params:
        return "-"
    value = run.params[name]
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def columns(
    runs: Sequence[Compared], rate: str | None, loss: str | None, order: Order | None
) -> list[Column]:
    """Choose the columns. The one that the runs are sorted by is always among them."""
    settings = differing([run.params for run in runs])[:MOST_SETTINGS]
    if order and order.kind == "params" and order.name not in settings:
        settings.append(order.name)
    found = [
        Column("Task", [run.label for run in runs], "text"),
        Column("State", [run.state or "?" for run in runs], "text"),
        *(Column(name, [setting_text(run, name) for run in runs], "setting") for name in settings),
    ]
    sorted_by = order.name if order and order.kind == "column" else None
    shown = {"label", "state", "top_finding", "last_loss"}

    def add(heading: str, name: str, show: Callable[[Any], str], kind: str = "figure") -> None:
        values = [getattr(run, name) for run in runs]
        shown.add(name)
        if any(value is not None for value in values):
            cells = ["?" if value is None else show(value) for value in values]
            found.append(Column(heading, cells, "figure" if name == sorted_by else kind))

    scales = len({run.gpus for run in runs}) > 1
    if scales:
        add("GPUs", "gpus", str)
    if rate:
        add(f"{unit_of(rate)}s/s", "throughput", words.figure)
        add(f"J/{unit_of(rate)}", "energy_per_sample_j", words.figure)
    else:
        add("steps/s", "time_per_step_s", lambda step_s: words.figure(1 / step_s))
        add("J/step", "energy_per_step_j", words.figure)
    add("Speed-up", "speedup", "{:.2f}x".format, "extra")
    add("Eff.", "scaling_efficiency_pct", words.percent)
    metrics = [loss, order.name if order and order.kind == "metrics" else None]
    for name in dict.fromkeys(filter(None, metrics)):
        found.append(Column(name, [_metric_text(run, name) for run in runs]))
    add("Util", "util_mean_pct", words.percent)
    add("GiB", "memory_used_max_mib", lambda mib: f"{mib / 1024:.1f}")
    if sorted_by and sorted_by not in shown:
        add(
            sorted_by, sorted_by, lambda cell: cell if isinstance(cell, str) else words.figure(cell)
        )
    return [*found, Column("Finding", [*map(_finding_text, runs)], "finding")]


def _metric_text(run: Compared, name: str) -> str:
    if name not in run.metrics:
        return "?"
    return "nan" if (value := run.metrics[name]) is None else f"{value:.4g}"


def _finding_text(run: Compared) -> str:
    return run.top_finding or (_NO_FINDING if run.verdict == "ok" else _NOT_JUDGED)


def text_lines(page: Page, table: list[Column]) -> tuple[list[str], str]:
    """Fit the table to the page's width. Return its lines, and the key to its findings, if any.

    Gaps narrow first, then extra columns go, then findings become numbers, and last of all the
    settings move to lines of their own.
    """
    cut = partial(page.shortened, width=_WIDEST_CELL)
    table = [Column(cut(heading), [*map(cut, cells)], kind) for heading, cells, kind in table]

    def fits(shown: list[Column], gap: int = 1) -> bool:
        return sum(_width(column) + gap for column in shown) - gap <= page.terminal.width

    if not fits(table):
        table = [column for column in table if column.kind != "extra"]
    settings: list[Column] = []
    if not fits([*table[:-1], _numbered(table[-1])[0]]):
        settings = [column for column in table if column.kind == "setting"]
        table = [column for column in table if column.kind != "setting"]
    key = ""
    if not fits(table):
        table[-1], key = _numbered(table[-1])
    gap = " " * (2 if fits(table, 2) else 1)
    heading, *rows = (gap.join(cells).rstrip() for cells in zip(*map(_padded, table), strict=True))
    lines = [heading]
    for place, row in enumerate(rows):
        lines.append(row)
        for number, column in enumerate(settings):
            pair = f"  {column.heading}={column.cells[place]}"
            if not number or cell_len(lines[-1] + pair) > page.terminal.width:
                lines.append("")
            lines[-1] += pair
    return lines, key


def _width(column: Column) -> int:
    return max(map(cell_len, [column.heading, *column.cells]))


def _padded(column: Column) -> list[str]:
    width, on_left = _width(column), column.kind in ("text", "setting", "finding")
    pairs = ((text, " " * (width - cell_len(text))) for text in [column.heading, *column.cells])
    return [text + space if on_left else space + text for text, space in pairs]


def _numbered(findings: Column) -> tuple[Column, str]:
    """Replace each finding with a number, and give the key to them."""
    counts = Counter(cell for cell in findings.cells if cell != _NO_FINDING)
    marks = {code: f"[{n}]" for n, (code, _) in enumerate(counts.most_common(), 1)}
    key = ", ".join(f"{mark} {code} ({counts[code]:,})" for code, mark in marks.items())
    return findings._replace(cells=[marks.get(cell, cell) for cell in findings.cells]), key


def to_arrow(runs: Sequence[Compared]) -> pa.Table:
    """Make a column of each key of the JSON, each setting and each metric."""
    table = {}
    for field in fields(Compared):
        values = [getattr(run, field.name) for run in runs]
        if isinstance(values[0], dict):
            for name in dict.fromkeys(name for own in values for name in own):
                table[f"{field.name}.{name}"] = _array([own.get(name) for own in values])
        else:
            table[field.name] = _array([" ".join(v) if type(v) is tuple else v for v in values])
    return pa.table(table)


def _array(values: list[Any]) -> pa.Array:
    """Keep numbers and booleans as they are. Make any other column, or a mixed one, text."""
    known = [value for value in values if value is not None]
    kinds = {type(value) for value in known}
    if kinds == {bool} or (kinds <= {int, float} and all(abs(value) < 2**53 for value in known)):
        return pa.array(values)
    texts = (v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
    # A name may hold bytes that are not UTF-8, which Arrow refuses.
    return pa.array(
        [text and text.encode(errors="backslashreplace") for text in texts], pa.string()
    )
