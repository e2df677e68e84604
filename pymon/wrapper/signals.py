"""Passes signals on to the command, each exactly once, and follows it through job control."""

import contextlib
import os
import signal
import time

from pymon.system import procfs
from pymon.wrapper import kernel

_JOB_CONTROL_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_SI_KERNEL = 0x80
# Slurm signals a job's processes one after the other, and may reach pymon before the probe.
_PROBE_TIMEOUT_S = 0.05


class SignalProbe:
    """Tells a signal that was sent to pymon alone from one that reached the command too.

    The terminal, `kill -- -PGID` and Slurm may signal every process, and the kernel does not say
    that they did. So an idle process sits beside the command with all signals blocked: whatever is
    pending there reached the command too. It is `cat` on a pipe, which costs almost nothing and
    ends with pymon. If it were named after pymon, `pkill pymon` would look like a signal to all.
    """

    def __init__(self) -> None:
        """Start the probe. All signals must be blocked, so that it inherits that."""
        self._seen: set[int] = set()
        self.pid, self._pipe = _start_probe()

    def received(self, number: int) -> bool:
        """Tell whether the probe has received this signal since the last call."""
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        while number not in self._seen | self._pending() and time.monotonic() < deadline:
            time.sleep(0.005)
        if number in self._pending():
            # Only a new process forgets a pending signal. The two overlap, so none is missed.
            successor = _start_probe()
            self._seen |= self._pending()
            self.stop()
            self.pid, self._pipe = successor
        was_received = number in self._seen
        # The old probe shows a burst as one signal, while pymon may have a second one waiting.
        if number not in signal.sigpending() or number in self._pending():
            self._seen.discard(number)
        return was_received

    def stop(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.child_ended(self.pid)

    def child_ended(self, pid: int) -> None:
        if pid == self.pid and self._pipe is not None:
            os.close(self._pipe)
            self.pid = self._pipe = None

    def _pending(self) -> set[int]:
        for line in procfs.read_list(f"/proc/{self.pid}/status").splitlines():
            if line.startswith(b"ShdPnd:"):
                mask = int(line.split()[1], 16)
                return {number for number in range(1, signal.NSIG) if mask >> number - 1 & 1}
        return set()


def _start_probe() -> tuple[int | None, int | None]:
    """Return the probe's pid and the pipe that keeps it alive, or Nones if it cannot start."""
    reader, writer = os.pipe()
    actions = [
        (os.POSIX_SPAWN_DUP2, reader, 0),
        *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
        *((os.POSIX_SPAWN_CLOSE, fd) for fd in kernel.open_descriptors() if fd > 2),
    ]
    name, environment = procfs.SIGNAL_PROBE_PROGRAM, {procfs.SIGNAL_PROBE_VARIABLE: "1"}
    try:
        for program in (f"/bin/{name}", name):
            with contextlib.suppress(OSError):
                return os.posix_spawnp(program, [name], environment, file_actions=actions), writer
    finally:
        os.close(reader)
    os.close(writer)
    return None, None


class SignalRelay:
    def __init__(self, command_pid: int, probe: SignalProbe) -> None:
        """Call this right after starting the command, which has missed the signals now pending."""
        self._command_pid, self._probe = command_pid, probe
        self._asked_to_stop: int | None = None
        self._sent_before_start = set(signal.sigpending())
        self.command_stopped_by: int | None = None

    def pass_on(self, received: kernel.SignalInfo) -> None:
        number = received.number
        if number in _JOB_CONTROL_STOPS:
            self._asked_to_stop = number
        elif number == signal.SIGCONT:
            self._asked_to_stop = None
        with contextlib.suppress(OSError):
            if self._should_pass_on(received):
                os.kill(self._command_pid, number)

    def stop_with_command(self) -> None:
        """Stop pymon when job control has stopped the command, since the shell waits for pymon.

        That is when pymon was asked to stop too, or the command suspended itself on the terminal,
        as editors do. Anyone else who stops only the command will also continue only the command.
        """
        number = self._asked_to_stop
        if self.command_stopped_by == signal.SIGTSTP and _in_foreground():
            number = signal.SIGTSTP
        if self.command_stopped_by and number:
            self._asked_to_stop = self.command_stopped_by = None
            os.kill(os.getpid(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _should_pass_on(self, received: kernel.SignalInfo) -> bool:
        if received.sender == os.getpid():
            return False  # It is pymon's own SIGPIPE or SIGXFSZ.
        if self._probe.pid is not None:
            sent_to_all = self._probe.received(received.number)
        else:
            sent_to_all = received.code == _SI_KERNEL  # As from the terminal
        if received.number in self._sent_before_start:
            self._sent_before_start.discard(received.number)
            return True
        if received.sender == self._command_pid:
            return False  # The command signalled its parent, or its whole group.
        return not sent_to_all or os.getpgid(self._command_pid) != os.getpgrp()


def _in_foreground() -> bool:
    """Tell whether pymon's process group is its terminal's foreground group."""
    fields = procfs.read("/proc/self/stat").rpartition(b")")[2].split()
    return bool(fields) and int(fields[5]) == os.getpgrp()
