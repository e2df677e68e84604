"""Which of the causes of low utilisation each GPU's rhythm looks like, and what each cost it."""

from typing import NamedTuple

from pymon.analysis.profile import Profile
from pymon.analysis.rhythm import Dips, Rhythm
from pymon.analysis.rules import Thresholds

BURSTS, STALLS, PAUSES, STEADY = "bursts", "stalls", "pauses", "steady"
_LONGEST_WAIT_FOR_A_BATCH_S = 15.0
_LONGEST_BATCH_PERIOD_S = 180.0
_SOME_ROOM_PCT = 5.0


class Shape(NamedTuple):
    gpu: Profile
    rhythm: Rhythm
    dips: Dips
    lost_s: float
    mean_pct: float


def shapes_of(gpu: Profile, limits: Thresholds, interval_s: float) -> dict[str, Shape]:
    rhythm = gpu.rhythm
    if rhythm is None or rhythm.seconds < limits.shortest_run_s / 4:
        return {}
    kinds: dict[str, list[Dips]] = {BURSTS: [], STALLS: [], PAUSES: []}
    for dips in (rhythm.periodic, rhythm.pauses, rhythm.brief):
        if dips.count:
            kinds[_kind(dips, rhythm, limits, interval_s)].append(dips)

    found = {}
    for kind, parts in kinds.items():
        lost_s = sum(dips.lost_s for dips in parts)
        if parts and lost_s >= gpu.known_s * limits.note_pct / 100:
            main = max(parts, key=lambda dips: dips.lost_s)
            found[kind] = Shape(gpu, rhythm, main, lost_s, rhythm.between_pct)

    # The time outside stalls and pauses, and its mean
    waits = kinds[BURSTS]
    seconds = rhythm.between_s + sum(dips.seconds for dips in waits)
    done = rhythm.between_pct * rhythm.between_s + sum(it.floor_pct * it.seconds for it in waits)
    mean_pct = done / seconds if seconds else 100.0
    dips = found[BURSTS].dips if BURSTS in found else Dips()
    in_bursts = rhythm.burst_pct is not None and mean_pct < limits.aim_pct
    if BURSTS in found:
        is_low = rhythm.between_pct < limits.low_util_pct
        in_bursts |= not is_low or found.pop(BURSTS).lost_s >= 0.15 * seconds
    if in_bursts:
        reachable = max(rhythm.burst_pct or 0.0, rhythm.level_pct, limits.aim_pct)
        found[BURSTS] = Shape(gpu, rhythm, dips, seconds * (1 - mean_pct / reachable), mean_pct)
    elif mean_pct < limits.aim_pct - _SOME_ROOM_PCT:
        found[STEADY] = Shape(
            gpu, rhythm, dips, seconds * (1 - mean_pct / limits.aim_pct), mean_pct
        )
    least_s = gpu.known_s * limits.note_pct / 100
    return {kind: shape for kind, shape in found.items() if shape.lost_s >= least_s}


def _kind(dips: Dips, rhythm: Rhythm, limits: Thresholds, interval_s: float) -> str:
    share = dips.seconds / rhythm.seconds
    if dips.period_s is not None:
        waits_mostly = share > 0.55 and dips.period_s < _LONGEST_BATCH_PERIOD_S
        return BURSTS if dips.period_s < limits.stall_period_s or waits_mostly else STALLS
    if dips.count < 3 or (dips is rhythm.pauses and share > 0.5):
        return PAUSES
    brief = dips.length_s <= max(_LONGEST_WAIT_FOR_A_BATCH_S, 3.5 * interval_s)
    return BURSTS if dips is rhythm.brief and (brief or share > 0.55) else STALLS
