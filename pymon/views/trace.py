"""Formats profiler traces as one screen of text, or as JSON."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict

from pymon import words
from pymon.traces.model import Split, Total, Trace
from pymon.traces.ranks import Ranks, communication_s, compare
from pymon.views.document import FORMAT_VERSION, Json, iso_time
from pymon.views.terminal import GAP, Page, Terminal
from pymon.views.trace_advice import (
    PART_NAMES,
    Advice,
    about_ranks,
    advise,
    advise_ranks,
    percent,
    percent_in,
    seconds,
)

_MOST_RANKS = 8
NAME_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::")


def to_text(traces: Sequence[Trace], terminal: Terminal, limit: int) -> str:
    """Show one trace, or compare several and show the slowest. A `limit` of 0 shows every row."""
    page = Page(terminal)
    if len(traces) == 1:
        _write_trace(page, traces[0], advise(traces[0]), limit)
        return str(page)
    ranks = compare(traces)
    _write_ranks(page, ranks, len(traces), limit)
    page.blank()
    if ranks.doubt:
        page.paragraph("Give pymon trace one of these files to see its figures.")
    else:
        _write_trace(page, ranks.traces[0], advise_ranks(ranks), limit)
    return str(page)


def _write_ranks(page: Page, ranks: Ranks, files: int, limit: int) -> None:
    title = words.count(files, "trace")
    if len(ranks.traces) < files:
        title += f", of which each rank's latest is compared ({len(ranks.traces)})"
    page.paragraph(title, "bold")
    page.field("Ranks", about_ranks(ranks), "bold red" if ranks.slow else "")
    page.blank()
    shown = ranks.traces[: max(limit, _MOST_RANKS) if limit else None]
    parent = os.path.commonpath([trace.path.absolute().parent for trace in ranks.traces])
    rows = [["File", "Rank", "Step", "Kernels", "Loader", "Communication"]]
    for trace in shown:
        loader_s, waiting_s = trace.loader_wait_s, communication_s(trace)
        rows.append(
            [
                os.path.relpath(trace.path, parent),
                "-" if trace.rank is None else str(trace.rank),
                "-" if trace.step_s is None else seconds(trace.step_s),
                percent(trace.share(trace.kernel_busy_s)) if trace.split else "-",
                "-" if loader_s is None else percent(loader_s / trace.duration_s),
                percent(waiting_s / trace.duration_s) if waiting_s else "-",
            ]
        )
    page.table(rows, "<>>>>>")
    if hidden := len(ranks.traces) - len(shown):
        page.paragraph(f"And {hidden:,} more. -n 0 lists all.", "dim")


def _write_trace(page: Page, trace: Trace, advice: Advice, limit: int) -> None:
    page.paragraph(f"Trace {trace.path.name}", "bold")
    page.paragraph(_details(trace))
    page.blank()
    page.field("Verdict", advice.verdict, "bold")
    page.field("Do", advice.change)
    page.blank()
    if trace.split:
        _write_split(page, trace, trace.split)
    if trace.loader_wait_s is not None:
        page.field("Loader", _loader(trace, trace.loader_wait_s))
    page.blank()
    kernels_s = sum(kernel.total_s for kernel in trace.kernels)
    if trace.kernels:
        launching = [operator for operator in trace.operators if operator.gpu_s]
        _write_top(page, "Operator", "GPU time", launching, kernels_s, limit)
        _write_top(page, "Kernel", "GPU time", trace.kernels, kernels_s, limit)
    else:
        cpu_s = sum(operator.cpu_s for operator in trace.operators)
        _write_top(page, "Operator", "CPU time", trace.operators, cpu_s, limit)


def _details(trace: Trace) -> str:
    parts = [seconds(trace.duration_s)]
    if trace.step_s is not None:
        parts.append(f"{words.count(trace.steps, 'step')} of {seconds(trace.step_s)}")
    if gpus := len(trace.gpu_busy_s):
        model = (trace.gpu_name or "").removeprefix("NVIDIA ")
        parts.append(f"{gpus} x {model}" if model else words.count(gpus, "GPU"))
    if trace.rank is not None:
        parts.append(f"rank {trace.rank}" + (f" of {trace.world_size}" if trace.world_size else ""))
    return ", ".join(parts)


def _write_split(page: Page, trace: Trace, split: Split) -> None:
    gpus = len(trace.gpu_busy_s)
    busy_pct = percent_in(trace, split, "compute", "communication")
    text = f"{trace.kernel_count:,} ran, for {busy_pct} of the time"
    busy = sorted(trace.gpu_busy_s.values())
    low, high = (percent(busy_s / trace.duration_s) for busy_s in (busy[0], busy[-1]))
    page.field("Kernels", text if low == high else f"{text} (from {low} to {high}, by GPU)")
    label = "Time" if gpus == 1 else "Per GPU"
    for part, time_s in split._asdict().items():
        if time_s:
            figures = f"{percent_in(trace, split, part):>4}{seconds(time_s / gpus):>9}"
            page.field(label, f"{figures}  {PART_NAMES[part]}")
            label = ""


def _loader(trace: Trace, wait_s: float) -> str:
    workers = {True: ", with workers", False: ", with no workers", None: ""}
    return f"{seconds(wait_s)} inside it in all{workers[trace.loader_has_workers]}"


def _write_top(
    page: Page, what: str, time: str, totals: Sequence[Total], whole_s: float, limit: int
) -> None:
    if not totals or not whole_s:
        return
    shown = totals[: limit or None]
    rows = [[what, "Count", time, "Share"]]
    for total in shown:
        figures = f"{total.count:,}", seconds(total.total_s), percent(total.total_s / whole_s)
        rows.append([NAME_NOISE.sub("", total.name), *figures])
    # A kernel's name ends in its arguments, so its start is the part to keep.
    room = page.terminal.width - sum(GAP + width for width in page.widths(rows)[1:])
    for row in rows:
        if len(row[0]) > room and what == "Kernel":
            row[0] = f"{row[0][: room - 2]}.."
        row[0] = row[0].ljust(room) if row[0].isascii() and row[0].isprintable() else row[0]
    page.table(rows, "<>>>")
    page.blank()


def to_json(traces: Sequence[Trace]) -> str:
    document = _document(traces[0]) if len(traces) == 1 else _document_of_many(traces)
    return json.dumps({"format_version": FORMAT_VERSION, **document}, indent=2, allow_nan=False)


def _document(trace: Trace) -> Json:
    split = trace.split and {f"{part}_s": time for part, time in trace.split._asdict().items()}
    return {
        "path": str(trace.path),
        "profiler": trace.profiler,
        "rank": trace.rank,
        "world_size": trace.world_size,
        "start_time": trace.start_s and iso_time(trace.start_s),
        "duration_s": trace.duration_s,
        "steps": trace.steps,
        "step_s": trace.step_s,
        "gpu_name": trace.gpu_name,
        "gpus": [{"id": gpu, "kernel_busy_s": busy} for gpu, busy in trace.gpu_busy_s.items()],
        "kernel_count": trace.kernel_count,
        "kernel_busy_s": trace.kernel_busy_s,
        "loader_wait_s": trace.loader_wait_s,
        "split": split,
        "advice": advise(trace)._asdict(),
        "kernels": [*map(asdict, trace.kernels)],
        "operators": [*map(asdict, trace.operators)],
        "paused_in": [*map(asdict, trace.paused_in)],
    }


def _document_of_many(traces: Sequence[Trace]) -> Json:
    ranks = compare(traces)
    waits = [trace.loader_wait_s for trace in traces if trace.loader_wait_s is not None]
    kernels: dict[str, Json] = {}
    for kernel in (kernel for trace in traces for kernel in trace.kernels):
        total = kernels.setdefault(kernel.name, asdict(Total(kernel.name, 0, 0.0)))
        total["count"] += kernel.count
        total["total_s"] += kernel.total_s
    slow = [{"rank": trace.rank, "path": str(trace.path)} for trace in ranks.slow]
    return {
        "verdict": about_ranks(ranks),
        "slow_ranks": None if ranks.doubt else slow,
        "kernel_count": sum(trace.kernel_count for trace in traces),
        "kernel_busy_s": sum(trace.kernel_busy_s for trace in traces),
        "loader_wait_s": sum(waits) if waits else None,
        "kernels": sorted(kernels.values(), key=lambda kernel: -kernel["total_s"]),
        "traces": [*map(_document, traces)],
    }
