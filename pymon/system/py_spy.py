"""Reads another process's Python stacks with py-spy, which never pauses it in this mode.

Attaching to a process with PyTorch loaded takes about 50 ms, and each further sample about 1 ms.
So most samples are taken in *bursts* of `py-spy record`, which stays attached for some seconds.
"""

import contextlib
import json
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pymon
from pymon.classifiers.frames import Frame
from pymon.config import Config
from pymon.system import procfs

_SAMPLES_PER_S = 7  # In a burst. py-spy spaces them at random, and drops its last.
_TIMEOUT_S = 5.0  # Of silence. py-spy is slow while the job uses all of its CPUs.
_MOST_BYTES, _LONGEST_MESSAGE = 4 << 20, 2000
_PROGRESS = re.compile(rb" (\d+)/\d+\s*$")  # The samples so far. At its end it is drawn once more.
_THREAD_TITLE = re.compile(r"thread \((?:(\d+)|\w+)\)(?:: (.*))?", re.DOTALL)
_TRACE_DESCRIPTOR = 3
_MALFORMED = (ValueError, KeyError, IndexError, TypeError, RecursionError)
_DENIED = (b"Permission Denied", b"(os error 1)", b"(os error 13)")


class ReadError(Exception):
    """No stack was read. That is normal now and then, since the process runs on meanwhile."""


class DeniedError(ReadError):
    """The kernel does not let this process read the other's memory."""


class HungError(ReadError):
    """py-spy gave no answer in time."""


class NoBurstsError(ReadError):
    """The moments of a burst's samples cannot be told, so single dumps must do."""


class Thread(NamedTuple):
    name: str | None  # None for the main thread
    id: int | None  # The kernel's, in the process's own PID namespace. Python 3.10 gives none.
    stack: list[Frame]  # Outermost first
    changed_at: float = 0.0  # In a burst, when it last had another stack than before


class Burst(NamedTuple):
    samples: list[tuple[float, list[Thread]]]  # By `time.monotonic`, with the main thread first
    uncertainty_s: float  # Of those times


def find(config: Config) -> str | None:
    """Return the path of the site's py-spy, or of the one that pip installed with pymon."""
    prefix = os.path.join(pymon.__path__[0], *[os.pardir] * 4)  # lib/python3.x/site-packages/pymon
    places = [os.path.dirname(sys.executable), os.path.normpath(f"{prefix}/bin")]
    places += filter(os.path.isabs, os.get_exec_path())
    paths = [config.py_spy] if config.py_spy else [f"{place}/py-spy" for place in places]
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def ptrace_scope() -> int:
    """Return the setting of the kernel's Yama module, or 0 where there is none."""
    return procfs.number_in("/proc/sys/kernel/yama/ptrace_scope") or 0


def why_denied(allowed: bool) -> str:
    """Say why stacks were refused, and what to do. `allowed`: the job ran with `stacks=allow`."""
    scope = ptrace_scope()
    if scope > 1:
        return (
            f"kernel.yama.ptrace_scope is {scope}, so only root may read another process. "
            "Ask the admins to set it to 1 or 0."
        )
    if scope == 1 and not allowed:
        return (
            "kernel.yama.ptrace_scope is 1, so a process must allow it. Run the job with "
            "--gpu-monitor-stacks=allow, or with `pymon run --stacks allow`."
        )
    if scope == 1:
        return (
            "kernel.yama.ptrace_scope is 1, and pymon's entry in PYTHONPATH did not reach Python. "
            "Add to PYTHONPATH instead of replacing it, and start Python without -I or -E."
        )
    return (
        "the kernel refused, as it does for another user's or a setuid program, and under some "
        "containers and security modules. Ask the admins to run `pymon doctor`."
    )


