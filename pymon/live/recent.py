"""Judges a node's GPUs by the end of its journal: how busy they are, and for how long idle."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isfinite, nan

from pymon.classifiers import waiting
from pymon.job import Node
from pymon.recording.tail import Cells, JournalEnds
from pymon.store.undelivered import overdue_after_s

RECENT_S = 120.0
_MOST_BYTES = 512 << 10  # About a quarter of an hour of eight GPUs, at the usual interval
_LONGEST_GAP_S = 1.0  # Between two rows. More is unobserved time, which is not idle time.
_COLUMNS = (
    *("gpu_uuid", "gpu_index", "time", "partial", "duration_s", "util_pct", "sm_active_pct"),
    *waiting.COLUMNS,
    *("power_w", "power_limit_w", "memory_used_mib", "memory_total_mib"),
)
_PLACES = {name: place for place, name in enumerate(_COLUMNS)}


@dataclass(frozen=True, kw_only=True)
class RecentGpu:
    """A GPU's last two minutes. Where it is unobserved, every figure is None."""

    node: str
    index: int | None  # As the job sees it, so each job on a node may have a GPU 0
    uuid: str | None
    minor: int | None = None  # The node's own number for it, as in /dev/nvidia3
    attribution_certain: bool | None = None  # False if it may be another job's
    util_pct: float | None = None
    observed_s: float | None = None  # The time that `util_pct` is the mean of
    memory_used_mib: float | None = None
    memory_total_mib: float | None = None
    power_w: float | None = None
    idle_s: float | None = None  # Since its last work. Time spent spinning counts.
    idle_longer: bool | None = None  # It was already idle in the oldest row that was read.
    spinning: bool | None = None  # It reads 100%, with the signs of a kernel that only waits.


def last_written(journal: JournalEnds) -> float:
    """Return when a process whose GPU seems to wait last wrote, in Unix seconds, or else 0."""
    for time, writes in journal.last("host", ("time", "spinning_writes"), _MOST_BYTES):
        if not writes.isdigit() or not time.isdigit():
            break
        if writes != b"0":
            return int(time[:18]) / 1000
    return 0.0


def recent_gpus(
    journal: JournalEnds,
    node: Node,
    levels: Mapping[str, waiting.Levels],
    now: float,
    stepped: float,
    look_back_s: float,
) -> list[RecentGpu]:
    """Judge each GPU of one sampler. `stepped` is when the job was last seen to go on, or 0."""
    oldest_fresh = now - overdue_after_s(node.interval_s)
    histories: dict[tuple[bytes, bytes], _History] = {}
    for cells in journal.last("gpu", _COLUMNS, _MOST_BYTES):
        try:
            if (history := histories.get(key := (cells[0], cells[1]))) is None:
                own = levels.get(cells[1].decode(), waiting.Levels())
                histories[key] = _History(cells, own, oldest_fresh, stepped, look_back_s)
            elif not history.is_complete:
                history.add(cells)
            elif all(each.is_complete for each in histories.values()):
                break  # This GPU has come round again, so every other has been seen.
        except ValueError:
            continue  # A damaged line is unobserved time.
    cut_short = journal.is_longer_than(_MOST_BYTES)
    found = {
        gpu.uuid or gpu.index: RecentGpu(
            node=node.node,
            index=gpu.index,
            uuid=gpu.uuid,
            minor=gpu.minor,
            attribution_certain=node.attribution_certain,
        )
        for gpu in node.gpus
    }
    for history in histories.values():
        unlisted = RecentGpu(node=node.node, index=history.index, uuid=history.uuid)
        name = history.uuid or history.index
        found[name] = history.with_figures(found.get(name, unlisted), cut_short)
    for other in (gpu for gpu in node.gpus if gpu.used is False):
        found.pop(other.uuid or other.index, None)
    return sorted(found.values(), key=lambda gpu: gpu.index or 0)


class _History:
    """Takes one GPU's rows, newest first, until it has its recent mean and its last work."""

    def __init__(
        self,
        newest: Cells,
        levels: waiting.Levels,
        fresh_from: float,
        stepped: float,
        most_s: float,
    ) -> None:
        self._newest, self._stepped, self._most_s = newest, stepped, most_s
        self.uuid = newest[0].decode(errors="replace") or None
        self.index = int(newest[1]) if newest[1] else None
        self._readings = [_number(cell) for cell in newest[-4:]]
        self._levels = levels._replace(limit_w=levels.limit_w or self._readings[1])
        self._end = self._reached = int(newest[2]) / 1000
        self._is_fresh = self._still_idle = self._end >= fresh_from and any(newest[5:7])
        self._busy_s = self._known_s = self._idle_s = 0.0
        self._spinning = False
        self._least_w, self._most_w = float("inf"), 0.0
        self.add(newest)
        self.is_complete = not self._is_fresh

    def add(self, cells: Cells) -> None:
        if cells[3] == b"1" and cells is not self._newest:
            return  # A later row has replaced this partial one.
        end, seconds = int(cells[2]) / 1000, _number(cells[4]) or 0.0
        util = _number(cells[5] or cells[6])  # A MIG slice has only SM activity.
        is_recent = end > self._end - RECENT_S
        if is_recent and util is not None:
            self._known_s += seconds
            self._busy_s += seconds * util / 100
        if self._still_idle:
            state = self._state(cells, end - seconds)
            self._spinning |= state == waiting.SPINNING and cells is self._newest
            rests = state == (waiting.SPINNING if self._spinning else waiting.IDLE)
            self._still_idle = rests and self._reached - end <= _LONGEST_GAP_S
            self._idle_s += seconds * self._still_idle
            self._reached = end - seconds
        self.is_complete = not is_recent and (not self._still_idle or self._idle_s >= self._most_s)

    def _state(self, cells: Cells, start: float) -> str:
        def row(name: str) -> float:
            return nan if (value := _number(cells[_PLACES[name]])) is None else value

        state = waiting.classify(row, lambda: self._levels, waiting.NOISE_PCT)
        if state != waiting.SPINNING:
            return state
        if (power := row("power_w")) > 0:
            self._least_w, self._most_w = min(self._least_w, power), max(self._most_w, power)
        is_flat = not self._most_w or waiting.is_flat(self._least_w, self._most_w)
        return state if is_flat and start >= self._stepped else waiting.WORKING

    def with_figures(self, gpu: RecentGpu, cut_short: bool) -> RecentGpu:
        if not self._is_fresh or self._known_s <= 0:
            return gpu
        power_w, _, used_mib, total_mib = self._readings
        # Work can look like spinning for a moment, so only a long stretch counts.
        is_brief = self._spinning and self._idle_s < RECENT_S
        return replace(
            gpu,
            util_pct=round(100 * self._busy_s / self._known_s, 1),
            observed_s=round(self._known_s, 1),
            memory_used_mib=used_mib,
            memory_total_mib=total_mib,
            power_w=power_w,
            idle_s=0.0 if is_brief else round(self._idle_s, 1),
            idle_longer=self._still_idle and (cut_short or self.is_complete) and not is_brief,
            spinning=self._spinning and not is_brief,
        )


def _number(cell: bytes) -> float | None:
    if not cell:
        return None
    if not isfinite(value := float(cell)):
        raise ValueError(cell)
    return value
