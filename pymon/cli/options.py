"""Defines the arguments and options that commands share, and loads what they name."""

import functools
import os
import re
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

from pymon import logs, store
from pymon.cli.output import progress_bar
from pymon.config import expand, load_config
from pymon.errors import PymonError, UsageError
from pymon.interval import parse_interval
from pymon.job_spec import JobSpec
from pymon.logs.options import DATE_ORDERS, MAX_GPUS, STDIN, LogOptions
from pymon.system.limits import affordable_workers
from pymon.text.number_text import COMMA, POINT
from pymon.text.words import printable

if TYPE_CHECKING:
    from pymon.analysis.model import Summary
    from pymon.run import Run

_Command = TypeVar("_Command", bound=Callable[..., object])
_MAX_COMPLETIONS = 200
_MOST_WORKERS = 8  # A summary is usually made on a login node.
_UNIT_S = {"s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_AMOUNT = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_UNIT_S)}) ?")
_CLOCK = re.compile(r"([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])")
DECIMAL_MARKS = {"point": POINT, "comma": COMMA}


def not_empty(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """Reject an empty value, so that an unset shell variable does not select the default."""
    if text == "":
        raise click.BadParameter("it is empty. Give a value, or leave it out.")
    return text


def complete_job(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """Offer the ids of recent jobs for shell completion."""
    from pymon.recording.layout import safe_name

    if "/" in typed or typed.startswith((".", "~")):
        return [CompletionItem(typed, type="file")]
    try:
        recordings = store.list_jobs(
            cluster=context.params.get("cluster"),
            root=context.params.get("root"),
            limit=_MAX_COMPLETIONS,
        )
    except (PymonError, OSError):
        return []
    names = {recording.job.id: recording.job.name for recording in reversed(recordings)}
    return [
        CompletionItem(job_id, help=printable(name) if name else None)
        for job_id, name in reversed(names.items())
        # The shell inserts a completion unquoted.
        if job_id.startswith(typed) and safe_name(job_id) == job_id.replace("+", "-")
    ]


def job_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Add JOB, which may also be given with -j, as to Slurm's commands."""

    @click.argument("job", required=False, callback=not_empty, shell_complete=complete_job)
    @jobs_option
    @functools.wraps(command)
    def with_job(job: str | None, flagged: tuple[str, ...], **others: Any) -> None:
        if len(jobs := [*filter(None, [job]), *flagged]) > 1:
            raise UsageError(f"Give one job. For several: pymon compare {shlex.join(jobs)}")
        command(job=jobs[0] if jobs else None, **others)

    return with_job


def jobs_option(command: _Command) -> _Command:
    """Add -j, whose list of jobs the command receives as `flagged`."""

    def split(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
        # A comma within brackets belongs to one array's tasks.
        jobs = tuple(job for text in texts for job in re.split(r",(?![^\[]*\])", text))
        return tuple(not_empty(context, option, job) for job in jobs)

    option = click.option(
        *("-j", "--job", "--jobs", "flagged"),
        metavar="JOB",
        multiple=True,
        callback=split,
        shell_complete=complete_job,
        help="The same as JOB.",
    )
    return option(command)


def location_options(command: _Command) -> _Command:
    """Add --cluster and --dir, which the command receives as `cluster` and `root`."""
    cluster = click.option(
        "--cluster",
        metavar="NAME",
        callback=not_empty,
        help="The cluster to look at, if several share your recordings.",
    )
    root = click.option(
        "--dir",
        "root",
        type=click.Path(file_okay=False, readable=False),
        metavar="PATH",
        callback=not_empty,
        help="Look under PATH, as given to --dir or --gpu-monitor-dir when recording.",
    )
    return cluster(root(command))


def seconds_in(text: str) -> float | None:
    """Convert `90s`, `1h30m`, `30d` or `1:30:00`. A bare number, in no clear unit, gives None."""
    spelled = _CLOCK.sub(r"\1h\2m\3s", text)
    if not spelled or _AMOUNT.sub("", spelled):
        return None
    return sum(float(number) * _UNIT_S[unit] for number, unit in _AMOUNT.findall(spelled))


def duration(text: str) -> float:
    """Convert an option's length of time to seconds."""
    if (seconds := 0.0 if text == "0" else seconds_in(text)) is None:
        raise click.BadParameter(
            f"{text!r} is not a length of time. Write one like 90s, 1h30m or 1:30:00."
        )
    return seconds


def age(text: str) -> float:
    """Convert an option's time ago, or a local date such as `2026-01-31`, to Unix seconds."""
    # A bare m is refused: taking months for minutes would make `prune` delete everything.
    if (seconds := seconds_in(text)) is not None and not re.search("m(?!in)|:", text):
        return max(time.time() - seconds, 86400.0)
    with suppress(ValueError, OverflowError):
        if "-" in text:
            return max(datetime.fromisoformat(text).timestamp(), 86400.0)
    raise click.BadParameter(
        f"{text!r} is not an age or a date. Write one like 90d, 12h, 30min, 4w, 1y or 2026-01-31."
    )


def log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for reading a log, which the command receives together as `log`."""

    @click.option(
        "--columns",
        metavar="NAMES",
        callback=not_empty,
        help="The columns of a log with no header, such as utilization.gpu,memory.used",
    )
    @click.option(
        "--interval", metavar="TIME", help="Time between samples, for a log with no timestamps."
    )
    @click.option(
        "--gpus",
        type=click.IntRange(1, MAX_GPUS),
        metavar="N",
        help="How many GPUs take turns in a log that does not name them.",
    )
    @click.option(
        "--date-order",
        type=click.Choice(DATE_ORDERS),
        help="How to read a log's dates, such as 03/09/2026.",
    )
    @functools.wraps(command)
    def with_options(
        columns: str | None, interval: str | None, gpus: int, date_order: str, **others: Any
    ) -> None:
        interval_s = None if interval is None else parse_interval(interval) / 1000
        log = LogOptions(columns=columns, interval_s=interval_s, gpus=gpus, date_order=date_order)
        command(log=log, **others)

    return with_options


def job_or_log(command: Callable[..., None]) -> Callable[..., None]:
    """Add JOB, where to look for it, and how to read a log. The command receives a `JobSpec`."""

    @job_argument
    @location_options
    @log_options
    @functools.wraps(command)
    def with_spec(
        job: str | None, cluster: str | None, root: str | None, log: LogOptions, **others: Any
    ) -> None:
        has_options = log != LogOptions()
        if job is None and (has_options or logs.stdin_holds_a_log()):
            job = STDIN
        if has_options and not logs.is_log(job):
            store.find(job, cluster=cluster, root=root)  # A mistyped file name gets its own error.
            raise UsageError(
                f"{job} is a recording. "
                "--columns, --interval, --gpus and --date-order are for logs."
            )
        command(JobSpec(job, cluster, root, log), **others)

    return with_spec


def load_runs(spec: JobSpec) -> list["Run"]:
    """Load a job or a log, with a progress bar."""
    disable_arrow_signals()
    with progress_bar("Reading", in_bytes=True) as progress:
        return spec.load(progress)


def summarize(spec: JobSpec, rate: str | None = None) -> "Summary":
    """Summarise a job or a log, with a progress bar, and a large array on several cores."""
    disable_arrow_signals()
    with progress_bar("Reading", in_bytes=spec.is_log) as progress:
        return spec.summarize(rate, affordable_workers(_MOST_WORKERS), progress)


def disable_arrow_signals() -> None:
    """Disable Arrow's Ctrl-C handler, which aborts the process if its thread cannot start."""
    import pyarrow as pa

    pa.enable_signal_handlers(False)


def roots_to_read(root: str | None, everyone: bool) -> list[str]:
    """List where the caller's recordings are, or everyone's. `root` is the value of --dir."""
    from pymon.store.directories import roots_of_everyone

    config = load_config(with_users_file=not everyone)
    config = config._replace(dir=root) if root else config
    if root and "%u" not in root and not os.path.isdir(expand(root)):
        raise UsageError(f"There is no directory {root}. Check --dir.")
    others = roots_of_everyone(config) if everyone else []
    return [os.path.abspath(path) for path in (config.root, *others)]


def output_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    kind = click.Path(readable=False)
    return click.option("-o", "--output", metavar="FILE", type=kind, callback=not_empty, help=help)


def title_option(command: _Command) -> _Command:
    help = "The title of the page or figure."
    return click.option("--title", metavar="TEXT", callback=not_empty, help=help)(command)
