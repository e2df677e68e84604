"""Runs the process that lives as long as the command: it relays signals and keeps the sampler.

It keeps all signals blocked and takes them one at a time. Whatever touches the recording's file
system, which may hang, or loads pyarrow, is left to a short-lived child with a timeout.
"""

import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn, TypeVar

from pymon.errors import PymonError
from pymon.recording.launch import Launch
from pymon.wrapper import command, ending, keeper, kernel, recording
from pymon.wrapper.command import say
from pymon.wrapper.signals import SignalProbe, SignalRelay

_POLL_EVERY_S = 1
_FILE_WORK_TIMEOUT_S = 20.0
_SEALING_TIMEOUT_S = 60.0
_SAMPLER_START_TIMEOUT_S = 15.0
_REPORT_TIMEOUT_S = 15.0
# Once one of these signals is pending, a child gets only this much time in all.
_QUIT_SIGNALS, _QUIT_TIMEOUT_S = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}, 2.0

_Result = TypeVar("_Result")


class _ChildError(Exception):
    """A child process failed or timed out."""


def become_supervisor(
    arguments: Sequence[str],
    root: str | None,
    name: str | None,
    options: recording.Options,
    blocked: Collection[int],
) -> NoReturn:
    """Replace the command line's process by a smaller one, without Click, that runs `main`.

    Call this with all signals blocked, so that they wait for the command. That gets `blocked`.
    """
    command.fill_closed_streams()
    # Text travels as bytes, because the next interpreter may choose another encoding.
    encoded = [os.fsencode(text or "") for text in (root, name, *arguments)]
    # It stays off the command line, where `pkill -f train.py` would match pymon too.
    descriptor = kernel.memory_file("pymon-request", inheritable=True)
    with open(descriptor, "wb", closefd=False) as file:
        pickle.dump((options, list(blocked), *encoded), file)
    statement = (
        # Starting Python again resets the process's name, so restore that before any slow import.
        "from pymon.wrapper.kernel import set_process_name; set_process_name('pymon'); "
        f"from pymon.wrapper.supervisor import main; main({descriptor})"
    )
    line = [*keeper.python_command_line(statement), "pymon", "run"]
    reason = kernel.execute([os.fsencode(word) for word in line], command.original_environment())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    raise PymonError(f"Python ({line[0]!r}) cannot be started again: {os.strerror(reason)}.")


def main(request_descriptor: int) -> NoReturn:
    """Run and record the command that `become_supervisor` was given, then exit as it did."""
    with open(request_descriptor, "rb") as file:
        file.seek(0)
        options, blocked, root, name, *arguments = pickle.load(file)
    command.fill_closed_streams()
    ignored = command.ignored_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    kernel.adopt_orphans()
    name = name or os.path.basename(arguments[0])
    launch = _begin(os.fsdecode(name), os.fsdecode(root), options)

    probe = SignalProbe()
    try:
        pid = command.start(arguments, launch, blocked, ignored)
    except PymonError as error:
        say(str(error))
        probe.stop()
        if launch:
            with contextlib.suppress(_ChildError):
                _run_in_child(lambda: recording.discard(launch))
        os._exit(error.exit_code)
    relay = SignalRelay(pid, probe)
    command.release_inherited_descriptors()
    sampler = keeper.Keeper(say, command.write_line)
    if launch:
        sampler.start(launch)

    status = _wait_for_command(pid, relay, sampler, probe)
    end_ms = time.time_ns() // 1_000_000
    probe.stop()
    if launch:
        _stop_sampler(sampler)
        _finish(launch, status, end_ms)
        if options.report:
            _report(launch)
    command.exit_like(status)


def _begin(name: str, root: str, options: recording.Options) -> Launch | None:
    try:
        launch, problems = _run_in_child(lambda: recording.begin(name, root, options))
    except _ChildError as error:
        say(f"the command runs, but is not recorded: {error}")
        return None
    for problem in problems:
        say(problem)
    return launch._replace(root_pid=os.getpid())


