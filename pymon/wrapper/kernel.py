"""Wraps the few system calls that the `os` module lacks."""

import ctypes
import os
import signal
from collections.abc import Sequence

_SET_PARENT_DEATH_SIGNAL = 1
_SET_NAME = 15
_SET_CHILD_SUBREAPER = 36
_CLOSE_ON_EXEC = 1
_STRUCTURE_BYTES = 128  # Of both sigset_t and siginfo_t

_libc = ctypes.CDLL(None, use_errno=True)


class SignalInfo(ctypes.Structure):
    """The first fields of siginfo_t, with room for the rest."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("alignment", ctypes.c_void_p * 0),
        ("sender", ctypes.c_int),
        ("rest", ctypes.c_char * _STRUCTURE_BYTES),
    )


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that the sampler still counts them."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def set_process_name(name: str) -> None:
    """Set the name that `top` shows, so that `killall python` hits only the user's command."""
    _libc.prctl(_SET_NAME, name.encode())


def memory_file(name: str, inheritable: bool = False) -> int:
    """Open a file in memory. conda's builds of Python have no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), 0 if inheritable else _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def next_signal(timeout_s: int) -> SignalInfo | None:
    """Take a pending signal, or wait for one.

    `signal.sigtimedwait` returns uninitialised memory if the process is stopped past its timeout.
    """
    everything, received = ctypes.create_string_buffer(_STRUCTURE_BYTES), SignalInfo()
    _libc.sigfillset(everything)
    timeout = (ctypes.c_long * 2)(timeout_s, 0)
    return received if _libc.sigtimedwait(everything, ctypes.byref(received), timeout) > 0 else None


def signal_descriptor() -> int:
    """Open a descriptor that gives each signal in turn. They must all be blocked."""
    everything = ctypes.create_string_buffer(_STRUCTURE_BYTES)
    _libc.sigfillset(everything)
    descriptor: int = _libc.signalfd(-1, everything, os.O_CLOEXEC)
    return descriptor


def read_signal(descriptor: int) -> int:
    return ctypes.c_uint.from_buffer_copy(os.read(descriptor, _STRUCTURE_BYTES)).value


def die_with(parent: int) -> None:
    """Have this process killed when its parent dies, even if that has already happened."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def execute(arguments: Sequence[bytes], environment: Sequence[bytes]) -> int:
    """Exec the program, or return errno. Unlike `os.execvpe`, it runs a script without `#!`."""

    def array(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)

    _libc.execvpe(arguments[0], array(arguments), array(environment))
    return ctypes.get_errno()


def open_descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return list(range(1024))
