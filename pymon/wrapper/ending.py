"""Ends the command and all that it started, when the guard asks: first SIGTERM, then SIGKILL."""

import contextlib
import os
import signal
import time
from collections.abc import Collection

from pymon.system import procfs

_GRACE_S = 30.0  # Slurm's default KillWait
_POLL_EVERY_S = 0.1


def end_command(command_pid: int, spared: Collection[int | None]) -> None:
    """Return when they have ended. Orphans are still descendants, since pymon adopts them."""
    _signal(_descendants(spared) or [command_pid], signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_S
    while (left := _descendants(spared)) and time.monotonic() < deadline:
        time.sleep(_POLL_EVERY_S)
    _signal(left, signal.SIGKILL)


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _descendants(spared: Collection[int | None]) -> list[int]:
    if procfs.own_pid() != os.getpid():
        return []  # /proc belongs to another PID namespace, so its numbers are not ours to signal.
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        stat = None if pid in spared else procfs.read_stat(pid)
        if stat and stat.running and stat.name not in procfs.MONITOR_NAMES:
            children.setdefault(stat.parent, []).append(pid)
    family = children.pop(os.getpid(), [])
    for pid in family:
        family += children.pop(pid, [])
    return family
