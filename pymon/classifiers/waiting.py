"""Tells whether a GPU works, idles or spins: reads 100% while its kernel only waits.

This is the one rule for the summary, `pymon top`, the guard and the stack sampler. It compares a
GPU with its own levels, and uses its counters where it has some. The tests of readings use only
operators, so they take one row's numbers or whole numpy columns alike. Unknown is NaN.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

WORKING, IDLE, SPINNING, UNKNOWN = "working", "idle", "spinning", "unknown"

Readings = Callable[[str], Any]  # From the name of a column of `gpu` to its value or values

NOISE_PCT = 1.5  # An idle GPU can read 1%.
LASTING_ROWS = 3  # A level that lasts for fewer rows may be a spike.
_PINNED_PCT = 95.0  # The waiting kernel keeps the GPU's utilisation at least this high.
_IDLE_CLOCK_MHZ = 450.0  # At such a clock, real work draws little power too.
_FLAT = 0.12  # Real work makes the power vary by more than this share.
WAITING_SM_PCT = 18.0  # A wait in NCCL keeps about this share of an H100's SMs active.
# A waiting kernel keeps at least one SM active, and one of 250 is this share. So less SM activity
# than this, at full utilisation, comes from small kernels that start and end.
_ONE_SM_PCT = 0.4
# More than this on any counter is work.
_MOST_WHILE_WAITING = {
    "memory_util_pct": 1.0,
    "dram_active_pct": 1.0,
    "tensor_active_pct": 1.0,
    "sm_active_pct": 35.0,
    **dict.fromkeys(("pcie_tx_mib_s", "pcie_rx_mib_s", "nvlink_tx_mib_s", "nvlink_rx_mib_s"), 500),
}
COLUMNS = ("util_pct", "sm_clock_mhz", "power_w", *_MOST_WHILE_WAITING)

# A waiting GPU draws at most the first share of the way from idle to working power, or the second
# share of its working power if it was never seen idle.
_WAITING_SHARE, _WAITING_SHARE_WITHOUT_IDLE = 0.3, 0.4
_IDLE_SHARE = 0.5  # Of the working power. An idle GPU draws less.
_COMPUTING_SHARE = 0.7  # Of the working power. With more, a GPU computes without its memory.
_NEAR_IDLE, _NEAR_IDLE_AT_REST = 1.25, 1.5  # Multiples of the idle power
_MEMORY_AT_WORK_PCT = 10.0
_FEWEST_FOR_A_QUANTILE = 30


class Levels(NamedTuple):
    """What one GPU has shown of itself so far."""

    idle_w: float | None = None
    working_w: float | None = None  # The highest that lasted. A GPU may have spun at that.
    limit_w: float | None = None
    memory_peak_pct: float | None = None

    @property
    def memory_worked(self) -> bool:
        return (self.memory_peak_pct or 0.0) >= _MEMORY_AT_WORK_PCT

    def near_idle_w(self, working_w: float | None) -> float:
        """Return the most power that is still near idle, for a GPU that works at `working_w`."""
        if working_w is None:
            return 0.0
        if self.idle_w is None:
            return _WAITING_SHARE_WITHOUT_IDLE * working_w
        return self.idle_w + _WAITING_SHARE * (working_w - self.idle_w)


def classify(row: Readings, levels: Callable[[], Levels], noise_pct: float = 0.0) -> str:
    """Classify one row. Utilisation up to `noise_pct` is not taken for work."""
    util, sm_active = row("util_pct"), row("sm_active_pct")
    if util > noise_pct or sm_active > noise_pct:
        return SPINNING if may_spin(row) and spins(row, levels()) else WORKING
    if math.isnan(util) and math.isnan(sm_active):
        return UNKNOWN
    return WORKING if not noise_pct and _counters_show_work(row) else IDLE


def may_spin(rows: Readings) -> Any:
    """Mark the rows that read 100% at a working clock, while no counter shows work."""
    kernels_end = (rows("sm_active_pct") > 0) & (rows("sm_active_pct") < _ONE_SM_PCT)
    is_excused = (rows("sm_clock_mhz") <= _IDLE_CLOCK_MHZ) | kernels_end | _counters_show_work(rows)
    return (rows("util_pct") >= _PINNED_PCT) & _not(is_excused)


def spins(rows: Readings, levels: Levels) -> Any:
    """Mark those of the rows that may spin whose power or memory shows that they do."""
    power, working_w = rows("power_w"), levels.working_w or 0.0
    fallen_w = min(levels.near_idle_w(working_w), _IDLE_SHARE * working_w)
    by_power = power <= max(fallen_w, _NEAR_IDLE * (levels.idle_w or 0.0))
    # A job that hangs in its first step has no working level. Its limit stands in for one.
    # The idle level may be that of a GPU without a context, so it never lowers the bar.
    limit_w = levels.limit_w
    is_low = power <= max(levels.near_idle_w(limit_w), _WAITING_SHARE_WITHOUT_IDLE * (limit_w or 0))
    has_stopped = levels.memory_worked & _not(power > _COMPUTING_SHARE * working_w)
    return by_power | (memory_rests(rows) & (is_low | has_stopped)) | surely_spins(rows, levels)


def surely_spins(rows: Readings, levels: Levels) -> Any:
    """Mark those whose memory rests, while the SMs or the GPU's own power levels agree."""
    power = rows("power_w")
    most_w = max(levels.near_idle_w(levels.working_w), _NEAR_IDLE_AT_REST * (levels.idle_w or 0.0))
    computing_w = _COMPUTING_SHARE * (levels.limit_w or levels.working_w or math.inf)
    few_sms = rows("sm_active_pct") <= _MOST_WHILE_WAITING["sm_active_pct"]
    return memory_rests(rows) & ((power <= most_w) | (few_sms & _not(power > computing_w)))


