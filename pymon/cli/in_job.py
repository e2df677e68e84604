"""Defines the commands that run inside a job: `attach`, `run`, `mark`, `params` and `tee`."""

import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import click

from pymon import interval, training
from pymon.cli import block_signals
from pymon.cli.options import DECIMAL_MARKS, not_empty
from pymon.errors import UsageError
from pymon.slurm import environment
from pymon.wrapper.command import fill_closed_streams, say

_Command = Callable[..., None]


def _parse_interval(context: click.Context, parameter: click.Parameter, text: str) -> int:
    try:
        milliseconds = interval.parse_interval(text)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    if not interval.SHORTEST_MS <= milliseconds <= interval.LONGEST_MS:
        limits = f"{interval.SHORTEST_MS}ms to {interval.LONGEST_MS // 3_600_000}h"
        raise click.BadParameter(f"{text} is outside the range {limits}. Try 5s.")
    return milliseconds


def _check_idle_rule(context: click.Context, parameter: click.Parameter, text: str) -> str:
    try:
        interval.parse_idle_rule(text)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    return text


_interval_option = click.option(
    "--interval",
    "interval_ms",
    default=f"{interval.DEFAULT_MS // 1000}s",
    show_default=True,
    metavar="INTERVAL",
    callback=_parse_interval,
    help="Time between samples, such as 500ms, 1.5s or 2m.",
)
_root_option = click.option(
    "--dir",
    "root",
    metavar="PATH",
    callback=not_empty,
    shell_complete=click.Path(file_okay=False).shell_complete,
    help="Store the recording under PATH.",
)


def _stacks_option(advice: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--stacks",
        type=click.Choice(["on", "off", "allow"]),
        default="on",
        show_default=True,
        help=f"Sample Python stacks, to name the lines that GPUs waited for. {advice}",
    )


def _idle_option(noun: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--idle",
        default="off",
        metavar="TIME[,cancel]",
        callback=_check_idle_rule,
        help=f"Warn when all of the {noun}'s GPUs have been idle or hung for TIME, such as 15m. "
        f"With cancel, then end the {noun}.",
    )


class _AttachCommand(click.Command):
    """Exits with 0 in a job even after invalid options: `set -e` would end the script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if not environment.job_id():
                raise
            say(f"the job runs, but is not recorded: {error.format_message()}")
            raise click.exceptions.Exit(0) from None


@click.command("attach", cls=_AttachCommand)
@click.argument("job", required=False)
@_interval_option
@_root_option
@_stacks_option("Where the kernel forbids that, only `pymon run` can allow it.")
@click.option("--report", is_flag=True, help="End a batch job's output with its summary.")
@_idle_option("job")
def attach_command(
    job: str | None, interval_ms: int, root: str | None, stacks: str, report: bool, idle: str
) -> None:
    """Record all nodes of a running Slurm job until it ends. It needs no plugin.

    Without JOB, it is a line near the top of a batch script. It then returns at once, always
    exits with 0, and does nothing where the plugin records the job already. With JOB, it
    records a running job of yours from now on, also after you log out.

    \b
      pymon attach --interval 2s --report
      pymon attach 4711 && pymon watch 4711
    """
    from pymon.wrapper import attaching
    from pymon.wrapper.recording import Options

    options = Options(interval_ms, stacks, idle, report)
    if environment.job_id() and job in (None, environment.job_id()):
        attaching.attach_own_job(root or "", options)
    elif job is None:
        raise click.UsageError(
            "This is not inside a Slurm job. Give a running job's id, as in `pymon attach 4711`, "
            "or record a command with `pymon run -- COMMAND`."
        )
    else:
        for line in attaching.attach_by_id(job, root or "", options):
            click.echo(line)


# Whatever follows the command's name is the command's, with or without `--`.
@click.command("run", context_settings={"allow_interspersed_args": False})
@_interval_option
@_root_option
@click.option(
    "--name",
    metavar="NAME",
    callback=not_empty,
    help="The name to show in `pymon list`.  [default: the job's, or the program's]",
)
@_stacks_option("Where the kernel forbids that, use allow, which adds to PYTHONPATH.")
@click.option("--report", is_flag=True, help="End standard error with the command's summary.")
@_idle_option("command")
@click.argument(
    "arguments", nargs=-1, metavar="-- COMMAND [ARGS]...", type=click.Path(readable=False)
)
def run_command(
    interval_ms: int,
    root: str | None,
    name: str | None,
    stacks: str,
    report: bool,
    idle: str,
    arguments: tuple[str, ...],
) -> None:
    """Run COMMAND and record its use of GPUs, CPUs and RAM.

    It needs no plugin, and works inside a Slurm job or on a workstation. The command's input,
    output, signals and exit code pass through untouched. Afterwards, see `pymon summary`.

    \b
      pymon run -- python train.py
      srun pymon run --interval 1s --name sweep -- ./train.sh
    """
    if not arguments:
        raise click.UsageError("Give a command to run, as in: pymon run -- python train.py")

    from pymon.wrapper.recording import Options
    from pymon.wrapper.supervisor import become_supervisor

    options = Options(interval_ms, stacks, idle, report)
    become_supervisor(arguments, root, name, options, block_signals())


@click.command("mark", context_settings={"ignore_unknown_options": True})
@click.argument("text", nargs=-1, required=True)
def mark_command(text: tuple[str, ...]) -> None:
    """Label this moment on the current job's timeline.

    Outside a monitored job it does nothing, and still exits with 0.
    """
    training.mark(" ".join(text))


@click.command("params", context_settings={"ignore_unknown_options": True})
@click.argument("settings", metavar="NAME=VALUE...", nargs=-1, required=True)
def params_command(settings: tuple[str, ...]) -> None:
    """Record the current job's settings, for `pymon compare`.

    Numbers, true, false and null keep their types, and the rest is text. Outside a monitored job
    it does nothing, and still exits with 0.

    \b
      pymon params batch_size=64 lr=3e-4 optimizer=adamw
    """
    from pymon.training.lines import parse_word

    training.log_params(dict(map(parse_word, settings)))


class _TeeCommand(click.Command):
    """Passes the pipe through even with invalid options: closing it would kill the program."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _refuse(error.format_message())
            raise click.exceptions.Exit(error.exit_code) from None


