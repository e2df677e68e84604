"""Findings about the hardware's limits and faults: heat, power, GPU memory, Xids and host RAM."""

import math

from pymon.analysis import silences
from pymon.analysis.findings import sbatch
from pymon.analysis.findings.case import Case, Result, any_of, check, columns, long_run
from pymon.analysis.findings.high_utilisation import find_outliers
from pymon.analysis.model import Event
from pymon.analysis.profile import Profile
from pymon.analysis.sensors import BRAKE, HEAT, POWER_CAP, STUCK, Slowdown
from pymon.arrays import known_max, known_sum
from pymon.text import words

# From NVIDIA's Xid catalogue, docs.nvidia.com/deploy/xid-errors. Any other Xid counts as a fault.
# The catalogue says to check the program first, or that these follow from the program's end.
_PROGRAM_XIDS = {11, 13, 25, 31, 32, 43, 45, 69, 80}
# It says to ignore these. 162 to 165 report on power smoothing, and ask for no action.
_HARMLESS_XIDS = {37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161}
_HARMLESS_XIDS |= {162, 163, 164, 165}
# It says to restart the program, and the GPU needs no reset: a contained memory error (94), a
# stopped channel (8), or an exception in a copy, video or JPEG engine.
_RESTART_XIDS = {8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, 82, 83, 84, 85, 86, 88, 89, 94, 139}
_RESTART_XIDS |= {*range(96, 106), *range(126, 136)}
XID_CLASSES = (  # For the manual
    (_HARMLESS_XIDS, "These need no action, and are only mentioned under Data."),
    (_PROGRAM_XIDS, "These point to the program. They are a note, or a problem if the job failed."),
    (_RESTART_XIDS, "These are a problem, but the GPU needs no reset. Run the program again."),
)
_FAULT_EVENTS = ("xid", "ecc_uncorrected", "gpu_lost")
_LONGER_RUN = 3.0  # A leak is a problem if it would fill memory in a run this many times as long.
_MORE_RAM = 2  # After an OOM kill the true need is unknown, so suggest this multiple of the limit.
_CLOCK_REASONS = columns("throttle_reasons")


@check(
    "thermal_throttling",
    "{gpus} slowed down with heat",
    needs=[long_run, any_of(_CLOCK_REASONS, columns("temperature_c", "sm_clock_mhz"))],
    weighed_in_array=True,
)
def thermal_throttling(case: Case) -> Result | None:
    """A busy GPU slowed down because it was hot.

    pymon goes by the driver's thermal flags or, without them, by a clock that falls as the
    temperature rises. Heat alone is not reported. Tell the admins.
    """
    if not (hot := _slowed_by(case, HEAT, case.limits.throttled_pct)):
        return None
    longest = max(hot.values(), key=lambda slowdown: slowdown.seconds)
    heat = f" at {longest.temperature_c:.0f} C" if longest.temperature_c else ""
    verb = "throttled for heat" if longest.flagged else "slowed, it seems by heat,"
    worst, others = case.worst_of({gpu: slowdown.seconds for gpu, slowdown in hot.items()})
    lost_s, peers = _cost_of_slowdown(case, hot)
    return Result(
        hot,
        f"{case.name(worst)} {verb}{heat} for {_how_much(longest)}.{others}{peers}",
        f"The cooling is at fault, not the program. {_tell_admins(case, list(hot))}",
        lost_s=lost_s,
        problem=None if lost_s is not None else longest.share >= case.limits.sustained_pct / 100,
        spans=longest.spans,
    )


def _cost_of_slowdown(case: Case, slowed: dict[Profile, Slowdown]) -> tuple[float | None, str]:
    """Price slowed GPUs. If one stands apart, its peers go at its pace; then say so too."""
    own_s = known_sum(slowdown.lost_s for slowdown in slowed.values())
    all_s = known_max(lost_s for gpu, _, lost_s in case.once(find_outliers) if gpu in slowed)
    if all_s is None or all_s <= (own_s or 0.0):
        return own_s, ""
    return all_s, " Its peers ran faster, so the price is for ranks that all go at its pace."


