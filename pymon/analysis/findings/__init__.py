"""Runs the checks and decides the verdict.

To add a finding, write a function with `@check(...)` in one of this package's modules. The list
of codes, their order, the checks not run and the manual's reference all follow from those
declarations.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from pymon.analysis.ending import cause_of
from pymon.analysis.findings import (
    failures,
    hardware,
    high_utilisation,
    idle,
    low_utilisation,
    progress,
    requests,
    sbatch,
    together,
    tuning,
)
from pymon.analysis.findings.case import FAILURES, Case, Check
from pymon.analysis.findings.first_look import first_look
from pymon.analysis.idle_time import merge_places
from pymon.analysis.model import Finding, Summary
from pymon.analysis.thresholds import Thresholds
from pymon.arrays import known_sum
from pymon.text import words

# In the order in which they run. `requests` is last: it depends on the other findings.
_MODULES = {
    "Idle GPUs": idle,
    "Several GPUs together": together,
    "Low utilisation": low_utilisation,
    "High utilisation that misleads": high_utilisation,
    "Hardware and memory": hardware,
    "Training progress": progress,
    "Tuning": tuning,
    "The request": requests,
}
TOPICS = {"Why the job ended": failures.CHECKS} | {
    topic: [each for each in vars(module).values() if isinstance(each, Check)]
    for topic, module in _MODULES.items()
}
CHECKS = {check.code: check for checks in TOPICS.values() for check in checks}
_MOST_IDLE_ENDS = 0.3  # A run that has more of its time in them is not called fine.
_NO_REASON = "and the GPUs' readings do not show why"


def diagnose(case: Case, site_advice: Mapping[str, Mapping[str, str]]) -> Summary:
    """Run each check that has the data it needs, and return the summary with its verdict."""
    found, not_run = [], []
    for code, check in CHECKS.items():
        if not all(need(case) for need in check.needs):
            not_run.append(code)
        elif finding := check.run(case):
            advice = site_advice.get(code, {})
            found.append(replace(finding, site_advice=advice.get("text"), link=advice.get("link")))
            case.may_need.update(check.may_need)
    quality = replace(case.summary.quality, checks_not_run=tuple(not_run))
    look = first_look(case) if case.is_short or not case.known_s else None
    summary = replace(case.summary, quality=quality, first_look=look)
    return _with_verdict(summary, found, _why_unknown(case, found))


def diagnose_tasks(whole: Summary, limits: Thresholds) -> Summary:
    """Judge an array or heterogeneous job by merging its tasks' findings, code by code."""
    by_code: dict[str, list[tuple[Summary, Finding]]] = defaultdict(list)
    offsets = accumulate((len(task.gpus) for task in whole.tasks), initial=0)
    for task, offset in zip(whole.tasks, offsets, strict=False):
        for finding in task.findings:
            renumbered = replace(finding, gpus=tuple(offset + place for place in finding.gpus))
            by_code[finding.code].append((task, renumbered))
    found = [
        _merge(whole, instances, limits)
        for code, instances in by_code.items()
        # An array's tasks share one request, so it can shrink only if every task allows that.
        if CHECKS[code].asks_for != "less"
        or not whole.is_array
        or len(instances) == len(whole.tasks)
    ]
    with_gpus = [task for task in whole.tasks if task.gpus]
    doubts = [task.doubt for task in with_gpus if task.doubt]
    most_judged = 2 * len(doubts) < len(with_gpus)
    doubt = None if most_judged else next(iter(doubts), whole.tasks[0].doubt)
    if failed := sum(task.job is not None and task.job.state in FAILURES for task in whole.tasks):
        doubt = f"{words.count(failed, 'task' if whole.is_array else 'part')} failed, {_NO_REASON}"
    return _with_verdict(whole, found, doubt)


def _merge(
    whole: Summary, instances: Sequence[tuple[Summary, Finding]], limits: Thresholds
) -> Finding:
    """Merge the tasks' findings of one code: the worst task's text, with the cost of them all."""
    findings = [finding for _, finding in instances]
    task, worst = max(instances, key=lambda pair: (pair[1].threatens, pair[1].lost_gpu_hours or 0))
    if CHECKS[worst.code].ends_the_job:  # The commonest cause stands for them all.
        causes = Counter(cause_of(task.failure) for task, _ in instances)
        task, worst = max(instances, key=lambda pair: causes[cause_of(pair[0].failure)])
    lost = known_sum(finding.lost_gpu_hours for finding in findings)
    # A problem without a price is weighed by the time of the tasks that have it.
    weights = [
        _observed_hours(task) if finding.lost_gpu_hours is None else finding.lost_gpu_hours
        for task, finding in instances
        if finding.severity == "problem" or finding.lost_gpu_hours is not None
    ]
    any_problem = any(finding.severity == "problem" for finding in findings)
    costly = any_problem and sum(weights) >= _observed_hours(whole) * limits.problem_pct / 100
    total = len(whole.tasks)
    in_all = len(findings) == total
    where = f"all {total}" if in_all else f"{len(findings)} of {total}"
    where += " tasks" if whole.is_array else " parts"
    ids = [task.job.id for task, _ in instances if task.job]
    which = f" ({words.listing(ids, 3)})" if 1 < len(findings) < total else ""
    suits_all = whole.is_array and (in_all or CHECKS[worst.code].asks_for == "more")
    return replace(
        worst,
        title=f"{worst.title} in {where}",
        severity="problem" if costly or worst.threatens else "note",
        gpus=tuple(place for finding in findings for place in finding.gpus),
        lost_gpu_hours=lost,
        lost_text=None,
        where=merge_places((place for f in findings for place in f.where), lost or 0.0),
        evidence=f"In {where}{which}. {task.job.id if task.job else 'Worst'}: {worst.evidence}",
        options=sbatch.largest([finding.options for finding in findings]) if suits_all else (),
        spans=(),
    )


