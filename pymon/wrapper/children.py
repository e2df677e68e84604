"""Runs work that may hang, as on a shared file system, in a child that can be left behind."""

import os
import pickle
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from pymon.recording import mounts
from pymon.wrapper import command, kernel

_TIMEOUT_S = 1.0
# Once one of these signals is pending, a wait gets only this much time in all.
_QUIT_SIGNALS, _QUIT_TIMEOUT_S = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}, 2.0

_Result = TypeVar("_Result")


class ChildError(Exception):
    """A child process failed or timed out."""


def must_quit(waited_s: float) -> bool:
    """Tell whether a wait that has lasted so long must end, because pymon is told to."""
    return waited_s > _QUIT_TIMEOUT_S and bool(signal.sigpending() & _QUIT_SIGNALS)


def run_in_child(
    work: Callable[[], _Result], touches: Sequence[str] = (), keep: Collection[int] = ()
) -> _Result:
    """Fork, and return what `work` returns there. It uses those paths. Raises ChildError."""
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
            if os.WIFSIGNALED(status := wait_or_kill(pid, _TIMEOUT_S)):
                raise ChildError(f"pymon's helper process died of signal {os.WTERMSIG(status)}")
            file.seek(0)
            result: _Result | ChildError = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise ChildError(str(error)) from None
    if isinstance(result, ChildError):
        raise result
    return result


def _result_or_error(
    work: Callable[[], _Result], touches: Sequence[str], keep: Collection[int]
) -> _Result | ChildError:
    try:
        # A child that gets stuck must not keep the command's pipes open.
        command.redirect_to_null(*{0, 1, 2}.difference(keep))
        command.release_inherited_descriptors()
        mounts.await_servers(*touches)
        return work()
    except Exception as error:
        return ChildError(str(error) or type(error).__name__)


def wait_or_kill(pid: int, timeout_s: float) -> int:
    """Return a child's wait status. On timeout, kill it without waiting, as it may be stuck."""
    waited_s, step_s = 0.0, 0.002
    # Time is counted in steps, so that time in which the job was suspended does not count.
    while (ending := os.waitpid(pid, os.WNOHANG))[0] == 0:
        if waited_s > timeout_s or must_quit(waited_s):
            os.kill(pid, signal.SIGKILL)
            raise ChildError(f"there was no answer within {waited_s:.0f} s")
        time.sleep(step_s)
        waited_s += step_s
    return ending[1]


def changed_children() -> list[tuple[int, int]]:
    """Collect the pid and wait status of each child that has ended, stopped or continued."""
    changes = []
    try:
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
            changes.append(change)
    except ChildProcessError:
        pass
    return changes
