"""Defines `pymon usage`."""

import re
import sys
import time
from datetime import datetime

import click

from pymon.cli.options import age, location_options, output_option, roots_to_read, title_option
from pymon.cli.output import STDOUT, kind_of, progress_bar, writing
from pymon.errors import UsageError
from pymon.job_spec import site_rules
from pymon.system.limits import affordable_workers

_GROUPINGS = ("user", "account", "partition", "gpu-model", "finding", "job", "month")
_FORMATS = ("csv", "parquet", "html", "json", "png", "svg", "pdf")


def _parse_shard(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    parts = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", text)
    if not parts or int(parts[1]) > int(parts[2]):
        raise click.BadParameter(
            f"{text!r} is not a shard. Write it like 3/8, counting 0 to 7 or 1 to 8."
        )
    return int(parts[1]) % int(parts[2]), int(parts[2])


def _default_since(by: str | None) -> float:
    """Go back 30 days, or by month, far enough for this month and the 11 whole ones before it."""
    if by != "month":
        return time.time() - 30 * 86400
    today = datetime.now()
    return datetime(today.year - (today.month < 12), today.month % 12 + 1, 1).timestamp()


@click.command("usage")
@click.option(
    "--since",
    metavar="AGE",
    type=age,
    help="Count jobs that ended after this age or date: 30d, 12h or 2026-01-31.  "
    "[default: 30d; by month, 12 months]",
)
@click.option(
    "--until",
    metavar="AGE",
    type=age,
    help="Count jobs that ended before this age or date.",
)
@click.option(
    "--by",
    type=click.Choice(_GROUPINGS),
    metavar="WHAT",
    help=f"Group by {', '.join(_GROUPINGS)}.  [default: job; with --all, user]",
)
@click.option("--all", "everyone", is_flag=True, help="Count all users' jobs that you can read.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=0),
    default=20,
    metavar="N",
    help="Rows in the text table, and bars in a figure; 0 shows all.  [default: 20]",
)
@click.option("--json", "as_json", is_flag=True, help="The same as --to json.")
@click.option(
    "--to", type=click.Choice(_FORMATS), help="The format.  [default: from -o's extension]"
)
@output_option("Write a .csv, .parquet, .html or .json file, or a .png, .svg or .pdf figure.")
@title_option
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Worker processes.  [default: one per core, as far as ulimit -u allows]",
)
@click.option(
    "--shard",
    metavar="I/N",
    callback=_parse_shard,
    help="Analyse and cache one of N shards, as a task of a Slurm array.",
)
@location_options
def usage_command(
    since: float | None,
    until: float | None,
    by: str | None,
    everyone: bool,
    limit: int,
    as_json: bool,
    to: str | None,
    output: str | None,
    title: str | None,
    workers: int | None,
    shard: tuple[int, int] | None,
    cluster: str | None,
    root: str | None,
) -> None:
    """Say where many jobs' GPU-hours went, and which jobs lost the most.

    Each ended job is analysed once. The result is cached in ~/.cache/pymon until the job's data or
    the rules change.
    """
    from pymon.usage.totals import Scope, add_up, gather
    from pymon.views import usage as views
    from pymon.views.terminal import Terminal

    to = "json" if as_json else to or (output and kind_of(output, _FORMATS))
    if to not in (None, "csv", "json") and not output:
        output = f"pymon-usage.{to}"
    since = since or _default_since(by)
    if since >= (until := until or time.time()):
        raise UsageError("--since must be in the past, and earlier than --until.")
    roots = roots_to_read(root, everyone)
    scope = Scope(
        roots=roots, everyone=everyone, cluster=cluster, since_s=since, until_s=until, shard=shard
    )
    with progress_bar("Analysing") as progress:
        gathered = gather(scope, site_rules(), workers or affordable_workers(), progress)
    usage = add_up(scope, gathered, by or ("user" if everyone else "job"))
    if not to:
        click.echo(views.to_text(usage, Terminal.of(sys.stdout), limit))
        return
    with writing(output or STDOUT) as file:
        if to in ("json", "html"):
            text = views.to_json(usage) + "\n" if to == "json" else views.to_html(usage, title)
            file.write(text.encode())
        elif to in ("png", "svg", "pdf"):
            file.write(views.to_image(usage, to, limit, title))
        else:
            from pymon.exporters.tables import write_csv, write_parquet

            (write_csv if to == "csv" else write_parquet)([views.to_arrow(usage)], file)
