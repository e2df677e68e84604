"""The top of the screen: which job this is, and what became of it."""

from collections import Counter
from datetime import UTC, datetime

from pymon.analysis import words
from pymon.analysis.model import Summary
from pymon.store.job import Job
from pymon.views.page import Page

_LONGEST_NAME = 120
_MOST_ATTEMPTS = 4
_NO_LIMIT_S = 365 * 86400  # What Slurm gives a job in a partition without one


def write_identity(page: Page, summary: Summary) -> None:
    job = summary.job
    if job is None:
        page.paragraph(f"Log {summary.path.name}" if summary.path else "Log", "bold")
        length = words.duration(summary.span.seconds) if summary.span else "Unknown duration"
        page.paragraph(", ".join([length, *_start(summary), *_hardware(summary)]))
        return
    kind = "Array" if summary.is_array else "Heterogeneous job" if summary.tasks else "Job"
    name = job.name or ""
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    page.paragraph(f"{kind} {job.id}  {name}".rstrip(), "bold")
    state = _task_states(summary) if summary.is_array else _state(summary, job)
    page.paragraph(", ".join([state, *_start(summary)]))
    owner = [f"user {job.user}"] if job.user else []
    partition = [f"partition {job.partition}"] if job.partition else []
    if details := [*_hardware(summary), *owner, *partition]:
        page.paragraph(", ".join(details))
    if job.attempts > 1 and not summary.tasks:
        page.paragraph(_history(summary, job))


def _state(summary: Summary, job: Job) -> str:
    state = job.state or ("Ended (state unknown)" if summary.ended else "Not known to have ended")
    if summary.ended and job.exit_signal:
        state += f" (signal {job.exit_signal})"
    elif summary.ended and job.exit_code:
        state += f" (exit code {job.exit_code})"
    elapsed = job.elapsed_s
    if elapsed is None and summary.attempts:
        elapsed = summary.attempts[-1].span.seconds
    if elapsed is None:
        return state
    limited = job.time_limit_s and job.time_limit_s < _NO_LIMIT_S
    limit = f" of {words.duration(job.time_limit_s or 0)}" if limited else ""
    return f"{state} {'after' if summary.ended else 'for'} {words.duration(elapsed)}{limit}"


def _task_states(summary: Summary) -> str:
    states = Counter(task.job.state or "unknown" for task in summary.tasks if task.job)
    counts = ", ".join(f"{number} {state}" for state, number in states.most_common())
    return f"{words.count(len(summary.tasks), 'task')} recorded: {counts}"


def _start(summary: Summary) -> list[str]:
    if summary.span is None or not summary.has_dates:
        return []
    start = datetime.fromtimestamp(summary.span.start, UTC)
    if summary.job is None:  # A log's times are in a zone that it seldom names.
        return [f"from {start:%Y-%m-%d %H:%M}"]
    return [f"started {start.astimezone():%Y-%m-%d %H:%M %Z}"]


def _hardware(summary: Summary) -> list[str]:
    models = Counter((gpu.name or "").removeprefix("NVIDIA ") for gpu in summary.gpus)
    if summary.is_array:
        names = [name for name in models if name]
    else:
        names = [f"{n} x {name}" if name else words.count(n, "GPU") for name, n in models.items()]
    nodes = list(summary.job.nodes) if summary.job else []
    nodes = nodes or list(dict.fromkeys(gpu.node for gpu in summary.gpus if gpu.node))
    where = words.listing(nodes) if len(nodes) <= 2 else words.count(len(nodes), "node")
    parts = [words.listing(names, 3), f"on {where}" if where else ""]
    return [" ".join(filter(None, parts))] if any(parts) else []


def _history(summary: Summary, job: Job) -> str:
    attempts = [
        f"{words.duration(each.span.seconds)} on {words.listing(each.nodes, 2)}"
        for each in summary.attempts
    ]
    return f"Requeued: {job.attempts} attempts, shown as one history" + (
        f" ({words.listing(attempts, _MOST_ATTEMPTS)})" if attempts else ""
    )
