"""Says which of a job's rows still wait on its nodes, and finds out why."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from pymon.job import Job
from pymon.recording import files, layout, spool
from pymon.store.description import Description
from pymon.text.words import natural_order

_PROBE_TIMEOUT_S = 2.0
_PROBE = """
import os, sys
try:
    with open(sys.argv[1], "xb") as file:
        os.unlink(file.name)
        file.write(os.urandom(1 << 16))
        file.flush()
        os.fsync(file.fileno())
except OSError as error:
    os._exit(error.errno)
"""
_MOST_NAMED = 3


def overdue_after_s(interval_s: float | None) -> float:
    """Say how old a running node's newest row can be, while nothing is wrong."""
    return 2 * (interval_s or 0.0) + 2 * spool.DELIVERED_EVERY_S


def start_apart(words: list[str]) -> int:
    """Start a program that holds none of this one's streams open, and return its pid."""
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    return os.posix_spawnp(words[0], words, os.environ, file_actions=quiet)


def why_not_writable(directory: Path) -> str | None:
    """Try to write there, or in its nearest parent, in a process that can be left if it hangs."""
    existing = next(filter(os.path.exists, (directory, *directory.parents)))
    path = existing / f".probe.{os.urandom(4).hex()}"
    with suppress(OSError):
        pid = start_apart([sys.executable, "-I", "-S", "-c", _PROBE, str(path)])
        # Counted in steps, which a crowded machine stretches as it does the probe.
        for _ in range(round(_PROBE_TIMEOUT_S / 0.01)):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                number = os.waitstatus_to_exitcode(ended[1])
                return os.strerror(number).lower() if number > 0 else None
            time.sleep(0.01)
        return "the file system does not answer"
    return None


class Undelivered:
    """Examines any number of recordings, and tries each file system once at most."""

    def __init__(self) -> None:
        self._obstacles: dict[Path, str | None] = {}

    def examine(
        self, about: Description, job: Job, ended: bool
    ) -> tuple[frozenset[tuple[str, int]], str | None, list[str]]:
        """Return the nodes and attempts whose end is missing, any obstacle, and a note on them."""
        last_seen = job.end_time.timestamp() if job.end_time else time.time()
        if not about.unfinished or time.time() - last_seen > spool.KEEPS_DAYS * 86_400:
            return frozenset(), None, []
        over = {key for key in about.unfinished if ended or key[1] < job.attempts - 1}
        silent = _silent(about) if job.state == "RUNNING" else set()
        obstacle = self._obstacle(about.path) if over or silent else None
        # A running job's node may be silent because no step runs there, and then nothing waits.
        if not (waiting := sorted(over | silent if obstacle else over)):
            return frozenset(), None, []
        nodes = sorted({node for node, _ in waiting}, key=natural_order)
        names = ", ".join(nodes[:_MOST_NAMED])
        if len(nodes) > _MOST_NAMED:
            names += f" and {len(nodes) - _MOST_NAMED} more nodes"
        place = Path(about.unfinished[waiting[0]]).parent
        note = f"The last rows from {names} have not arrived. They wait there, under {place}"
        if obstacle:
            note += (
                f", because {about.path} cannot be written: {obstacle}. They follow when it can."
            )
        else:
            note += (
                ": the node may be down or busy, or cut off from the file system. If they do not "
                "follow, run `pymon seal` or any monitored job on that node, within "
                f"{spool.KEEPS_DAYS} days."
            )
        return frozenset(over), obstacle, [note]

    def _obstacle(self, directory: Path) -> str | None:
        if directory.parent not in self._obstacles and files.is_own(directory):
            self._obstacles[directory.parent] = why_not_writable(directory)
        return self._obstacles.get(directory.parent)


def _silent(about: Description) -> set[tuple[str, int]]:
    """Find the nodes of a running job whose journals have not grown for too long."""
    interval_s = max(node.interval_s or 0.0 for node in about.nodes)
    silent = set(about.unfinished)
    for stream in layout.streams_named_in(about.path, layout.JOURNALS, layout.JOURNAL_SUFFIX):
        with suppress(OSError):
            if time.time() - stream.journal.stat().st_mtime < overdue_after_s(interval_s):
                silent.discard((stream.node, stream.attempt))
    return silent
