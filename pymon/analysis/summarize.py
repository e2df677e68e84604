"""Run → Summary."""

from collections.abc import Iterable, Sequence

from pymon.analysis.allocation import hull, job_span
from pymon.analysis.combine import combine
from pymon.analysis.host import host_usage
from pymon.analysis.known import known_sum
from pymon.analysis.model import Attempt, GpuSummary, Summary
from pymon.analysis.quality import data_quality
from pymon.analysis.survey import Survey
from pymon.run import Run


def summarize_all(runs: Iterable[Run]) -> Summary:
    """One summary of what `load_all` returns: a job, an array's tasks or a job's components."""
    summaries = [summarize(run) for run in runs]
    return summaries[0] if len(summaries) == 1 else combine(summaries)


def summarize(run: Run) -> Summary:
    survey = Survey(run)
    quality = data_quality(survey)
    attempts = _attempts(survey)
    latest = job_span(run) or (attempts[-1].span if attempts else None)
    missing_s = quality.unobserved_gpus * latest.seconds if latest else 0.0
    held = known_sum([*(gpu.held_s for gpu in survey.gpus), missing_s or None])
    observed = known_sum(gpu.observed_s for gpu in survey.gpus) or 0.0
    return Summary(
        job=run.job,
        path=run.path,
        ended=run.ended,
        span=hull(attempt.span for attempt in attempts) or latest,
        dated=survey.dated,
        attempts=attempts,
        gpus=tuple(survey.gpus),
        gpu_hours_total=None if held is None else held / 3600,
        gpu_hours_unobserved=None if held is None else max(0.0, held - observed) / 3600,
        host=host_usage(run.job, survey.hosts),
        energy_wh=_energy_wh(survey.gpus),
        quality=quality,
    )


def _attempts(survey: Survey) -> tuple[Attempt, ...]:
    return tuple(
        Attempt(
            attempt=attempt, nodes=tuple(dict.fromkeys(node for node, _ in held if node)), span=span
        )
        for attempt, held in sorted(survey.held.items())
        if (span := hull(span for _, span in held))
    )


def _energy_wh(gpus: Sequence[GpuSummary]) -> float | None:
    """Slices of one GPU each report the whole GPU's energy, which counts once."""
    boards: dict[object, float] = {}
    for place, gpu in enumerate(gpus):
        if gpu.energy_wh is not None:
            board = gpu.mig_parent_uuid or place
            boards[board] = max(boards.get(board, 0.0), gpu.energy_wh)
    return known_sum(boards.values())
