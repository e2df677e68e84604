"""Answers what the guard, in the courier, asks of this node's sampler."""

import time

from pymon.recording.evidence import CONFIRM, LATEST, STACKS, Answer, Reason
from pymon.recording.journal import escape, lines
from pymon.sampler.guard.signs import Sampler, Signs
from pymon.sampler.guard.spells import Spells

_ROWS_TIMEOUT_S = _SYNC_TIMEOUT_S = 10.0
_STACKS_TIMEOUT_S = 30.0
_STACKS_WRITTEN_AFTER_S = 0.3  # A tick writes the stacks that were read at least this long before.


class Examiner:
    """The sampler's `Evidence`. Any thread but the main one may call it."""

    def __init__(self, node: str, sampler: Sampler, spells: Spells, signs: Signs) -> None:
        self._node, self._sampler, self._spells, self._signs = node, sampler, spells, signs

    def examine(self, kind: str) -> Answer:
        sampler, places = self._sampler, []
        if kind == STACKS and sampler.stacks:
            places = [list(each) for each in sampler.stacks.read_every_rank(_STACKS_TIMEOUT_S)]
        is_saved = kind == LATEST or (self._take_rows() and sampler.storage.sync(_SYNC_TIMEOUT_S))
        if kind == CONFIRM:
            self._signs.look()
        reasons = self._signs.reasons() + ([] if is_saved else [Reason.UNSAVED])
        quiet = self._spells.quiet
        idle_s = max(quiet.at - max(quiet.since, self._signs.watched_from), 0.0)
        return Answer(self._node, idle_s, quiet.gpus, bool(quiet.spinning), reasons, places)

    def record(self, kind: str, message: str, seconds: float | None) -> bool:
        code = None if seconds is None else int(seconds)
        event = {"kind": kind, "code": code, "message": escape(message)}
        storage, clock = self._sampler.storage, self._sampler.clock
        storage.append(lines("events", clock.unix_ms(clock.now()), [event]))
        return storage.sync(_SYNC_TIMEOUT_S)

    def _take_rows(self) -> bool:
        """Have the main thread read the GPUs now, however long the interval is."""
        now = self._sampler.clock.now
        began = now()
        while self._spells.quiet.at < began + _STACKS_WRITTEN_AFTER_S:
            if now() > began + _ROWS_TIMEOUT_S:
                return False
            self._sampler.ask_for_rows()
            time.sleep(_STACKS_WRITTEN_AFTER_S)
        return True
