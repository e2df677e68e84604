"""Makes driver calls in other threads, so that a call that blocks holds up only its own thread.

NVML has no time-outs, and a call cannot be interrupted. Restarting the sampler would not help,
since the next call would block too: a neighbour that pinned 700 GB of RAM blocked all of a node's
GPUs for 12 minutes (NVIDIA/TensorRT-LLM#17429). So a blocked call is left to return by itself.
"""

import math
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from pymon.recording.journal import EventLog, Row
from pymon.sampler import keeper_link
from pymon.sampler.keeper_link import CrashMarker, start_thread

_Result = TypeVar("_Result")

BLOCKED_AFTER_S = 2.0
# Without persistence mode the driver takes seconds to start each GPU, at nvmlInit or at first use.
_BLOCKED_AT_START_AFTER_S = 10.0
_BLOCKED_AT_STOP_AFTER_S = 0.4  # The keeper kills the sampler 1.2 s after asking it to stop.
_SINGLED_OUT_AFTER_S = 10.0
# Waits are counted in steps, so that time in which the job was suspended counts as only one.
_STEP_S = 0.1


class Lane:
    """A part of the driver, such as one GPU, that has at most one call in progress."""

    def __init__(self, slot: int) -> None:
        self.slot = slot  # In the CrashMarker
        self.called_at: float | None = None  # When the call in progress began
        self.returned_at = 0.0  # When the last call that blocked returned
        self._resumed_at = 0.0
        self.is_starting = True
        self.others_answered_at: float | None = None  # First, during the call in progress
        self._blocked_at: float | None = None
        self._blocked_gpus: Sequence[Row | None] = ()

    @property
    def is_free(self) -> bool:
        return self.called_at is None

    def forget_time_until(self, now: float) -> None:
        """Take the call in progress as begun only now, because the job was suspended."""
        self._resumed_at = now

    def is_singled_out(self, now: float) -> bool:
        """Note that GPUs have just answered. Say, once, that they long have while this blocks."""
        if self.is_free:
            return False
        if self.others_answered_at is None:
            self.others_answered_at = now
        if now - self.others_answered_at < _SINGLED_OUT_AFTER_S:
            return False
        self.others_answered_at = math.inf
        return True

    def report_block(self, now: float, log: EventLog, gpus: Sequence[Row | None]) -> None:
        """Log a call that has not returned in time, once for each block."""
        limit_s = _BLOCKED_AT_START_AFTER_S if self.is_starting else BLOCKED_AFTER_S
        if self._blocked_at is not None or (called_at := self.called_at) is None:
            return
        if now - max(called_at, self._resumed_at) >= limit_s:
            self._blocked_at, self._blocked_gpus = called_at, gpus
            for gpu in gpus:
                log.add("driver_blocked", "A call to the NVIDIA driver does not return", None, gpu)

    def report_answer(self, log: EventLog) -> None:
        """Log the end of the block, if one was logged."""
        if self._blocked_at is not None and self.is_free:
            seconds, self._blocked_at = round(self.returned_at - self._blocked_at), None
            for gpu in self._blocked_gpus:
                log.add("readings_resumed", f"The driver answered after {seconds} s", seconds, gpu)


class _Batch:
    def __init__(self, calls: Sequence[tuple[Lane, Callable[[], Any]]]) -> None:
        self.calls = calls
        self.results: list[Any] = []
        self.is_abandoned = False
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


class Caller:
    """Runs one thread for the calls that return in time, and one for each lane that is blocked."""

    def __init__(
        self, marker: CrashMarker, now: Callable[[], float], is_stopping: Callable[[], bool]
    ) -> None:
        self._marker, self._now, self._is_stopping = marker, now, is_stopping
        self._lock = threading.Lock()
        self._busy: set[Lane] = set()
        self._batches: SimpleQueue[_Batch] | None = None
        self.has_given_up = False  # A call blocked as the sampler stops, so no time is left.

    def call_in_turn(self, calls: Sequence[tuple[Lane, Callable[[], _Result]]]) -> list[_Result]:
        """Return the results up to the first call that blocks. Later calls are not made."""
        if not calls or self.has_given_up:
            return []
        if self._batches is None:
            batches: SimpleQueue[_Batch] = SimpleQueue()
            start_thread(lambda: self._serve(batches))
            self._batches = batches
        batch = _Batch(calls)
        self._batches.put(batch)
        answered = steps = 0
        while not batch.unfinished.acquire(timeout=_STEP_S):
            steps = steps + 1 if answered == len(batch.results) else 0
            answered = len(batch.results)
            keeper_link.send("alive", f"{10 * BLOCKED_AFTER_S:g}")  # Slow calls can add up.
            is_stopping = self._is_stopping()
            if steps * _STEP_S >= (_BLOCKED_AT_STOP_AFTER_S if is_stopping else BLOCKED_AFTER_S):
                with self._lock:
                    if len(batch.results) < len(calls):
                        batch.is_abandoned, self._batches = True, None
                        self.has_given_up = is_stopping
                break
        return batch.results

    def start(self, lane: Lane, work: Callable[[], object], wait_s: float) -> threading.Event:
        """Start a call on a free lane in a new thread, and wait up to `wait_s` for its end."""
        done = threading.Event()

        def call() -> None:
            work()
            with self._lock:
                self._leave(lane)
            done.set()

        with self._lock:
            self._enter(lane)
            try:
                start_thread(call)
            except RuntimeError:  # The user may start no more threads just now.
                self._leave(lane)
                raise
        if not done.wait(wait_s):
            with self._lock:
                self._mark_only_call()
        return done

    def _serve(self, batches: SimpleQueue[_Batch]) -> None:
        while True:
            batch = batches.get()
            for lane, work in batch.calls:
                with self._lock:
                    if batch.is_abandoned:
                        return
                    self._enter(lane)
                result = work()
                with self._lock:
                    self._leave(lane)
                    if batch.is_abandoned:
                        return
                    batch.results.append(result)
            batch.unfinished.release()

    def _enter(self, lane: Lane) -> None:
        lane.called_at, lane.others_answered_at = self._now(), None
        self._busy.add(lane)
        self._marker.calling = lane.slot

    def _leave(self, lane: Lane) -> None:
        now = self._now()
        if lane.called_at is not None and now - lane.called_at >= BLOCKED_AFTER_S:
            lane.returned_at = now
        lane.called_at = None
        self._busy.remove(lane)
        self._mark_only_call()

    def _mark_only_call(self) -> None:
        """With several calls in progress, a crash cannot be put down to any of them."""
        slots = [lane.slot for lane in self._busy]
        self._marker.calling = slots[0] if len(slots) == 1 else CrashMarker.NOTHING
