"""`pymon summary`."""

import sys

import click

from pymon import store
from pymon.cli.options import job_argument, location_options


@click.command("summary")
@job_argument
@click.option("--json", "as_json", is_flag=True, help="Print everything as one JSON object.")
@location_options
def command(job: str | None, as_json: bool, cluster: str | None, root: str | None) -> None:
    """Show how a job used its GPUs, CPUs and RAM.

    JOB is a job id (123, 123_4, 123+1), a whole array's id or a recording's folder. Without it,
    pymon takes the job that it runs in, else your latest. The job may still be running.
    """
    runs = store.load_all(job, cluster=cluster, root=root)

    from pymon.analysis.summarize import summarize_all
    from pymon.views.document import to_json
    from pymon.views.page import Terminal
    from pymon.views.text import to_text

    summary = summarize_all(runs)
    click.echo(to_json(summary) if as_json else to_text(summary, Terminal.of(sys.stdout)))
