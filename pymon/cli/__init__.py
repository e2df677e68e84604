"""Starts the `pymon` command. Its exit code is 0 for success, 1 for failure and 2 for misuse.

Slurm can send any signal to every process of a step, at any moment. So `main` protects the commands
that run inside a job before it imports anything slow, such as Click.
"""

import os
import signal
import sys
from contextlib import suppress
from functools import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def main() -> "NoReturn":
    name = next((word for word in sys.argv[1:] if word != "--"), None)
    is_in_script = name == "tee" or (name == "attach" and "SLURM_JOB_ID" in os.environ)
    if name == "run":
        block_signals()
    # Without a pipe, someone is trying `pymon tee` or `attach` by hand, and Ctrl-C has to end it.
    elif name in ("mark", "params") or (is_in_script and not os.isatty(0)):
        _ignore_signals()

    from pymon.wrapper.kernel import set_process_name

    set_process_name("pymon")

    from pymon.cli.group import run_and_exit

    run_and_exit()


@cache
def block_signals() -> frozenset[int]:
    """Block every signal from now on, and return those that were blocked at the start."""
    return frozenset(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)))


def _ignore_signals() -> None:
    """Ignore every signal but Ctrl-Z's, for which a shell waits until the whole pipeline stops."""
    kept = {signal.SIGCHLD}
    with suppress(OSError):  # Without a terminal there is no Ctrl-Z.
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        kept |= _JOB_CONTROL
    for number in _CATCHABLE - kept:
        signal.signal(number, signal.SIG_IGN)
