"""Lets the job's first node ask the others whether they are idle, through the recording's files.

An answer repeats its question's random token, which proves it fresh without comparing two nodes'
clocks. A node that is busy, dead, suspended or cut off from the files simply does not answer.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pymon.recording import access, files, layout, mounts

# What a question asks for: the latest rows; every rank's stack too; rows that are taken now
LATEST, STACKS, CONFIRM = "latest", "stacks", "confirm"
_POLL_EVERY_S = 0.5


class Answer(NamedTuple):
    """Says that all of the job's GPUs on one node are idle or hung."""

    node: str
    idle_s: float
    gpus: int
    spinning: bool
    logs: bool  # The program has logged a metric or mark meanwhile.
    places: Sequence[Sequence[Any]] = ()  # For each process: its rank, its pid and where it is


class Questions:
    """Any call can block or raise OSError, as the file system does."""

    def __init__(self, directory: Path, attempt: int) -> None:
        self._directory, self._attempt = directory, attempt
        self._question = layout.guard_question(directory, attempt)
        self._token = ""

    def ask(self, kind: str) -> None:
        self._token = os.urandom(8).hex()
        mounts.locate(self._directory)
        access.make_subdirectory(self._question.parent)
        files.write_json(self._question, {"token": self._token, "kind": kind})

    def collect(self, nodes: Sequence[str], deadline: float) -> list[Answer] | None:
        """Wait for these nodes to answer the last question. Return None unless all do in time."""
        answers: list[Answer] = []
        for node in nodes:
            path = layout.guard_answer(self._directory, node, self._attempt)
            while (content := _read_fresh(path)).get("token") != self._token:
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_EVERY_S)
            answers.append(Answer(**{name: content[name] for name in Answer._fields}))
        return answers if time.monotonic() <= deadline else None

    def take_new(self) -> str | None:
        """Return the kind of a question that has not been taken before, if there is one."""
        content = _read_fresh(self._question)
        if content.get("token", self._token) == self._token:
            return None
        self._token = content["token"]
        return str(content.get("kind"))

    def answer(self, answer: Answer) -> None:
        path = layout.guard_answer(self._directory, answer.node, self._attempt)
        files.write_json(path, {"token": self._token, **answer._asdict()})


def _read_fresh(path: Path) -> dict[str, Any]:
    mounts.locate(path)
    # Opening a directory makes an NFS client check what it has cached of the names in it.
    for directory in (path.parent.parent, path.parent):
        if os.path.isdir(directory):
            os.scandir(directory).close()
    return files.read_json_or_empty(path)
