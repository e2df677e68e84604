"""Defines `pymon trace`."""

import os
import sys
from pathlib import Path

import click

from pymon import traces
from pymon.cli.output import progress_bar
from pymon.errors import TraceError
from pymon.text.words import printable


@click.command("trace")
@click.argument("paths", nargs=-1, required=True, metavar="FILE|DIR...", type=click.Path())
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=0),
    default=5,
    metavar="N",
    help="Operators and kernels to list; 0 shows all.  [default: 5]",
)
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
def trace_command(paths: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Say where a profiler trace's time went, and what to change.

    It reads torch.profiler's .json and .json.gz files, and TensorFlow's and JAX's .xplane.pb
    files. Given several ranks' traces, or their directory, it names the slow rank.
    """
    from pymon.views import trace as views
    from pymon.views.terminal import Terminal

    files = {os.path.realpath(file): file for path in paths for file in _files(path)}
    found = _read_all(list(files.values()))
    if as_json:
        click.echo(views.to_json(found))
    else:
        click.echo(views.to_text(found, Terminal.of(sys.stdout), limit))


def _files(path: str) -> list[Path]:
    if not path:
        raise click.UsageError("The path is empty. Give a trace, or a directory of traces.")
    if not os.path.isdir(path):
        return [Path(path)]
    if not (files := traces.find(path)):
        raise TraceError(
            f"There is no trace under {path}. pymon looks for torch.profiler's .json and .json.gz "
            "files, and for .xplane.pb files."
        )
    return files


def _read_all(files: list[Path]) -> list[traces.Trace]:
    """Read the files under one progress bar. One rank's damaged file does not hide the others."""
    sizes = [os.path.getsize(file) if os.path.isfile(file) else 0 for file in files]
    found, errors, before, total = [], [], 0, sum(sizes)
    with progress_bar("Reading", in_bytes=True) as progress:

        def report(done: int, size: int | None) -> None:
            progress(before + done, total)

        for file, size in zip(files, sizes, strict=True):
            try:
                found.append(traces.read(file, report))
            except TraceError as error:
                errors.append(error)
            before += size
    for skipped in errors if found else errors[:-1]:
        click.echo(f"pymon: Left out: {printable(str(skipped))}", err=True)
    if not found:
        raise errors[-1]
    return found
