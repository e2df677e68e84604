"""Defines a source of measurements, and runs each so that its failure costs only its own columns.

To add a source, subclass `Source` and add it in `loop.Collector`.
"""

import math
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from pymon.recording.journal import EventLog, Row
from pymon.sampler import keeper_link
from pymon.schema import SAMPLED_TABLES

_Result = TypeVar("_Result")
_Source = TypeVar("_Source", bound="Source")
# One slow read may only mean that the job was suspended in the middle of it.
_SLOW_READS_TO_REPORT = 3


class Tick:
    """Collects the rows of one moment, by table.

    Rows cover the time since the last *whole* tick. A partial tick is one taken in between, in
    case the job is killed, and the next tick covers its time again.
    """

    def __init__(self, now: float, whole: bool) -> None:
        self.now, self.whole = now, whole
        self.rows: dict[str, list[Row]] = {table: [] for table in SAMPLED_TABLES}


class Source(Protocol):
    """Only `read` is required. All calls come from the main thread, and times from `Clock`."""

    def read(self, tick: Tick) -> None:
        """Add rows to the tick, or fill columns in the rows of an earlier source."""

    def poll(self, now: float) -> None:
        """Collect what would be lost by the next tick. This is called every few seconds."""
        return

    def needs_polls(self, now: float) -> bool:
        """Say whether it needs polls even where ticks are only a few seconds apart."""
        return False

    def is_behind(self) -> bool:
        """Say whether it left the last whole tick out, so that only a later row covers that."""
        return False

    def wake_at(self) -> float:
        """Return when `wake` should be called, if this source cannot wait for the next poll."""
        return math.inf

    def wake(self, now: float) -> None:
        return

    def skip_to(self, now: float) -> None:
        """Make `now` the start of the next row, after the job was suspended."""
        return

    def is_starting(self, timeout_s: float) -> bool:
        """Wait that long for start-up work in another thread, and return whether it goes on."""
        return False

    def describe(self) -> Row:
        """Return this source's keys of the node's JSON file."""
        return {}

    def close(self) -> None:
        """Log any last events. All sources and the final sync share less than a second."""
        return


class Isolation:
    """A context that swallows exceptions, and logs the first as an event."""

    def __init__(self, name: str, log: EventLog, gpu: Row | None = None) -> None:
        self.name, self._log, self._gpu = name, log, gpu
        self._reported = False

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._reported:
            self._reported = True
            cause = f"{type(error).__name__}: {error}"
            message = f"Reading {self.name} failed, so its figures may be missing ({cause})"
            self._log.add("metric_unavailable", message, None, self._gpu)
        return True


class Sources:
    """Runs every source in turn. One that raises is called again next time."""

    def __init__(
        self, factories: dict[str, Callable[[], Source]], interval_s: float, log: EventLog
    ) -> None:
        self._interval_s, self._log = interval_s, log
        self._sources: dict[Isolation, Source] = {}
        self._slow_reads: dict[Isolation, int] = {}
        for name, create in factories.items():
            self.add(name, create)

    def add(self, name: str, create: Callable[[], _Source]) -> _Source | None:
        """Create a source, which is read after those so far. Return None if that fails."""
        isolation = Isolation(name, self._log)
        with isolation:
            self._sources[isolation] = source = create()
            self._slow_reads[isolation] = 0
            return source
        return None

    def call(self, action: Callable[[Source], _Result]) -> list[_Result]:
        """Apply `action` to each source, and return the results of those that did not raise."""
        results = []
        for isolation, source in self._sources.items():
            with isolation:
                results.append(action(source))
        return results

    def read(self, tick: Tick) -> None:
        """Read each source. Warn the admins, once, of one that cannot keep to the interval."""
        for isolation, source in self._sources.items():
            started = time.monotonic()
            with isolation:
                source.read(tick)
            took_s = time.monotonic() - started
            if (slow_reads := self._slow_reads[isolation]) < _SLOW_READS_TO_REPORT:
                self._slow_reads[isolation] = slow_reads + 1 if took_s > self._interval_s else 0
                if self._slow_reads[isolation] == _SLOW_READS_TO_REPORT:
                    message = (
                        f"reading {isolation.name} takes {took_s:.2f} s, so ticks are skipped."
                    )
                    keeper_link.send("warning", f"{message} Choose a longer interval.")
