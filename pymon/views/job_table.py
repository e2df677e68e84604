"""Formats the table that `pymon list` prints."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain, repeat
from typing import Any

from pymon.job import Job
from pymon.views.page import Table

_NARROWEST_NAME = 12


def table(jobs: Sequence[Job], verdicts: Sequence[Mapping[str, Any]] = ()) -> Table:
    """Make a row for each job. `verdicts` has the first jobs' `util_mean_pct` and `verdict`."""
    known = chain(verdicts, repeat({} if verdicts else None))
    rows = [_cells(job, verdict) for job, verdict in zip(jobs, known, strict=False)]
    shown = Table.of_rows(rows, texts=("CLUSTER", "STATE", "STARTED", "VERDICT", "NAME"))
    if len({job.cluster for job in jobs}) == 1:
        shown = shown.without("CLUSTER")
    if all(job.attempts == 1 for job in jobs):
        shown = shown.without("ATTEMPTS")
    shown = shown.dropping("STARTED", "ATTEMPTS", "GPUS", "ELAPSED", "UTIL", "VERDICT")
    return shown.with_column("NAME", narrowest=_NARROWEST_NAME, keeps_start=True)


def _cells(job: Job, verdict: Mapping[str, Any] | None) -> dict[str, str]:
    start = job.past_attempts[0].start_time if job.past_attempts else job.start_time
    cells = {
        "JOB": job.id,
        "CLUSTER": job.cluster,
        "STATE": job.state,
        "STARTED": start and _when(start),
        "ELAPSED": None if job.run_time_s is None else _duration(job.run_time_s),
        "ATTEMPTS": str(job.attempts),
        "GPUS": None if job.gpus is None else str(job.gpus),
    }
    if verdict is not None:
        util = verdict.get("util_mean_pct")
        cells["UTIL"] = None if util is None else f"{util:.0f}%"
        cells["VERDICT"] = verdict.get("verdict")
    cells["NAME"] = job.name
    return {title: text or "-" for title, text in cells.items()}


def _when(moment: datetime) -> str:
    local = moment.astimezone()
    return local.strftime("%b %d %H:%M" if local.year == datetime.now().year else "%b %d  %Y")


def _duration(seconds: float) -> str:
    """Format a duration as squeue does."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"
