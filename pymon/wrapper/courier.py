"""Starts the courier where there is no plugin, and hears what it says. See docs/architecture.md."""

import contextlib
import os
import select
import time
from collections.abc import Callable

from pymon.recording.launch import Launch, Notice
from pymon.wrapper.keeper import spawn

_COURIER = "import runpy; runpy.run_module('pymon.courier', run_name='__main__')"
_MOST_STARTS = 4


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
