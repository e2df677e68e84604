"""Lets the guard, which decides in the courier, ask its node's sampler for evidence.

Each request is one line of JSON on a socket in the job's private spool, and so is its reply.
"""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

# What to examine: the latest rows; every rank's stack too; rows that are taken now
LATEST, STACKS, CONFIRM = "latest", "stacks", "confirm"
_SOCKET = "guard.socket"
_REPLY_TIMEOUT_S = 90.0  # Longer than a sampler takes, unless its job is suspended


class Reason(StrEnum):
    """Why a job is not cancelled. The courier has the sentences. In JSON, each is its value."""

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
    may_work: bool  # A GPU's readings could also be of work, so the program must be seen to rest.
    reasons: Sequence[str] = ()  # Values of `Reason`, for the whole of the last limit
    places: Sequence[Sequence[Any]] = ()  # For each process: its rank, its pid and where it is


class Evidence(Protocol):
    def examine(self, kind: str) -> Answer:
        """Say how this node stands. LATEST returns at once, and the others can take a minute."""

    def record(self, kind: str, message: str, seconds: float | None) -> bool:
        """Write an event at once, and return whether it is on disk."""


class SamplersEvidence:
    """The courier's end. Its methods raise OSError while no sampler answers."""

    def __init__(self, spool: Path) -> None:
        self._spool = spool

    def examine(self, kind: str) -> Answer:
        return Answer(*self._ask("examine", kind))

    def record(self, kind: str, message: str, seconds: float | None) -> bool:
        return bool(self._ask("record", kind, message, seconds))

    def _ask(self, *request: object) -> Any:
        with socket.socket(socket.AF_UNIX) as sampler, _address(self._spool) as address:
            sampler.settimeout(_REPLY_TIMEOUT_S)
            sampler.connect(address)
            _send(sampler, request)
            return _receive(sampler)


def serve(spool: Path, evidence: Evidence) -> NoReturn:
    """Be the sampler's end, in the place of any earlier sampler. Raises OSError if it cannot."""
    with socket.socket(socket.AF_UNIX) as listener:
        (spool / _SOCKET).unlink(missing_ok=True)
        with _address(spool) as address:
            listener.bind(address)
        listener.listen()
        while True:
            with listener.accept()[0] as courier, suppress(OSError):
                method, *arguments = _receive(courier)
                courier.send(b"")  # This fails if the courier has given up, as in a suspension.
                work = evidence.examine if method == "examine" else evidence.record
                _send(courier, work(*arguments))


@contextmanager
def _address(spool: Path) -> Iterator[str]:
    """Name the socket through a descriptor, since an address holds only 107 bytes."""
    descriptor = os.open(spool, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)


def _send(connection: socket.socket, content: object) -> None:
    connection.sendall(json.dumps(content).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file:
        if not (line := file.readline()).endswith(b"\n"):
            raise ConnectionResetError
    return json.loads(line)
