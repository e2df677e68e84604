"""`pymon mark`."""

import click

from pymon import training


@click.command("mark", context_settings={"ignore_unknown_options": True})
@click.argument("text", nargs=-1, required=True)
def command(text: tuple[str, ...]) -> None:
    """Label this moment on the timeline of the job that it runs in.

    Outside a monitored job it does nothing, and still exits with 0.
    """
    training.mark(" ".join(text))
