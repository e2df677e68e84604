"""Turns py-spy's dumps into rows of `stacks` and `frames`, and gives up where they keep failing."""

import os
import re
import stat
import time

from pymon.classifiers import frames
from pymon.classifiers.frames import Frame, StackMeaning
from pymon.recording.journal import EventLog, Row, escape
from pymon.sampler.stacks.programs import Program, thread_state
from pymon.system import procfs, py_spy

_DEEPEST, _LONGEST_TEXT = 200, 300
_ROOTS = ("<module>", "_run_module_as_main", "_bootstrap", "_shutdown", "_exit_function")
_MOST_FRAMES_KNOWN = 20_000
_LARGEST_SOURCE = 1 << 20
_STRING_OR_COMMENT = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1?|#.*""")
_CALL = re.compile(r"([A-Za-z_][\w.]*)\(")
# Each refusal goes to the kernel's log. With `allow`, only some of a job's programs may refuse.
_MOST_DENIALS, _MOST_DENIALS_IF_SOME_ALLOW = 3, 20
_MOST_HANGS, _MOST_FAILURES = 3, 30  # In a row
_MOST_FAILURES_OF_A_PROCESS = 10


class StackReader:
    def __init__(self, program: str, allowed: bool, log: EventLog) -> None:
        self.spy = py_spy.PySpy(program)
        self._allowed, self._log = allowed, log
        self._ids: dict[tuple[int | None, Frame], int] = {}
        self._calls: dict[tuple[str, int], str] = {}
        self._denials = self._hangs = self._failures = 0
        self._has_worked = self._has_told = self._has_stopped = False

    def can_read(self, program: Program) -> bool:
        worth_trying = program.failures < _MOST_FAILURES_OF_A_PROCESS
        return program.is_python and worth_trying and not self._has_stopped

    def read(self, program: Program) -> tuple[StackMeaning, Row, list[Row]] | None:
        """Return what the process is doing, its row of `stacks`, and the new rows of `frames`."""
        if (thread := _telling_thread(self._dump(program))) is None:
            return None
        state = thread_state(program.pid, thread.id if thread.name is not None else None)
        if not (stack := _trimmed(thread.stack)) or _is_torn(program, stack):
            return None
        stack[-1] = stack[-1]._replace(calls=self._calls_of(program, stack[-1]))
        reading, new_frames = frames.read_stack(stack, state), list[Row]()
        row = {
            **program.key,
            "thread": thread.name and _cell(thread.name),
            "state": state,
            **_cells(reading.frame),
            "frame_id": self._store(stack, new_frames),
        }
        return reading, row, new_frames

    def fingerprint(self, program: Program) -> int | None:
        """Hash every thread's stack, and how often the program's own threads have woken.

        A loop can spend nearly all of its time on one line, so equal stacks alone prove little.
        """
        threads = self._dump(program)
        if not threads or not threads[0].stack:
            return None
        own = [program.pid, *(thread.id for thread in threads[1:] if _runs_own_code(thread))]
        statuses = (procfs.read(f"/proc/{program.pid}/task/{each}/status") for each in own)
        wakings = [procfs.number_after(text, b"voluntary_ctxt_switches:") for text in statuses]
        return hash((*wakings, *(tuple(thread.stack) for thread in threads)))

    def _dump(self, program: Program) -> list[py_spy.Thread]:
        try:
            threads = self.spy.dump(program.pid)
        except py_spy.ReadError as error:
            if thread_state(program.pid):  # Otherwise it has just exited.
                self._failed(program, error)
            return []
        program.failures = self._denials = self._hangs = self._failures = 0
        self._has_worked = True
        return threads

    def _failed(self, program: Program, error: py_spy.ReadError) -> None:
        program.failures += 1
        if isinstance(error, py_spy.DeniedError):
            # A second try is for a process that had not yet got as far as allowing it.
            program.failures += _MOST_FAILURES_OF_A_PROCESS // 2
            self._denials += 1
            some_allow = self._allowed or self._has_worked
            self._has_stopped = self._denials >= (
                _MOST_DENIALS_IF_SOME_ALLOW if some_allow else _MOST_DENIALS
            )
            reason = py_spy.why_denied(self._allowed)
        else:
            self._failures += 1
            self._hangs += isinstance(error, py_spy.HungError)
            self._has_stopped = self._hangs >= _MOST_HANGS or self._failures >= _MOST_FAILURES
            reason = f"py-spy keeps failing ({error}). Ask the admins to run `pymon doctor`."
        matters = program.gpus or not self._has_worked
        if (self._has_stopped or (matters and not self.can_read(program))) and not self._has_told:
            self._has_told = True
            self._log.add("stacks_unavailable", f"Python stacks cannot be read: {reason}")

    def _store(self, stack: list[Frame], new_frames: list[Row]) -> int | None:
        """Return the innermost frame's id. A path from the outermost frame is stored only once."""
        if len(self._ids) > _MOST_FRAMES_KNOWN:
            self._ids.clear()
            self._calls.clear()
        caller_id = None
        for frame in stack:
            if (frame_id := self._ids.get((caller_id, frame))) is None:
                # Ids are random, so that those of a restarted sampler do not collide with them.
                self._ids[caller_id, frame] = frame_id = int.from_bytes(os.urandom(6))
                ids = {"frame_id": frame_id, "caller_id": caller_id}
                new_frames.append({**ids, **_cells(frame), "calls": _cell(frame.calls) or None})
            caller_id = frame_id
        return caller_id

    def _calls_of(self, program: Program, frame: Frame) -> str:
        if frames.library_path(frame.file) is not None:
            return ""
        if (frame.file, frame.line) not in self._calls:
            self._calls[frame.file, frame.line] = called_names(_source_line(program, frame))
        return self._calls[frame.file, frame.line]


