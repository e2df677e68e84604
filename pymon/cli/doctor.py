"""Defines `pymon doctor`."""

import json
import sys

import click

from pymon.doctor import examine
from pymon.doctor.check import Diagnostic
from pymon.views.page import LabelledText, Style
from pymon.views.terminal import Terminal

_STYLES: dict[str, Style] = {"ok": "good", "warning": "doubt", "fault": "bad", "skipped": ""}


@click.command("doctor")
@click.option("--user", metavar="NAME", help="As root: run the checks as this user.")
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
@click.pass_context
def doctor_command(context: click.Context, user: str | None, as_json: bool) -> None:
    """Check this site's install, and give the fix for each fault.

    Run it on a login node, and on each kind of GPU node:

    \b
      srun --gres=gpu:1 pymon doctor

    It leaves nothing changed. The exit code is 1 if there is a fault; warnings leave it 0.
    """
    checks = []
    for check in examine(user):
        checks.append(check)
        if not as_json:
            _show(check)
    faults = sum(check.status == "fault" for check in checks)
    if as_json:
        document = {"faults": faults, "checks": [check._asdict() for check in checks]}
        click.echo(json.dumps(document, indent=2))
    else:
        click.echo(f"\n{faults or 'No'} fault{'' if faults == 1 else 's'}.")
    context.exit(1 if faults else 0)


def _show(check: Diagnostic) -> None:
    fields = [LabelledText(check.status, check.detail, label_style=_STYLES[check.status])]
    if check.fix:
        fields.append(LabelledText("", f"Fix: {check.fix}"))
    click.echo(Terminal.of(sys.stdout).render(fields))
