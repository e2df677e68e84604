"""Measures for how long all of this node's GPUs have been idle or hung. Doubt resets the count."""

import math
from typing import NamedTuple

from pymon import waiting
from pymon.recording.journal import Row

# Stricter than the summary's idea of idle: a GPU at 1% is doing something for somebody.
_IDLE_PCT = 0.1
_LONGEST_GAP_S = 1.0  # Between two rows. More is unobserved time.
# Point readings that are further apart can miss every burst, so the energy must agree with them.
_DENSE_READINGS_S, _ENERGY_TOLERANCE = 2.0, 1.1
# A kernel that only waits stays below these, wherever the GPU reports them.
_WAITING_AT_MOST = {
    "tensor_active_pct": 1.0,
    "dram_active_pct": 1.0,
    "nvlink_tx_mib_s": 500.0,
    "nvlink_rx_mib_s": 500.0,
    "pcie_tx_mib_s": 500.0,
    "pcie_rx_mib_s": 500.0,
}


class Evidence(NamedTuple):
    """What the newest rows show. Times are the sampler's."""

    at: float = 0.0
    idle_s: float = 0.0
    gpus: int = 0
    spinning: frozenset[int] = frozenset()  # The indices of those that read 100% and only wait


class Idleness:
    """Only the main thread updates it. Other threads may read `evidence`."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self._spells: dict[object, _Spell] = {}

    def take(self, now: float, rows: list[Row], expected_gpus: int) -> None:
        """Take in one tick's rows, of which there must be one for each of the job's GPUs here."""
        keys = [(row["gpu_index"], row["gpu_uuid"]) for row in rows]
        self._spells = {key: self._spells.get(key) or _Spell() for key in keys}
        for key, row in zip(keys, rows, strict=True):
            self._spells[key].take(now, row)
        if len(rows) != expected_gpus:
            self.reset(now)
            return
        # A node on which the job has no GPUs has had nothing but idle ones.
        since = max((spell.since for spell in self._spells.values()), default=0.0)
        spinning = frozenset(key[0] for key in keys if self._spells[key].kind == "spinning")
        self.evidence = Evidence(now, now - since, len(rows), spinning)

    def reset(self, now: float) -> None:
        self._spells = {}
        self.evidence = Evidence(now)


class _Spell:
    """One GPU's latest stretch of rows that are all idle, or all spinning at one power."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self.since, self._until = 0.0, -math.inf
        self._least_w = self._most_w = 0.0

    def take(self, now: float, row: Row) -> None:
        kind = "idle" if _is_idle(row) else "spinning" if _is_spinning(row) else None
        power_w = row.get("power_w") or 0.0
        self._least_w, self._most_w = min(self._least_w, power_w), max(self._most_w, power_w)
        varies = kind == "spinning" and self._most_w - self._least_w > waiting.FLAT * self._most_w
        has_gap = now - row["duration_s"] > self._until + _LONGEST_GAP_S
        if kind is None or kind != self.kind or varies or has_gap:
            self.since, self._least_w, self._most_w = now, power_w, power_w
        self.kind, self._until = kind, now


def _is_idle(row: Row) -> bool:
    util, sm_active = row.get("util_pct"), row.get("sm_active_pct")
    known = [value for value in (util, sm_active) if value is not None]
    if not known or max(known) > _IDLE_PCT:
        return False
    if sm_active is not None or row.get("util_readings") or row["duration_s"] <= _DENSE_READINGS_S:
        return True
    energy_j, power_w = row.get("energy_j"), row.get("power_w")
    return bool(
        energy_j and power_w and energy_j / row["duration_s"] <= _ENERGY_TOLERANCE * power_w
    )


def _is_spinning(row: Row) -> bool:
    """Require every sign of waiting at once, since very light work shows most of them."""
    names = ("util_pct", "memory_util_pct", "sm_clock_mhz", "power_w", "power_limit_w")
    if any(row.get(name) is None for name in names):
        return False
    util, memory_util, clock_mhz, power_w, limit_w = (row[name] for name in names)
    return bool(
        util >= waiting.PINNED_PCT
        and memory_util <= waiting.MEMORY_AT_REST_PCT
        and clock_mhz > waiting.IDLE_CLOCK_MHZ
        and 0 < power_w <= waiting.MOST_POWER * limit_w
        and all((row.get(name) or 0.0) <= most for name, most in _WAITING_AT_MOST.items())
    )
