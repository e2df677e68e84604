"""Lets the job's first node ask the others how they stand, through the recording's files.

An answer repeats its question's random token, which proves it fresh without comparing two nodes'
clocks. A node that is dead, suspended or cut off from the files does not answer.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pymon.recording import access, files, layout
from pymon.recording.evidence import Answer

_POLL_EVERY_S = 0.5


class Questions:
    """Any call can block or raise OSError, as the file system does."""

    def __init__(self, find_directory: Callable[[], Path], attempt: int) -> None:
        """`find_directory` returns the recording's, or raises OSError while that is of no use."""
        self._find_directory, self._attempt = find_directory, attempt
        self._token = ""

    def ask(self, kind: str) -> None:
        self._token = os.urandom(8).hex()
        path = layout.guard_question(self._find_directory(), self._attempt)
        access.make_subdirectory(path.parent)
        files.write_json(path, {"token": self._token, "kind": kind})

    def collect(self, nodes: Sequence[str], deadline: float, least_idle_s: float) -> list[Answer]:
        """Gather the answers that come in time. One from a node that has worked is enough."""
        answers: dict[str, Answer] = {}
        while True:
            for node in (node for node in nodes if node not in answers):
                if (answer := self._read_answer(node)) and time.monotonic() <= deadline:
                    answers[node] = answer
                    if answer.idle_s < least_idle_s:
                        return [answer]
            if len(answers) == len(nodes) or time.monotonic() > deadline:
                return [answers[node] for node in nodes if node in answers]
            time.sleep(_POLL_EVERY_S)

    def take_new(self) -> str | None:
        """Return the kind of a question that has not been taken before, if there is one."""
        content = _read_fresh(layout.guard_question(self._find_directory(), self._attempt))
        if content.get("token", self._token) == self._token:
            return None
        self._token = content["token"]
        return str(content.get("kind"))

    def answer(self, answer: Answer) -> None:
        path = layout.guard_answer(self._find_directory(), answer.node, self._attempt)
        files.write_json(path, {"token": self._token, **answer._asdict()})

    def _read_answer(self, node: str) -> Answer | None:
        content = _read_fresh(layout.guard_answer(self._find_directory(), node, self._attempt))
        with suppress(KeyError):  # Another release's answer counts as none.
            if content["token"] == self._token:
                return Answer(*(content[name] for name in Answer._fields))
        return None


def _read_fresh(path: Path) -> dict[str, Any]:
    # Opening a directory makes an NFS client check what it has cached of the names in it.
    for directory in (path.parent.parent, path.parent):
        if os.path.isdir(directory):
            os.scandir(directory).close()
    return files.read_json_or_empty(path)