def memory_rests(rows: Readings) -> Any:
    busy, bandwidth = "memory_util_pct", "dram_active_pct"
    most = _MOST_WHILE_WAITING
    return (rows(busy) <= most[busy]) | (rows(bandwidth) <= most[bandwidth])


def is_flat(least_w: float, most_w: float) -> bool:
    """Say whether a stretch of spinning rows is one wait, by the range of its power."""
    return most_w - least_w <= _FLAT * most_w


def round_share(percent: float) -> float:
    """Round to a tenth, but keep what is smaller: to the guard, 0 means no work at all."""
    return round(percent, 1) or round(percent, 9)


def readings_of(row: Mapping[str, Any]) -> Readings:
    return lambda name: math.nan if (value := row.get(name)) is None else value


def _counters_show_work(rows: Readings) -> Any:
    found = False
    for name, most in _MOST_WHILE_WAITING.items():
        found = found | (rows(name) > most)
    return found


def _not(flags: Any) -> Any:
    return flags ^ True


class Histogram:
    """Counts one quantity's readings by whole number, so that its size does not grow with time."""

    def __init__(self, counts: Mapping[int, int] | None = None, lasting: int | None = None) -> None:
        self._counts = Counter(counts)
        self._lasting = lasting  # The highest level that `LASTING_ROWS` rows in a row reached
        self._latest: list[int] = []

    def add(self, value: float) -> None:
        if math.isnan(value):
            self._latest = []
            return
        self._counts[round(value)] += 1
        self._latest = [*self._latest[1 - LASTING_ROWS :], round(value)]
        if len(self._latest) == LASTING_ROWS:
            self._lasting = max(self._lasting or 0, min(self._latest))

    def quantile(self, share: float, below: float = math.inf) -> int | None:
        counts = sorted(pair for pair in self._counts.items() if pair[0] < below)
        place = round(share * (sum(count for _, count in counts) - 1))
        for value, count in counts:
            if (place := place - count) < 0:
                return value
        return None

    def peak(self) -> int | None:
        """Return the highest level that lasted, or that a tenth of the rows reached."""
        often = self.quantile(0.9) if self._counts.total() >= _FEWEST_FOR_A_QUANTILE else None
        return max((level for level in (self._lasting, often) if level is not None), default=None)


def find_levels(
    power: Histogram, idle_power: Histogram, memory: Histogram, limit_w: float | None
) -> Levels:
    """`idle_power` leaves out the first idle row after work, since power readings lag."""
    working_w = power.peak()
    idle_w = idle_power.quantile(0.5, below=_IDLE_SHARE * max(working_w or 0, limit_w or 0))
    return Levels(idle_w, working_w, limit_w, memory.peak())


class LevelFinder:
    """Learns one GPU's levels row by row."""

    def __init__(self) -> None:
        self._power, self._idle_power, self._memory = Histogram(), Histogram(), Histogram()
        self._limit_w = 0.0
        self._was_idle = True

    def add(self, row: Readings) -> None:
        is_idle = row("util_pct") <= NOISE_PCT
        self._power.add(row("power_w"))
        self._memory.add(row("memory_util_pct"))
        if is_idle and self._was_idle:
            self._idle_power.add(row("power_w"))
        self._was_idle = is_idle
        if row("power_limit_w") > self._limit_w:
            self._limit_w = row("power_limit_w")

    def levels(self) -> Levels:
        return find_levels(self._power, self._idle_power, self._memory, self._limit_w or None)
