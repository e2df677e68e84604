"""Fills in SM activity and its like from a site's dcgm-exporter, for GPUs without GPM.

The exporter's values carry no time, and are means between its last two refreshes, by default 30 s
apart. So they are dated by watching them change, and a row gets them only if the GPU was as busy
in that window as in the row.
"""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pymon.classifiers.waiting import round_share
from pymon.recording.journal import EventLog, Row
from pymon.sampler.gpu.attribution import Device
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.system import dcgm
from pymon.system.dcgm import ENGINE, Figures, Key

_FETCHES_PER_REFRESH = 4
_SHORTEST_PAUSE_S, _USUAL_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0, 10.0
_LONGEST_PERIOD_S = 120.0  # A mean over more than this says too little about one row.
_VALID_PERIODS, _STALE_PERIODS = 1.5, 3.0
# Two utilisations are alike if they are within this share of the higher one, or these points.
_ALIKE_SHARE, _ALIKE_POINTS = 0.1, 2.0
_WORKING_PCT = 10.0
# DCGM measures utilisation in another way than NVML, so only a wide difference counts.
_LEAST_ENGINE_SHARE = 0.5
_ROWS_WITHOUT_GPM = 3  # After this many, a GPU's GPM is taken to be denied or broken.
_PART_OF_INSTANCE = re.compile(r"MIG \d+c\.")  # Its figures would include its neighbours' work.
_SHARES = tuple(dcgm.SHARES.values())


class Fetch(NamedTuple):
    began: float
    ended: float
    gpus: dict[Key, Figures] | None  # None if it failed


class ExporterSource(Source):
    """Fills columns of the `gpu` table. Only its own thread ever waits for the exporter."""

    def __init__(
        self,
        url: str,
        interval_s: float,
        now: Callable[[], float],
        devices: Callable[[], Iterable[Device]],
        log: EventLog,
    ) -> None:
        self._url, self._now, self._devices, self._log = url, now, devices, log
        self._least_pause_s = max(
            _SHORTEST_PAUSE_S, min(interval_s, _USUAL_PAUSE_S), interval_s / _FETCHES_PER_REFRESH
        )
        self._pause_s = self._least_pause_s
        self._fetches: deque[Fetch] = deque(maxlen=4 * _FETCHES_PER_REFRESH)
        self._feeds: dict[str, GpuFeed] = {}
        self._rows_without_gpm: Counter[str] = Counter()
        self._reported: set[str] = set()

    def read(self, tick: Tick) -> None:
        rows = {row["gpu_uuid"]: row for row in tick.rows["gpu"]}
        fetches = [self._fetches.popleft() for _ in range(len(self._fetches))]
        for device in self._devices():
            if not (uuid := device.uuid) or uuid not in rows:
                continue
            if feed := self._feeds.get(uuid):
                feed.fill(rows[uuid], tick, fetches, self._pause_s)
            elif "sm_active_pct" in rows[uuid]:
                self._rows_without_gpm[uuid] = 0
            else:
                self._rows_without_gpm[uuid] += tick.whole
                if not device.details["gpm"] or self._rows_without_gpm[uuid] >= _ROWS_WITHOUT_GPM:
                    self._follow(uuid, device, tick.now)
        period_s = min((gpu.pace_s(tick.now) for gpu in self._feeds.values()), default=0.0)
        useful_s = min(period_s / _FETCHES_PER_REFRESH, _LONGEST_PAUSE_S)
        self._pause_s = max(self._least_pause_s, useful_s)

    def skip_to(self, now: float) -> None:
        self._fetches.clear()
        for uuid, feed in self._feeds.items():
            self._feeds[uuid] = GpuFeed(feed.key, now, self._report)

    def _follow(self, uuid: str, device: Device, now: float) -> None:
        key: Key = (uuid, None)
        if parent := device.parent:
            is_part = _PART_OF_INSTANCE.search(device.name or "")
            if is_part or not parent.uuid or device.gpu_instance is None:
                return
            key = (parent.uuid, device.gpu_instance)
        is_first = not self._feeds
        self._feeds[uuid] = GpuFeed(key, now, self._report)
        if is_first:
            start_thread(self._keep_fetching)

    def _keep_fetching(self) -> None:
        guard = Isolation("dcgm-exporter", self._log)
        while True:
            began, gpus = self._now(), None
            with guard:
                try:
                    gpus = dcgm.read(self._url)
                except dcgm.ExporterError as error:
                    self._report("fetch", str(error))
            self._fetches.append(Fetch(began, self._now(), gpus))
            time.sleep(self._pause_s)

    def _report(self, kind: str, problem: str) -> None:
        """Log each kind of trouble once, however many GPUs it strikes."""
        if kind not in self._reported:
            self._reported.add(kind)
            message = f"dcgm-exporter at {self._url} {problem}, so SM activity may be missing"
            self._log.add("metric_unavailable", message)


