"""Defines `pymon top`."""

import os
import socket
import sys

import click

from pymon.cli.options import location_options, not_empty, roots_to_read
from pymon.cli.output import writing
from pymon.errors import UsageError
from pymon.job_spec import site_rules

_THIS_NODE = "."


@click.command("top")
@click.option("--all", "everyone", is_flag=True, help="Show all users' jobs that you can read.")
@click.option(
    "--node",
    is_flag=False,
    flag_value=_THIS_NODE,
    metavar="[NAME]",
    callback=not_empty,
    help="Show each GPU of that node, or of this one. It implies --all.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and end.")
@click.option(
    "--prometheus",
    metavar="FILE",
    callback=not_empty,
    help="Write a .prom file for node_exporter's textfile collector, and end.",
)
@location_options
def top_command(
    everyone: bool,
    node: str | None,
    as_json: bool,
    prometheus: str | None,
    cluster: str | None,
    root: str | None,
) -> None:
    """Show the running jobs, the most wasteful first.

    It is live in a terminal, and prints once into a pipe. UTIL is the mean of the last two
    minutes, MEM the fullest GPU's memory, IDLE the time since any GPU worked, and LEFT the time
    until the limit. A job that calls pymon.log_params(total_steps=N) and logs its steps also
    gets NEEDS: the time to its last step, at its pace so far.
    """
    from pymon.live.running import RunningJobs, Snapshot
    from pymon.views import top as views

    if as_json and prometheus:
        raise UsageError("--json and --prometheus are two formats. Give one of them.")
    if node == _THIS_NODE:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    everyone = everyone or node is not None
    is_own_view = not (everyone or root or cluster or prometheus)
    roots, limits = roots_to_read(root, everyone), site_rules().limits
    running = RunningJobs(roots, everyone, cluster, limits, lists_unrecorded=is_own_view)

    def take() -> Snapshot:
        return running.snapshot().on_node(node) if node else running.snapshot()

    if prometheus:
        from pymon.exporters.prometheus import to_text

        text = to_text(take())
        with writing(prometheus, option="--prometheus") as file:
            file.write(text.encode())
    elif as_json:
        click.echo(views.to_json(take()))
    elif sys.stdout.isatty():
        views.show_screen(take, node)
    else:
        views.print_once(take(), node)