class PySpy:
    """Runs one py-spy at a time, and never waits for it beyond a timeout."""

    def __init__(self, program: str) -> None:
        self._program = program
        self._child: int | None = None

    def dump(self, pid: int) -> list[Thread]:
        """Return the process's threads, the main one first. Raises ReadError."""
        with _Channel(*os.pipe()) as output:
            arguments = ["dump", "--json", "--pid", str(pid)]
            text = b"".join(data for _, data in self._run(arguments, output, output))
        try:
            return _parse_dump(text)
        except _MALFORMED:
            raise _failure(text) from None

    def burst(self, pid: int, seconds: int, on_sample: Callable[[float], None]) -> Burst:
        """Sample the process for about that long, and call `on_sample` as each sample is taken.

        py-spy writes only at its end, and only how the stacks changed. But on a terminal it draws
        its progress after each sample, which tells the samples' moments as they pass.
        """
        arguments = ["record", "--idle", "--threads", "--full-filenames", "--capture"]
        arguments += ["--format", "chrometrace", "--output", f"/proc/self/fd/{_TRACE_DESCRIPTOR}"]
        arguments += ["--rate", str(_SAMPLES_PER_S), "--duration", str(seconds), "--pid", str(pid)]
        try:
            terminal = _Channel(*os.openpty())
        except OSError as error:
            raise NoBurstsError(f"no terminal can be opened: {error.strerror}") from None
        moments, count, trace, said, began = [], 0, b"", b"", time.monotonic()
        with terminal, _Channel(*os.pipe()) as output:
            for channel, data in self._run(arguments, terminal, output):
                if channel is output:
                    trace, ended = trace + data, time.monotonic()
                    continue
                said = (said + data)[-_LONGEST_MESSAGE:]
                if (progress := _PROGRESS.search(data)) and int(progress[1]) > count:
                    count = int(progress[1])
                    moments.append(time.monotonic())
                    on_sample(moments[-1])
        try:
            events = json.loads(trace)
            samples = list(_replay(events, began, moments))
        except _MALFORMED:
            if b"--capture" in said:
                raise NoBurstsError("this py-spy has no --capture") from None
            raise _failure(said) from None
        if events and not moments and not re.search(rb" \d+/\d+", said):
            raise NoBurstsError("this py-spy shows no progress")
        return Burst(samples, ended - began - events[-1]["ts"] / 1e6 if events else 0.0)

    def send(self, number: signal.Signals) -> None:
        """Signal a running py-spy. SIGINT ends a burst early. Another thread may call this."""
        if child := self._child:
            with contextlib.suppress(OSError):
                os.kill(child, number)

    def _run(
        self, arguments: Sequence[str], messages: "_Channel", trace: "_Channel"
    ) -> Iterator[tuple["_Channel", bytes]]:
        """Run py-spy, and yield what it writes as that arrives."""
        if not self._reap(0.0):
            raise HungError("an earlier py-spy cannot be killed")
        self._start(arguments, messages, trace)
        unread, size = {each.reader: each for each in (messages, trace)}, 0
        try:
            for channel in unread.values():
                channel.close_writer()
            while unread and size <= _MOST_BYTES:
                if not (ready := select.select(unread, [], [], _TIMEOUT_S)[0]):
                    raise HungError(f"py-spy gave no answer within {_TIMEOUT_S:g} s")
                for descriptor in ready:
                    if data := unread[descriptor].read():
                        size += len(data)
                        yield unread[descriptor], data
                    else:
                        del unread[descriptor]
        finally:
            self.send(signal.SIGKILL)
            self._reap(1.0)

    def _start(self, arguments: Sequence[str], messages: "_Channel", trace: "_Channel") -> None:
        # The name has no path, in which a job's `pkill -f python` could find a match.
        command = ["py-spy", arguments[0], "--nonblocking", *arguments[1:]]
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, messages.writer, 1),
            (os.POSIX_SPAWN_DUP2, messages.writer, 2),
            (os.POSIX_SPAWN_DUP2, trace.writer, _TRACE_DESCRIPTOR),
        ]
        try:
            self._child = os.posix_spawn(
                self._program, command, {"TERM": "vt100"}, file_actions=streams
            )
        except OSError as error:
            raise ReadError(f"{self._program} cannot be started: {error.strerror}") from None
        # If the job runs out of RAM at this moment, py-spy should be what the kernel kills.
        score_path = f"/proc/{self._child}/oom_score_adj"
        with contextlib.suppress(OSError), open(score_path, "wb", buffering=0) as score:
            score.write(b"1000")

    def _reap(self, timeout_s: float) -> bool:
        """Wait that long for the child's end, and return whether there is no child now."""
        deadline = time.monotonic() + timeout_s
        while self._child:
            if os.waitpid(self._child, os.WNOHANG)[0]:
                self._child = None
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(0.002)
        return True


class _Channel:
    """A pipe or a terminal from py-spy, which is closed on leaving the context."""

    def __init__(self, reader: int, writer: int) -> None:
        self.reader, self.writer = reader, writer

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close_writer()
        os.close(self.reader)

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def read(self) -> bytes:
        try:
            return os.read(self.reader, 1 << 16)
        except OSError:  # That is how a terminal ends.
            return b""


def _failure(output: bytes) -> ReadError:
    if any(words in output for words in _DENIED) and not output.startswith(b"["):
        return DeniedError("permission denied")
    first_line = output.decode(errors="replace").strip().partition("\n")[0].strip()
    return ReadError(first_line[:200] or "py-spy ended without an answer")


def _parse_dump(output: bytes) -> list[Thread]:
    threads = [
        Thread(
            thread["thread_name"] or "",
            thread["os_thread_id"],
            [_frame(each["name"], each) for each in reversed(thread["frames"])],
        )
        for thread in reversed(json.loads(output))  # Python lists its newest thread first.
    ]
    return [thread._replace(name=None) for thread in threads[:1]] + threads[1:]


def _replay(
    events: list[dict[str, Any]], began: float, moments: Sequence[float]
) -> Iterator[tuple[float, list[Thread]]]:
    """Give the threads at each moment, from a Chrome trace of frames that begin and end.

    The trace's clock starts just after `began`. So a moment is sure to see its own sample's events,
    and sees later ones only if they follow within `Burst.uncertainty_s`.
    """
    stacks: dict[int, list[Frame]] = {}  # The outermost frame is the thread's title.
    threads: dict[int, Thread] = {}
    # The trace closes by ending every frame, which no sample saw.
    pending = [event for event in reversed(events) if event["ts"] < events[-1]["ts"]]
    main = None
    for moment in moments:
        changed = set()
        while pending and began + pending[-1]["ts"] / 1e6 <= moment:
            event = pending.pop()
            changed.add(key := event["tid"])
            if event["ph"] == "E":
                stacks[key].pop()
            elif stack := stacks.setdefault(key, []):
                stack.append(_frame(event["name"], event["args"]))
            else:
                stack.append(Frame("", event["name"], 0))
        if main is None and stacks:
            main = next(reversed(stacks))  # Python lists its newest thread first.
        for key in changed:
            title = _THREAD_TITLE.fullmatch(stacks[key][0].function) if stacks[key] else None
            number, name = title.groups() if title else (None, None)
            threads[key] = Thread(
                None if key == main else name or "",
                int(number) if number else None,
                stacks[key][1:],
                moment if key in threads else 0.0,
            )
        if threads:
            yield moment, sorted(threads.values(), key=lambda thread: thread.name is not None)


def _frame(name: object, place: dict[str, Any]) -> Frame:
    # Only some releases of py-spy and of Python put a method's class before its name.
    return Frame(str(place["filename"]), str(name).rpartition(".")[2], int(place["line"]))
