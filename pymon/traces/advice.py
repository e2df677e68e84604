"""Says in words what a trace shows, and the one thing to change."""

from typing import NamedTuple

from pymon.text import words
from pymon.traces.model import Split, Trace
from pymon.traces.ranks import Ranks, communication_s

PART_NAMES = {
    "compute": "compute kernels",
    "communication": "communication not hidden by compute",
    "copies": "copies",
    "loader": "loader wait",
    "startup": "before the first kernel",
    "launch_gaps": "launch gaps",
    "pauses": "longer pauses",
}
_WORTH_FIXING = 0.1  # Of the trace's time
_LONGEST_NAME = 60
_EXCHANGE_LESS = "do more work between exchanges: a larger batch, or gradient accumulation."


class TraceAdvice(NamedTuple):
    code: str  # The part of the time that it is about, or "no_gpu"
    verdict: str
    change: str


def advise(trace: Trace, part: str | None = None) -> TraceAdvice:
    """Advise on a part of the time: by default the largest beside compute, if it is large."""
    if trace.split is None:
        return _without_gpu(trace)
    losses = {part: seconds for part, seconds in trace.split._asdict().items() if part != "compute"}
    if part is None:
        part = max(losses, key=losses.__getitem__)
        if trace.share(losses[part]) < _WORTH_FIXING:
            return _computing(trace, trace.split)
    gpu = "The GPUs" if len(trace.gpu_busy_s) > 1 else "The GPU"
    share = f"{percent_in(trace, trace.split, part)} of the time"
    match part:
        case "loader":
            return TraceAdvice(
                part, f"{gpu} waited for the data loader {share}.", _loader_fix(trace)
            )
        case "communication":
            return TraceAdvice(
                part,
                f"Communication that no compute hid took {share}.",
                "That includes waiting for other ranks, so first give pymon trace the directory "
                f"with every rank's trace. If none is slow, {_EXCHANGE_LESS}",
            )
        case "copies":
            verdict = f"{gpu} only copied or cleared memory {share}."
            return TraceAdvice(part, verdict, _copies_fix(trace, trace.split))
        case "startup":
            return TraceAdvice(
                part,
                f"{share} passed before the first kernel.",
                "Profile after a few warm-up steps, to see the steady state"
                + (": schedule(wait=1, warmup=2, active=5)." if _is_pytorch(trace) else "."),
            )
        case "launch_gaps":
            verdict = f"{gpu} sat in short gaps between kernels {share}."
            return TraceAdvice(part, verdict, _launch_fix(trace))
    return TraceAdvice(part, f"{gpu} sat in pauses of 1ms or more {share}.", _pause_fix(trace))


def about_ranks(ranks: Ranks) -> str:
    """Name the slow ranks, or say why none is named."""
    if ranks.doubt:
        return f"These traces are not compared: {ranks.doubt}."
    if not ranks.slow:
        return f"No rank stands out as slow.{_blind_spot(ranks)}"
    is_one = len(ranks.slow) == 1
    if numbers := [trace.rank for trace in ranks.slow if trace.rank is not None]:
        who = f"{'Rank' if is_one else 'Ranks'} {words.ranges(numbers)}"
    else:
        who = words.listing([trace.path.name for trace in ranks.slow])
    each = " a step" if ranks.slow[0].steps else ""
    text = f"{who} {'is' if is_one else 'are'} slow: {words.step_time(ranks.excess_s)} more{each} "
    text += "than the others outside communication"
    text += f", mostly {PART_NAMES[ranks.part]}." if ranks.part else "."
    return f"{text} The others wait in communication." if ranks.others_wait else text


def advise_ranks(ranks: Ranks) -> TraceAdvice:
    """Advise on the slowest rank, about what sets it apart from the others."""
    advice = advise(ranks.traces[0], None if ranks.part == "compute" else ranks.part)
    if ranks.part == "compute":
        return advice._replace(
            change="Give each rank the same amount of work. If they have it, "
            "see whether that GPU is throttled or shared: pymon summary JOB."
        )
    if advice.code == "communication" and not ranks.slow and not _blind_spot(ranks):
        return advice._replace(change=f"No rank holds the others back, so {_EXCHANGE_LESS}")
    return advice


