"""Gathers the evidence for the guard, which decides in the courier. See docs/guard.md."""

import time

from pymon.interval import IdleRule
from pymon.recording import evidence
from pymon.recording.launch import Launch
from pymon.sampler.guard.examiner import Examiner
from pymon.sampler.guard.signs import Sampler, Signs
from pymon.sampler.guard.spells import Spells
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.sampler.states import SHORTEST_PARTIAL_ROW_S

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
