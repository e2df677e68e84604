"""Is `pymon run`'s end of the socket to its node's agent, which records while it is held."""

import contextlib
import json
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pymon.recording import files, inbox
from pymon.recording.launch import Launch, Notice
from pymon.wrapper import agent
from pymon.wrapper.children import ChildError, must_quit, run_in_child
from pymon.wrapper.recorder import LONGEST_FINISH_S, Finish, end_marker

_GREETING_TIMEOUT_S, _POLL_EVERY_S = 5.0, 0.1


class Hold:
    """Stands in for a `Recorder`. Without a socket, the plugin or other nodes do the recording."""

    sampler_pid = None

    def __init__(
        self, launch: Launch, connection: socket.socket | None, hear: Callable[[str, str], None]
    ) -> None:
        self.launch, self._connection, self._hear = launch, connection, hear
        self.last_words = ""  # For the user, if the agent has none
        self._steps: Sequence[str] = ()

    @classmethod
    def connect(cls, launch: Launch, key: str, hear: Callable[[str, str], None]) -> "Hold | None":
        """Hold this node's agent, if there is one, and learn which recording it makes."""
        connection = inbox.new_socket()
        with contextlib.suppress(OSError):
            connection.connect(inbox.agent_address(launch.slurm_id or "", launch.node, key))
            greets = inbox.is_own_user(connection) and _has_message(connection, _GREETING_TIMEOUT_S)
            if greets and (directory := os.fsdecode(connection.recv(inbox.LARGEST_MESSAGE))):
                launch = launch._replace(job_id=Path(directory).name, run_directory=directory)
                return cls(launch, connection, hear)
        connection.close()
        return None

    def lead(self, steps: Sequence[str]) -> None:
        """Have the agents of these steps end after this command, even if pymon is killed."""
        if self._connection:
            self._send(list(steps))
        else:
            self._steps = steps

    def start(self) -> None:
        pass

    def child_ended(self, pid: int, status: int) -> None:
        pass

    def hurry(self) -> None:
        pass  # What ends the command leaves the agent time to finish.

    def poll(self) -> None:
        while message := self._receive(0):
            self._hear(message[0], message[1:])

    def finish(self, status: int) -> Finish:
        """Let go. If the agent then ends, wait until it has delivered."""
        if self._steps:
            return self._finish_elsewhere(status)
        self._send(status)
        began = time.monotonic()
        while self._connection and (waited_s := time.monotonic() - began) < LONGEST_FINISH_S:
            if message := self._receive(_POLL_EVERY_S):
                if message[0] in (Notice.DELIVERED, Notice.TROUBLE):
                    return Finish(message[0] == Notice.DELIVERED, message[1:])
            elif must_quit(waited_s):
                break
        return Finish(False, self.last_words)

    def _finish_elsewhere(self, status: int) -> Finish:
        """Finish from a machine that is none of the job's nodes, such as salloc's."""
        agent.release(self._steps)
        launch, directory = self.launch, self.launch.run_directory or ""
        with contextlib.suppress(ChildError):
            run_in_child(
                lambda: files.write_end_marker(
                    Path(directory), launch.node, launch.attempt, end_marker(status)
                ),
                touches=[directory],
            )
        return Finish(True, f"recorded the job's nodes. See: pymon summary {launch.job_id}")

    def _send(self, message: object) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)

    def _receive(self, timeout_s: float) -> str:
        if not self._connection or not _has_message(self._connection, timeout_s):
            return ""
        with contextlib.suppress(OSError):
            if message := self._connection.recv(inbox.LARGEST_MESSAGE):
                return os.fsdecode(message)
        self._connection.close()
        self._connection = None
        return ""


def _has_message(connection: socket.socket, timeout_s: float) -> bool:
    return bool(select.select([connection], [], [], timeout_s)[0])