def _blind_spot(ranks: Ranks) -> str:
    here, world_size = len(ranks.traces), ranks.traces[0].world_size
    if not any(map(communication_s, ranks.traces)):
        return " But the traces show no communication, where waiting for one would appear."
    if world_size and here < world_size:
        return f" But only {here:,} of {world_size:,} ranks' traces are here."
    return ""


def percent(share: float) -> str:
    return words.percent(100 * share)


def percent_in(trace: Trace, split: Split, *parts: str) -> str:
    """Give the share of some parts of the time, rounded so that all the parts add up to 100."""
    exact = {part: 100 * trace.share(time_s) for part, time_s in split._asdict().items()}
    whole = words.whole_shares(exact)
    pct = sum(whole[part] for part in parts)
    return "<1%" if not pct and any(exact[part] for part in parts) else f"{pct}%"


def _without_gpu(trace: Trace) -> TraceAdvice:
    verdict = "This trace has no GPU work."
    if trace.loader_wait_s and (share := trace.share(trace.loader_wait_s)) >= _WORTH_FIXING:
        verdict += f" The data loader took {percent(share)} of the time."
        return TraceAdvice("loader", verdict, _loader_fix(trace))
    check = "check that the framework sees it"
    if _is_pytorch(trace):
        check = "add ProfilerActivity.CUDA to the profiler's activities"
    return TraceAdvice("no_gpu", verdict, f"If the program uses a GPU, {check}, and profile again.")


def _computing(trace: Trace, split: Split) -> TraceAdvice:
    verdict = f"Compute kernels ran {percent_in(trace, split, 'compute')} of the time"
    change = "Only faster kernels would gain much."
    if trace.kernels:
        is_known = trace.operators and trace.operators[0].gpu_s >= trace.kernels[0].total_s
        top = trace.operators[0] if is_known else trace.kernels[0]
        share = top.total_s / (sum(kernel.total_s for kernel in trace.kernels) or 1.0)
        name = words.cut(top.name, _LONGEST_NAME)
        change += f" Start with {name}: {percent(share)} of the kernels' time."
    return TraceAdvice("compute", f"{verdict}, and no other part reaches 10%.", change)


def _loader_fix(trace: Trace) -> str:
    if not _is_pytorch(trace):
        return "Give the dataset's map() num_parallel_calls, and end it with prefetch()."
    if trace.loader_has_workers is False:
        return (
            "The DataLoader has no workers, so it loads between steps. "
            "Set num_workers, and ask Slurm for a CPU for each (--cpus-per-task)."
        )
    return (
        "Raise the DataLoader's num_workers, with a CPU for each (--cpus-per-task), "
        "or make each sample cheaper to read."
    )


def _copies_fix(trace: Trace, split: Split) -> str:
    if trace.pageable_copies_s >= split.copies / 2:
        return (
            "Most copies use pageable memory. Pin it (pin_memory=True), "
            "and copy with non_blocking=True."
        )
    return "Keep data on the GPU, or copy it on another stream while kernels run."


def _launch_fix(trace: Trace) -> str:
    how = "torch.compile or CUDA graphs" if _is_pytorch(trace) else "more of the step under one jit"
    text = f"Launch fewer, larger kernels: a larger batch, {how}."
    if trace.has_python_calls:
        text += " Recording Python calls widens these gaps, so check without that first."
    return text


def _pause_fix(trace: Trace) -> str:
    paused_s = trace.split.pauses / len(trace.gpu_busy_s) if trace.split else 0.0
    if trace.paused_in and (share := trace.paused_in[0].total_s / paused_s) >= 1 / 3:
        name = words.cut(trace.paused_in[0].name, _LONGEST_NAME)
        return f"Look at {name}: the CPU was in it for {percent(share)} of those pauses."
    label = "record_function" if _is_pytorch(trace) else "trace annotations"
    return (
        "No one call in the trace fills those pauses. "
        f"Label the parts of a step with {label}, and profile again."
    )


def _is_pytorch(trace: Trace) -> bool:
    return trace.profiler == "pytorch"
