"""Gathers the evidence for the guard, which decides in the courier. See docs/reference/guard.md."""

import time

from pymon.interval import IdleRule
from pymon.recording import evidence
from pymon.recording.evidence import CONFIRM, LATEST, STACKS, Answer, Reason
from pymon.recording.journal import escape, lines
from pymon.recording.launch import Launch
from pymon.sampler.guard.signs import Sampler, Signs
from pymon.sampler.guard.spells import Spells
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.sampler.states import SHORTEST_PARTIAL_ROW_S

_ROWS_TIMEOUT_S = _SYNC_TIMEOUT_S = 10.0
_STACKS_TIMEOUT_S = 30.0
_STACKS_WRITTEN_AFTER_S = 0.3  # A tick writes the stacks that were read at least this long before.

_RETRY_EVERY_S = 0.5


class GuardSource(Source):
    """Feeds the evidence from the main thread. All that can block happens in other threads."""

    def __init__(self, rule: IdleRule, launch: Launch, sampler: Sampler) -> None:
        self._sampler = sampler
        self._spells = Spells()
        self._whole_at = 0.0
        self._signs = Signs(rule, launch, sampler, self._spells)
        self._examiner = Examiner(launch.node, sampler, self._spells, self._signs)
        start_thread(self._signs.watch)
        start_thread(self._serve)

    def read(self, tick: Tick) -> None:
        if tick.whole:
            self._whole_at = tick.now
        elif tick.now - self._whole_at < SHORTEST_PARTIAL_ROW_S:
            return
        node, states = self._sampler.gpus.describe(), self._sampler.states
        self._signs.take_node(node)
        # Once a command has GPUs of its own, its neighbours' do not count.
        others = {gpu["index"] for gpu in node["gpus"] if gpu["used"] is False}
        others = others if any(gpu["used"] for gpu in node["gpus"]) else set()
        self._spells.take(tick.now, tick.rows["gpu"], states.states, states.levels, others)
        expected = max(len(node["gpus"]), node["gpus_allocated"] or 0) - len(others)
        for reason in self._spells.doubts(expected):
            self._signs.note(reason)

    def skip_to(self, now: float) -> None:
        self._whole_at = now
        self._spells.restart(now)

    def _serve(self) -> None:
        failures = Isolation("the guard's evidence", self._sampler.log)
        while True:
            if spool := self._sampler.storage.directory:
                with failures:
                    evidence.serve(spool, self._examiner)
            time.sleep(_RETRY_EVERY_S)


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
        spinning, may_work = bool(quiet.spinning), bool(quiet.may_work)
        return Answer(self._node, idle_s, quiet.gpus, spinning, may_work, reasons, places)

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
