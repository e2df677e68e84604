"""Builds the summary's table: figures and a timeline for each GPU, or for each group of GPUs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymon.analysis.findings import CHECKS
from pymon.analysis.gpu_names import gpu_label, gpu_ranges
from pymon.analysis.model import GpuSummary, Summary
from pymon.analysis.spans import Span
from pymon.arrays import known_max, known_mean, running_total
from pymon.classifiers.waiting import NOISE_PCT
from pymon.text import words
from pymon.views.page import Table, TableColumn

Group = list[GpuSummary]

_LONGEST_LABEL, _SHORTEST_TIMELINE = 18, 12
_MOST_ROWS = 8
_ALIKE_PCT = 10.0  # GPUs whose mean utilisation differs by no more may share a row.
# The characters for idle, and then for each eighth of full utilisation
_BLOCKS, _ASCII = "_▁▂▃▄▅▆▇█", "_.:-=+*%#"


def group_gpus(summary: Summary) -> list[Group]:
    """Group GPUs that behaved alike, so that many fit in a few rows and the outliers stand out."""
    gpus = summary.gpus
    if len(gpus) <= _MOST_ROWS:
        return [[gpu] for gpu in gpus]
    codes: dict[int, set[str]] = defaultdict(set)
    for finding in summary.findings:
        for place in () if CHECKS[finding.code].harmless else finding.gpus:
            codes[place].add(finding.code)
    alike: dict[object, list[int]] = defaultdict(list)
    for place, gpu in enumerate(gpus):
        alike[frozenset(codes[place]), gpu.util_mean_pct is None].append(place)

    def util(place: int) -> float:
        return gpus[place].util_mean_pct or 0.0

    groups = [sorted(places, key=util) for places in alike.values()]
    # Split the group whose GPUs differ most, at its widest gap or else in the middle.
    while len(groups) < _MOST_ROWS - 2:
        widest = max(groups, key=lambda group: util(group[-1]) - util(group[0]))
        if util(widest[-1]) - util(widest[0]) <= _ALIKE_PCT:
            break
        cut = max(range(1, len(widest)), key=lambda n: util(widest[n]) - util(widest[n - 1]))
        if util(widest[cut]) - util(widest[cut - 1]) < _ALIKE_PCT / 2:
            cut = len(widest) // 2
        groups.remove(widest)
        groups += [widest[:cut], widest[cut:]]
    groups.sort(key=len, reverse=True)
    while len(groups) > _MOST_ROWS:  # Merge large groups: the smallest ones are the outliers.
        groups[1:3] = [groups[1] + groups[2]]
    return [[gpus[place] for place in sorted(group)] for group in groups]


def table(groups: list[Group], summary: Summary, unicode: bool = True) -> Table:
    """Make a row for each group, without the columns that no GPU reported."""
    labels = [_label(group, summary) for group in groups]
    columns = [TableColumn("GPU", labels, is_text=True, narrowest=_LONGEST_LABEL)]
    for heading, cells in {
        "Util": [_mean(group, "util_mean_pct", words.percent) for group in groups],
        "SM": [_mean(group, "sm_active_mean_pct", words.percent) for group in groups],
        "Peak GiB": [_memory(group) for group in groups],
        "Power": [_mean(group, "power_mean_w", "{:.0f}W".format) for group in groups],
        "Temp": [_temperature(group) for group in groups],
    }.items():
        if any(cells) or heading == "Util":
            columns.append(TableColumn(heading, [cell or "?" for cell in cells]))
    if summary.span and any(gpu.trace for gpu in summary.gpus):
        draw = partial(_timelines, groups, summary, unicode)
        columns.append(
            TableColumn("", (), True, priority=0, narrowest=_SHORTEST_TIMELINE, fill=draw)
        )
    return Table(columns)


def _label(group: Group, summary: Summary) -> str:
    first = group[0]
    if len(group) == 1:
        is_named = first.index is not None or first.uuid or first.node
        label = gpu_label(first) if is_named else "0"
        if summary.is_commands:
            return (
                f"#{[task.label for task in summary.tasks].index(first.job_id or '') + 1} {label}"
            )
        return f"{first.job_id} {label}" if summary.tasks else label
    labels = gpu_ranges(group)
    named = words.listing(labels)
    fits = len(labels) <= 3 and len(named) <= _LONGEST_LABEL and not summary.tasks
    return named if fits else words.count(len(group), "GPU")


def _mean(group: Group, name: str, show: Callable[[float], str]) -> str:
    value = known_mean((getattr(gpu, name), gpu.observed_s) for gpu in group)
    return "" if value is None else show(value)


def _memory(group: Group) -> str:
    fullest = max(group, key=lambda gpu: gpu.memory_used_max_mib or -1)
    used, capacity = fullest.memory_used_max_mib, fullest.memory_total_mib
    if used is None:
        return ""
    gib = f"{used / 1024:.1f}" if used < 10 * 1024 else f"{used / 1024:.0f}"
    return f"{gib}/{capacity / 1024:.0f}" if capacity else gib


def _temperature(group: Group) -> str:
    hottest = known_max(gpu.temperature_max_c for gpu in group)
    return "" if hottest is None else f"{hottest:.0f}C"


def _timelines(groups: list[Group], summary: Summary, unicode: bool, width: int) -> list[str]:
    """Return a heading, and each group's utilisation over time as `width` characters.

    A job's attempts are laid end to end, without the waits between them.
    """
    spans = {
        task.job.id if task.job else None: [each.span for each in task.attempts] or [task.span]
        for task in summary.tasks or (summary,)
        if task.span
    }
    one_span = summary.span if len(summary.attempts) <= 1 else None
    seconds = one_span.seconds if one_span else summary.run_time_s
    end = "end" if summary.tasks else words.duration(seconds or 0.0)
    heading = ("Timeline " if width > 20 else "0 ").ljust(width - len(end) - 1, ".") + f" {end}"
    return [heading, *(bars(_utilisation(group, spans, width), unicode) for group in groups)]


def _utilisation(
    group: Group, spans: dict[str | None, list[Span]], width: int
) -> list[float | None]:
    """Average a group over `width` equal parts. A part that was barely observed is None."""
    traces = [(gpu.trace, own) for gpu in group if gpu.trace and (own := spans.get(gpu.job_id))]
    totals, part_s = np.zeros((2, width)), 0.0
    for trace, own in traces:
        elapsed = running_total(np.array([span.seconds for span in own]))
        cuts = np.linspace(0, elapsed[-1], width + 1)
        totals += trace.totals(np.interp(cuts, np.repeat(elapsed, 2)[1:-1], np.ravel(own)))
        part_s += elapsed[-1] / width / len(traces)
    return [total / known_s if known_s > 0.1 * part_s else None for total, known_s in totals.T]


def bars(percents: Sequence[float | None], unicode: bool) -> str:
    """Draw each percentage as one character, and an unknown one as a space."""
    marks = _BLOCKS if unicode else _ASCII
    return "".join(
        " " if pct is None else marks[0 if pct <= NOISE_PCT else min(max(round(pct / 12.5), 1), 8)]
        for pct in percents
    )
