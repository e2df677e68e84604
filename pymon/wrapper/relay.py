"""Passing signals on to the command, each once, and stopping when job control stops it."""

import contextlib
import os
import signal

from pymon.wrapper.witness import Witness

ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_JOB_CONTROL_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_SENT_BY_KERNEL = 0x80


class Relay:
    def __init__(self, command: int, witness: Witness) -> None:
        self._command = command
        self._witness = witness
        self._asked_to_stop: int | None = None
        self.command_is_stopped = False

    def pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number in _JOB_CONTROL_STOPS:
            self._asked_to_stop = number
        elif number == signal.SIGCONT:
            self._asked_to_stop = None
        with contextlib.suppress(OSError):
            if not self._command_has_had(received):
                os.kill(self._command, number)

    def stop_with_command(self) -> None:
        """The shell waits for us, so it is we who must be seen to stop.

        Only if we were asked to as well: whoever stops the command alone continues it alone.
        """
        if self.command_is_stopped and (number := self._asked_to_stop):
            self._asked_to_stop = None
            os.kill(os.getpid(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _command_has_had(self, received: signal.struct_siginfo) -> bool:
        if received.si_pid == os.getpid():
            return True  # Our own SIGPIPE or SIGXFSZ is no news for the command.
        if self._witness.present:
            sent_to_all = self._witness.also_got(received.si_signo)
        else:
            sent_to_all = received.si_code == _SENT_BY_KERNEL
        if received.si_pid == self._command:
            return True  # It signalled its parent, or its whole group.
        return sent_to_all and os.getpgid(self._command) == os.getpgrp()
