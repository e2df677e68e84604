"""Puts a summary into words. The terminal, the HTML report and the images format the results."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from pymon.analysis import silences
from pymon.analysis.ending import by_cause
from pymon.analysis.findings import CHECKS
from pymon.analysis.findings.case import typical_pct
from pymon.analysis.findings.hardware import is_harmless
from pymon.analysis.findings.where import few
from pymon.analysis.gpu_names import gpu_label
from pymon.analysis.model import (
    LAST_S,
    Attempt,
    Event,
    Finding,
    GpuSummary,
    HostUsage,
    Summary,
    Training,
)
from pymon.analysis.spans import merged
from pymon.analysis.training import losses_first
from pymon.arrays import known_max, known_mean
from pymon.classifiers.frames import ACTIVITIES
from pymon.job import Job
from pymon.text import words
from pymon.views import ending
from pymon.views.page import LabelledText

PART_NAMES = {
    "working": "working",
    "startup": "start-up",
    "stalled": "stalled",
    "idle_tail": "idle tail",
    "unused": "unused",
    "unobserved": "unobserved",
}
_OBSERVED_PARTS = [part for part in PART_NAMES if part != "unobserved"]
# Unobserved time is mentioned from this share of the whole, and this many GPU-seconds.
_LEAST_UNOBSERVED, _LEAST_UNOBSERVED_S = 0.01, 6.0

_LONGEST_NAME, _LONGEST_MESSAGE = 120, 260
_MOST_ATTEMPTS, _MOST_METRICS, _MOST_REMARKS, _MOST_CHECKS = 4, 4, 6, 6
_MOST_PLACES, _MOST_PLACES_IN_FULL = 2, 10
_NOTABLE_IDLE_SHARE = 0.1  # Of all GPU-hours
_ENDINGS = {"PREEMPTED": "preempted", "NODE_FAIL": "a node failed"}


class Header(NamedTuple):
    title: str
    details: list[str]
    attempts: Sequence[tuple[str, str]] = ()  # A number, and a description


class Hours(NamedTuple):
    total: str
    parts: dict[str, str]  # Such as {"idle_tail": "4% idle tail"}

    def __str__(self) -> str:
        return f"{self.total}: {', '.join(self.parts.values())}"


def header(summary: Summary, every_attempt: bool = False) -> Header:
    """Say which job this is, where it ran and how it ended."""
    job = summary.job
    if job is None and summary.has_only_output and summary.path:
        return Header(f"Output {summary.path.name}", [])
    if job is None:
        length = words.duration(summary.span.seconds) if summary.span else "Unknown duration"
        title = f"Log {summary.path.name}" if summary.path else "Log"
        return Header(title, [_join(length, _start(summary), _hardware(summary))])
    has_parts = summary.tasks and not summary.is_commands
    kind = "Array" if summary.is_array else "Heterogeneous job" if has_parts else "Job"
    name = words.cut(job.name or "", _LONGEST_NAME)
    title = f"{kind} {job.id}  {name}".rstrip()
    state = (
        _task_states(summary) if summary.is_array or summary.is_commands else _state(summary, job)
    )
    details = [_join(state, _start(summary))]
    owner = job.user and f"user {job.user}", job.partition and f"partition {job.partition}"
    if place := _join(_hardware(summary), *owner):
        details.append(place)
    if summary.is_commands:
        return Header(title, details, [*_commands(summary.tasks, every_attempt)])
    if summary.is_array:
        if requeued := sum(task.job.was_requeued for task in summary.tasks if task.job):
            details.append(f"Requeued: {words.count(requeued, 'task')}")
    elif job.was_requeued:
        first = summary.tasks[0] if summary.tasks else summary
        shown = first.attempts if every_attempt else first.attempts[-_MOST_ATTEMPTS:]
        hint = ". --all lists each." if len(shown) < len(first.attempts) else ""
        attempts = [(f"#{each.attempt + 1}", _attempt(first, job, each)) for each in shown]
        return Header(title, [*details, _requeues(first, job) + hint], attempts)
    return Header(title, details)


def _commands(tasks: Sequence[Summary], every_one: bool) -> Iterator[tuple[str, str]]:
    """Number a job's commands, as the table of GPUs does, and give each one's own id."""
    shown = tasks if every_one else tasks[:_MOST_ATTEMPTS]
    for number, task in enumerate(shown, 1):
        if job := task.job:
            yield f"#{number}", f"{job.id}  {_join(job.name, _state(task, job))}"
    if rest := len(tasks) - len(shown):
        yield "", f"and {rest:,} more: see --all."


def _join(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _so_far(summary: Summary) -> str:
    return "" if summary.ended else " so far"


def _state(summary: Summary, job: Job) -> str:
    state = job.state or ("Ended (state unknown)" if summary.ended else "Not known to have ended")
    if summary.ended and job.exit_signal:
        state += f" (signal {job.exit_signal})"
    elif summary.ended and job.exit_code:
        state += f" (exit code {job.exit_code})"
    if job.was_requeued and (run_time_s := summary.run_time_s):
        # The time limit applies to each attempt, so it is shown beside the last one.
        return f"{state}, {words.duration(run_time_s)} of run time{_so_far(summary)}"
    elapsed = job.elapsed_s
    if elapsed is None and summary.attempts:
        elapsed = summary.attempts[-1].span.seconds
    if elapsed is None:
        return state
    word = "after" if summary.ended or not job.state else "for"
    return f"{state} {word} {words.duration(elapsed)}{_time_limit(job)}"


def _time_limit(job: Job) -> str:
    return f" of {words.duration(job.time_limit_s)}" if job.time_limit_s else ""


def _task_states(summary: Summary) -> str:
    states = Counter(task.job.state or "unknown" for task in summary.tasks if task.job)
    counts = ", ".join(f"{number} {state}" for state, number in states.most_common())
    noun = "task" if summary.is_array else "command"
    return f"{words.count(len(summary.tasks), noun)} recorded: {counts}"


def _start(summary: Summary) -> str:
    if summary.span is None or not summary.has_dates:
        return ""
    start = datetime.fromtimestamp(summary.span.start, UTC)
    if summary.job is None:  # Logs rarely name their time zone, so the time is shown as written.
        return f"from {start:%Y-%m-%d %H:%M}"
    return f"started {start.astimezone():%Y-%m-%d %H:%M %Z}"


def _hardware(summary: Summary) -> str:
    models = Counter(map(_model, summary.gpus if summary.is_array else summary.gpus_at_once))
    if summary.is_array:
        names = [name for name in models if name]
    else:
        names = [f"{n} x {name}" if name else words.count(n, "GPU") for name, n in models.items()]
    nodes = list(summary.job.nodes) if summary.job else []
    nodes = nodes or list(dict.fromkeys(gpu.node for gpu in summary.gpus if gpu.node))
    moved = len({frozenset(attempt.nodes) for attempt in summary.attempts}) > 1
    return f"{words.listing(names, 3)} {'' if moved else _on_nodes(nodes)}".strip()


def _model(gpu: GpuSummary) -> str:
    return (gpu.name or "").removeprefix("NVIDIA ")


def _on_nodes(nodes: Sequence[str]) -> str:
    where = words.listing(nodes) if len(nodes) <= 2 else words.count(len(nodes), "node")
    return f"on {where}" if where else ""


def _requeues(summary: Summary, job: Job) -> str:
    attempts = summary.attempts
    count = max([job.attempts, *(attempt.attempt + 1 for attempt in attempts)])
    text = f"Requeued: {words.count(count, 'attempt')}{_so_far(summary)}"
    if preempted := sum(attempt.state == "PREEMPTED" for attempt in attempts):
        text += f", {preempted} preempted"
    if count > len(attempts):
        text += f", {count - len(attempts)} not recorded"
    elif waited_s := sum(max(b.span.start - a.span.end, 0.0) for a, b in pairwise(attempts)):
        text += f", with {words.duration(waited_s)} in the queue between them"
    return text


def _attempt(summary: Summary, job: Job, attempt: Attempt) -> str:
    length = words.duration(attempt.elapsed_s) + ("" if attempt.requeued else _time_limit(job))
    parts = [f"{length} {_on_nodes(attempt.nodes)}".rstrip()]
    models = list(dict.fromkeys(map(_model, summary.gpus_in(attempt.attempt))))
    if set(models) != set(map(_model, summary.gpus)):
        parts.append(words.listing(models, 2))
    if not attempt.observed_s:
        parts.append("no samples")
    if attempt.requeued:
        end = datetime.fromtimestamp(attempt.span.start + attempt.elapsed_s, UTC).astimezone()
        parts.append(f"{_ENDINGS.get(attempt.state or '', 'requeued')} at {end:%Y-%m-%d %H:%M}")
    return _join(*parts)


def verdict(summary: Summary) -> str:
    """Say the worst problem in words, and name any others."""
    if summary.verdict == "unknown":
        return f"Cannot tell: {summary.doubt}. {summary.first_look or ''}".rstrip()
    if summary.verdict == "ok":
        notes = ", but see the notes" if summary.findings else ""
        priced = any(finding.lost_gpu_hours for finding in summary.findings)
        found = "no loss is large" if priced else "there is nothing to fix"
        return f"Fine{_so_far(summary)}: {found}{notes}."
    worst, *others = (finding for finding in summary.findings if finding.severity == "problem")
    text = f"{'' if summary.ended else 'So far: '}{titled(worst)}."
    return f"{text} {words.count(len(others), 'more problem')}." if others else text


def failed_tasks(summary: Summary) -> Iterator[LabelledText]:
    tasks = summary.tasks if summary.is_array else ()
    if causes := by_cause((task.failure, task.job.state) for task in tasks if task.job):
        yield LabelledText("Failed", f"{ending.failed(causes, len(tasks), 'task')}.")


def titled(finding: Finding) -> str:
    return f"{finding.title} ({finding.code})"


def hours(summary: Summary) -> Hours | None:
    """Say where the observed time went, in whole percentages that add up to 100."""
    spent = summary.gpu_hours
    if spent is None or not spent.total or summary.has_only_output:
        return None
    parts = {}
    if spent.observed:
        shares = {part: 100 * getattr(spent, part) / spent.observed for part in _OBSERVED_PARTS}
        # `working` is rounded as the table of GPUs rounds, and the others make up the rest.
        whole = {"working": round(shares.pop("working"))}
        whole |= words.whole_shares(shares, 100 - whole["working"])
        shown = {part: pct for part, pct in whole.items() if pct or part == "working"}
        names = PART_NAMES
        has_stalls = any(finding.recovers == "stalled" for finding in summary.findings)
        if not has_stalls and "recurring_stalls" not in summary.quality.checks_not_run:
            names = names | {"stalled": "between kernels"}
        parts = {part: f"{pct}% {names[part]}" for part, pct in shown.items()}
    if not _much_unobserved(summary):
        return Hours(words.gpu_time(spent.total), parts)
    parts["unobserved"] = f"and {words.gpu_time(spent.unobserved)} more unobserved"
    return Hours(f"{words.gpu_time(spent.observed)} observed", parts)


def _much_unobserved(summary: Summary) -> bool:
    if (spent := summary.gpu_hours) is None:
        return False
    least = max(_LEAST_UNOBSERVED * spent.total, _LEAST_UNOBSERVED_S / 3600)
    return spent.unobserved >= least or (spent.unobserved > 0 and not spent.observed)


def _chip(summary: Summary) -> Iterator[LabelledText]:
    """Give the counters of what went on inside the GPUs, and explain SMs this once."""
    gpus = summary.gpus
    counters = {
        "SMs (the GPU's processors)": typical_pct(gpu.sm_active_mean_pct for gpu in gpus),
        "tensor cores": typical_pct(gpu.tensor_active_mean_pct for gpu in gpus),
        "DRAM": typical_pct(gpu.extra.get("dram_active_mean_pct") for gpu in gpus),
    }
    if parts := [f"{name} {pct}" for name, pct in counters.items() if pct]:
        yield LabelledText("Active", ", ".join(parts))


def idle_places(summary: Summary, everything: bool = False) -> Iterator[LabelledText]:
    """List the lines where most idle time went, unless a finding names one or little was idle."""
    spent = summary.gpu_hours
    least_hours = 0.0 if everything or not spent else _NOTABLE_IDLE_SHARE * spent.total
    if not everything and any(finding.where for finding in summary.findings):
        return
    shown = [place for place in summary.idle_in if place.gpu_hours >= least_hours]
    for number, place in enumerate(shown[: _MOST_PLACES_IN_FULL if everything else _MOST_PLACES]):
        text = f"{place} ({ACTIVITIES[place.activity]})"
        share = f"{words.percent(place.share_pct)} of the idle time{few(place)}"
        yield LabelledText("" if number else "Idle in", f"{text}: {share}")
    if everything and (rest := len(shown) - _MOST_PLACES_IN_FULL) > 0:
        yield LabelledText("", f"and {rest:,} more: see --json.")


def resources(summary: Summary) -> Iterator[LabelledText]:
    """Give the GPUs' counters, CPU, RAM, energy, training, and a failed job's last readings."""
    if others := summary.other_gpus:
        means = [(gpu_label(gpu), gpu.util_mean_pct) for gpu in others]
        loads = [name if pct is None else f"{name} at {words.percent(pct)}" for name, pct in means]
        yield LabelledText(
            "Others", f"Not used by the command, and not judged: {words.listing(loads, 8)}"
        )
    yield from _chip(summary)
    if summary.host is not None and not summary.has_only_output:
        yield LabelledText("CPU", _cpu(summary.host, summary))
        yield LabelledText("RAM", _ram(summary.host, summary))
    if summary.energy_wh is not None:
        partial = summary.quality.unobserved_gpus or any(g.energy_wh is None for g in summary.gpus)
        which = "the GPUs that reported it" if partial else "the GPUs"
        yield LabelledText("Energy", f"{words.energy(summary.energy_wh)} drawn by {which}")
    if training := "; ".join(_training(summary)):
        yield LabelledText("Training", training + ending.forecast(summary))
    job = summary.job
    failed = job and summary.ended and not summary.tasks and job.state not in ("COMPLETED", None)
    if failed and (readings := list(_last_readings(summary))):
        last = words.duration(min(LAST_S, known_max(g.observed_s for g in summary.gpus) or LAST_S))
        yield LabelledText("The end", f"In the last {last} recorded, {words.listing(readings)}")


def _cpu(host: HostUsage, summary: Summary) -> str:
    requested = host.cpus_requested
    if host.cpu_cores_mean is None:
        return "unknown" + (f" of {requested} requested" if requested else "")
    text = f"{host.cpu_cores_mean:.1f}"
    text += f" of {words.count(requested, 'CPU')}" if requested else " CPUs"
    text += " busy on average per task" if summary.is_array else " busy on average"
    text += _share(host.cpu_cores_mean, requested, summary)
    if host.cpu_time_s is not None:
        text += f", {words.duration(host.cpu_time_s)} of CPU time"
    return text


def _ram(host: HostUsage, summary: Summary) -> str:
    requested = f" of {words.size(host.ram_requested_mib)}" if host.ram_requested_mib else ""
    if host.ram_peak_mib is None:
        return "unknown" + (requested and f"{requested} requested")
    text = f"{words.size(host.ram_peak_mib)}{requested} at the peak"
    text += _share(host.ram_peak_mib, host.ram_requested_mib, summary)
    if summary.is_array:
        return f"{text}, in the largest task"
    if len(host.nodes) > 1 and not (summary.job and len(summary.job.nodes) == 1):
        fullest = max(host.nodes, key=lambda node: node.ram_peak_mib or 0)
        text += f"; most on {fullest.node}: {words.size(fullest.ram_peak_mib or 0)}"
    return text


def _share(used: float, requested: int | None, summary: Summary) -> str:
    if summary.quality.unobserved_nodes:
        return " (observed nodes only)"
    return f" ({words.percent(100 * used / requested)})" if requested else ""


def _training(summary: Summary) -> Iterator[str]:
    training, progress = summary.training or Training(), summary.progress
    if progress and (progress.total_steps or not training.steps):
        yield ending.position(progress)
    elif training.steps and training.time_per_step_s:
        per_step = words.step_time(training.time_per_step_s)
        if training.energy_per_step_j is not None:
            per_step += f" and {words.joules(training.energy_per_step_j)}"
        yield f"{words.count(training.steps, 'step')} at {per_step} each"
    elif training.steps:
        yield words.count(training.steps, "step")
    if training.steps_redone:
        yield f"{training.steps_redone:,} redone"
    if training.metrics:
        last = {metric.name: metric.last for metric in training.metrics}
        yield "last " + logged_values(last, _MOST_METRICS)


def logged_values(values: Mapping[str, float | None], most: int) -> str:
    """List that many metrics, and count the rest."""
    shown = [_logged_value(name, values[name]) for name in losses_first(values, most)]
    rest = len(values) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def _logged_value(name: str, value: float | None) -> str:
    return f"{name} nan" if value is None else f"{name} {value:.4g}"


def _last_readings(summary: Summary) -> Iterator[str]:
    last = max((attempt for gpu in summary.gpus for attempt in gpu.attempts), default=0)
    gpus = summary.gpus_in(last)
    if (util := known_mean((gpu.last_util_pct, None) for gpu in gpus)) is not None:
        yield f"utilisation was {words.percent(util)}"
    if (memory := known_max(gpu.last_memory_mib for gpu in gpus)) is not None:
        yield f"GPU memory reached {words.size(memory)}"


def data_quality(summary: Summary, everything: bool) -> list[LabelledText]:
    """Say what the data covers, what is missing from it, and which checks could not run."""
    quality = summary.quality
    # The finding of a job that the guard ended quotes its warning.
    was_ended = any(finding.code == "ended_by_guard" for finding in summary.findings)
    told = ("idle_cancel", "idle_warning") if was_ended else ("idle_cancel",)
    events = [event for event in quality.events if event.kind not in told]
    events = [event for event in events if not silences.is_in_notes(event)]
    remarks = [*_missing(summary), *quality.notes, *_events(events)]
    if len(remarks) > _MOST_REMARKS and not everything:
        rest = len(remarks) - _MOST_REMARKS + 1
        remarks[_MOST_REMARKS - 1 :] = [f"{rest} more remarks: see --all."]
    skipped = [c for c in quality.checks_not_run if everything or not CHECKS[c].quiet_if_not_run]
    if skipped and summary.gpus and (everything or len(skipped) <= _MOST_CHECKS):
        remarks.append(f"Not checked, for lack of data: {', '.join(skipped)}.")
    elif skipped and summary.gpus:
        remarks.append(f"{len(skipped)} checks need a longer run or more data: see --all.")
    return [
        LabelledText("Data", _coverage(summary)),
        *(LabelledText("", remark) for remark in remarks),
    ]


def _coverage(summary: Summary) -> str:
    quality = summary.quality
    host_samples = sum(node.samples for node in summary.host.nodes) if summary.host else 0
    if not (samples := quality.samples or host_samples):
        if summary.has_only_output and summary.ended:
            return "Only the job's output was read."
        return "No samples were recorded." if summary.ended else "No samples yet."
    text = words.count(samples, "GPU sample" if quality.samples else "host sample")
    if quality.interval_s is None:
        return f"{text}."
    text += f", every {words.duration(quality.interval_s)}"
    gaps = merged(gap.span for gap in quality.gaps)
    if not gaps and _much_unobserved(summary):
        return f"{text}. The unobserved time had no sample, or one without utilisation."
    if not gaps:
        return f"{text}, no gaps."
    text += f". {words.count(len(gaps), 'gap')}, {words.duration(sum(g.seconds for g in gaps))}"
    nodes = list(dict.fromkeys(gap.node for gap in quality.gaps if gap.node))
    where = f" on {words.listing(nodes, 3)}" if nodes else ""
    return f"{text}{' in all' if len(gaps) > 1 else ''}{where}: unobserved, not idle."


def _missing(summary: Summary) -> Iterator[str]:
    quality = summary.quality
    if summary.has_only_output:
        return
    if quality.unobserved_nodes:
        yield f"Unobserved: nothing was recorded on {words.listing(quality.unobserved_nodes)}."
    if quality.unobserved_gpus:
        when = ", in at least one attempt" if len(summary.attempts) > 1 else ""
        yield f"Unobserved: {quality.unobserved_gpus} of the job's GPUs{when}."
    if files := quality.damaged_files:
        names = words.listing([file.rpartition("/")[2] for file in files], 2)
        yield f"{words.count(len(files), 'damaged file')} could not be read: {names}."
    if quality.skipped_lines:
        yield f"Skipped {words.count(quality.skipped_lines, 'unreadable line')}."


def _events(events: Sequence[Event]) -> Iterator[str]:
    """Give one remark for each kind of event, and for each Xid number."""
    groups: dict[tuple[str, int | None], list[Event]] = defaultdict(list)
    for event in events:
        groups[event.kind, event.code if event.kind == "xid" else None].append(event)
    for (kind, xid), group in groups.items():
        places = dict.fromkeys(
            f"{event.node}:{event.gpu_index}" if event.gpu_index is not None else event.node
            for event in group
            if event.node
        )
        text = kind if xid is None else f"Xid {xid}"
        if places:
            text += f" on {words.listing(list(places), 3)}"
        if (times := sum(event.count for event in group)) > max(len(places), 1):
            text += f", {times:,} times"
        if is_harmless(group[0]):
            text += ": NVIDIA's catalogue says that it needs no action"
        message = words.cut(group[0].message or "", _LONGEST_MESSAGE)
        yield f"{text}: {message}" if message and xid is None else f"{text}."
