"""Sends lines to the sampler. Where none listens, a thread writes them to the spool instead.

A signal handler may re-enter `send` at any point, so it holds no lock. It uses only operations that
Python does in one step: those of a deque, a SimpleQueue and a socket.
"""

import atexit
import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from pathlib import Path
from queue import Empty, SimpleQueue

from pymon.config import load_config
from pymon.recording import inbox, layout, spool
from pymon.recording.journal import SharedJournal, event_lines
from pymon.recording.launch import RUN_DIRECTORY_VARIABLE, Launch
from pymon.slurm import environment
from pymon.system import procfs
from pymon.training.interruptions import raised_by_signal_handler

_TIMEOUT_S = 0.1
_FIRST_AND_LAST_TIMEOUT_S = 1.0
_MOST_WAITING = 10_000  # Beyond these, the oldest calls are dropped, and an event counts them.
# The sampler starts a moment after the job's first line has begun.
_SAMPLER_STARTS_WITHIN_S = 3.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 30.0


class _Outbox:
    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._dropped = 0
        self._sampler: socket.socket | None = None
        self._journal: SharedJournal | None = None
        self._unwritten = bytearray()
        # Each caller that waits for the thread puts a queue here, on which it gets its answer.
        self._requests: SimpleQueue[SimpleQueue[None]] = SimpleQueue()
        self._thread_to_start = [threading.Thread(target=self._run, name="pymon.log", daemon=True)]
        self._is_behind = False
        self._timeout_s = _FIRST_AND_LAST_TIMEOUT_S

    def send(self, text: str) -> None:
        """Wait until the lines are handed over, so that a kill loses nothing; but only briefly."""
        self._waiting.extend(_messages(text.encode(errors="replace")))
        self._offer_to_sampler()
        with contextlib.suppress(IndexError):
            while len(self._waiting) > _MOST_WAITING:
                self._dropped += _count_rows(self._waiting.popleft())
        if self._waiting and not self._is_behind:
            timeout_s, self._timeout_s = self._timeout_s, _TIMEOUT_S
            self._ask_thread(timeout_s)

    def flush(self) -> None:
        """Hand over what is left as the process exits, and wait until it is written."""
        while self._waiting or self._unwritten:
            if not self._ask_thread(_FIRST_AND_LAST_TIMEOUT_S):
                return
            if _step_age_s() > _SAMPLER_STARTS_WITHIN_S:
                break
            time.sleep(_SHORTEST_PAUSE_S if self._waiting else 0)
        sampler, self._sampler = self._sampler, None
        if sampler:
            with contextlib.suppress(OSError), sampler:
                sampler.shutdown(socket.SHUT_WR)
                _wait_for(sampler, select.POLLIN, _FIRST_AND_LAST_TIMEOUT_S)

    def close_socket(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _offer_to_sampler(self) -> bool:
        """Send what its socket has room for, without waiting. Return whether a sampler listens."""
        message = b""
        try:
            sampler = self._sampler or self._connect()
            while message := self._take_message():
                sampler.send(message, socket.MSG_NOSIGNAL)
        except OSError as error:
            if raised_by_signal_handler(error):
                raise
            if message:
                self._waiting.appendleft(message)
            if not isinstance(error, BlockingIOError):
                self._sampler = None
                return False
        return True

    def _connect(self) -> socket.socket:
        sampler = inbox.new_socket()
        try:
            sampler.connect(_sampler_address())
            if not inbox.is_own_user(sampler):
                raise PermissionError("another user listens at the sampler's address")
        except BaseException:
            sampler.close()
            raise
        self._sampler = sampler
        return sampler

    def _take_message(self) -> bytes:
        """Join the oldest lines into one message. It is empty if none wait."""
        message = b""
        if dropped := self._dropped:
            self._dropped -= dropped
            text = f"{dropped} logged rows are lost, as nothing took them for too long"
            return event_lines("storage_trouble", text, dropped).encode()
        with contextlib.suppress(IndexError):
            while len(message) <= inbox.LARGEST_MESSAGE // 2:
                following = self._waiting.popleft()
                if len(message) + len(following) > inbox.LARGEST_MESSAGE:
                    self._waiting.appendleft(following)
                    break
                message += following
        return message

    def _ask_thread(self, timeout_s: float) -> bool:
        """Have the thread try once. Return whether it finished in time."""
        answer: SimpleQueue[None] = SimpleQueue()
        self._requests.put(answer)
        with contextlib.suppress(IndexError):
            self._thread_to_start.pop().start()
        try:
            answer.get(timeout=timeout_s)
        except Empty:
            self._is_behind = True
            return False
        return True

    def _run(self) -> None:
        # A program that blocks a signal, to wait for it, must not be killed through this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pause_s = _SHORTEST_PAUSE_S
        while True:
            answer = None
            with contextlib.suppress(Empty):
                # While callers do not ask, look for their lines now and then.
                answer = self._requests.get(timeout=pause_s if self._is_behind else 1.0)
            with contextlib.suppress(Exception):
                self._deliver()
            # What cannot be delivered is tried again, less and less often.
            failed = bool(self._unwritten or (self._waiting and not self._journal))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if failed else _SHORTEST_PAUSE_S
            self._is_behind = failed
            if answer:
                answer.put(None)

    def _deliver(self) -> None:
        while self._waiting and self._offer_to_sampler():
            if self._waiting and (sampler := self._sampler):
                _wait_for(sampler, select.POLLOUT, _TIMEOUT_S)
            elif self._waiting:
                time.sleep(_SHORTEST_PAUSE_S)  # Its queue of new connections is full.
        if self._waiting and not self._journal:
            self._journal = _open_journal()
        while self._journal and (self._unwritten or self._waiting):
            if not self._unwritten:
                self._unwritten += self._take_message()
            self._journal.append(self._unwritten)


def _count_rows(message: bytes) -> int:
    """Count a message's rows. One that tells of lost rows stands for those."""
    if message.startswith(b"#events"):
        return int(message.split(b"\t")[-2])
    return sum(not line.startswith(b"#") for line in message.splitlines())


def _messages(lines: bytes) -> list[bytes]:
    if len(lines) <= inbox.LARGEST_MESSAGE:
        return [lines]
    middle = lines.index(b"\n", len(lines) // 2) + 1
    return _messages(lines[:middle]) + _messages(lines[middle:])


def _wait_for(connection: socket.socket, event: int, timeout_s: float) -> None:
    poll = select.poll()
    poll.register(connection, event)
    poll.poll(timeout_s * 1000)


def _step_age_s() -> float:
    """Go by the step's slurmstepd, which need not lead the session, or else by the session."""
    first = procfs.read_stat(os.getppid())
    while first and first.name != b"slurmstepd":
        first = procfs.read_stat(first.parent)
    first = first or procfs.read_stat(os.getsid(0))
    return time.clock_gettime(time.CLOCK_BOOTTIME) - first.start_s if first else float("inf")


_outbox = _Outbox()


def send(text: str) -> None:
    if text:
        _outbox.send(text)


def _start_afresh() -> None:
    """Give a forked child its own outbox: it must not send what its parent still holds."""
    global _outbox
    _outbox.close_socket()
    _outbox = _Outbox()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _outbox.flush())


def _sampler_address() -> bytes:
    """Return where this job's sampler listens on this node. No file is touched."""
    return inbox.address(_own_run() or environment.job_id() or "", environment.node())


def _own_run() -> str | None:
    """Return the directory of the `pymon run` that this process belongs to."""
    job_id, directory = environment.job_id(), os.environ.get(RUN_DIRECTORY_VARIABLE, "")
    # A job that was submitted from inside `pymon run` inherits its variable.
    return directory if not job_id or layout.is_run_in(Path(directory).name, job_id) else None


def _open_journal() -> SharedJournal | None:
    """Open the journal in this job's spool, if it has one and has not ended."""
    job_id, node = environment.job_id(), environment.node()
    if run := _own_run():
        job = Launch(Path(run).name, Path(run).parent.name, node, run_directory=run)
    elif job_id:
        job = Launch(job_id, environment.variable("SLURM_CLUSTER_NAME") or layout.NO_CLUSTER, node)
    else:
        return None
    found = spool.find_live(job, load_config(with_users_file=False))
    return SharedJournal(found[0], node, found[1]) if found else None