def _wait_for_command(
    command_pid: int, relay: SignalRelay, sampler: keeper.Keeper, probe: SignalProbe
) -> int:
    """Relay signals and watch the sampler until the command ends. Return its wait status."""
    while True:
        for pid, status in _changed_children():
            ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
            if pid == command_pid:
                if ended:
                    return status
                relay.command_stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
            elif ended:
                sampler.child_ended(pid, status)
                probe.child_ended(pid)
        relay.stop_with_command()
        sampler.poll()
        if sampler.cancel_asked:
            sampler.cancel_asked = False
            sampler.flush()
            ending.end_command(command_pid, spared=(sampler.pid, probe.pid))
        received = kernel.next_signal(_POLL_EVERY_S)
        # The kernel's own SIGCHLD has a positive code. One that a process sent is passed on.
        if received and not (received.number == signal.SIGCHLD and received.code > 0):
            if received.number not in (signal.SIGWINCH, signal.SIGCONT):
                sampler.flush()
            relay.pass_on(received)


def _changed_children() -> list[tuple[int, int]]:
    changes = []
    with contextlib.suppress(ChildProcessError):
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
            changes.append(change)
    return changes


def _stop_sampler(sampler: keeper.Keeper) -> None:
    sampler.stop()
    if (pid := sampler.pid) is not None:
        # A short command can end before the sampler has started.
        timeout_s = keeper.STOP_TIMEOUT_S if sampler.has_ticked else _SAMPLER_START_TIMEOUT_S
        try:
            sampler.child_ended(pid, _wait_or_kill(pid, timeout_s))
        except _ChildError as error:
            sampler.kill()
            say(f"the sampler was killed, so the recording's end may be missing: {error}")


def _finish(launch: Launch, status: int, end_ms: int) -> None:
    try:
        message = _run_in_child(lambda: recording.end(launch, status, end_ms))
    except _ChildError as error:
        say(f"the command's end could not be recorded: {error}")
        return
    # If this fails nothing is lost: the first reader seals the journal.
    with contextlib.suppress(_ChildError):
        _run_in_child(lambda: recording.seal(launch), _SEALING_TIMEOUT_S)
    say(message)


def _report(launch: Launch) -> None:
    """Run the module that the plugin runs too. Its stderr is the user's."""
    line = keeper.python_command_line("from pymon.cli.job_report import main; main()")
    try:
        pid = os.posix_spawn(line[0], line, {**os.environ, **launch.to_environ()})
        _wait_or_kill(pid, _REPORT_TIMEOUT_S)
    except (OSError, _ChildError) as error:
        say(f"there is no report: {error}")


def _run_in_child(work: Callable[[], _Result], timeout_s: float = _FILE_WORK_TIMEOUT_S) -> _Result:
    """Fork, and return what `work` returns in the child. Raises _ChildError."""
    try:
        with open(kernel.memory_file("pymon-result"), "w+b") as file:
            parent = os.getpid()
            if (pid := os.fork()) == 0:
                try:
                    kernel.die_with(parent)
                    pickle.dump(_result_or_error(work), file)
                    file.flush()
                finally:
                    os._exit(0)
            if os.WIFSIGNALED(status := _wait_or_kill(pid, timeout_s)):
                raise _ChildError(f"pymon's helper process died of signal {os.WTERMSIG(status)}")
            file.seek(0)
            result: _Result | _ChildError = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _ChildError(str(error)) from None
    if isinstance(result, _ChildError):
        raise result
    return result


def _result_or_error(work: Callable[[], _Result]) -> _Result | _ChildError:
    try:
        # A child that gets stuck must not keep the command's pipes open.
        command.redirect_to_null(0, 1, 2)
        return work()
    except Exception as error:
        return _ChildError(str(error) or type(error).__name__)


def _wait_or_kill(pid: int, timeout_s: float) -> int:
    """Return a child's wait status. On timeout, kill it without waiting, as it may be stuck."""
    waited_s, step_s = 0.0, 0.005
    # Time is counted in steps, so that time in which the job was suspended does not count.
    while (ending := os.waitpid(pid, os.WNOHANG))[0] == 0:
        if signal.sigpending() & _QUIT_SIGNALS:
            timeout_s = min(timeout_s, _QUIT_TIMEOUT_S)
        if waited_s > timeout_s:
            os.kill(pid, signal.SIGKILL)
            raise _ChildError(f"there was no answer within {waited_s:.0f} s")
        time.sleep(step_s)
        waited_s += step_s
    return ending[1]
