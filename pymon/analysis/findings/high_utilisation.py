"""Findings about GPUs whose high utilisation hides a problem."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_high

import numpy as np

from pymon.analysis.findings import causes
from pymon.analysis.findings.case import Case, Result, any_of, check, columns, long_run, typical_pct
from pymon.analysis.findings.tuning import fewer_gpus
from pymon.analysis.profile import Busy, Profile, holds_as_much
from pymon.analysis.sensors import BRAKE, HEAT, STUCK
from pymon.analysis.spans import Label, Span, Spans
from pymon.arrays import known_median
from pymon.text import words

# A GPU is compared with its peers only if it worked at this level, for this share of its time.
_PEER_UTIL_PCT, _PEER_BUSY_SHARE = 50.0, 0.1
# With these shares of its peers' power and of its limit, a GPU's lower clock is just the power cap.
_HEAVIER_LOAD, _NEAR_LIMIT = 1.1, 0.95
_SPARE_PCT = 10.0  # This far below its peers' utilisation or SM activity, a GPU has time to spare.
_MUCH_WAITING = 0.2  # Of the working time. Such waits for a late rank explain low counters.
_TENSOR_IDLE_PCT = 5.0  # Below this, the program does not really use the tensor cores.
# With less than this share of its power limit a busy GPU may be waiting, and not working. So may
# one that never leaves 100%, with any power that counts as low.
_NEAR_IDLE_POWER, _PINNED_PCT = 0.25, 99.5
_LONG_HANG_S = 300.0  # A longer one is a problem, even if other GPUs or attempts went on.
_IDLE_RANK_PCT = 25.0  # During a hang, a rank below this is probably the one being waited for.
_MOST_SPANS_TRIED = 64  # Bounds the search for a shared wait, which is quadratic.


@check("slow_gpu", "{gpus} stand{s} apart from the others", needs=[long_run])
def slow_gpu(case: Case) -> Result | None:
    """One GPU's clock is far below that of the job's other GPUs of the same model.

    Neither heat nor a power limit explains it, and the GPU has no time to spare. Give the admins
    the node and the GPU.
    """
    # A GPU whose slowness has a known cause is reported under that cause.
    outliers = [
        outlier for outlier in case.once(find_outliers) if not _is_throttled(case, outlier[0])
    ]
    if not outliers:
        return None
    worst, seen, lost_s = max(outliers, key=lambda outlier: outlier[2])
    uuid = f" ({worst.figures.uuid})" if worst.figures.uuid else ""
    others = f" {len(outliers) - 1} more stand apart too." if len(outliers) > 1 else ""
    advice = "If the ranks have equal work, give the admins the node and GPU"
    if worst.figures.node and case.in_slurm:
        advice += f", and avoid it meanwhile with --exclude={worst.figures.node}"
    advice = f"Ranks that synchronise all go at the slowest one's pace. {advice}"
    evidence = f"{case.name([worst])}{uuid} {seen}.{others}"
    return Result([gpu for gpu, _, _ in outliers], evidence, f"{advice}.", lost_s)


def is_slowed(case: Case, gpu: Profile) -> bool:
    """Say whether the hardware holds this GPU back."""
    return _is_throttled(case, gpu) or any(gpu is slow for slow, *_ in case.once(find_outliers))


def _is_throttled(case: Case, gpu: Profile) -> bool:
    slowdowns = (gpu.slowdowns.get(cause) for cause in (HEAT, BRAKE, STUCK))
    return any(each and each.share >= case.limits.throttled_pct / 100 for each in slowdowns)


def find_outliers(case: Case) -> list[tuple[Profile, str, float]]:
    """List the GPUs that stand apart from their peers, with what was seen and the cost to all."""
    peer_groups: dict[object, dict[Profile, Busy]] = defaultdict(dict)
    for gpu in case.used:
        busy = gpu.busy
        if (
            busy
            and busy.util_pct >= _PEER_UTIL_PCT
            and busy.seconds >= _PEER_BUSY_SHARE * gpu.known_s
        ):
            peer_groups[gpu.figures.name, gpu.figures.attempts][gpu] = busy
    return [outlier for peers in peer_groups.values() for outlier in _outliers(case, peers)]


def _outliers(case: Case, peers: dict[Profile, Busy]) -> Iterator[tuple[Profile, str, float]]:
    """Yield each GPU whose clock is far below its peers', with what was seen and the cost."""

    def level(values: Iterable[float | None]) -> float:
        return median_high([value for value in values if value is not None] or [0.0])

    clock = level(busy.clock_mhz for busy in peers.values())
    power = level(busy.power_w for busy in peers.values())
    util = level(busy.util_pct for busy in peers.values())
    sm_active = level(busy.sm_active_pct for busy in peers.values())
    busy_s = sum(busy.seconds for busy in peers.values())
    waiting = {gpu for found in case.together.lateness if found.late for gpu in found.waiting}
    for gpu, busy in peers.items():
        capped_w = _NEAR_LIMIT * (gpu.figures.power_limit_w or 0.0)
        heavier = power and (busy.power_w or 0.0) > max(_HEAVIER_LOAD * power, capped_w)
        # A GPU that holds the others up has no time to spare. One that has may save power.
        has_time = gpu in waiting or busy.util_pct < util - _SPARE_PCT
        has_time = has_time or _below(busy.sm_active_pct, sm_active - _SPARE_PCT)
        slow = _below(busy.clock_mhz, clock * (1 - case.limits.slow_clock_pct / 100))
        if busy.clock_mhz and slow and not heavier and not has_time:
            seen = f"ran at {busy.clock_mhz:.0f} MHz, against its peers' {clock:.0f}"
            yield gpu, seen, (1 - busy.clock_mhz / clock) * busy_s


