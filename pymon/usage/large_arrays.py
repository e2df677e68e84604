"""Makes the summary of a large array quick: on all cores at first, and from a cache after that."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from pymon.analysis.model import Summary
from pymon.analysis.rules import Rules
from pymon.analysis.summarize import combine, summarize, summarize_all
from pymon.limits import affordable_workers, is_shortage
from pymon.recording import files
from pymon.run import Run
from pymon.slurm.queries import FINAL_STATES
from pymon.usage.records import cache_home, digest_of

_MOST_WORKERS, _TASKS_PER_BATCH = 8, 50  # It usually runs on a login node.
_MOST_CACHED = 20


def summarize_on_all_cores(runs: Sequence[Run], rules: Rules) -> Summary:
    """Do as `summarize_all`. This forks, so it is only for a process of pymon's own."""
    workers = affordable_workers(_MOST_WORKERS)
    if workers == 1:
        return summarize_all(runs, rules)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare_worker)
    try:
        tasks = list(pool.map(summarize, runs, [rules] * len(runs), chunksize=_TASKS_PER_BATCH))
    except Exception as error:
        if not isinstance(error, BrokenExecutor) and not is_shortage(error):
            raise
        return summarize_all(runs, rules)  # The ulimits may still allow one process.
    finally:
        pool.shutdown(cancel_futures=True)
    return combine(tasks, rules)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pa.set_cpu_count(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next task for good."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class OutputCache:
    """Keeps what was printed for an array, until its files, the rules or pymon's code change."""

    def __init__(self, directories: Sequence[Path], rules: Rules, view: object) -> None:
        """`view` is whatever else decides the text. Its `repr` goes into the key."""
        self._directories = directories
        key = repr((digest_of(rules), rules, view, time.tzname, str(directories[0])))
        self._path = cache_home() / "pymon" / "arrays" / hashlib.sha256(key.encode()).hexdigest()
        self._fingerprint = ""

    def get(self) -> tuple[str, str] | None:
        """Return the text and the verdict."""
        with suppress(OSError, ValueError):
            fingerprint, text, verdict = json.loads(self._path.read_bytes())
            if fingerprint == _fingerprint(self._directories):
                return text, verdict
        return None

    def note_files(self) -> None:
        """Call this once the tasks are sealed and settled, and before they are read."""
        with suppress(OSError):
            self._fingerprint = _fingerprint(self._directories)

    def put(self, runs: Sequence[Run], text: str, verdict: str) -> None:
        """Store the result, unless Slurm may yet say more of a task."""
        if not all(run.ended and run.job and run.job.state in FINAL_STATES for run in runs):
            return
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            content = json.dumps([self._fingerprint, text, verdict])
            files.write_atomically(self._path, content.encode())
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_CACHED]:
                old.unlink()


def _fingerprint(directories: Sequence[Path]) -> str:
    found = sorted(file for directory in directories for file in _files(str(directory)))
    return hashlib.sha256(repr(found).encode()).hexdigest()


def _files(directory: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path)
            else:
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns
