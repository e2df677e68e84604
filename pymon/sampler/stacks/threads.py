"""Finds the thread that does a program's work, and reads what the kernel says that it is doing."""

import math
import os
import re
from collections.abc import Mapping, Sequence

from pymon.classifiers import frames
from pymon.classifiers.frames import Frame
from pymon.system import procfs
from pymon.system.py_spy import Thread

# Kernel functions in which FUSE, Lustre and GPFS wait without the state D
_FILE_WAIT = re.compile(rb"fuse|request_wait_answer|ptlrpc|osc_|cl_sync|rpc_wait|cxiWait")
_STATES = {b"R": "running", b"D": "io", b"T": "stopped", b"t": "stopped"}
_ROOTS = ("<module>", "_run_module_as_main", "_bootstrap", "_shutdown", "_exit_function")
_AUTOGRAD_THREAD = b"pt_autograd"
_SEARCH_AUTOGRAD_EVERY_S = 30.0

States = Mapping[int | None, str | None]  # By thread id. None is the main thread.


def thread_state(pid: int, thread_id: int | None = None) -> str | None:
    """Return what a thread is doing now. By default it is the main thread."""
    path = f"/proc/{pid}/task/{thread_id or pid}"
    letter = procfs.read(f"{path}/stat").rpartition(b") ")[2][:1]
    if letter != b"S":
        return _STATES.get(letter)
    waiting_in = procfs.read(f"{path}/wchan")
    if b"nanosleep" in waiting_in:
        return "sleeping"
    return "io" if _FILE_WAIT.search(waiting_in) else "waiting"


def runs_own_code(thread: Thread) -> bool:
    return any(frames.library_path(frame.file) is None for frame in thread.stack)


class WorkingThread:
    """Follows one process. The main thread does the work, unless it only waits for another."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._roots: set[tuple[str, str]] = set()  # The outermost frames of its stacks so far
        self._followed: tuple[str | None, int | None] | None = None  # A thread's name and id
        self._main_waits_in: list[tuple[str, str]] = []
        self._autograd_ids: list[int] = []
        self._searched_at = -math.inf

    def states(self, now: float) -> States:
        """Read the state of each thread that `choose` may need."""
        states: dict[int | None, str | None] = {None: thread_state(self._pid)}
        if states[None] == "running":
            return states
        if not self._autograd_ids and now > self._searched_at + _SEARCH_AUTOGRAD_EVERY_S:
            self._searched_at, self._autograd_ids = now, self._find_autograd_threads()
        followed = [self._followed[1]] if self._followed and self._followed[1] else []
        others = [*followed, *self._autograd_ids]
        return {**states, **{each: thread_state(self._pid, each) for each in others}}

    def choose(self, threads: Sequence[Thread], states: States) -> tuple[Thread, str | None] | None:
        """Return the working thread and its state, or None if its stack is not to be trusted."""
        if not threads or not threads[0].stack or self._is_torn(threads[0].stack):
            return None
        main, *others = threads
        if main.stack[-1].function in frames.BACKWARD and "torch/autograd/" in main.stack[-1].file:
            return self._in_backward(main, others, states)
        candidates = [each for each in others if runs_own_code(each) and self._is_alive(each)]
        other = self._awaited(main, candidates, states[None]) if candidates else None
        if other is None:
            return main, states[None]
        state = states.get(other.id) if other.id else None
        return None if self._is_torn(other.stack) else (other, state)

    def _in_backward(
        self, main: Thread, others: Sequence[Thread], states: States
    ) -> tuple[Thread, str | None]:
        """On CUDA a thread of the device runs the backward pass, while its caller sleeps."""
        # Python did not start that thread, so its stack does not begin in `threading`.
        hooks = [each for each in others if each.stack and each.stack[0].function != "_bootstrap"]
        hooks = [each for each in hooks if each.id in (None, *self._autograd_ids)]
        runs = any(states.get(each) == "running" for each in self._autograd_ids)
        state = "running" if runs else states[None]
        if not hooks or not self._autograd_ids or states[None] == "running":
            return main, state
        state = states.get(hooks[0].id, state) if hooks[0].id else state
        return main._replace(stack=[*main.stack, *hooks[0].stack]), state

    def _awaited(self, main: Thread, others: Sequence[Thread], state: str | None) -> Thread | None:
        """Find the thread of the user's code for which the main thread waits."""
        innermost = main.stack[-1]
        if state == "running" or frames.library_path(innermost.file) is None:
            return None
        activity = frames.read_stack(main.stack, state).activity
        is_agent = any("/wandb/agents/" in frame.file for frame in main.stack)
        if activity not in ("waiting", "sleeping", "exiting", "running_model") and not is_agent:
            return None
        # A thread that only sleeps between heartbeats is seldom seen to move.
        liveliest = max(others, key=lambda thread: thread.changed_at)
        waits_in = [frame[:2] for frame in main.stack]
        if waits_in == self._main_waits_in:
            for thread in others:
                if thread[:2] == self._followed and thread.changed_at >= liveliest.changed_at:
                    return thread
        # A wait in C does not show what it is for, so the main thread must have no work of its own.
        has_handed_over = frames.only_launches(main.stack) and not main.changed_at
        is_for_process = innermost.file.endswith(("/subprocess.py", "/popen_fork.py"))
        if not innermost.file.endswith("/threading.py") and (
            is_for_process or not has_handed_over or not liveliest.changed_at
        ):
            return None
        self._followed, self._main_waits_in = liveliest[:2], waits_in
        return liveliest

    def _is_alive(self, thread: Thread) -> bool:
        """A burst keeps showing the last stack of a thread that has ended."""
        return not thread.id or os.path.exists(f"/proc/{self._pid}/task/{thread.id}")

    def _is_torn(self, stack: list[Frame]) -> bool:
        """Recognise a stack that changed as it was read, by an outermost frame not seen before."""
        root = stack[0][:2]
        is_known = root in self._roots or stack[0].function in _ROOTS
        self._roots.add(root)
        return not is_known

    def _find_autograd_threads(self) -> list[int]:
        tasks = f"/proc/{self._pid}/task"
        try:
            names = {int(each): procfs.read(f"{tasks}/{each}/comm") for each in os.listdir(tasks)}
        except OSError:
            return []
        return [each for each, name in names.items() if name.startswith(_AUTOGRAD_THREAD)]
