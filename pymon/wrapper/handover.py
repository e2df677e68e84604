"""Replacing the command line's process, Click and all, with a small one that supervises."""

import marshal
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from pymon.errors import PymonError
from pymon.wrapper import command, interpreter, kernel
from pymon.wrapper.relay import ALL_SIGNALS


def become_supervisor(
    arguments: Sequence[str], interval_ms: int, root: str | None, name: str | None
) -> NoReturn:
    command.fill_closed_streams()
    # From here on a signal waits for the command.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    # As bytes, because the next interpreter may choose another encoding.
    request = {
        "arguments": [os.fsencode(argument) for argument in arguments],
        "interval_ms": interval_ms,
        "root": os.fsencode(root or ""),
        "name": os.fsencode(name or ""),
        "blocked": [int(number) for number in blocked],
    }
    # Not on the command line, where `pkill -f train.py` would find us beside the command.
    carrier = os.memfd_create("pymon-request", 0)
    with open(carrier, "wb", closefd=False) as file:
        marshal.dump(request, file)
    statement = f"from pymon.wrapper.supervisor import main; main({carrier})"
    line = [*interpreter.command_line(statement), "pymon", "run"]
    reason = kernel.execute([os.fsencode(word) for word in line], command.original_environment())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    raise PymonError(f"Python ({line[0]!r}) cannot be started again: {os.strerror(reason)}.")
