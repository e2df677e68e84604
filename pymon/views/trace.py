"""Formats profiler traces as one screen of text, or as JSON."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from pymon.text import words
from pymon.text.words import step_time
from pymon.traces.advice import (
    PART_NAMES,
    TraceAdvice,
    about_ranks,
    advise,
    advise_ranks,
    percent,
    percent_in,
)
from pymon.traces.model import Split, Total, Trace
from pymon.traces.ranks import Ranks, communication_s, compare
from pymon.views.document import FORMAT_VERSION, Json, iso_time
from pymon.views.page import GAP, Block, LabelledText, Table, Text
from pymon.views.terminal import Terminal

_MOST_RANKS, _NARROWEST_NAME = 8, 8
NAME_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::")


def to_text(traces: Sequence[Trace], terminal: Terminal, limit: int) -> str:
    """Show one trace, or compare several and show the slowest. A `limit` of 0 shows every row."""
    if len(traces) == 1:
        return terminal.render(_trace_page(traces[0], advise(traces[0]), limit))
    ranks = compare(traces)
    blocks = [*_ranks_page(ranks, len(traces), limit), GAP]
    if ranks.doubt:
        blocks.append(Text("Give pymon trace one of these files to see its figures."))
    else:
        blocks += _trace_page(ranks.traces[0], advise_ranks(ranks), limit)
    return terminal.render(blocks)


def _ranks_page(ranks: Ranks, files: int, limit: int) -> Iterator[Block]:
    title = words.count(files, "trace")
    if len(ranks.traces) < files:
        title += f", of which each rank's latest is compared ({len(ranks.traces)})"
    yield Text(title, "heading")
    yield from (LabelledText("Ranks", about_ranks(ranks), "bad" if ranks.slow else ""), GAP)
    shown = ranks.traces[: max(limit, _MOST_RANKS) if limit else None]
    parent = os.path.commonpath([trace.path.absolute().parent for trace in ranks.traces])
    table = Table.of_rows(_rank_cells(trace, parent) for trace in shown)
    yield table.with_column("File", narrowest=_NARROWEST_NAME)
    if hidden := len(ranks.traces) - len(shown):
        yield Text(f"And {hidden:,} more. -n 0 lists all.", "quiet")


def _rank_cells(trace: Trace, parent: str) -> dict[str, str]:
    loader_s, waiting_s = trace.loader_wait_s, communication_s(trace)
    return {
        "File": os.path.relpath(trace.path, parent),
        "Rank": "-" if trace.rank is None else str(trace.rank),
        "Step": "-" if trace.step_s is None else step_time(trace.step_s),
        "Kernels": percent(trace.share(trace.kernel_busy_s)) if trace.split else "-",
        "Loader": "-" if loader_s is None else percent(loader_s / trace.duration_s),
        "Communication": percent(waiting_s / trace.duration_s) if waiting_s else "-",
    }


def _trace_page(trace: Trace, advice: TraceAdvice, limit: int) -> Iterator[Block]:
    yield from (Text(f"Trace {trace.path.name}", "heading"), Text(_details(trace)), GAP)
    yield from (
        LabelledText("Verdict", advice.verdict, "strong"),
        LabelledText("Do", advice.change),
        GAP,
    )
    if trace.split:
        yield from _split(trace, trace.split)
    if trace.loader_wait_s is not None:
        yield LabelledText("Loader", _loader(trace, trace.loader_wait_s))
    kernels_s = sum(kernel.total_s for kernel in trace.kernels)
    if trace.kernels:
        launching = [operator for operator in trace.operators if operator.gpu_s]
        yield from _top("Operator", "GPU time", launching[: limit or None], kernels_s)
        yield from _top("Kernel", "GPU time", trace.kernels[: limit or None], kernels_s)
    else:
        cpu_s = sum(operator.cpu_s for operator in trace.operators)
        yield from _top("Operator", "CPU time", trace.operators[: limit or None], cpu_s)


def _details(trace: Trace) -> str:
    parts = [step_time(trace.duration_s)]
    if trace.step_s is not None:
        parts.append(f"{words.count(trace.steps, 'step')} of {step_time(trace.step_s)}")
    if gpus := len(trace.gpu_busy_s):
        model = (trace.gpu_name or "").removeprefix("NVIDIA ")
        parts.append(f"{gpus} x {model}" if model else words.count(gpus, "GPU"))
    if trace.rank is not None:
        parts.append(f"rank {trace.rank}" + (f" of {trace.world_size}" if trace.world_size else ""))
    return ", ".join(parts)


def _split(trace: Trace, split: Split) -> Iterator[LabelledText]:
    gpus = len(trace.gpu_busy_s)
    busy_pct = percent_in(trace, split, "compute", "communication")
    text = f"{trace.kernel_count:,} ran, for {busy_pct} of the time"
    busy = sorted(trace.gpu_busy_s.values())
    low, high = (percent(busy_s / trace.duration_s) for busy_s in (busy[0], busy[-1]))
    yield LabelledText("Kernels", text if low == high else f"{text} (from {low} to {high}, by GPU)")
    label = "Time" if gpus == 1 else "Per GPU"
    for part, time_s in split._asdict().items():
        if time_s:
            figures = f"{percent_in(trace, split, part):>4}{step_time(time_s / gpus):>9}"
            yield LabelledText(label, f"{figures}  {PART_NAMES[part]}")
            label = ""


def _loader(trace: Trace, wait_s: float) -> str:
    workers = {True: ", with workers", False: ", with no workers", None: ""}
    return f"{step_time(wait_s)} inside it in all{workers[trace.loader_has_workers]}"


def _top(what: str, time: str, totals: Sequence[Total], whole_s: float) -> Iterator[Block]:
    if not totals or not whole_s:
        return
    table = Table.of_rows(
        {
            what: NAME_NOISE.sub("", total.name),
            "Count": f"{total.count:,}",
            time: step_time(total.total_s),
            "Share": percent(total.total_s / whole_s),
        }
        for total in totals
    )
    # A kernel's name ends in its arguments, so its start is the part to keep.
    table = table.with_column(what, narrowest=_NARROWEST_NAME, keeps_start=what == "Kernel")
    yield from (GAP, table)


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
