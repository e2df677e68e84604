"""Runs one node's sampler and courier where there is no plugin to do so."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pymon.recording import files, layout
from pymon.recording.launch import Launch, Notice
from pymon.wrapper import keeper
from pymon.wrapper.children import ChildError, must_quit, wait_or_kill
from pymon.wrapper.keeper import spawn

_COURIER = "import runpy; runpy.run_module('pymon.courier', run_name='__main__')"
_MOST_STARTS = 4

# A stalled file system holds up the end for no longer than the first.
_DELIVERY_TIMEOUT_S, _SEALING_TIMEOUT_S, _EXIT_TIMEOUT_S = 3.0, 10.0, 0.5
_REPORT_TIMEOUT_S = 20.0
_SAMPLER_START_TIMEOUT_S = 15.0
LONGEST_FINISH_S = _SAMPLER_START_TIMEOUT_S + _DELIVERY_TIMEOUT_S + _SEALING_TIMEOUT_S
_CANCELLING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


class Finish(NamedTuple):
    is_delivered: bool
    message: str  # For the user


class Recorder:
    """Its owner calls `poll` about once a second, and reports each child's end."""

    def __init__(self, launch: Launch, spool: Path, hear: Callable[[str, str], None]) -> None:
        """`hear` gets each trouble, message of the guard and request to cancel, with its kind."""
        self.launch, self.spool, self._hear = launch, spool, hear
        self._sampler = keeper.Keeper(self._warn)

    @property
    def sampler_pid(self) -> int | None:
        return self._sampler.pid

    def start(self) -> None:
        self._courier = CourierLink(self.launch, self._hear)
        self._sampler.start(self.launch)

    def poll(self) -> None:
        self._sampler.poll()
        self._courier.poll()

    def child_ended(self, pid: int, status: int) -> None:
        self._sampler.child_ended(pid, status)

    def hurry(self) -> None:
        """Have the rows so far written and delivered, because SIGKILL may come next."""
        self._sampler.flush()
        self._courier.hurry()

    def finish(self, status: int | None) -> Finish:
        """End the recording. `status` is the command's wait status, if this node has seen one."""
        marker = end_marker(status)
        self._stop_sampler()
        try:
            files.write_end_marker(self.spool, self.launch.node, self.launch.attempt, marker)
            message = self._what_was_recorded()
        except OSError as error:
            message = f"the end could not be recorded: {error}"
        self._courier.end()
        began = time.monotonic()

        def gives_up() -> bool:
            return must_quit(time.monotonic() - began)

        see = f"See: pymon summary {self.launch.job_id}"
        if not self._courier.wait_for(Notice.DELIVERED, _DELIVERY_TIMEOUT_S, gives_up):
            place = self.launch.run_directory or "the recording's directory"
            waiting = f"The last rows wait in {self.spool} until {place} can be written."
            return Finish(False, f"{waiting} {see}")
        # If sealing is cut short nothing is lost: the first reader seals the journal.
        if self._courier.wait_for(Notice.RELEASED, _SEALING_TIMEOUT_S, gives_up):
            has_report = bool(self.launch.report_file)
            self._courier.wait_for_exit(_REPORT_TIMEOUT_S if has_report else _EXIT_TIMEOUT_S)
        return Finish(True, message and f"{message}. {see}")

    def _warn(self, text: str) -> None:
        self._hear(Notice.TROUBLE, text)

    def _stop_sampler(self) -> None:
        sampler = self._sampler
        sampler.stop()
        if (pid := sampler.pid) is not None:
            # A short command can end before the sampler has started.
            timeout_s = keeper.STOP_TIMEOUT_S if sampler.has_ticked else _SAMPLER_START_TIMEOUT_S
            try:
                sampler.child_ended(pid, wait_or_kill(pid, timeout_s))
            except ChildError as error:
                sampler.kill()
                self._warn(
                    f"the sampler was killed, so the recording's end may be missing: {error}"
                )

    def _what_was_recorded(self) -> str:
        streams = layout.described_streams(self.spool)
        nodes = [files.read_json_or_empty(stream.node_file) for stream in streams]
        if not nodes:
            return ""  # The keeper has said why.
        if (count := len(self.launch.recorded_nodes)) > 1:
            return f"recorded {count} nodes"
        listed = [node.get("gpus") or () for node in nodes]
        if count := max(sum(gpu.get("used") is not False for gpu in gpus) for gpus in listed):
            return f"recorded {count} GPU{'s' if count > 1 else ''} and the host"
        if any(listed):
            return "recorded the host, but the command was not seen to use a GPU"
        if any(node.get("driver_version") or node.get("gpus_allocated") == 0 for node in nodes):
            return "recorded the host only, as the command was given no GPU"
        return "recorded the host only, as there is no working NVIDIA driver"


