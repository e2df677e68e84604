"""The few system calls that the `os` module lacks."""

import ctypes
import os
import signal
from collections.abc import Sequence

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def adopt_orphans(wanted: bool) -> None:
    """While this is on, a descendant that loses its parent becomes our child, not init's."""
    _prctl(_SET_CHILD_SUBREAPER, wanted)


def die_with(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def execute(arguments: Sequence[bytes], environment: Sequence[bytes]) -> int:
    """Become the program, or return errno. Unlike `os.execvpe`, it runs a script without `#!`."""

    def array(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)

    _libc.execvpe(arguments[0], array(arguments), array(environment))
    return ctypes.get_errno()


def close_descriptors_from(first: int) -> None:
    os.closerange(first, max(open_descriptors(), default=first) + 1)


def open_descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return list(range(1024))
