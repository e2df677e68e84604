"""Defines the arguments and options that commands share, and loads or writes what they name."""

import functools
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click
from click.shell_completion import CompletionItem

from pymon import api, logs, store
from pymon.config import expand, load_config
from pymon.errors import PymonError, UsageError
from pymon.interval import parse_interval
from pymon.logs.options import DATE_ORDERS, MAX_GPUS, LogOptions
from pymon.words import printable

_Command = TypeVar("_Command", bound=Callable[..., object])
_MAX_COMPLETIONS = 200
_UNIT_S = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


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


def parse_age(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Convert an age such as `30d`, or a local date such as `2026-01-31`, to Unix seconds."""
    if text is None:
        return None
    if age := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([shdwy]|min)", text):
        return max(time.time() - float(age[1]) * _UNIT_S[age[2]], 86400.0)
    try:
        if "-" in text:
            return max(datetime.fromisoformat(text).timestamp(), 86400.0)
    except (ValueError, OverflowError):
        pass
    # A bare m is refused: taking months for minutes would make `prune` delete everything.
    raise click.BadParameter(
        f"{text!r} is not an age or a date. Write one like 90d, 12h, 30min, 4w, 1y or 2026-01-31."
    )


if TYPE_CHECKING:
    from pymon.analysis.rules import Rules
    from pymon.run import Run

STDOUT = "-"
_BAR_AFTER_S = 0.5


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


def load_runs(
    job: str | None, cluster: str | None, root: str | None, log: LogOptions, strict: bool = True
) -> list["Run"]:
    """Load a job or a log. If `strict`, refuse log options with a job."""
    has_options = log != LogOptions()
    if job is None and (has_options or logs.stdin_holds_a_log()):
        job = logs.STDIN
    if job is not None and logs.is_log(job):
        return [load_log(job, log)]
    _disable_arrow_signals()
    runs = api.load_all(job, cluster=cluster, root=root)
    if has_options and strict:
        raise UsageError(
            f"{job} is a recording. --columns, --interval, --gpus and --date-order are for logs."
        )
    return runs


def load_log(path: str, log: LogOptions) -> "Run":
    from pymon.logs.reading import read_log

    _disable_arrow_signals()
    with progress_bar("Reading", in_bytes=True) as progress:
        return read_log(path, log, progress)


def _disable_arrow_signals() -> None:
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


def site_rules() -> "Rules":
    """Return the configured thresholds and advice, with any problems found in the settings."""
    from pymon.analysis.rules import Rules

    return Rules.of_site(load_config())


@contextmanager
def progress_bar(title: str, in_bytes: bool = False) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that reports progress. A bar appears on a terminal if the work is slow."""
    show_at = time.monotonic() + _BAR_AFTER_S
    bar = None

    def update(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() > show_at and sys.stderr and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            count = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
            columns = (title, progress.BarColumn(), count, progress.TimeRemainingColumn())
            bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
            stack.enter_context(bar).add_task(title, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    with ExitStack() as stack:
        yield update


def output_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    kind = click.Path(readable=False)
    return click.option("-o", "--output", metavar="FILE", type=kind, callback=not_empty, help=help)


def title_option(command: _Command) -> _Command:
    help = "The title of the page or figure."
    return click.option("--title", metavar="TEXT", callback=not_empty, help=help)(command)


def kind_of(output: str, kinds: tuple[str, ...]) -> str:
    """Choose a format by the file's extension. Standard output gets the first of `kinds`."""
    kind = kinds[0] if output == STDOUT else Path(output).suffix.lower().removeprefix(".")
    if kind not in kinds:
        endings = ", ".join(f".{known}" for known in kinds)
        raise UsageError(f"Cannot tell the format of {output}. End its name with one of: {endings}")
    return kind


@contextmanager
def writing(
    output: str, inputs: Iterable[Path | None] = (), option: str = "-o"
) -> Iterator[BinaryIO]:
    """Open the output. A file is written atomically, and never over or among the `inputs`."""
    if output == STDOUT:
        yield sys.stdout.buffer
        return
    path = Path(output).expanduser()
    is_stream = path.exists() and not path.is_file() and not path.is_dir()
    path = path if is_stream else path.resolve()
    for read in map(Path.resolve, filter(None, inputs)):
        if path == read or (path.parent.parent == read and path.suffix == ".parquet"):
            raise UsageError(f"{output} would overwrite or add to the data being read. Change -o.")
    temporary = path if is_stream else path.with_name(f".pymon-{os.urandom(4).hex()}")
    try:
        with temporary.open("wb") as file:
            yield file
        if not is_stream:
            temporary.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise PymonError(f"{output} cannot be written: {reason}. Change {option}.") from None
    finally:
        if not is_stream:
            with suppress(OSError):
                temporary.unlink()
    click.echo(f"Wrote {printable(output)}", err=True)
