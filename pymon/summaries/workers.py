"""Works through recordings in forked processes. One that crashes or hangs its worker is skipped."""

import multiprocessing
import resource
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import pyarrow as pa

from pymon.summaries.cache import Analysed
from pymon.system.limits import is_shortage

_Item = TypeVar("_Item")
# A summary, or why there is none: "running", "damaged", "unsafe", "unreadable", "too large",
# or "limited" for a lack of memory, threads or descriptors
Result = Analysed | str
# Yields each item's index in the batch: with None as work on it begins, and then with its result
Work = Callable[[list[_Item]], Iterator[tuple[int, Result | None]]]

_JOB_TIMEOUT_S = 600
_BYTES_PER_WORKER = 8 << 30
# A batch may make one squeue and one sacct call, and hold its files open meanwhile.
_JOBS_PER_BATCH, _FILES_PER_BATCH = 100, 900


@dataclass
class _Worker(Generic[_Item]):
    process: BaseProcess
    pending: dict[int, _Item]  # By index in the batch
    current: int = 0


def in_workers(
    items: Sequence[_Item],
    work: Work[_Item],
    workers: int,
    open_files: Callable[[_Item], int] = lambda item: 0,
) -> Iterator[tuple[_Item, Result]]:
    """Yield each item with its result, as they finish. Raises OSError if no worker can start."""
    batches = deque(_batches(items, workers, open_files))
    running: dict[Connection, _Worker[_Item]] = {}
    try:
        while batches or running:
            while batches and len(running) < workers:
                try:
                    pipe, process = _start(batches[0], work)
                except OSError:
                    if not running:
                        raise
                    workers = len(running)  # The ulimits allow no more.
                else:
                    running[pipe] = _Worker(process, dict(enumerate(batches.popleft())))
            for pipe in running.keys() & wait(list(running)):
                worker = running[pipe]
                try:
                    worker.current, result = pipe.recv()
                except (EOFError, OSError):
                    running.pop(pipe).process.join()
                    pipe.close()
                    if worker.pending:
                        # It died. Skip the recording that it was on, and requeue the others.
                        if worker.current not in worker.pending:
                            worker.current = min(worker.pending)
                        yield worker.pending.pop(worker.current), "too large"
                    if worker.pending:
                        batches.append(list(worker.pending.values()))
                else:
                    if result is not None:
                        yield worker.pending.pop(worker.current), result
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.process.join()


def _start(batch: list[_Item], work: Work[_Item]) -> tuple[Connection, BaseProcess]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=_work, args=(batch, work, sender))
        process.start()
    return receiver, process


def _batches(
    items: Sequence[_Item], workers: int, open_files: Callable[[_Item], int]
) -> Iterator[list[_Item]]:
    most = min(_JOBS_PER_BATCH, -(-len(items) // workers))
    batch: list[_Item] = []
    for item in items:
        if batch and (len(batch) == most or sum(map(open_files, batch)) > _FILES_PER_BATCH):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _work(batch: list[_Item], work: Work[_Item], pipe: Connection) -> None:
    """Analyse a batch in a worker process, under limits on memory and time."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    pa.set_cpu_count(1)
    pa.enable_signal_handlers(False)  # They would need a thread.
    for kind, wanted in (
        (resource.RLIMIT_DATA, _BYTES_PER_WORKER),
        (resource.RLIMIT_NOFILE, 65536),
    ):
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    pending = set(range(len(batch)))
    with suppress(BrokenPipeError):
        try:
            for index, result in work(batch):
                pipe.send((index, result))
                if result is None:
                    signal.alarm(_JOB_TIMEOUT_S)
                else:
                    pending.remove(index)
        except Exception as error:  # No single recording caused this.
            for index in sorted(pending):
                pipe.send((index, "limited" if is_shortage(error) else "unreadable"))
