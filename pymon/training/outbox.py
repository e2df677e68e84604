"""Hands lines to a thread that writes them, so that a stalled file system cannot stall training."""

import atexit
import contextlib
import os
import threading
import time
from collections import deque

from pymon.sampler import procfs

_PATIENCE_S = 0.1
_FIRST_PATIENCE_S = 1.0
_MOST_WAITING = 10_000
# The sampler makes the job's folder a moment after the job's first line has begun.
_SAMPLER_STARTS_WITHIN_S = 3.0
_LONGEST_PAUSE_S = 30.0


class _Outbox:
    def __init__(self) -> None:
        self._waiting: deque[str] = deque(maxlen=_MOST_WAITING)
        self._work, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        self._descriptor: int | None = None
        self._patience_s = _FIRST_PATIENCE_S
        self._try_at, self._pause_s = 0.0, 0.05
        self._thread: threading.Thread | None = None

    def send(self, text: str) -> None:
        """It waits for the write, so that a kill loses nothing; but not for one that is behind."""
        self._waiting.append(text)
        if self._descriptor is None and time.monotonic() < self._try_at:
            return
        keeping_up = self._idle.is_set()
        self._wake()
        if keeping_up:
            self._idle.wait(self._patience_s)
            self._patience_s = _PATIENCE_S

    def flush(self) -> None:
        while self._waiting and self._thread:
            self._wake()
            if not self._idle.wait(_FIRST_PATIENCE_S) or _step_age_s() > _SAMPLER_STARTS_WITHIN_S:
                return
            time.sleep(0.05 * bool(self._waiting))

    def _wake(self) -> None:
        self._idle.clear()
        self._work.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="pymon.log", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            # What could not be written is tried again, less and less often.
            self._work.wait(self._pause_s if self._waiting else None)
            self._work.clear()
            try:
                self._write()
            except Exception:
                broken, self._descriptor = self._descriptor, None
                if broken is not None:
                    with contextlib.suppress(OSError):
                        os.close(broken)
            if self._descriptor is None:
                self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
                self._try_at = time.monotonic() + self._pause_s
            if not self._work.is_set():
                self._idle.set()

    def _write(self) -> None:
        from pymon.training.journal import open_journal

        if self._descriptor is None:
            self._descriptor = open_journal()
        while self._descriptor is not None and self._waiting:
            text = self._waiting.popleft()
            data = text.encode(errors="replace")
            try:
                if os.write(self._descriptor, data) < len(data):
                    raise OSError("the disk is full")
            except OSError:
                self._waiting.appendleft(text)
                raise


def _step_age_s() -> float:
    leader = procfs.read_stat(os.getsid(0))
    return time.clock_gettime(time.CLOCK_BOOTTIME) - leader.start_s if leader else float("inf")


_outbox = _Outbox()


def send(text: str) -> None:
    if text:
        _outbox.send(text)


def _start_afresh() -> None:
    """A forked child has no thread, and must not write what its parent still holds."""
    global _outbox
    _outbox = _Outbox()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _outbox.flush())
