"""Lets the job's first node ask the others how they stand, through the recording's files.

An answer repeats its question's random token, which proves it fresh without comparing two nodes'
clocks. A node that is dead, suspended or cut off from the files does not answer.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from pymon.recording import access, files, layout, mounts

# What a question asks for: the latest rows; every rank's stack too; rows that are taken now
LATEST, STACKS, CONFIRM = "latest", "stacks", "confirm"
_POLL_EVERY_S = 0.5


class Reason(StrEnum):
    """Why a job is not cancelled. `wording` has the sentences. In JSON, each is its value."""

    WRITES = "writes"
    LOGS = "logs"
    WAITS_FOR_IO = "waits_for_io"
    STOPPED = "stopped"
    MOVES = "moves"
    COMPUTES = "computes"
    NO_STACKS = "no_stacks"
    NO_COUNTERS = "no_counters"
    UNCERTAIN = "uncertain"
    UNOBSERVED = "unobserved"
    UNWATCHED = "unwatched"
    UNSAVED = "unsaved"
    ELSEWHERE = "elsewhere"
    SILENT = "silent"
    HETEROGENEOUS = "heterogeneous"


class Answer(NamedTuple):
    """Says how one node stands."""

    node: str
    idle_s: float  # Since any of its GPUs worked: 0 while one does
    gpus: int  # Those that are seen to idle or spin
    spinning: bool
    reasons: Sequence[str] = ()  # Values of `Reason`, for the whole of the last limit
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
        content = _read_fresh(self._question)
        if content.get("token", self._token) == self._token:
            return None
        self._token = content["token"]
        return str(content.get("kind"))

    def answer(self, answer: Answer) -> None:
        path = layout.guard_answer(self._directory, answer.node, self._attempt)
        files.write_json(path, {"token": self._token, **answer._asdict()})

    def _read_answer(self, node: str) -> Answer | None:
        content = _read_fresh(layout.guard_answer(self._directory, node, self._attempt))
        with suppress(KeyError):  # Another release's answer counts as none.
            if content["token"] == self._token:
                return Answer(*(content[name] for name in Answer._fields))
        return None


def _read_fresh(path: Path) -> dict[str, Any]:
    mounts.locate(path)
    # Opening a directory makes an NFS client check what it has cached of the names in it.
    for directory in (path.parent.parent, path.parent):
        if os.path.isdir(directory):
            os.scandir(directory).close()
    return files.read_json_or_empty(path)
