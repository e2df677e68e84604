"""Defines `pymon import`, which adds to a recording with --into, and makes one with -o."""

import re
import shlex
from collections.abc import Iterator
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pymon import store
from pymon.cli.options import (
    DECIMAL_MARKS,
    complete_job,
    disable_arrow_signals,
    location_options,
    log_options,
    not_empty,
)
from pymon.cli.output import progress_bar
from pymon.errors import PymonError, UsageError
from pymon.logs.options import STDIN, LogOptions
from pymon.text import words
from pymon.text.words import printable

if TYPE_CHECKING:
    from pymon.importing.adding import ImportResult, Outcome
    from pymon.run import Run


def _parse_zone(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    if text is None:
        return None
    try:
        if re.match("[-+]", text):
            return datetime.strptime(text, "%z").tzinfo
        return ZoneInfo(text)
    except (ValueError, KeyError, OSError):
        raise click.BadParameter(
            f"{text!r} is not a time zone. Write one like UTC, Europe/Berlin or +05:30."
        ) from None


@click.command("import")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.option(
    "--into",
    "job",
    metavar="JOB",
    callback=not_empty,
    shell_complete=complete_job,
    help="The job whose recording gets what it logged.",
)
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="Also read the job's output, as `pymon tee` would. Its lines must have times.",
)
@click.option(
    "--timezone",
    "zone",
    metavar="ZONE",
    callback=_parse_zone,
    help="The zone of the output's times, such as UTC or Europe/Berlin.  [default: local]",
)
@click.option(
    "--decimal-mark",
    type=click.Choice(list(DECIMAL_MARKS)),
    help="With point, 1,234 in the output is 1234. With comma, it is 1.234.",
)
@location_options
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(readable=False),
    callback=not_empty,
    help="For GPU logs: the directory to create. It must be new or empty.",
)
@log_options
def import_command(
    paths: tuple[str, ...],
    job: str | None,
    patterns: tuple[str, ...],
    zone: tzinfo | None,
    decimal_mark: str | None,
    cluster: str | None,
    root: str | None,
    output: str | None,
    log: LogOptions,
) -> None:
    """Add what a job logged to its recording, or convert GPU logs into Parquet.

    With --into, it adds TensorBoard's scalars and profiler traces, and with --pattern the numbers
    in the job's output. From a directory it takes what overlaps the job. Nothing is added twice.

    \b
      pymon import runs/ --into 4711
      pymon import slurm-4711.out --into 4711 \\
        --pattern 'step (?P<step>\\d+).*loss (?P<loss>\\S+)'

    With -o, it converts GPU logs (nvidia-smi, gpustat, W&B and others). Several are treated as the
    nodes of one job, each named after its file, unless they have a host column or name the same
    GPUs by UUID. - is standard input.

    \b
      pymon import node*.csv -o run1
      pandas.read_parquet("run1/gpu")
    """
    if output is not None and job is None:
        if patterns or zone or decimal_mark or cluster or root:
            raise UsageError(
                "--pattern, --timezone, --decimal-mark, --cluster and --dir are for --into JOB."
            )
        return _convert_logs(paths, output, log)
    if job is None or output is not None:
        raise UsageError(
            "Give either --into JOB, to add what a job logged to its recording, or -o DIR, to "
            "convert GPU logs."
        )
    if log != LogOptions():
        raise UsageError("--columns, --interval, --gpus and --date-order are for GPU logs and -o.")

    from pymon.importing.adding import add_files
    from pymon.importing.output import Patterns

    recordings = store.find(job, cluster=cluster, root=root)
    options = Patterns(patterns, DECIMAL_MARKS.get(decimal_mark or ""), zone)
    with progress_bar("Reading") as progress:
        given = [Path(path).expanduser() for path in paths]
        result = add_files(given, recordings, options, progress)
    for line in _report(result, name_tasks=len(recordings) > 1):
        click.echo(printable(line), err=True)
    if not any(outcome.job_id for outcome in result.outcomes):
        found = result.outcomes or result.from_other_times
        hint = "" if patterns else " For a job's output, add --pattern."
        why = "" if found else f": there is no TensorBoard event file or trace there.{hint}"
        raise PymonError(f"Nothing was imported{why or '.'}")
    if not all(recording.ended for recording in recordings):
        click.echo("The job is not known to have ended. Import again later for the rest.", err=True)
    where = ["--cluster", cluster] if cluster else []
    where += ["--dir", root] if root else []
    click.echo(printable(f"See: {shlex.join(['pymon', 'plot', job, *where])}"), err=True)
    return None


def _report(result: "ImportResult", name_tasks: bool) -> Iterator[str]:
    for outcome in result.outcomes:
        if outcome.job_id is None:
            yield f"{outcome.path}: left out."
        else:
            task = f" (job {outcome.job_id})" if name_tasks else ""
            yield f"{outcome.path}{task}: {_what_was_added(outcome)}."
        yield from (f"  {note}" for note in outcome.notes)
    if result.from_other_times:
        files = words.count(result.from_other_times, "file")
        yield f"Left out {files} from outside the job's time."


def _what_was_added(outcome: "Outcome") -> str:
    text = "added the trace" if outcome.added_trace else "nothing new"
    if outcome.added:
        values = words.count(outcome.added.total(), "value")
        text = f"added {values} of {words.listing(list(outcome.added), 6)}"
    if outcome.already_there:
        text += f"; the recording already had {words.count(outcome.already_there, 'value')}"
    return text


def _convert_logs(paths: tuple[str, ...], output: str, log: LogOptions) -> None:
    from pymon.logs.reading import read_log
    from pymon.store.importing import check_target, write_imported

    def read(path: str) -> "Run":
        disable_arrow_signals()
        with progress_bar("Reading", in_bytes=True) as progress:
            return read_log(path, log, progress)

    if paths.count(STDIN) > 1 or len({Path(path).resolve() for path in paths}) < len(paths):
        raise UsageError("A log is given twice, so its samples would count twice. Give it once.")
    directory = Path(output).expanduser()
    check_target(directory)
    result = write_imported(map(read, paths), directory, len(paths) > 1)
    lines = [*result.notes]
    if result.skipped_lines:
        lines.insert(0, f"Skipped {words.count(result.skipped_lines, 'unreadable line')}.")
    argument = shlex.quote(str(directory) if "/" in str(directory) else f"./{directory}")
    lines.append(
        f"Wrote {words.count(result.samples, 'sample')} of {words.count(result.gpus, 'GPU')}. "
        f"See: pymon summary {argument}"
    )
    click.echo("\n".join(map(printable, lines)), err=True)
