"""Shows imported profiler traces in a report: on the timeline, and with their top operations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pymon import words
from pymon.analysis.model import Summary
from pymon.run import Run
from pymon.views import html
from pymon.views.figure import Figure, Shade
from pymon.views.html import Html, element
from pymon.views.trace import NAME_NOISE
from pymon.words import printable

_MOST_TRACES, _MOST_OPERATIONS, _LONGEST_NAME = 64, 8, 110


class Profiled(NamedTuple):
    """One trace's rows. Each repeats the figures of the whole trace."""

    label: str
    job: str  # Empty unless it is one of an array's tasks
    start: float  # In seconds from the start of its run
    rows: list[dict[str, Any]]


def read_traces(runs: Sequence[Run], summary: Summary) -> list[Profiled]:
    """List the traces by task and time, and number them."""
    found: list[Profiled] = []
    for run, own in zip(runs, summary.tasks or (summary,), strict=True):
        span = own.span if summary.is_array else summary.span
        by_trace = defaultdict(list)
        for row in run.traces.to_pylist():
            start = row["time"].timestamp() - row["duration_s"] - (span.start if span else 0.0)
            by_trace[start, row["file"]].append(row)
        job = run.job.id if run.job and summary.tasks else ""
        for (start, _), rows in sorted(by_trace.items()):
            found.append(Profiled(f"trace {len(found) + 1}", job, start, rows))
    return found


def shades(traces: Sequence[Profiled], figure: Figure) -> list[Shade]:
    """Mark the traces that lie in the part of the run that the figure shows."""
    marked = [
        Shade(trace.label, "trace", trace.start, trace.start + trace.rows[0]["duration_s"])
        for trace in traces[:_MOST_TRACES]
    ]
    return [each for each in marked if figure.start <= each.end and each.start <= figure.seconds]


def section(traces: Sequence[Profiled]) -> Iterator[Html]:
    if traces:
        yield element("h2", "Profiler traces")
    for trace in traces[:_MOST_TRACES]:
        heading = element("summary", element("b", trace.label.capitalize()), f" {_figures(trace)}")
        file = element("p", f"`pymon trace` says more of {trace.rows[0]['file']}", class_="quiet")
        unfolded = {"open": ""} if trace is traces[0] else {}
        yield element("details", heading, *_tables(trace.rows), file, **unfolded)
    if (rest := len(traces) - _MOST_TRACES) > 0:
        yield element("p", f"`pymon export --table traces` has {rest:,} more.", class_="quiet")


def _figures(trace: Profiled) -> str:
    row = trace.rows[0]
    whose = [trace.job, row["node"], None if row["rank"] is None else f"rank {row['rank']}"]
    text = f"({', '.join(filter(None, whose))}) at {words.duration(max(trace.start, 0))}, "
    text += f"for {words.duration(seconds := row['duration_s'])}."
    if seconds and row["gpu_count"]:
        share = words.percent(100 * row["kernel_busy_s"] / seconds / row["gpu_count"])
        text += f" Kernels ran for {share} of it."
    if seconds and row["loader_wait_s"] is not None:
        share = words.percent(100 * row["loader_wait_s"] / seconds)
        text += f" The program waited for the data loader for {share} of it."
    return text


def _tables(rows: list[dict[str, Any]]) -> Iterator[Html]:
    for kind in ("operator", "kernel"):
        lines = [[kind.capitalize(), "Count", "GPU time" if rows[0]["gpu_count"] else "CPU time"]]
        for row in [row for row in rows if row["kind"] == kind][:_MOST_OPERATIONS]:
            name = NAME_NOISE.sub("", row["name"])
            name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
            cell = element("span", name, title=printable(row["name"]))
            lines.append([cell, f"{row['count']:,}", words.step_time(row["total_s"])])
        if len(lines) > 1:
            yield html.table(lines, "operations")
