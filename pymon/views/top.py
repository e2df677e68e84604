"""Shows the running jobs for `pymon top`: as a table, a live screen or JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import starmap

from pymon.live.recent import RecentGpu
from pymon.live.running import Snapshot
from pymon.live.standing import RunningJob
from pymon.text import words
from pymon.views.page import GAP, Block, Table, Text
from pymon.views.screen import live_screen
from pymon.views.terminal import Terminal

_REFRESH_S = 5.0
_CPU_SHARE = 0.05  # Of one core, since this usually runs on a login node
_LONGEST_NAME = 16
_PIPED_WIDTH = 200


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
    started, snapshot = time.process_time(), take()  # An error here stays visible.
    with live_screen() as screen:
        while True:
            beside = len(to_text(snapshot, node, screen.terminal, 0).splitlines()) + 3
            text = to_text(snapshot, node, screen.terminal, max(screen.height - beside, 1))
            pause_s = max(_REFRESH_S, (time.process_time() - started) / _CPU_SHARE)
            if not screen.show(f"{text}\nPress q to quit.", pause_s):
                return
            started, snapshot = time.process_time(), take()


def to_text(snapshot: Snapshot, node: str | None, terminal: Terminal, most_jobs: int) -> str:
    return terminal.render(_page(snapshot, node, most_jobs))


def _page(snapshot: Snapshot, node: str | None, most_jobs: int) -> Iterator[Block]:
    jobs, place = snapshot.jobs, f" on {node}" if node else ""
    only_user = jobs[0].user if len({job.user for job in jobs}) == 1 < len(jobs) else None
    if not jobs:
        yield Text(f"No recorded job that has GPUs is running{place}.")
    else:
        gpus = words.count(sum(job.gpu_count for job in jobs), "GPU")
        wasted = sum(job.wasted_gpus or 0.0 for job in jobs)
        clock = time.strftime("%T", time.localtime(snapshot.time))
        whose = f" of {only_user}" if only_user else ""
        heading = f"{clock}  {words.count(len(jobs), 'job')}{whose}{place}, with {gpus}."
        yield from (Text(f"{heading} Idle lately: {wasted:.1f} GPUs' worth.", "heading"), GAP)
    if shown := jobs[:most_jobs]:
        yield _job_table(shown).without("USER") if only_user else _job_table(shown)
    if len(jobs) > len(shown):
        yield Text(f"And {len(jobs) - len(shown):,} more. A pipe, as in `| less`, gets them all.")
    held = sorted(((g, job) for job in jobs for g in job.gpus), key=lambda it: it[0].minor or 0)
    if node and held:
        yield from (GAP, Table.of_rows(starmap(_gpu_cells, held), texts=("JOB", "USER")))
    if unrecorded := snapshot.unrecorded:
        yield from (GAP, Text(f"Running without a recording: {words.listing(unrecorded, 5)}."))
        yield Text(f"To record one from now on: pymon attach {unrecorded[0]}")
    if skipped := snapshot.skipped:
        counts = ", ".join(f"{len(paths):,} {reason}" for reason, paths in skipped.items())
        yield from (GAP, Text(f"Directories that were not read: {counts}. --json lists them."))


def _job_table(jobs: Sequence[RunningJob]) -> Table:
    table = Table.of_rows(map(_job_cells, jobs), texts=("CLUSTER", "USER", "NAME", "SO FAR"))
    if len({job.cluster for job in jobs}) == 1:
        table = table.without("CLUSTER")
    if all(job.remaining_s is None for job in jobs):
        table = table.without("NEEDS")
    table = table.dropping("NAME", "MEM", "LEFT", "CLUSTER", "NEEDS", "USER")
    return table.with_column("NAME", widest=_LONGEST_NAME)


def _job_cells(job: RunningJob) -> dict[str, str]:
    remark = job.finding.title if job.finding else ""
    if job.state != "RUNNING":
        remark = (job.state or "").capitalize()
    elif job.finishes_in_time is False and not remark.startswith("Will time out"):
        remark = f"{remark}; may time out" if remark else "Will time out at this pace"
    return {
        "JOB": job.job,
        "CLUSTER": job.cluster or "-",
        "USER": job.user or "-",
        "NAME": job.name or "-",
        "GPUS": str(job.gpu_count),
        "UTIL": _percent(job.util_pct),
        "MEM": _percent(job.memory_pct),
        "IDLE": _idle(job),
        "LEFT": "-" if job.time_left_s is None else words.duration(job.time_left_s),
        "NEEDS": "-" if job.remaining_s is None else words.duration(job.remaining_s),
        "SO FAR": remark,
    }


def _gpu_cells(gpu: RecentGpu, job: RunningJob) -> dict[str, str]:
    used, total = gpu.memory_used_mib, gpu.memory_total_mib
    return {
        "DEVICE": "?" if gpu.minor is None else f"nvidia{gpu.minor}",
        "JOB": job.job,
        "USER": job.user or "-",
        "UTIL": _percent(gpu.util_pct),
        "GiB": "?" if used is None or not total else f"{used / 1024:.0f}/{total / 1024:.0f}",
        "POWER": "?" if gpu.power_w is None else f"{gpu.power_w:.0f}W",
        "IDLE": _idle(gpu),
    }


def _percent(value: float | None) -> str:
    return "?" if value is None else words.percent(value)


def _idle(which: RunningJob | RecentGpu) -> str:
    if not which.idle_s:
        return "?" if which.idle_s is None else "-"
    return (">" if which.idle_longer else "") + words.duration(which.idle_s)
