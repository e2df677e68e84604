"""Defines `pymon compare`."""

import shutil
import sys
from dataclasses import replace

import click

from pymon.cli.options import (
    complete_job,
    jobs_option,
    load_runs,
    location_options,
    log_options,
    not_empty,
    output_option,
    summarize,
    title_option,
)
from pymon.cli.output import STDOUT, kind_of, writing
from pymon.errors import UsageError
from pymon.job_spec import JobSpec
from pymon.logs.options import STDIN, LogOptions

_FORMATS = ("html", "csv", "png", "svg", "pdf")


@click.command("compare")
@click.argument("jobs", metavar="ARRAY | JOB JOB...", nargs=-1, shell_complete=complete_job)
@jobs_option
@click.option(
    "--sort",
    metavar="NAME",
    callback=not_empty,
    help="Put the best first, by a column (throughput, energy, loss, util, memory), a logged "
    "metric or a setting.",
)
@click.option("-r", "--reverse", is_flag=True, help="Sort the other way.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Print only the first N rows of a sweep.",
)
@click.option(
    "--throughput",
    metavar="METRIC",
    callback=not_empty,
    help="Take speed-up from this logged rate, such as samples_per_s, and not from steps.",
)
@click.option(
    "--rate-per",
    type=click.Choice(["rank", "gpu", "job"]),
    default="rank",
    help="Whose work the rate counts. Ranks' rates are added up.  [default: rank]",
)
@click.option("--weak", is_flag=True, help="Weak scaling: each GPU keeps its batch size.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--to", type=click.Choice(_FORMATS), help="[default: from -o's extension]")
@output_option("Also write a .csv table, an .html page, or a .png, .svg or .pdf figure.")
@title_option
@location_options
@log_options
def compare_command(
    jobs: tuple[str, ...],
    flagged: tuple[str, ...],
    sort: str | None,
    reverse: bool,
    limit: int,
    throughput: str | None,
    rate_per: str,
    weak: bool,
    as_json: bool,
    to: str | None,
    output: str | None,
    title: str | None,
    cluster: str | None,
    root: str | None,
    log: LogOptions,
) -> None:
    """Say which task of a sweep won, whether a change helped, or how a job scales.

    An array, or part of one, gets a row for each task. Several jobs are compared with the first.

    \b
      pymon compare 4700 --sort loss
      pymon compare '4700_[0-2,7]' -o sweep.csv
      pymon compare 4711 4712 4713 --throughput samples_per_s -o scaling.pdf
    """
    jobs += flagged
    if not jobs or jobs.count(STDIN) > 1 or "" in jobs:
        raise UsageError("Give an array, or two or more jobs or logs: pymon compare 4711 4712")
    to = to or (output and kind_of(output, _FORMATS))
    if to and not output:
        output = STDOUT if to == "csv" else f"pymon-compare.{to}"

    from pymon.analysis.comparison import compare_jobs
    from pymon.views import comparison as view
    from pymon.views.terminal import Terminal

    specs = [JobSpec(job, cluster, root, log) for job in jobs]
    overlaid = [*map(load_runs, specs)] if to == "html" else []
    summaries = [summarize(spec, throughput) for spec in specs]
    comparison = compare_jobs(
        summaries, weak=weak, throughput=throughput, sort=sort, reverse=reverse, rate_per=rate_per
    )
    if to and output:
        with writing(output, (path for summary in summaries for path in summary.paths)) as file:
            if to == "csv":
                from pymon.exporters.tables import write_csv

                write_csv([view.to_arrow(comparison)], file)
            elif to == "html":
                file.write(view.to_html(comparison, overlaid, title).encode())
            else:
                file.write(view.to_image(comparison, to, title))
    if output != STDOUT:
        terminal = Terminal.of(sys.stdout)
        terminal = replace(terminal, width=max(terminal.width, shutil.get_terminal_size().columns))
        click.echo(
            view.to_json(comparison) if as_json else view.to_text(comparison, terminal, limit)
        )
