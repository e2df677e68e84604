"""Shows the running jobs for `pymon top`: as a table, a live screen or JSON."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pymon import words
from pymon.live.recent import RecentGpu
from pymon.live.running import Snapshot
from pymon.live.standing import RunningJob
from pymon.views.keys import quit_key
from pymon.views.terminal import GAP, NARROWEST, Page, Terminal

_REFRESH_S = 5.0
_CPU_SHARE = 0.05  # Of one core, since this usually runs on a login node
_LONGEST_NAME = 16
_RIGHT_ALIGNED = ("GPUS", "UTIL", "MEM", "IDLE", "LEFT", "NEEDS")
_DROPPED_IN_TURN = ("NAME", "MEM", "LEFT", "CLUSTER", "NEEDS", "USER")
_PIPED_WIDTH = 200


def on_node(snapshot: Snapshot, node: str) -> Snapshot:
    """Keep the jobs on that node, and of their GPUs that node's. Their figures stay the job's."""
    jobs = [
        replace(job, gpus=tuple(gpu for gpu in job.gpus if gpu.node == node))
        for job in snapshot.jobs
        if node in job.nodes
    ]
    return replace(snapshot, jobs=jobs)


def to_json(snapshot: Snapshot) -> str:
    jobs = [
        vars(job)
        | {"finding": job.finding and job.finding._asdict(), "gpus": list(map(vars, job.gpus))}
        for job in snapshot.jobs
    ]
    when = time.strftime("%FT%TZ", time.gmtime(snapshot.time))
    return json.dumps(
        {"time": when, "jobs": jobs, "skipped": snapshot.skipped, "unrecorded": snapshot.unrecorded}
    )


def print_once(snapshot: Snapshot, node: str | None) -> None:
    terminal = replace(Terminal.of(sys.stdout), width=_PIPED_WIDTH)
    print(to_text(snapshot, node, terminal, len(snapshot.jobs)))


def show_screen(take: Callable[[], Snapshot], node: str | None) -> None:
    """Redraw the terminal until `q` is pressed."""
    console, terminal = Console(), Terminal.of(sys.stdout)  # Before `Live` replaces sys.stdout
    started, snapshot = time.process_time(), take()  # An error here stays visible.
    with Live(console=console, screen=True, auto_refresh=False) as live, quit_key() as wait:
        while True:
            terminal = replace(terminal, width=max(console.width, NARROWEST))
            beside = len(to_text(snapshot, node, terminal, 0).splitlines()) + 3
            text = to_text(snapshot, node, terminal, max(console.height - beside, 1))
            live.update(Text.from_ansi(f"{text}\nPress q to quit.", no_wrap=True), refresh=True)
            if wait(max(_REFRESH_S, (time.process_time() - started) / _CPU_SHARE)):
                return
            started, snapshot = time.process_time(), take()


def to_text(snapshot: Snapshot, node: str | None, terminal: Terminal, most_jobs: int) -> str:
    page, jobs = Page(terminal), snapshot.jobs
    place = f" on {node}" if node else ""
    if not jobs:
        page.paragraph(f"No recorded job that has GPUs is running{place}.")
    else:
        gpus = words.count(sum(job.gpu_count for job in jobs), "GPU")
        wasted = sum(job.wasted_gpus or 0.0 for job in jobs)
        clock = time.strftime("%T", time.localtime(snapshot.time))
        heading = f"{clock}  {words.count(len(jobs), 'job')}{place}, with {gpus}."
        page.paragraph(f"{heading} Idle lately: {wasted:.1f} GPUs' worth.", "bold")
        page.blank()
    if shown := jobs[:most_jobs]:
        _write_jobs(page, shown)
    if len(jobs) > len(shown):
        page.paragraph(
            f"And {len(jobs) - len(shown):,} more. A pipe, as in `| less`, gets them all."
        )
    if node and jobs:
        page.blank()
        _write_gpus(page, jobs)
    if unrecorded := snapshot.unrecorded:
        page.blank()
        page.paragraph(f"Running without a recording: {words.listing(unrecorded, 5)}.")
        page.paragraph(f"To record one from now on: pymon attach {unrecorded[0]}")
    if skipped := {reason: len(paths) for reason, paths in snapshot.skipped.items()}:
        page.blank()
        counts = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
        page.paragraph(f"Directories that were not read: {counts}. --json lists them.")
    return str(page)


def _write_jobs(page: Page, jobs: Sequence[RunningJob]) -> None:
    cells = [_cells(page, job) for job in jobs]
    columns = {title: [title, *(row[title] for row in cells)] for title in cells[0]}
    for title in ("CLUSTER", "USER"):
        if set(columns[title][1:]) == {cells[0][title]} and (title == "CLUSTER" or len(jobs) > 1):
            del columns[title]
    if all(job.remaining_s is None for job in jobs):
        del columns["NEEDS"]
    widths = dict(zip(columns, page.widths(list(zip(*columns.values(), strict=True))), strict=True))
    for title in _DROPPED_IN_TURN:
        if sum(width + GAP for width in widths.values()) - GAP > page.terminal.width:
            widths.pop(title, None)
    rows = list(zip(*(columns[title] for title in widths), strict=True))
    page.table(rows, "".join(">" if title in _RIGHT_ALIGNED else "<" for title in widths))


def _cells(page: Page, job: RunningJob) -> dict[str, str]:
    remark = job.finding.title if job.finding else ""
    if job.state != "RUNNING":
        remark = (job.state or "").capitalize()
    elif job.finishes_in_time is False:
        remark = f"{remark}; may time out" if remark else "Will time out at this pace"
    return {
        "JOB": job.job,
        "CLUSTER": job.cluster or "-",
        "USER": job.user or "-",
        "NAME": page.shortened(job.name or "-", _LONGEST_NAME),
        "GPUS": str(job.gpu_count),
        "UTIL": _percent(job.util_pct),
        "MEM": _percent(job.memory_pct),
        "IDLE": _idle(job),
        "LEFT": "-" if job.time_left_s is None else words.duration(job.time_left_s),
        "NEEDS": "-" if job.remaining_s is None else words.duration(job.remaining_s),
        "SO FAR": remark,
    }


def _write_gpus(page: Page, jobs: Sequence[RunningJob]) -> None:
    held = sorted(((g, job) for job in jobs for g in job.gpus), key=lambda it: it[0].minor or 0)
    rows = [["DEVICE", "JOB", "USER", "UTIL", "GiB", "POWER", "IDLE"]]
    for gpu, job in held:
        used, total = gpu.memory_used_mib, gpu.memory_total_mib
        memory = "?" if used is None or not total else f"{used / 1024:.0f}/{total / 1024:.0f}"
        power = "?" if gpu.power_w is None else f"{gpu.power_w:.0f}W"
        label = "?" if gpu.minor is None else f"nvidia{gpu.minor}"
        readings = [_percent(gpu.util_pct), memory, power, _idle(gpu)]
        rows.append([label, job.job, job.user or "-", *readings])
    page.table(rows, "<<<>>>>")


def _percent(value: float | None) -> str:
    return "?" if value is None else words.percent(value)


def _idle(which: RunningJob | RecentGpu) -> str:
    if not which.idle_s:
        return "?" if which.idle_s is None else "-"
    return (">" if which.idle_longer else "") + words.duration(which.idle_s)