@check(
    "clock_stuck",
    "{gpus} ran at a far too low clock",
    needs=[long_run, columns("sm_clock_mhz", "power_w")],
    may_need=["cpus", "ram", "time"],
    urgency=1,
    quiet_if_not_run=True,
)
def clock_stuck(case: Case) -> Result | None:
    """A busy GPU ran at its idle clock, or the power cap slowed it far below its power limit.

    Tell the admins.
    """
    if not (stuck := _slowed_by(case, STUCK, case.limits.throttled_pct)):
        return None
    gpu = max(stuck, key=lambda each: stuck[each].seconds)
    longest, limit_w = stuck[gpu], gpu.figures.power_limit_w
    worst, others = case.worst_of({gpu: slowdown.seconds for gpu, slowdown in stuck.items()})
    lost_s, peers = _cost_of_slowdown(case, stuck)
    evidence = f"{case.name(worst)} ran at {longest.clock_mhz:.0f} MHz for "
    evidence += f"{words.percent(100 * longest.share)} of the busy time"
    if longest.power_w:
        evidence += (
            f", drawing only {longest.power_w:.0f}{f' of {limit_w:.0f}' if limit_w else ''} W"
        )
    return Result(
        stuck,
        f"{evidence}.{others}{peers}",
        "No load explains that: it is a fault of the GPU or its power supply, or a clock that was "
        f"locked. {_tell_admins(case, list(stuck))}",
        lost_s=lost_s,
        problem=True if longest.share >= case.limits.sustained_pct / 100 else None,
        spans=longest.spans,
    )


@check(
    "power_capped",
    "{gpus} ran at the power limit",
    needs=[
        long_run,
        any_of(
            _CLOCK_REASONS, columns("power_w", "power_limit_w"), columns("power_w", "sm_clock_mhz")
        ),
    ],
    harmless=True,
)
def power_capped(case: Case) -> Result | None:
    """The power limit held the clock down for at least `sustained_pct` of the busy time.

    This is normal under load, so it is always a note. A clock that never moves was locked, and is
    not reported.
    """
    if not (capped := _slowed_by(case, POWER_CAP, case.limits.sustained_pct)):
        return None
    longest = max(capped.values(), key=lambda slowdown: slowdown.seconds)
    power = f", about {longest.power_w:.0f} W," if longest.power_w else ""
    verb = "ran" if longest.flagged or next(iter(capped)).figures.power_limit_w else "seemed to run"
    worst, others = case.worst_of({gpu: slowdown.seconds for gpu, slowdown in capped.items()})
    return Result(
        capped,
        f"{case.name(worst)} {verb} at the power limit{power} for {_how_much(longest)}.{others}",
        "This is normal under a heavy load. Only the admins can raise the limit.",
    )


@check("memory_growth", "GPU memory keeps growing", needs=[long_run, columns("memory_used_mib")])
def memory_growth(case: Case) -> Result | None:
    """GPU memory rises throughout the last four fifths of the work.

    This is a problem if memory would fill within the time limit, or in a run three times as long.
    Look for tensors that are kept across steps.
    """
    growing = {gpu: gpu.memory.growth for gpu in case.used if gpu.memory and gpu.memory.growth}
    if not growing:
        return None

    def until_full_s(gpu: Profile) -> float:
        free_mib = (gpu.figures.memory_total_mib or math.inf) - growing[gpu].to_mib
        return max(free_mib, 0.0) / growing[gpu].mib_per_s

    first = min(growing, key=until_full_s)
    growth, full_in_s = growing[first], until_full_s(first)
    alike, _ = case.worst_of({gpu: growing[gpu].to_mib for gpu in growing})
    whose = f"on {case.name([first])} " if len(alike) < len(growing) else ""
    evidence = (
        f"memory on {case.name(list(growing))} kept rising after warm-up, {whose}from "
        f"{words.size(growth.from_mib)} to {words.size(growth.to_mib)}."
    )
    if full_in_s < math.inf:
        evidence += f" At that rate it is full in another {words.duration(full_in_s)}."
    job = case.summary.job
    horizon_s = (_LONGER_RUN - 1) * growth.span.seconds
    if job and not case.summary.ended and job.time_limit_s and job.elapsed_s:
        horizon_s = job.time_limit_s - job.elapsed_s
    advice = (
        "Unless the inputs grow too, look for tensors that are kept across steps, such as a loss "
        "that is summed or stored without .item() or .detach()."
    )
    return Result(growing, evidence, advice, problem=full_in_s <= horizon_s, spans=[growth.span])


def _memory_and_capacity(case: Case) -> bool:
    return any(g.memory_total_mib and g.memory_used_max_mib is not None for g in case.summary.gpus)


