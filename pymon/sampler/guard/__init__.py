"""Warns of a job whose GPUs all idle or hang, and ends it on proof. docs/guard.md has the rules.

It has two halves, which meet only in `Examiner`'s two methods:

- The evidence is gathered inside the job: `examiner`, `spells`, `signs` and `other_gpus`.
- The decision needs nothing else of the sampler: `deciding`, `questions`, `actions` and `wording`.
"""

import time
from contextlib import suppress
from pathlib import Path

from pymon.config import Config
from pymon.interval import IdleRule
from pymon.recording import files, layout
from pymon.recording.journal import Row
from pymon.recording.launch import Launch
from pymon.sampler.guard.deciding import guard_job
from pymon.sampler.guard.examiner import Examiner, Sampler
from pymon.sampler.guard.signs import Signs
from pymon.sampler.guard.spells import Spells
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.sampler.states import SHORTEST_PARTIAL_ROW_S

__all__ = ["GuardSource", "Sampler"]


class GuardSource(Source):
    """Feeds the evidence from the main thread. All that can block happens in other threads."""

    def __init__(self, rule: IdleRule, launch: Launch, site: Config, sampler: Sampler) -> None:
        self._rule, self._launch, self._site, self._sampler = rule, launch, site, sampler
        self._spells = Spells()
        self._whole_at = 0.0
        self._signs = Signs(rule, launch, sampler, self._spells)
        self.examiner = Examiner(launch.node, sampler, self._spells, self._signs)
        start_thread(self._signs.watch)
        start_thread(self._decide)

    def read(self, tick: Tick) -> None:
        if tick.whole:
            self._whole_at = tick.now
        elif tick.now - self._whole_at < SHORTEST_PARTIAL_ROW_S:
            return
        node, states = self._sampler.gpus.describe(), self._sampler.states
        self._signs.take_node(node)
        self._spells.take(tick.now, tick.rows["gpu"], states.states, states.levels)
        for reason in self._spells.doubts(max(len(node["gpus"]), node["gpus_allocated"] or 0)):
            self._signs.note(reason)

    def skip_to(self, now: float) -> None:
        self._whole_at = now
        self._spells.restart(now)

    def _decide(self) -> None:
        storage = self._sampler.storage
        while not storage.directory or not (job := self._job(storage.directory)).get("nodes"):
            time.sleep(min(max(self._sampler.clock.now() / 2, 1.0), self._rule.seconds))
        with Isolation("the guard's evidence", self._sampler.log):
            guard_job(self._rule, self._launch, self._site, job, storage.directory, self.examiner)

    def _job(self, directory: Path) -> Row:
        if self._launch.launcher == "run":
            with suppress(OSError):
                return files.read_json_or_empty(layout.job_file(directory, 0))
        return self._sampler.storage.job_description