def called_names(line: str) -> str:
    """List the functions that a line calls. Nothing else of it is kept."""
    code = _STRING_OR_COMMENT.sub("", line[:_LONGEST_TEXT])
    return " ".join(dict.fromkeys(_CALL.findall(code)))


def _source_line(program: Program, frame: Frame) -> str:
    """Read a frame's line as the process sees it, unless the file has changed since it started."""
    base = "root" if frame.file.startswith("/") else "cwd/"
    started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + program.stat.start_s
    try:
        status = os.stat(path := f"/proc/{program.pid}/{base}{frame.file}")
        if not stat.S_ISREG(status.st_mode) or status.st_mtime > started + 1:
            return ""
        with open(path, "rb") as file:
            lines = file.read(_LARGEST_SOURCE).splitlines()
    except (OSError, ValueError):
        return ""
    return lines[frame.line - 1].decode(errors="replace") if 0 < frame.line <= len(lines) else ""


def _telling_thread(threads: list[py_spy.Thread]) -> py_spy.Thread | None:
    """Choose the main thread, unless it only waits for another that runs the user's code."""
    if not threads or not threads[0].stack:
        return None
    main, *others = threads
    reading = frames.read_stack(main.stack)
    joins = main.stack[-1].file.endswith("/threading.py")
    if not joins or reading.activity not in ("waiting", "exiting", "running_model"):
        return main
    return max(filter(_runs_own_code, others), key=lambda thread: thread.is_active, default=main)


def _runs_own_code(thread: py_spy.Thread) -> bool:
    return any(frames.library_path(frame.file) is None for frame in thread.stack)


def _is_torn(program: Program, stack: list[Frame]) -> bool:
    """Recognise a stack that changed as it was read, by an outermost frame not seen before."""
    root = stack[0][:2]
    is_known = root in program.roots or stack[0].function in _ROOTS
    program.roots.add(root)
    return not is_known


def _trimmed(stack: list[Frame]) -> list[Frame]:
    """Drop what a forked process inherited from its parent, and importlib's inner workings."""
    kept: list[Frame] = []
    for frame in stack:
        if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
            kept.clear()
        if frame.file == "__init__":  # Python 3.13's own frame around a class's `__init__`
            continue
        if not frame.file.startswith("<frozen importlib") or frame.function == "_find_and_load":
            kept.append(frame)
    if len(kept) > _DEEPEST:
        del kept[_DEEPEST // 2 : -_DEEPEST // 2]
    return kept


def _cells(frame: Frame) -> Row:
    return {"file": _cell(frame.file), "function": _cell(frame.function), "line": frame.line}


def _cell(text: str) -> str:
    return escape(text[-_LONGEST_TEXT:])