@check(
    "memory_near_full",
    "GPU memory was nearly full",
    needs=[_memory_and_capacity],
    may_need=["time"],
    urgency=1,
)
def memory_near_full(case: Case) -> Result | None:
    """GPU memory came close to its capacity.

    Memory that is reserved before work begins, as TensorFlow and vLLM do, is not reported. This is
    a problem if the job then failed and its output shows no exception.

    Use a smaller batch with gradient accumulation, mixed precision or gradient checkpointing.
    """
    share, failure = case.limits.memory_full_pct / 100, case.summary.failure
    if failure and failure.kind == "gpu_out_of_memory":
        return None

    def is_full(mib: float | None, gpu: Profile) -> bool:
        return (mib or 0.0) >= share * (gpu.figures.memory_total_mib or math.inf)

    def died_full(gpu: Profile) -> bool:
        is_unexplained = case.failed_on([gpu]) and not (failure and failure.exception)
        return is_unexplained and is_full(gpu.figures.last_memory_mib, gpu)

    def has_other_reason(gpu: Profile) -> bool:
        """Say whether it was reserved up front, or is reported as a leak."""
        if gpu.memory is None or case.is_short:
            return not died_full(gpu) and (gpu.memory is None or gpu.memory.reserved)
        return gpu.memory.reserved or gpu.memory.growth is not None

    peaks = {
        gpu: peak
        for gpu in case.gpus
        if (peak := gpu.figures.memory_used_max_mib) and is_full(peak, gpu)
        if not has_other_reason(gpu)
    }
    if not peaks:
        return None
    fullest = max(peaks, key=lambda gpu: (died_full(gpu), peaks[gpu], gpu.figures.attempts))
    capacity, failed = fullest.figures.memory_total_mib or 0, died_full(fullest)
    worst, others = case.worst_of(peaks)
    return Result(
        peaks,
        f"{case.name(worst)} reached {words.size(peaks[fullest])} of {words.size(capacity)}"
        f"{', and the job then failed' if failed else ''}.{others}",
        ("If it ran out of GPU memory, " if failed else "Part may be a cache. Should it run out, ")
        + "use a smaller batch with gradient accumulation, mixed precision or gradient "
        "checkpointing.",
        problem=failed,
    )


def _monitored(case: Case) -> bool:
    """Require pymon's own recording, because other tools' logs have no events."""
    return case.summary.job is not None


def _shows_a_fault(case: Case) -> bool:
    """Accept a log that shows a fault, such as a power brake. Otherwise it cannot rule one out."""
    return bool(_faults(case) or _slowed_by(case, BRAKE, case.limits.throttled_pct))


@check(
    "hardware_error",
    "{detail}",
    needs=[any_of(_monitored, _shows_a_fault)],
    may_need=["cpus", "ram", "time"],
    urgency=2,
)
def hardware_error(case: Case) -> Result | None:
    """The driver reported an Xid, uncorrected memory errors, a power brake or a lost GPU.

    One GPU that stops answering while the others go on counts too. A log has no driver events, so
    this check runs on a log only if it shows a lost GPU or a power brake.

    Tell the admins, and distrust later results, unless the advice says that the Xid is of a milder
    class.
    """
    events, braked = _faults(case), _slowed_by(case, BRAKE, case.limits.throttled_pct)
    if not events and not braked:
        return None
    gpus = [gpu for gpu in case.gpus if any(_is_on(event, gpu) for event in events)]
    gpus += [gpu for gpu in braked if gpu not in gpus]
    seen = [_describe(case, event) for event in events]
    if braked:
        seen.append(f"a hardware slowdown for {_how_much(next(iter(braked.values())))}")
    xids = {event.code if event.kind == "xid" else None for event in events}
    lost = any(event.kind == "gpu_lost" for event in events)
    caused_by_program = not braked and xids <= _PROGRAM_XIDS
    title = "A GPU was lost" if lost else "The driver reported a GPU fault"
    if caused_by_program:
        title = "The driver reported an error that points to the program"
        advice = (
            "Such an Xid usually follows the program's own bad index or memory access, or its "
            "being killed. Try compute-sanitizer. If it happens on just this GPU, tell the admins."
        )
    elif not xids <= _PROGRAM_XIDS | _RESTART_XIDS:
        advice = f"Distrust results from after it. {_tell_admins(case, gpus)}"
    elif braked:
        advice = f"The node's power supply may be at fault. {_tell_admins(case, gpus)}"
    else:
        advice = (
            "Such an Xid stops the process that it hits, and the GPU needs no reset. Run the "
            "program again from its last checkpoint. If it recurs, tell the admins."
        )
    return Result(
        gpus,
        f"{case.name(gpus) if gpus else 'a GPU'} had {words.listing([*dict.fromkeys(seen)], 3)}.",
        advice,
        lost_s=known_sum(slowdown.lost_s for slowdown in braked.values()),
        problem=not caused_by_program or case.failed_on(gpus or case.gpus),
        spans=[event.span for event in events if event.span],
        detail=title,
    )


