"""Works out when each attempt of a job held each node, so that missing rows show as gaps."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from pymon.analysis.gpu_names import gpu_label
from pymon.analysis.model import Attempt, GpuSummary
from pymon.analysis.series import Series
from pymon.analysis.spans import Span, hull
from pymon.arrays import known_max, known_min
from pymon.job import Node, PastAttempt
from pymon.run import Run

_SLURM_CLOCK_S = 2.0  # Slurm rounds to seconds, on another machine's clock.
_START_AND_STOP_S = 5.0  # A sampler may miss this much at each end without it being a gap.
_LATE_S = 30.0  # A recording that begins later than this may have missed work.
CONTEXT_MIB = 1024  # Up to this may be a CUDA context. More is the program's own data.
_LIVE_LAG_S = 30.0  # A running job's latest rows may not have reached the reader yet.


class NodeAllocation:
    """The job's time on one node."""

    def __init__(self, run: Run, name: str | None, samplers: Sequence[Node]) -> None:
        self.name = name
        self.samplers = samplers
        self.interval_s = known_max(sampler.interval_s for sampler in samplers)
        self._run = run
        self._latest = last_attempt(run)

    def spans(self, series: Series | None, attempts: Iterable[int] = ()) -> dict[int, Span]:
        """Give the time for which the node was held in `attempts`, and in those that have rows."""
        seen = {}
        if series is not None:
            for attempt, rows in series.attempts.items():
                seen[attempt] = series.span(rows.start, rows.stop)
            if not series.dated:
                return seen
        held = {each: self._held(each, seen.get(each)) for each in sorted({*seen, *attempts})}
        return {attempt: span for attempt, span in held.items() if span is not None}

    def gaps(self, series: Series, held: dict[int, Span]) -> list[Span]:
        """List the times in which the node was held and the series has no rows."""
        found: list[Span] = []
        slack = (self.interval_s or 0.0) + _START_AND_STOP_S
        for attempt, span in held.items():
            if (rows := series.attempts.get(attempt)) is None:
                edges = [span]
            else:
                first, last = series.span(rows.start, rows.stop)
                edges = [Span(span.start, first), Span(last, span.end)]
                after = series.after_gaps
                after = after[(after > rows.start) & (after < rows.stop)]
                found += map(Span, series.end[after - 1].tolist(), series.start[after].tolist())
            found += [edge for edge in edges if edge.seconds > slack]
        return found

    def under_way(self, series: Series, held: dict[int, Span]) -> list[int]:
        """List the first rows of attempts that were joined in mid-run. They are no start-up."""
        attached = {sampler.attempt for sampler in self.samplers if sampler.launch == "attach"}
        memory = series["memory_used_mib"]
        return [
            rows.start
            for attempt, rows in series.attempts.items()
            if attempt in held and series.start[rows.start] - held[attempt].start > _LATE_S
            if attempt in attached or (memory is not None and memory[rows.start] > CONTEXT_MIB)
        ]

    def _held(self, attempt: int, seen: Span | None) -> Span | None:
        """Widen the time that was `seen` by what Slurm and the samplers say of the attempt."""
        samplers = [sampler for sampler in self.samplers if sampler.attempt == attempt]
        start = known_min(_seconds(each.began_time or each.start_time) for each in samplers)
        end = known_max(_seconds(each.end_time) for each in samplers)
        by_slurm = job_span(self._run)
        evidence = seen.end if seen else start
        # After a requeue, Slurm's times may be those of an attempt that was never recorded.
        current = by_slurm and (evidence is None or by_slurm.start <= evidence + _SLURM_CLOCK_S)
        if past := past_attempts(self._run).get(attempt):
            start, end = _seconds(past.start_time) or start, _seconds(past.end_time) or end
        elif by_slurm and current and attempt >= self._latest:
            start = by_slurm.start
            end = by_slurm.end if by_slurm.seconds > 0 else end
        if seen is None:
            return None if start is None else Span(start, max(start, end or start))
        lag = _LIVE_LAG_S + (self.interval_s or 0.0)
        if end is None or (not self._run.ended and not past and end - seen.end < lag):
            end = seen.end
        return Span(seen.start if start is None else min(start, seen.start), max(end, seen.end))


def last_attempt(run: Run) -> int:
    """Give the number of the latest attempt that was recorded."""
    recorded = known_max(sampler.attempt for sampler in run.nodes)
    if recorded is not None:
        return recorded
    return run.job.attempts - 1 if run.job else 0


def late_start_s(run: Run) -> float | None:
    """Say how long the latest attempt had run when it was first sampled, if that was late."""
    latest, span = last_attempt(run), job_span(run)
    first = known_min(_seconds(each.start_time) for each in run.nodes if each.attempt == latest)
    return first - span.start if span and first and first - span.start > _LATE_S else None


def past_attempts(run: Run) -> dict[int, PastAttempt]:
    return {past.attempt: past for past in run.job.past_attempts} if run.job else {}


def job_span(run: Run) -> Span | None:
    """Give Slurm's times for the latest attempt. The span is empty if its end is not known."""
    if run.job is None or run.job.start_time is None:
        return None
    start = run.job.start_time.timestamp()
    end = _seconds(run.job.end_time) if run.ended else None
    return Span(start, max(start, end or start + (run.job.elapsed_s or 0.0)))


def _seconds(time: datetime | None) -> float | None:
    return None if time is None else time.timestamp()


def list_attempts(
    run: Run,
    held: Mapping[int, Sequence[tuple[str | None, Span]]],
    observed_s: Mapping[int, float],
) -> tuple[Attempt, ...]:
    """Combine what the nodes recorded of each attempt with what Slurm says of it."""
    job, past, latest = run.job, past_attempts(run), last_attempt(run)
    attempts = []
    for number in sorted({*held, *past}):
        on_nodes = held.get(number, ())
        nodes = tuple(dict.fromkeys(node for node, _ in on_nodes if node))
        spans = [span for _, span in on_nodes]
        elapsed_s = state = None
        if known := past.get(number):
            nodes, elapsed_s, state = known.nodes or nodes, known.elapsed_s, known.state
            if known.start_time and not spans:
                start = known.start_time.timestamp()
                spans = [Span(start, start + (elapsed_s or 0.0))]
        elif job and number >= latest:
            nodes, elapsed_s, state = job.nodes or nodes, job.elapsed_s, job.state
        if span := hull(spans):
            attempts.append(
                Attempt(
                    attempt=number,
                    nodes=nodes,
                    span=span,
                    elapsed_s=span.seconds if elapsed_s is None else elapsed_s,
                    observed_s=observed_s.get(number, 0.0),
                    state=state,
                    requeued=number in past or number < latest,
                )
            )
    # Slurm may know of one more attempt, of which nothing was recorded.
    if job and job.elapsed_s and attempts and attempts[-1].requeued and (span := job_span(run)):
        number = max(attempts[-1].attempt + 1, job.attempts - 1)
        attempts.append(
            Attempt(attempt=number, nodes=(), span=span, elapsed_s=job.elapsed_s, state=job.state)
        )
    return tuple(attempts)


def tell_apart(gpus: Sequence[GpuSummary]) -> list[GpuSummary]:
    """Mark the GPUs that would share a label, because each attempt numbers its own GPUs from 0."""
    alike = Counter(label for label, _ in {(gpu_label(gpu), gpu.attempts) for gpu in gpus})
    return [replace(gpu, index_reused=alike[gpu_label(gpu)] > 1) for gpu in gpus]