@check(
    "low_sm_activity",
    "{gpus} look{s} busy, but most of the chip seems idle",
    weighed_in_array=True,
    needs=[
        long_run,
        any_of(
            columns("sm_active_pct"),
            columns("sm_occupancy_pct"),
            columns("power_w", "power_limit_w"),
        ),
    ],
)
def low_sm_activity(case: Case) -> Result | None:
    """The GPU reads busy, but most of its processors (SMs) have no work.

    SM activity or occupancy must be known for a quarter of the busy time. Without them pymon goes
    by low power, and gives only a note. If that power is under a quarter of the limit, or
    utilisation never leaves 100%, the GPU may have hung, so the verdict is unknown.

    Profile a few steps. If the tensor cores idle, try bf16.
    """
    limits = case.limits
    low_counters, low_power = {}, {}
    much_waiting = (each for each in case.together.lateness if each.share >= _MUCH_WAITING)
    held_up = {gpu for each in much_waiting for gpu in each.gpus}
    for gpu in case.used:
        busy, limit_w = gpu.busy, gpu.figures.power_limit_w
        if not busy or busy.util_pct < limits.aim_pct or gpu.figures.util_mean_pct is None:
            continue
        if gpu in held_up:
            continue
        if _is_throttled(case, gpu) and busy.sm_active_pct is None:
            continue  # A low clock explains low power.
        active, occupancy = busy.sm_active_pct, busy.sm_occupancy_pct
        if active is None and occupancy is None:
            if limit_w and _below(busy.power_w, limit_w * limits.low_power_pct / 100):
                low_power[gpu] = busy
        elif _below(occupancy, limits.low_occupancy_pct) or _below(
            active, limits.low_sm_active_pct
        ):
            low_counters[gpu] = busy
    if not (found := low_counters or low_power):
        return None
    gpus, readings = list(found), list(found.values())
    if low_counters:
        counters = {
            "SM activity": typical_pct(busy.sm_active_pct for busy in readings),
            "occupancy": typical_pct(busy.sm_occupancy_pct for busy in readings),
            "tensor activity": typical_pct(busy.tensor_active_pct for busy in readings),
        }
        seen = words.listing([f"{name} {pct}" for name, pct in counters.items() if pct])
    else:
        seen = f"only {readings[0].power_w:.0f} of {gpus[0].figures.power_limit_w:.0f} W"
    advice = (
        "Utilisation only says that some kernel ran, and these seem to leave most of the GPU "
        "empty. Profile a few steps (torch.profiler, nsys) for small kernels or communication"
    )
    tensor = known_median(busy.tensor_active_pct for busy in readings)
    advice += ", and try bf16: the tensor cores idle." if _below(tensor, _TENSOR_IDLE_PCT) else "."
    # Low occupancy has no price, because a kernel can be fast with few warps.
    costs = [
        busy.seconds * (busy.util_pct - (busy.sm_active_pct or 0.0)) / 100
        for busy in readings
        if _below(busy.sm_active_pct, limits.low_sm_active_pct)
    ]
    lasted = sum(busy.seconds for busy in readings) >= case.known_s * limits.problem_pct / 100
    util = typical_pct(busy.util_pct for busy in readings)
    when = "" if util == typical_pct(gpu.figures.util_mean_pct for gpu in gpus) else "while busy, "
    limit_w = gpus[0].figures.power_limit_w or 0.0
    near_idle = not low_counters and (
        readings[0].util_pct >= _PINNED_PCT
        or _below(readings[0].power_w, _NEAR_IDLE_POWER * limit_w)
    )
    if near_idle:
        advice = f"If the program's output stopped meanwhile, it may have hung. Otherwise: {advice}"
    advice += fewer_gpus(case, gpus)
    return Result(
        gpus,
        f"{when}{case.name(gpus)} showed {util} utilisation, but {seen}.",
        advice,
        lost_s=sum(costs) if costs else None,
        problem=None if len(costs) == len(gpus) else bool(low_counters) and lasted,
        doubt="the GPUs read busy, but drew little more than idle power" if near_idle else None,
    )