def is_at_fault(case: Case) -> bool:
    """Say whether the driver reported a fault that is not the program's own."""
    return any(e.kind != "xid" or e.code not in _PROGRAM_XIDS for e in _faults(case))


@check(
    "out_of_ram",
    "The job ran out of host RAM",
    needs=[any_of(_monitored, lambda case: case.summary.output_was_read)],
    ends_the_job=True,
    may_need=["cpus", "ram", "time"],
    asks_for="more",
    resize_rank=3,
    urgency=2,
    quiet_if_not_run=True,
)
def out_of_ram(case: Case) -> Result | None:
    """The job ran out of host RAM, according to Slurm, its cgroup or a `MemoryError`.

    Request more RAM. Without the plugin, the finding also says how much of it pymon took.
    """
    job = case.summary.job
    kills = [event for event in case.summary.quality.events if event.kind == "oom_kill"]
    failure = case.summary.failure
    if failure and failure.kind != "host_out_of_memory":
        failure = None
    if not (kills or failure or (job and job.state == "OUT_OF_MEMORY")):
        return None
    limit = max((host.whole.ram_requested_mib or 0 for host in case.hosts.values()), default=0)
    cpus = min((host.whole.cpus_requested or 0 for host in case.hosts.values()), default=0)
    has_room = limit and limit < ((job and job.node_ram_mib) or math.inf)
    where = words.listing([event.node for event in kills if event.node], 3)
    evidence = f"the kernel killed a process{f' on {where}' if where else ''} for lack of host RAM"
    if failure and failure.exception and not kills:
        evidence = f"the program raised {failure.exception} for lack of host RAM"
    evidence += f": the job had {words.size(limit)} on a node." if limit else "."
    if own := max((host.monitor_ram_mib or 0 for host in case.hosts.values()), default=0):
        evidence += f" `pymon run` itself took {words.size(own)} of the job's RAM."
    if has_room or not limit:
        advice = "Request more; how much it needs is not known."
    else:
        advice = (
            "The node has no more. Use fewer data-loader workers, since each holds its own copy "
            "of the data set's index."
        )
    can_ask = has_room and case.in_slurm
    options = sbatch.ram_options(job, _MORE_RAM * limit, cpus) if job and can_ask else []
    spans = [event.span for event in kills if event.span]
    place = f"{failure.frame}." if failure and failure.frame else ""
    return Result(
        [], evidence, advice, problem=True, spans=spans, options=options, where_more=place
    )


def is_harmless(event: Event) -> bool:
    return event.kind == "xid" and event.code in _HARMLESS_XIDS


def _faults(case: Case) -> list[Event]:
    events = case.summary.quality.events
    return [
        event
        for event in events
        if (event.kind in _FAULT_EVENTS and not is_harmless(event)) or silences.blames_gpu(event)
    ]


def _slowed_by(case: Case, cause: str, least_pct: float) -> dict[Profile, Slowdown]:
    """Find the GPUs that this cause slowed for at least `least_pct` of their busy time."""
    return {
        gpu: slowdown
        for gpu in case.used
        if (slowdown := gpu.slowdowns.get(cause)) and slowdown.share >= least_pct / 100
    }


def _how_much(slowdown: Slowdown) -> str:
    text = f"{words.percent(100 * slowdown.share)} of the busy time"
    if (slowed := slowdown.clock_mhz) and (free := slowdown.free_mhz):
        text += f", with the clock at {slowed:.0f} MHz, down from {free:.0f}"
    return text


def _tell_admins(case: Case, gpus: list[Profile]) -> str:
    uuids = [gpu.figures.uuid for gpu in gpus if gpu.figures.uuid]
    text = "Give the admins this finding" + (f" and {words.listing(uuids, 2)}" if uuids else "")
    nodes = list(dict.fromkeys(gpu.figures.node for gpu in gpus if gpu.figures.node))
    if case.in_slurm and 0 < len(nodes) <= 3:
        text += f". Meanwhile, submit with --exclude={','.join(nodes)}"
    return f"{text}."


def _is_on(event: Event, profile: Profile) -> bool:
    gpu = profile.figures
    same = event.gpu_uuid == gpu.uuid if event.gpu_uuid else event.gpu_index == gpu.index
    return same and event.node == gpu.node


def _describe(case: Case, event: Event) -> str:
    what = {
        "xid": f"Xid {event.code}",
        "ecc_uncorrected": words.count(event.code or 1, "uncorrected memory error"),
        "gpu_lost": "a lost connection to the driver",
        "gpu_skipped": "a driver call that hung or crashed",
    }[event.kind]
    return f"{what} ({case.moment(event.span.start)})" if event.span else what
