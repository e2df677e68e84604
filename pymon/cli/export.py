"""Defines `pymon export`, which writes a job to a file or sends it to an experiment tracker."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from pymon.cli.options import (
    job_or_log,
    load_runs,
    not_empty,
    output_option,
)
from pymon.cli.output import STDOUT, kind_of, writing
from pymon.errors import UsageError
from pymon.exporters import FILE_FORMATS, OPTIONS, TRACKERS, exporter
from pymon.job_spec import JobSpec, site_rules
from pymon.recording import layout
from pymon.schema import TABLES
from pymon.text.words import printable

if TYPE_CHECKING:
    from pymon.run import Run


@click.command("export")
@click.option(
    "--to", type=click.Choice([*FILE_FORMATS, *TRACKERS]), help="[default: from -o's extension]"
)
@click.option(
    "--table",
    type=click.Choice(list(TABLES)),
    metavar="NAME",
    help=f"For a file: {', '.join(TABLES)}.  [default: gpu]",
)
@output_option(
    "The file, or a directory for tensorboard and for comet --offline.  [default: standard output "
    "for csv, pymon-JOB-TABLE.parquet, pymon-tensorboard, .cometml-runs]"
)
@click.option(
    "--project",
    metavar="NAME",
    callback=not_empty,
    help="For wandb and comet.  [default: WANDB_PROJECT or COMET_PROJECT_NAME, or pymon]",
)
@click.option("--offline", is_flag=True, help="For wandb and comet: write a run to upload later.")
@job_or_log
def export_command(
    spec: JobSpec,
    to: str | None,
    table: str | None,
    output: str | None,
    project: str | None,
    offline: bool,
) -> None:
    """Write a job as one CSV or Parquet file, or for TensorBoard, Weights & Biases or Comet."""
    to = to or kind_of(output or STDOUT, tuple(FILE_FORMATS))
    given = {"table": table, "output": output, "project": project, "offline": offline}
    _check_options(to, given)
    if to in TRACKERS:
        tracker = exporter(to)(**{name: given[name] for name in OPTIONS[to]})
        _send(tracker, load_runs(spec))
        return
    from pymon.exporters.tables import rows_of

    runs, table = load_runs(spec), table or "gpu"
    first = runs[0]
    name = str(spec.job) if len(runs) > 1 and spec.job else first.job.id if first.job else None
    name = name or (first.path.stem if first.path else "stdin")
    default = STDOUT if to == "csv" else f"pymon-{layout.safe_name(name)}-{table}.{to}"
    with writing(output or default, (run.path for run in runs)) as file:
        exporter(to)(rows_of(runs, table), file)
    if any(run.quality.skipped_lines or run.quality.damaged_files for run in runs):
        click.echo("pymon: some data could not be read. `pymon summary` says which.", err=True)


def _check_options(to: str, given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if value and name not in OPTIONS[to]:
            *others, last = (target for target, names in OPTIONS.items() if name in names)
            raise UsageError(f"--{name} is for {', '.join(others)} and {last}, not for {to}.")
    if to == "comet" and given["output"] and not given["offline"]:
        raise UsageError("-o names the directory for Comet's archive. Add --offline.")


def _send(tracker: Any, runs: Sequence["Run"]) -> None:
    """Send each run, and print each different answer once."""
    from pymon.analysis.summarize import summarize
    from pymon.exporters.tracking import Export
    from pymon.views.document import to_document
    from pymon.views.summary import to_text

    last_answer = None
    for run in runs:
        summary = summarize(run, site_rules())
        text = to_text(summary, everything=True)
        answer = tracker.send(Export(run, summary, to_document(summary), text, len(runs) > 1))
        if answer != last_answer:
            click.echo(printable(answer))
        last_answer = answer