@click.command("tee", cls=_TeeCommand)
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="A Python regular expression with named groups. It may be given several times.",
)
@click.option(
    "--decimal-mark",
    type=click.Choice(list(DECIMAL_MARKS)),
    help="With point, 1,234 is 1234. With comma, it is 1.234.",
)
def tee_command(patterns: tuple[str, ...], decimal_mark: str | None = None) -> None:
    """Pass a pipe through unchanged, and record the numbers that patterns find in its lines.

    Each named group is a metric, and one named `step` is the step.

    \b
      python -u train.py |
        pymon tee --pattern 'step (?P<step>\\d+).*loss (?P<loss>\\S+)'
    """
    try:
        from pymon.training.tee import LineRecorder

        record = LineRecorder(patterns, DECIMAL_MARKS.get(decimal_mark or ""), say).feed
    except UsageError as error:
        _refuse(str(error))
        sys.exit(error.exit_code)
    except Exception as error:
        say(f"tee passes the output on, but cannot record: {error!r}")
        record = None
    if not _pass_through(record):
        sys.exit(1)


def _refuse(mistake: str) -> None:
    """Report a usage error, and pass the pipe through if there is one."""
    if os.isatty(0):
        raise UsageError(mistake)
    say(f"{mistake} The output is passed on, and nothing is recorded.")
    _pass_through()


def _pass_through(record: Callable[[bytes, float], None] | None = None) -> bool:
    """Copy the input to its end, and return whether all of it could be written."""
    fill_closed_streams()  # Otherwise the journal could be opened as descriptor 1.
    complete = True
    while True:
        data = _read()
        arrived_s = time.time()
        complete &= _write(data)
        if record:
            try:
                record(data, arrived_s)
            except Exception as error:
                say(f"tee passes the output on, but could not record some of it: {error!r}")
        if not data:
            return complete


def _read() -> bytes:
    while True:
        with suppress(BlockingIOError):
            return os.read(0, 1 << 16)
        select.select([0], [], [])


def _write(data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])
        except BrokenPipeError:
            raise  # The reader has exited, as `head` does, so the writer must get SIGPIPE too.
        except OSError as error:
            say(f"tee is dropping output that it cannot write: {error.strerror}.")
            return False
    return True
