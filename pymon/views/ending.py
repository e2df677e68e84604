"""Puts into words how far a job got, and how many jobs failed for each cause."""

from collections.abc import Sequence

from pymon.analysis.ending import needed_s
from pymon.analysis.model import Summary
from pymon.output.model import RunProgress
from pymon.text import words

_MOST_CAUSES = 3


def position(progress: RunProgress) -> str:
    """Format as `Step 14,184 of 50,000 (28%), 1.3s each`."""
    text = f"{'Epoch' if progress.counts_epochs else 'Step'} {progress.step or 0:,}"
    if progress.total_steps:
        text += f" of {progress.total_steps:,} ({words.percent(100 * (progress.done_share or 0))})"
    if progress.time_per_step_s:
        text += f", {words.step_time(progress.time_per_step_s)} each"
    return text


def forecast(summary: Summary) -> str:
    """Say how long the whole run takes at its pace, unless it has finished."""
    progress, job = summary.progress, summary.job
    if (
        not progress
        or not progress.remaining_s
        or (summary.ended and job and job.state == "COMPLETED" and not summary.failure)
    ):
        return ""
    verb = "It would have needed" if summary.ended and (job or summary.failure) else "It needs"
    if job and job.time_limit_s and (needs_s := needed_s(progress, job)):
        return f". {verb} {words.duration(needs_s)} of its {words.duration(job.time_limit_s)}."
    return f". {verb} another {words.duration(progress.remaining_s)}."


def failed(causes: Sequence[tuple[str, int]], total: int, noun: str) -> str:
    """Format as `412 of 500 tasks failed, 409 of them at data.py:31`."""
    count = sum(number for _, number in causes)
    text = f"{count:,} of {words.count(total, noun)} failed"
    if len(causes) == 1:
        return f"{text}, {'all ' * (count > 1)}{causes[0][0]}"
    (cause, number), *others = causes
    parts = [f"{number:,} of them {cause}", *(f"{n:,} {c}" for c, n in others[: _MOST_CAUSES - 1])]
    if rest := sum(number for _, number in causes[_MOST_CAUSES:]):
        parts.append(f"{rest:,} otherwise")
    return f"{text}, {words.listing(parts)}"
