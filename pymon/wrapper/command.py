"""Starts the user's command as if pymon were not there, and exits the way that it did."""

import contextlib
import errno
import os
import resource
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from pymon.errors import PymonError
from pymon.recording.launch import ALLOW_STACKS_DIRECTORY, RUN_DIRECTORY_VARIABLE, Launch
from pymon.wrapper import kernel


class CannotExecuteError(PymonError):
    exit_code = 126


class CommandNotFoundError(CannotExecuteError):
    exit_code = 127


def fill_closed_streams() -> None:
    """Keep pymon's own pipes off descriptors 0 to 2. The command still finds them closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def ignored_signals() -> list[int]:
    """List the signals that pymon inherited as ignored, except the two that Python ignores."""
    numbers = signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]


def start(
    arguments: Sequence[bytes],
    launch: Launch | None,
    blocked: Iterable[int],
    ignored: Iterable[int],
) -> int:
    """Start the command with the signal settings that pymon was started with; return its pid."""
    environment = original_environment()
    for name, value in (_changed_variables(launch) if launch else {}).items():
        prefix = f"{name}=".encode()
        environment = [entry for entry in environment if not entry.startswith(prefix)]
        if value is not None:
            environment.append(prefix + os.fsencode(value))
    parent = os.getpid()
    errno_reader, errno_writer = os.pipe()  # A successful exec closes it with nothing written.
    try:
        pid = os.fork()
    except OSError as error:
        raise _start_error(arguments[0], error.errno or 0) from None
    if pid == 0:
        try:
            # SIGKILL is the one signal that pymon cannot pass on.
            kernel.die_with(parent)
            for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            for ignored_number in ignored:
                signal.signal(ignored_number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            os.write(errno_writer, b"%d" % kernel.execute(arguments, environment))
        finally:
            os._exit(CannotExecuteError.exit_code)
    os.close(errno_writer)
    with open(errno_reader, "rb") as pipe:
        reason = pipe.read()
    if reason:
        os.waitpid(pid, 0)
        raise _start_error(arguments[0], int(reason))
    return pid


def _changed_variables(launch: Launch) -> dict[str, str | None]:
    """Return the variables to set for the command, with None for one to remove."""
    variables = {RUN_DIRECTORY_VARIABLE: launch.run_directory}
    if launch.stacks == "allow":
        before = path.split(":") if (path := os.environ.get("PYTHONPATH")) else []
        others = [entry for entry in before if entry != ALLOW_STACKS_DIRECTORY]
        variables["PYTHONPATH"] = ":".join([ALLOW_STACKS_DIRECTORY, *others])
        # A process can name one reader, with its descendants. Under an outer `allow` there are two.
        nested = os.path.basename(ALLOW_STACKS_DIRECTORY) in map(os.path.basename, before)
        variables["PYMON_STACKS_READER"] = (
            None if nested or not launch.root_pid else str(launch.root_pid)
        )
    return variables


def release_inherited_descriptors() -> None:
    """Close pymon's copies, so that a pipe really closes when the command closes it."""
    for descriptor in kernel.open_descriptors():
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
    redirect_to_null(0, 1)


def redirect_to_null(*descriptors: int) -> None:
    with open(os.devnull, "r+b", buffering=0) as null:
        for descriptor in descriptors:
            os.dup2(null.fileno(), descriptor)


def exit_like(status: int) -> NoReturn:
    """Exit with the command's exit code, or die of the signal that killed it."""
    if not os.WIFSIGNALED(status):
        os._exit(os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    # pymon's core file would overwrite the command's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # A container's first process survives its own signals.


def original_environment() -> list[bytes]:
    """Return the environment as it was given. In the C locale, Python adds LC_CTYPE to its own."""
    try:
        with open("/proc/self/environ", "rb") as file:
            return [entry for entry in file.read().split(b"\0") if entry]
    except OSError:
        return [name + b"=" + value for name, value in os.environb.items()]


def _start_error(argument: bytes, number: int) -> CannotExecuteError:
    program = os.fsdecode(argument)
    if number == errno.ENOENT:
        return CommandNotFoundError(
            f"{program!r} was not found. Check its spelling, your PATH, and a script's #! line."
        )
    fix = " It must be a file that you may execute (chmod +x)." if number == errno.EACCES else ""
    return CannotExecuteError(f"{program!r} cannot be started: {os.strerror(number)}.{fix}")


_said: set[str] = set()


def say(text: str) -> None:
    """Write one line to stderr, unless it has been said before."""
    if text and text not in _said:
        _said.add(text)
        write_line(text)


def write_line(text: str) -> None:
    """Write one line to stderr, ignoring errors. Standard output is the command's."""
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    with contextlib.suppress(OSError):
        os.write(2, f"pymon: {line}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))
