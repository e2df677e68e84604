"""Formats the table that `pymon list` prints."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain, repeat
from typing import Any

from rich.cells import cell_len, set_cell_size

from pymon.job import Job
from pymon.views.terminal import GAP, Page, Terminal
from pymon.words import printable

Verdict = Mapping[str, Any]

_NARROWEST_NAME = 12
_RIGHT_ALIGNED = ("ELAPSED", "ATTEMPTS", "GPUS", "UTIL")
_DROPPED_IN_TURN = ("STARTED", "ATTEMPTS", "GPUS", "ELAPSED", "UTIL", "VERDICT")


def rows(jobs: Sequence[Job]) -> list[list[str]]:
    """Return the heading and every cell of each job."""
    cells = [_cells(job, None) for job in jobs]
    return [list(cells[0]), *(list(row.values()) for row in cells)]


def lines(jobs: Sequence[Job], width: int, verdicts: Sequence[Verdict] = ()) -> list[str]:
    """Return the heading and a line for each job, dropping columns and shortening names to fit."""
    known = chain(verdicts, repeat({} if verdicts else None))
    rows = [_cells(job, verdict) for job, verdict in zip(jobs, known, strict=False)]
    rows.insert(0, {title: title for title in rows[0]})
    widths = {title: max(cell_len(row[title]) for row in rows) for title in rows[0]}
    name_width = widths.pop("NAME")
    if len({job.cluster for job in jobs}) == 1:
        del widths["CLUSTER"]
    if all(job.attempts == 1 for job in jobs):
        del widths["ATTEMPTS"]

    def used() -> int:
        return sum(size + GAP for size in widths.values())

    for title in _DROPPED_IN_TURN:
        if width - used() < min(name_width, _NARROWEST_NAME):
            widths.pop(title, None)
    name_width = max(width - used(), len("NAME"))
    page = Page(Terminal(used() + name_width))  # Wider than `width`, rather than cut an id
    page.table(
        [[*(row[key] for key in widths), _cut(row["NAME"], name_width)] for row in rows],
        "".join(">" if title in _RIGHT_ALIGNED else "<" for title in [*widths, "NAME"]),
    )
    return str(page).splitlines()


def _cells(job: Job, verdict: Verdict | None) -> dict[str, str]:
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
    return {title: printable(text or "-") for title, text in cells.items()}


def _cut(name: str, width: int) -> str:
    return name if cell_len(name) <= width else set_cell_size(name, width - 3) + "..."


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