def _observed_hours(summary: Summary) -> float:
    return summary.gpu_hours.observed if summary.gpu_hours else 0.0


def _with_verdict(summary: Summary, found: Sequence[Finding], doubt: str | None) -> Summary:
    findings = tuple(sorted(_without_conflicts(found), key=_rank))
    if any(finding.severity == "problem" for finding in findings):
        return replace(summary, findings=findings, verdict="problems")
    return replace(summary, findings=findings, verdict="unknown" if doubt else "ok", doubt=doubt)


def _rank(finding: Finding) -> tuple[bool, bool, float, int]:
    """Sort problems first, then by cost. A problem with no price threatens the run, so it leads."""
    is_note, cost = finding.severity == "note", finding.lost_gpu_hours
    if cost is None:
        cost = 0.0 if is_note else float("inf")
    check = CHECKS[finding.code]
    return is_note, not check.ends_the_job, -cost, -check.urgency


def _without_conflicts(findings: Sequence[Finding]) -> list[Finding]:
    """Keep the sbatch options of only one of the findings that resize the job.

    Each derived its options from the original request, so they may not be valid together. One
    that threatens the run wins even if it has no options.
    """
    top = max((CHECKS[f.code].resize_rank for f in findings if f.options or f.threatens), default=0)
    return [replace(f, options=()) if 0 < CHECKS[f.code].resize_rank < top else f for f in findings]


def _went_blind(case: Case) -> bool:
    """Say whether the driver fell silent for good, well before the end. A hang would go unseen."""
    began = max((attempt.span.start for attempt in case.summary.attempts), default=0.0)
    return any(
        event.span and event.span.end >= began and not case.is_final(event.span)
        for event in case.summary.quality.events
        if event.outcome in ("silent", "all_silent")
    )


def _why_unknown(case: Case, found: Sequence[Finding]) -> str | None:
    """Say why the run cannot be called fine, even if no problem is found."""
    summary, hours = case.summary, case.summary.gpu_hours
    if summary.failure and summary.failure.kind is None:
        return "a task exited with an error, and the output does not say why"
    if not any(gpu.samples for gpu in summary.gpus):
        if summary.has_only_output and not (summary.failure or case.has_failed):
            return "the output shows no failure, and no GPU was recorded"
        if summary.other_gpus:
            return "the command was not seen to use a GPU"
        return "no GPU was recorded" if summary.ended else "no GPU has been recorded so far"
    if all(gpu.trace is None for gpu in summary.gpus):
        return "the GPUs gave no utilisation"
    if hours is None or not case.known_s:
        one_sample = all(gpu.samples < 2 for gpu in summary.gpus)
        return "there is only one sample" if one_sample else "the samples have no times"
    if case.has_few_readings:
        return f"there are only {words.count(max(gpu.samples for gpu in summary.gpus), 'sample')}"
    if case.is_short:
        shortest = words.duration(case.limits.shortest_run_s)
        return f"less than {shortest} was recorded{'' if summary.ended else ' so far'}"
    # This does not apply to a log, whose unobserved time may lie between separate runs.
    unseen = hours.unobserved > hours.total / 2 and summary.job is not None
    if unseen or 2 * sum(not gpu.known_s for gpu in case.gpus) > len(case.gpus):
        return "most of the GPU-hours were not observed"
    if _went_blind(case):
        return "the NVIDIA driver stopped answering, so the rest of the run was not observed"
    if case.has_failed:
        if summary.output_was_read:
            return "the job failed, and neither its output nor the GPUs' readings show why"
        return f"the job failed, {_NO_REASON}"
    if not summary.ended and hours.unused:
        return "a GPU has not started yet"
    if hours.startup + hours.idle_tail >= _MOST_IDLE_ENDS * hours.observed:
        share = words.percent(100 * (hours.startup + hours.idle_tail) / hours.observed)
        return f"start-up and the idle end took {share} of so short a run"
    if hours.working < hours.observed / 2:
        stands_out = any((each.lost_gpu_hours or 0.0) >= hours.lost / 2 for each in found)
        return "the GPUs idled for most of the time" + (
            "" if stands_out else ", and no one cause stands out"
        )
    return next((finding.doubt for finding in found if finding.doubt), None)
