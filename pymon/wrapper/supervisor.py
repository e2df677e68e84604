"""Runs the process that lives as long as the command: it relays signals and keeps the sampler.

It keeps all signals blocked and takes them one at a time. Whatever touches a shared file system,
which may hang, is left to the courier or to a short-lived child with a timeout.
"""

import contextlib
import math
import os
import pickle
import shutil
import signal
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from pymon.config import USER_FILE, Config, expand, load_config, site_file
from pymon.errors import PymonError
from pymon.recording import mounts
from pymon.recording.launch import Launch, Notice, python_command_line
from pymon.wrapper import command, ending, keeper, kernel, recording
from pymon.wrapper.command import say
from pymon.wrapper.courier import CourierLink
from pymon.wrapper.signals import SignalProbe, SignalRelay

_POLL_EVERY_S = 1
# A stalled file system holds up the command's start and its exit for no longer than these.
_START_TIMEOUT_S, _DELIVERY_TIMEOUT_S = 1.0, 3.0
_SEALING_TIMEOUT_S, _EXIT_TIMEOUT_S = 10.0, 0.5
_SAMPLER_START_TIMEOUT_S = 15.0
# Once one of these signals is pending, a child gets only this much time in all.
_QUIT_SIGNALS, _QUIT_TIMEOUT_S = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}, 2.0

_Result = TypeVar("_Result")


class _ChildError(Exception):
    """A child process failed or timed out."""


class _Run(NamedTuple):
    launch: Launch
    config: Config
    spool: Path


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
    line = [*python_command_line(statement), "pymon", "run"]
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
    run = _begin(os.fsdecode(name), os.fsdecode(root), options)

    probe = SignalProbe()
    try:
        pid = command.start(arguments, run.launch if run else None, blocked, ignored)
    except PymonError as error:
        say(str(error))
        probe.stop()
        if run:
            shutil.rmtree(run.spool, ignore_errors=True)
            with contextlib.suppress(_ChildError):
                roots = [run.config.root, run.launch.run_directory or run.config.root]
                _run_in_child(lambda: recording.discard(run.launch, run.config), touches=roots)
        os._exit(error.exit_code)
    relay = SignalRelay(pid, probe)
    command.release_inherited_descriptors()
    sampler, courier = keeper.Keeper(say), None
    if run:
        courier = CourierLink(run.launch, say, command.write_line)
        sampler.start(run.launch)

    status = _wait_for_command(pid, relay, sampler, courier, probe)
    end_ms = time.time_ns() // 1_000_000
    probe.stop()
    if run and courier:
        _stop_sampler(sampler)
        if _finish(run, courier, status, end_ms) and options.report:
            _report(run.launch)
    command.exit_like(status)


def _begin(name: str, root: str, options: recording.Options) -> _Run | None:
    site = load_config(with_users_file=False)
    try:
        config = _run_in_child(load_config, touches=[expand(USER_FILE)])
    except _ChildError:
        config = site
    launch, problems = recording.plan(root, options, config)
    roots = [config.root, launch.chosen_root or config.root]
    try:
        launch = _run_in_child(lambda: recording.claim(launch, name, config), touches=roots)
    except _ChildError:
        launch = recording.without_claim(launch, config)
    launch = launch._replace(root_pid=os.getpid())
    try:
        directory = recording.begin(launch, name, site)
    except OSError as error:
        say(f"the command runs, but is not recorded: {error}. Set spool_dir in {site_file()}.")
        return None
    for problem in problems:
        say(problem)
    return _Run(launch, config, directory)


def _wait_for_command(
    command_pid: int,
    relay: SignalRelay,
    sampler: keeper.Keeper,
    courier: CourierLink | None,
    probe: SignalProbe,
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
        if courier:
            courier.poll()
        if courier and courier.cancel_asked:
            courier.cancel_asked = False
            sampler.flush()
            ending.end_command(command_pid, spared=(sampler.pid, probe.pid))
        received = kernel.next_signal(_POLL_EVERY_S)
        # The kernel's own SIGCHLD has a positive code. One that a process sent is passed on.
        if received and not (received.number == signal.SIGCHLD and received.code > 0):
            if received.number not in (signal.SIGWINCH, signal.SIGCONT):
                sampler.flush()
                if courier:
                    courier.hurry()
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


def _finish(run: _Run, courier: CourierLink, status: int, end_ms: int) -> bool:
    """End the recording, and return whether it has been delivered."""
    try:
        message = recording.end(run.launch, run.spool, status, end_ms)
    except OSError as error:
        message = f"the command's end could not be recorded: {error}"
    courier.end()
    began = time.monotonic()

    def must_quit() -> bool:
        is_late = time.monotonic() > began + _QUIT_TIMEOUT_S
        return is_late and bool(signal.sigpending() & _QUIT_SIGNALS)

    if courier.wait_for(Notice.DELIVERED, _DELIVERY_TIMEOUT_S, must_quit):
        # If sealing is cut short nothing is lost: the first reader seals the journal.
        if courier.wait_for(Notice.RELEASED, _SEALING_TIMEOUT_S, must_quit):
            courier.wait_for_exit(_EXIT_TIMEOUT_S)
        say(message)
        return True
    waiting = f"The last rows wait in {run.spool} until {run.launch.run_directory} can be written."
    # Standard error may lie on the same file system.
    with contextlib.suppress(_ChildError):
        _run_in_child(lambda: say(f"{waiting} See: pymon summary {run.launch.job_id}"), keep=(2,))
    return False


def _report(launch: Launch) -> None:
    """Run the module that the plugin runs too. Its stderr is the user's."""
    line = python_command_line("from pymon.cli.job_report import main; main()")
    try:
        pid = os.posix_spawn(line[0], line, {**os.environ, **launch.to_environ()})
        _wait_or_kill(pid, math.inf)
    except (OSError, _ChildError) as error:
        say(f"there is no report: {error}")


def _run_in_child(
    work: Callable[[], _Result], touches: Sequence[str] = (), keep: Collection[int] = ()
) -> _Result:
    """Fork, and return what `work` returns there. It uses those paths. Raises _ChildError."""
    try:
        with open(kernel.memory_file("pymon-result"), "w+b") as file:
            parent = os.getpid()
            if (pid := os.fork()) == 0:
                try:
                    kernel.die_with(parent)
                    pickle.dump(_result_or_error(work, touches, keep), file)
                    file.flush()
                finally:
                    os._exit(0)
            if os.WIFSIGNALED(status := _wait_or_kill(pid, _START_TIMEOUT_S)):
                raise _ChildError(f"pymon's helper process died of signal {os.WTERMSIG(status)}")
            file.seek(0)
            result: _Result | _ChildError = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _ChildError(str(error)) from None
    if isinstance(result, _ChildError):
        raise result
    return result


def _result_or_error(
    work: Callable[[], _Result], touches: Sequence[str], keep: Collection[int]
) -> _Result | _ChildError:
    try:
        # A child that gets stuck must not keep the command's pipes open.
        command.redirect_to_null(*{0, 1, 2}.difference(keep))
        command.release_inherited_descriptors()
        mounts.await_servers(*touches)
        return work()
    except Exception as error:
        return _ChildError(str(error) or type(error).__name__)


def _wait_or_kill(pid: int, timeout_s: float) -> int:
    """Return a child's wait status. On timeout, kill it without waiting, as it may be stuck."""
    waited_s, step_s = 0.0, 0.002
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
