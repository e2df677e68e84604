"""Receives `pymon.log`'s lines from the job's processes, and writes them to the spool.

So training never waits for a file system, and a container needs neither pymon's settings nor the
spool. The socket is abstract: it has no file, and only this node can reach it.
"""

import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pymon.recording import inbox
from pymon.recording.journal import SharedJournal
from pymon.recording.launch import Launch
from pymon.sampler.keeper_link import start_thread

# Beyond this, lines wait in the processes that logged them.
_MOST_PENDING_BYTES = 1 << 20
_MOST_SENDERS = 512  # Well within the usual limit of 1024 descriptors
_RETRY_EVERY_S = 0.1


class Inbox:
    def __init__(self, launch: Launch, find_directory: Callable[[], Path | None]) -> None:
        """`find_directory` returns the spool, or None until that has been made."""
        self._launch, self._find_directory = launch, find_directory
        self._journal: SharedJournal | None = None
        self._pending = bytearray()
        self.received_at = -math.inf  # By time.monotonic
        self._senders: list[socket.socket] = []
        self._finished: list[socket.socket] = []
        self._closing, self._closed = False, threading.Event()
        try:
            self._listener = inbox.new_socket()
            self._listener.bind(inbox.address(launch.run_directory or launch.job_id, launch.node))
            self._listener.listen(socket.SOMAXCONN)
        except OSError:
            self._closed.set()  # The job's processes then write the journal themselves.
        else:
            self._wake_up = os.eventfd(0)
            start_thread(self._run)

    def close(self, timeout_s: float) -> None:
        """Flush what has been sent so far."""
        self._closing = True
        if not self._closed.is_set():
            os.eventfd_write(self._wake_up, 1)
            self._closed.wait(timeout_s)

    def _run(self) -> None:
        while True:
            closing = self._closing
            self._receive()
            size = len(self._pending)
            if not self._write():
                time.sleep(_RETRY_EVERY_S)
                continue
            # A sender that is about to exit waits for this, so that its lines are on disk first.
            while self._finished:
                self._finished.pop().close()
            if closing and not size:
                self._closed.set()
                return
            self._wait()

    def _wait(self) -> None:
        poll = select.poll()
        poll.register(self._wake_up, select.POLLIN)
        if self._has_room():
            poll.register(self._listener, select.POLLIN)
        for sender in self._senders:
            poll.register(sender, select.POLLIN)
        poll.poll()

    def _receive(self) -> None:
        self._accept()
        for sender in tuple(self._senders):
            while len(self._pending) < _MOST_PENDING_BYTES:
                try:
                    message = sender.recv(inbox.LARGEST_MESSAGE)
                except BlockingIOError:
                    break
                except OSError:
                    message = b""
                if not message:
                    self._senders.remove(sender)
                    self._finished.append(sender)
                    break
                if message.endswith(b"\n"):
                    self._pending += message
                    self.received_at = time.monotonic()

    def _has_room(self) -> bool:
        return len(self._senders) + len(self._finished) < _MOST_SENDERS

    def _accept(self) -> None:
        while self._has_room():
            try:
                sender, _ = self._listener.accept()
            except OSError:
                return
            if inbox.is_own_user(sender):
                sender.setblocking(False)
                self._senders.append(sender)
            else:
                sender.close()

    def _write(self) -> bool:
        if not self._pending:
            return True
        try:
            if self._journal is None:
                if not (directory := self._find_directory()):
                    return False
                self._journal = SharedJournal(directory, self._launch.node, self._launch.attempt)
            self._journal.append(self._pending)
        except FileNotFoundError:
            self._journal = None
        except OSError:
            pass  # The sampler's own journal hits the same error, and reports it.
        return not self._pending
