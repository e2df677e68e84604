"""`pymon tee`."""

import os
import re
import select
import signal
import sys

import click

from pymon import training
from pymon.errors import UsageError

_LONGEST_LINE = 10_000
_LINE_END = re.compile(rb"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_EXAMPLE = r"'step (?P<step>\d+).*loss (?P<loss>\S+)'"
# Slurm sends these to every process of a job. Dying of one would break the trainer's output.
_FOR_THE_TRAINER = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@click.command("tee")
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="A Python regular expression with named groups. It may be given several times.",
)
def command(patterns: tuple[str, ...]) -> None:
    """Pass a pipe through unchanged, and record the numbers that patterns find in its lines.

    Each named group is a metric, and one named `step` is the step.

    \b
      python -u train.py |
        pymon tee --pattern 'step (?P<step>\\d+).*loss (?P<loss>\\S+)'
    """
    compiled, mistake = [], None
    try:
        compiled = _compile(patterns)
    except UsageError as error:
        if os.isatty(0):
            raise
        mistake = error
        click.echo(f"pymon: {error} The output is passed on, and nothing is recorded.", err=True)
    if not os.isatty(0):
        for number in _FOR_THE_TRAINER:
            signal.signal(number, signal.SIG_IGN)
    unfinished = b""
    while data := _read():
        _write(data)
        *lines, unfinished = _LINE_END.split(unfinished + data)
        unfinished = unfinished[:_LONGEST_LINE]
        for line in lines:
            _record(line, compiled)
    _record(unfinished, compiled)
    if mistake:
        sys.exit(mistake.exit_code)


def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    if not patterns:
        raise UsageError(f"There is no --pattern. Give one such as {_EXAMPLE}.")
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(re.sub(r"\(\?<(?=[A-Za-z_])", "(?P<", pattern)))
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"{pattern!r} is no regular expression: {error}.") from None
        if not compiled[-1].groupindex:
            raise UsageError(f"{pattern!r} has no named group. Write one like {_EXAMPLE}.")
    return compiled


def _record(line: bytes, patterns: list[re.Pattern[str]]) -> None:
    text = _COLOUR.sub("", line[:_LONGEST_LINE].decode(errors="replace"))
    found = {
        name: re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", value).rstrip(",;")
        for pattern in patterns
        if (match := pattern.search(text))
        for name, value in match.groupdict().items()
        if value
    }
    if found:
        training.log(found)


def _read() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 16)
        except BlockingIOError:
            select.select([0], [], [])


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])