class GpuFeed:
    """Dates one GPU's values, and decides which rows they describe."""

    def __init__(self, key: Key, now: float, report: Callable[[str, str], None]) -> None:
        self.key, self._report = key, report
        self._is_slice = key[1] is not None
        self._rows: deque[tuple[float, float, float | None]] = deque()  # Start, end, utilisation
        self._figures: Figures = {}
        self._answers = False
        self._fetched_at = now  # When the last fetch that had this GPU began
        # The last refresh fell between these two moments. Before the first, only the end is set.
        self._changed_after: float | None = None
        self._changed_by = self._idle_at = now
        self._period_s: float | None = None  # None until a whole window has been watched
        self._window_util: float | None = None
        self._has_worked = False  # Whether the counters have shown life during the job

    def pace_s(self, now: float) -> float:
        """Estimate the time between refreshes."""
        return max(self._period_s or 0.0, now - self._changed_by)

    def fill(self, row: Row, tick: Tick, fetches: list[Fetch], pause_s: float) -> None:
        util = row.get("util_pct")
        if self._is_slice and row.get("process_count") == 0:
            util = 0.0  # A slice has no utilisation, but without a process it is idle.
        self._rows.append((tick.now - row["duration_s"], tick.now, util))
        for fetch in fetches:
            self._take(fetch, pause_s)
        if not tick.whole:
            self._rows.pop()
        while self._rows and self._rows[0][1] < tick.now - _LONGEST_PERIOD_S - 8 * pause_s:
            self._rows.popleft()
        if not self._answers or not self._figures or "sm_active_pct" in row:
            self._idle_at = tick.now
            return
        self._check_stale(util, tick.now, pause_s)
        for column in self._columns_for(util, tick.now, pause_s):
            if column != ENGINE and row.get(column) is None:
                row[column] = round_share(self._figures[column])

    def _take(self, fetch: Fetch, pause_s: float) -> None:
        self._answers = False
        if fetch.gpus is None or fetch.began < self._fetched_at:
            return
        if (figures := fetch.gpus.get(self.key)) is None:
            instance = f"MIG instance {self.key[1]} of " if self._is_slice else ""
            self._report("unlisted", f"does not list {instance}{self.key[0]}")
            return
        if self._is_slice:  # The links belong to the whole GPU.
            figures = {column: figures[column] for column in _SHARES if column in figures}
        before, self._figures, self._answers = self._figures, figures, True
        if not figures.keys() <= before.keys():  # A value that just appeared has no known window.
            self._changed_after, self._period_s, self._changed_by = None, None, fetch.ended
        elif any(value != before[column] for column, value in figures.items()):
            self._date_refresh(fetch.ended, pause_s)
        self._fetched_at = fetch.began

    def _date_refresh(self, seen_at: float, pause_s: float) -> None:
        """Work out the new values' window. That of the first may have begun before the job."""
        period_s, self._period_s = seen_at - self._changed_by, None
        if self._changed_after is not None and period_s <= _LONGEST_PERIOD_S + 2 * pause_s:
            self._period_s = period_s
            self._window_util = self._mean_util(self._changed_after, seen_at)
            self._has_worked |= not self._reads_zero()
            if self._reads_zero() and (self._window_util or 0.0) >= _WORKING_PCT:
                self._report_zeros()
        self._changed_after, self._changed_by = self._fetched_at, seen_at

    def _mean_util(self, start: float, end: float) -> float | None:
        total = seconds = 0.0
        for row_start, row_end, util in self._rows:
            if (overlap_s := min(end, row_end) - max(start, row_start)) > 0:
                if util is None:
                    return None
                total, seconds = total + util * overlap_s, seconds + overlap_s
        return total / seconds if seconds else None

    def _columns_for(self, util: float | None, now: float, pause_s: float) -> Iterable[str]:
        """Return the columns whose values hold for a row of this utilisation."""
        figures, reads_zero = self._figures, self._reads_zero()
        if not self._has_worked:  # Zeros on the idle rows alone would make the job's mean 0.
            return ()
        if util == 0 and reads_zero:  # An idle GPU's values never change, but NVML confirms them.
            return [column for column in _SHARES if figures.get(column) == 0]
        if not self._period_s or now - self._changed_by > _VALID_PERIODS * self._period_s + pause_s:
            return ()
        if self._is_slice:
            return figures if util is None else ()
        if util is None or self._window_util is None or reads_zero:
            return ()
        margin = max(_ALIKE_SHARE * max(util, self._window_util), _ALIKE_POINTS)
        holds = (
            abs(util - self._window_util) <= margin
            and figures.get("sm_active_pct", 0.0) <= util + margin
            and figures.get(ENGINE, math.inf) >= _LEAST_ENGINE_SHARE * util
        )
        return figures if holds else ()

    def _reads_zero(self) -> bool:
        """Say whether the values claim that nothing ran. After an Xid 31 they can, wrongly."""
        telling = [self._figures.get(name) for name in ("sm_active_pct", ENGINE)]
        shares = {self._figures[name] for name in _SHARES if name in self._figures}
        return 0 in telling or shares == {0}

    def _check_stale(self, util: float | None, now: float, pause_s: float) -> None:
        """Report values that stand still while the GPU works."""
        if self._reads_zero() if util is None else util < _WORKING_PCT:
            self._idle_at = now
        limit_s = _STALE_PERIODS * self._period_s if self._period_s else _LONGEST_PERIOD_S
        if (
            still_s := self._fetched_at - max(self._changed_by, self._idle_at)
        ) > limit_s + 2 * pause_s:
            if self._reads_zero():
                self._report_zeros()
            else:
                self._report("stale", f"is stale: its values have not changed in {still_s:.0f} s")

    def _report_zeros(self) -> None:
        self._has_worked = False
        self._report("zeros", "reads 0 for a GPU that is working, as it can after an Xid 31")
