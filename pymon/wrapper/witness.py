"""Telling a signal for pymon alone from one that the command has had as well.

The terminal, `kill -- -PGID` and Slurm signal every process, and the kernel does not say that
they did. So a bystander sits in our process group with all signals blocked: what is pending
there reached the command too. It is `cat` on a pipe, which costs nearly nothing and ends with us.
"""

import contextlib
import os
import signal
import time

from pymon.wrapper import kernel

# Slurm signals a job's processes one after the other, and ours may be the first.
_PATIENCE_S = 0.05


class Witness:
    """Make it with all signals blocked: the bystander inherits that."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._pid, self._lifeline = _start_bystander()

    @property
    def present(self) -> bool:
        return self._pid is not None

    def also_got(self, number: int) -> bool:
        """Whether the bystander had this signal since the last time that we asked."""
        deadline = time.monotonic() + _PATIENCE_S
        while number not in self._seen | self._pending() and time.monotonic() < deadline:
            time.sleep(0.005)
        if number in self._pending():
            # Only a new process forgets a pending signal. The two overlap, so none is missed.
            successor = _start_bystander()
            self._seen |= self._pending()
            self.dismiss()
            self._pid, self._lifeline = successor
        got_it = number in self._seen
        self._seen.discard(number)
        return got_it

    def dismiss(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
        self._pid = self._lifeline = None

    def _pending(self) -> set[int]:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/status", "rb") as status:
            for line in status:
                if line.startswith(b"ShdPnd:"):
                    mask = int(line.split()[1], 16)
                    return {number for number in range(1, signal.NSIG) if mask >> number - 1 & 1}
        return set()


def _start_bystander() -> tuple[int, int] | tuple[None, None]:
    """It is orphaned on purpose: as our descendant it would count among the job's processes."""
    its_input, lifeline = os.pipe()
    answer, report = os.pipe()
    kernel.adopt_orphans(False)
    with contextlib.suppress(OSError):
        go_between = os.fork()
        if go_between == 0:
            try:
                os.dup2(its_input, 0)
                os.dup2(report, 1)
                kernel.close_descriptors_from(2)
                silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
                os.environ["PATH"] = os.defpath + os.pathsep + os.environ.get("PATH", "/")
                os.write(1, b"%d" % os.posix_spawnp("cat", ["cat"], {}, file_actions=silence))
            finally:
                os._exit(0)
        os.waitpid(go_between, 0)
    kernel.adopt_orphans(True)
    os.close(its_input)
    os.close(report)
    with open(answer, "rb") as pipe:
        pid = pipe.read()
    if not pid:
        os.close(lifeline)
        return None, None
    return int(pid), lifeline
