"""Lays out a few compared runs with a column for each, and their changes against the first."""

from collections.abc import Callable, Sequence
from typing import Any

from pymon import words
from pymon.analysis.comparison import Compared
from pymon.analysis.settings import differing
from pymon.views.sweep_table import MOST_SETTINGS, setting_text
from pymon.views.terminal import Page

_WIDEST_HEADING = 17
_NARROWEST_COLUMN = 17
# Each row's heading, field and formatter, and whether to show its change against the first run
_ROWS: tuple[tuple[str, str, Callable[[Any], str], bool], ...] = (
    ("Name", "name", str, False),
    ("State", "state", str, False),
    ("Verdict", "verdict", str, False),
    ("GPUs", "gpus", str, False),
    ("Run time", "elapsed_s", words.duration, True),
    ("Utilisation", "util_mean_pct", words.percent, False),
    ("SM occupancy", "sm_occupancy_mean_pct", words.percent, False),
    ("Peak memory", "memory_used_max_mib", words.size, True),
    ("Energy", "energy_wh", words.energy, True),
    ("GPU-hours", "gpu_hours", words.amount, True),
    ("GPU-hours lost", "lost_gpu_hours", words.amount, True),
    ("Time per step", "time_per_step_s", words.step_time, True),
    ("Energy per step", "energy_per_step_j", words.joules, True),
    ("Throughput", "throughput", lambda rate: f"{words.figure(rate)}/s", True),
    ("Energy per {unit}", "energy_per_sample_j", words.small_joules, True),
    ("Last loss", "last_loss", "{:.4g}".format, False),
    ("Speed-up", "speedup", "{:.2f}x".format, False),
    ("Efficiency", "scaling_efficiency_pct", words.percent, False),
)


def table(runs: Sequence[Compared], unit: str) -> list[list[str]]:
    """Make a column for each run. `unit` is what their throughput counts."""
    rows = [["", *(run.label for run in runs)]]
    for heading, name, show, with_change in _ROWS:
        values = [getattr(run, name) for run in runs]
        if all(value is None for value in values):
            continue
        cells = ["?" if value is None else show(value) for value in values]
        for place, value in enumerate(values):
            if with_change and place and value is not None and values[0]:
                change = round(100 * (value / values[0] - 1))
                cells[place] += (
                    f" ({change:+}%)" if change < 1000 else f" ({value / values[0]:.0f}x)"
                )
        rows.append([heading.format(unit=unit), *cells])
    for name in differing([run.params for run in runs])[:MOST_SETTINGS]:
        rows.append([name, *(setting_text(run, name) for run in runs)])
    return rows


def write(page: Page, rows: list[list[str]]) -> None:
    """Add the table to a page, in several parts if the runs do not fit its width."""
    count, width = len(rows[0]) - 1, page.terminal.width - _WIDEST_HEADING
    side_by_side = max(width // (_NARROWEST_COLUMN + 2), 1)
    room = width // min(side_by_side, count) - 2
    for start in range(1, count + 1, side_by_side):
        shown = slice(start, start + side_by_side)
        part = [[row[0], *(page.shortened(cell, room) for cell in row[shown])] for row in rows]
        page.table(part, "<" * len(part[0]))
        page.blank()
