"""`pymon path`."""

import os

import click

from pymon import store
from pymon.cli.options import job_argument, location_options
from pymon.views.safe_text import printable


@click.command()
@job_argument
@location_options
def command(job: str | None, cluster: str | None, root: str | None) -> None:
    """Print the folder that holds JOB's Parquet files, one line for each task of an array.

    For an ended job it returns once the files are whole. Without JOB it takes the job that it
    runs in, else your latest.

    \b
      duckdb -c "from '$(pymon path 4711)/gpu/*.parquet'"
    """
    recordings = store.sealed_paths(job, cluster=cluster, root=root)
    for recording in recordings:
        # As bytes: a program reads this, and needs the name exactly.
        click.echo(os.fsencode(recording.path.absolute()))
    if running := [recording.job.id for recording in recordings if not recording.ended]:
        others = f" (and {len(running) - 1} more)" if len(running) > 1 else ""
        click.echo(
            f"pymon: {printable(running[0])}{others} is not known to have ended, so its Parquet "
            "files are not all there yet. `pymon summary` and pymon.load() read it now.",
            err=True,
        )
