"""Defines `pymon prune`."""

import os
from collections import Counter

import click

from pymon.cli.options import age, location_options, roots_to_read
from pymon.config import expand, load_config
from pymon.errors import PymonError, UsageError
from pymon.store.pruning import prune_everyone, prune_own
from pymon.text.words import printable

_LEFT = {
    "not_ended": "Left {:,} not known to have ended.",
    "elsewhere": "Left {:,} stored elsewhere: prune those with --dir PATH.",
    "owned_by_root": "Left root's own: prune those without --all.",
}


@click.command("prune")
@click.option(
    "--older-than",
    "before_s",
    required=True,
    metavar="AGE",
    type=age,
    help="Remove jobs that ended before this age or date: 90d, 1y or 2026-01-31.",
)
@click.option(
    "--all", "everyone", is_flag=True, help="As root: prune all users' recordings, as their owners."
)
@click.option("-n", "--dry-run", is_flag=True, help="Only list what would be removed.")
@location_options
def prune_command(
    before_s: float, everyone: bool, dry_run: bool, cluster: str | None, root: str | None
) -> None:
    """Remove your old recordings. Only jobs that are known to have ended are removed."""
    if not everyone:
        own = os.path.abspath(expand(root) if root else load_config().root)
        results = prune_own([own], cluster, before_s, dry_run)
    elif os.geteuid() == 0:
        results = prune_everyone(roots_to_read(root, everyone), cluster, before_s, dry_run)
    else:
        raise UsageError(
            "Only root can prune other users' recordings. Leave out --all, or use sudo."
        )
    counts: Counter[str] = Counter()
    size, failures = 0, []
    for pruned in results:
        counts[pruned.result] += 1
        size += pruned.size
        if pruned.result == "removed":
            click.echo(printable(pruned.text))
        elif pruned.result == "failed":
            failures.append(printable(pruned.text))
    verb, whose = "Would remove" if dry_run else "Removed", "users'" if everyone else "your"
    total = f"{verb} {counts['removed']:,} of {whose} recordings, {size / (1 << 20):,.1f} MiB."
    left = (text.format(counts[result]) for result, text in _LEFT.items() if counts[result])
    click.echo(" ".join([total, *left]), err=True)
    if failures:
        raise PymonError("\n".join(failures))
