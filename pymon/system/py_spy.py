"""Reads another process's Python stacks with py-spy, which never pauses it in this mode."""

import contextlib
import json
import os
import select
import signal
import sys
import time
from typing import Any, NamedTuple

import pymon
from pymon.classifiers.frames import Frame
from pymon.config import Config
from pymon.system import procfs

_TIMEOUT_S = 5.0  # A dump takes about 10 ms, or longer while the job uses all of its CPUs.
_MOST_BYTES = 4 << 20
_DENIED = (b"Permission Denied", b"(os error 1)", b"(os error 13)")


class ReadError(Exception):
    """No stack was read. That is normal now and then, since the process runs on meanwhile."""


class DeniedError(ReadError):
    """The kernel does not let this process read the other's memory."""


class HungError(ReadError):
    """py-spy gave no answer in time."""


class Thread(NamedTuple):
    name: str | None  # None for the main thread
    id: int | None  # The kernel's, in the process's own PID namespace
    is_active: bool
    stack: list[Frame]  # Outermost first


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
        if not self._reap(0.0):
            raise HungError("an earlier py-spy cannot be killed")
        output = self._run(pid)
        if any(words in output for words in _DENIED) and not output.startswith(b"["):
            raise DeniedError("permission denied")
        try:
            return _parse(output)
        except (ValueError, KeyError, TypeError, RecursionError):
            first_line = output.decode(errors="replace").strip().partition("\n")[0]
            raise ReadError(first_line[:200] or "py-spy ended without an answer") from None

    def kill(self) -> None:
        """Kill a running py-spy. Another thread may call this."""
        if child := self._child:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)

    def _run(self, pid: int) -> bytes:
        # The name has no path, in which a job's `pkill -f python` could find a match.
        arguments = ["py-spy", "dump", "--nonblocking", "--json", "--pid", str(pid)]
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as pipe:
            streams = [
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, writer, 1),
                (os.POSIX_SPAWN_DUP2, writer, 2),
            ]
            try:
                self._child = os.posix_spawn(self._program, arguments, {}, file_actions=streams)
            except OSError as error:
                raise ReadError(f"{self._program} cannot be started: {error.strerror}") from None
            finally:
                os.close(writer)
            # If the job runs out of RAM at this moment, py-spy should be what the kernel kills.
            score_path = f"/proc/{self._child}/oom_score_adj"
            with contextlib.suppress(OSError), open(score_path, "wb", buffering=0) as score:
                score.write(b"1000")
            output, deadline = b"", time.monotonic() + _TIMEOUT_S
            try:
                while select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                    if not (more := pipe.read(1 << 16)) or len(output) > _MOST_BYTES:
                        return output
                    output += more
                raise HungError(f"py-spy gave no answer within {_TIMEOUT_S:g} s")
            finally:
                self.kill()
                self._reap(1.0)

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


def _parse(output: bytes) -> list[Thread]:
    threads = [
        Thread(
            thread["thread_name"] or "",
            thread["os_thread_id"],
            thread["active"],
            [_frame(frame) for frame in reversed(thread["frames"])],
        )
        for thread in reversed(json.loads(output))  # Python lists its newest thread first.
    ]
    return [thread._replace(name=None) for thread in threads[:1]] + threads[1:]


def _frame(frame: dict[str, Any]) -> Frame:
    # Only some releases of py-spy and of Python put a method's class before its name.
    return Frame(str(frame["filename"]), str(frame["name"]).rpartition(".")[2], int(frame["line"]))