def end_marker(status: int | None) -> dict[str, object]:
    """Make the content of an end marker for now, with the outcome of a wait status."""
    marker: dict[str, object] = {"end_ms": time.time_ns() // 1_000_000}
    if status is None:
        return marker
    number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    state = "CANCELLED" if number in _CANCELLING else "FAILED" if status else "COMPLETED"
    code = None if number else os.WEXITSTATUS(status)
    return marker | {"state": state, "exit_code": code, "exit_signal": number}


class CourierLink:
    """The courier can outlive pymon, and holds none of the command's pipes."""

    def __init__(self, launch: Launch, hear: Callable[[str, str], None]) -> None:
        """`hear` gets each trouble, message of the guard and request to cancel, with its kind."""
        self._launch, self._hear = launch, hear
        self.heard: set[str] = set()  # The kinds of notice so far
        self._starts, self._has_ended = 0, False
        self._requests: int | None = None
        self._notices: int | None = None
        self._start()

    def poll(self, timeout_s: float = 0) -> None:
        if self._notices is None or not select.select([self._notices], [], [], timeout_s)[0]:
            return
        received = os.read(self._notices, 1 << 16)  # Each line is written whole.
        for line in received.decode(errors="replace").split("\n")[:-1]:
            self.heard.add(kind := line[:1])
            if kind in (Notice.TROUBLE, Notice.GUARD, Notice.CANCEL):
                self._hear(kind, line[1:])
        if not received:
            os.close(self._notices)
            self._notices = None
            self._close_requests()
            if Notice.RELEASED not in self.heard and self._starts < _MOST_STARTS:
                self._start()

    def hurry(self) -> None:
        """Have it deliver now, because SIGKILL may come next."""
        if self._requests is not None:
            with contextlib.suppress(OSError):
                os.write(self._requests, b"\n")

    def end(self) -> None:
        self._has_ended = True
        self._close_requests()

    def wait_for(self, notice: Notice, timeout_s: float, gives_up: Callable[[], bool]) -> bool:
        """Wait until it says that, or that there is no point in waiting."""
        deadline = time.monotonic() + timeout_s
        while self._notices is not None and not self.heard & {notice, Notice.RELEASED}:
            if time.monotonic() > deadline or gives_up():
                break
            self.poll(0.05)
        return notice in self.heard

    def wait_for_exit(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._notices is not None and time.monotonic() < deadline:
            self.poll(0.05)

    def _start(self) -> None:
        self._starts += 1
        its_requests, self._requests = os.pipe()
        self._notices, its_notices = os.pipe()
        os.set_blocking(self._requests, False)
        with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
            descriptors = [its_requests, its_notices, null.fileno()]
            os.waitpid(spawn(_COURIER, descriptors, self._launch.to_environ(), outlives_us=True), 0)
        os.close(its_requests)
        os.close(its_notices)
        if self._has_ended:
            self._close_requests()

    def _close_requests(self) -> None:
        if self._requests is not None:
            os.close(self._requests)
            self._requests = None