@check(
    "possible_hang",
    "{detail}",
    needs=[long_run, any_of(columns("power_w"), columns("memory_util_pct"))],
    may_need=["cpus", "ram"],
    recovers="stalled",
)
def possible_hang(case: Case) -> Result | None:
    """A GPU spins at 100% and near its idle power, and never goes back to work.

    Readings that had moved and then repeat to the last digit for two minutes count too. Time is
    excluded if steps were logged less than `hang_s` apart, or if the spinning process's main thread
    kept writing, or kept going from line to line. A hang is a problem if it lasts five minutes, or
    to the job's end.

    Look at the rank that differs from the others. A long compilation looks the same as a hang.
    """
    if not (hung := {gpu: gpu.hangs for gpu in case.gpus if gpu.hangs}):
        return None
    spans = [span for spins in hung.values() for span in spins.times]
    final = [span for span in spans if case.is_final(span)]
    main, waiting = _shared_wait(hung, spans, max(final or spans, key=lambda span: span.seconds))
    when = "for the last" if main in final else f"from {case.moment(main.start)}, for"
    evidence = f"{when} {words.duration(main.seconds)}, {case.name(waiting)} "
    evidence += f"{signs_of_waiting(waiting[0])}."
    for_long = f" for {words.spelled_duration(main.seconds)}"
    if (signs := waiting[0].spin_signs) and signs.frozen:
        return Result(
            hung,
            evidence,
            "A working GPU's power never stands still, so the GPU or its driver has most likely "
            "frozen. If the program's output stopped then too, tell the admins. If it went on, "
            "only the readings are stale.",
            sum(spins.seconds for spins in hung.values()),
            problem=True,
            spans=spans,
            detail=f"The readings of {case.name(waiting)} froze{for_long}",
        )
    ranks = [*case.used, *(gpu for gpu in case.gpus if holds_as_much(gpu, waiting[0]))]
    others = {
        gpu: util
        for gpu in ranks
        if gpu not in waiting and gpu.figures.trace
        if (util := gpu.figures.trace.mean(*main)) is not None
    }
    idle = [gpu for gpu, util in others.items() if util < _IDLE_RANK_PCT]
    advice = "Most likely they wait in a collective, though a long compile looks the same. "
    if len(case.gpus) == 1:
        advice = "A kernel may be stuck in a loop, or wait for a rank that is not in this data. "
    if odd := idle or list(others):
        odd_pct = words.percent(known_median(others[gpu] for gpu in odd) or 0.0)
        evidence += f" The odd one out is {case.name(odd)}, at {odd_pct}."
        advice += f"See what the rank on {case.name(odd)} does (py-spy dump), "
    else:
        advice += "See where each rank is (py-spy dump), "
    # The idle ranks lose the shared wait too, less any part that their own hangs already count.
    lost_s = sum(spins.seconds for spins in hung.values()) + len(idle) * main.seconds
    lost_s -= sum(
        max(min(span.end, main.end) - max(span.start, main.start), 0.0)
        for gpu in idle
        for span in (hung[gpu].times if gpu in hung else ())
    )
    advice += "and give collectives a timeout."
    where = case.where(hung, [Label.SPINNING], spans)
    if (awaited := where.awaited()) and main in final:
        advice = causes.advise_on_stuck_rank(where.name(awaited))
    elif found := causes.advise(case, where):
        advice = found.text
    return Result(
        [*hung, *odd],
        evidence,
        advice,
        where=where,
        lost_s=min(lost_s, sum(gpu.known_s for gpu in {*hung, *idle})),
        problem=True if final or main.seconds >= _LONG_HANG_S else None,
        spans=spans,
        detail=f"The job seems to have hung{for_long}",
    )


def _shared_wait(
    hung: dict[Profile, Spans], spans: list[Span], longest: Span
) -> tuple[Span, list[Profile]]:
    """Find the wait within the longest that most GPUs share, and those GPUs.

    Ranks reach a collective one by one, so the shortest wait is the one that all of them share.
    """
    within = [span for span in spans if longest.start <= span.middle <= longest.end]
    tried = sorted(within, key=lambda span: -span.seconds)[:_MOST_SPANS_TRIED]
    middles = np.array([span.middle for span in tried])
    waits = np.array([spins.holding(middles) >= 0 for spins in hung.values()])
    best = max(range(len(tried)), key=lambda n: (waits[:, n].sum(), -tried[n].seconds))
    return tried[best], [gpu for gpu, does in zip(hung, waits[:, best], strict=True) if does]


def signs_of_waiting(gpu: Profile) -> str:
    """Say what a GPU read while it spun, in words that follow its name."""
    if (signs := gpu.spin_signs) is None or signs.power_w is None:
        return "showed 100% with no memory activity"
    if signs.frozen:
        return f"repeated every reading to the last digit, at {signs.power_w:g} W"
    against = [f"{signs.idle_w:.0f} W idle"] if signs.idle_w else []
    if signs.working_w:
        against.append(f"{signs.working_w:.0f} W at work")
    elif signs.limit_w:
        against.append(f"a limit of {signs.limit_w:.0f} W")
    text = f"showed 100% at a flat {signs.power_w:.0f} W"
    text += f" ({', '.join(against)})" if against else ""
    return text + (", with no memory activity" if signs.memory_rests else "")


def _below(value: float | None, limit: float) -> bool:
    return value is not None and value < limit
