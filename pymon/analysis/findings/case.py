"""What a finding's function is given, and the words that they share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pymon.analysis import words
from pymon.analysis.host import NodeHistory
from pymon.analysis.model import Finding, Span, Summary
from pymon.analysis.profile import Profile
from pymon.analysis.rules import Thresholds
from pymon.analysis.spans import united

_ALIKE = 0.85  # Of the worst GPU's figure
_CLOSE_PCT = 10.0


@dataclass(frozen=True)
class Case:
    summary: Summary  # With its figures, and no findings yet
    gpus: Sequence[Profile]  # In the summary's order
    hosts: dict[str | None, NodeHistory]
    limits: Thresholds

    @cached_property
    def known_s(self) -> float:
        return sum(gpu.known_s for gpu in self.gpus)

    @cached_property
    def is_short(self) -> bool:
        seen = [gpu.gpu.observed_s for gpu in self.gpus] or [
            host.whole.observed_s for host in self.hosts.values()
        ]
        return max((it or 0.0 for it in seen), default=0.0) < self.limits.shortest_run_s

    @cached_property
    def used(self) -> list[Profile]:
        return [gpu for gpu in self.gpus if gpu.phases and not gpu.phases.unused]

    @property
    def in_slurm(self) -> bool:
        """Whether Slurm's request is known, which it is not for a log or a `pymon run`."""
        return self.summary.job is not None and self.summary.job.cpus is not None

    def name(self, gpus: Sequence[Profile]) -> str:
        """`GPU 3`, `GPUs c1:0-3 and c2:1` or `all 8 GPUs`."""
        if len(gpus) == len(self.gpus):
            return {1: "the GPU", 2: "both GPUs"}.get(len(gpus), f"all {len(gpus)} GPUs")
        return words.gpu_names([it.gpu for it in gpus])

    def worst_of(
        self, gpus: Sequence[Profile], figures: Iterable[float]
    ) -> tuple[list[Profile], str]:
        """The GPUs of which the worst one's figure is about true, and a sentence for the rest."""
        each = list(zip(gpus, figures, strict=True))
        least = _ALIKE * max(figure for _, figure in each)
        rest = [gpu for gpu, figure in each if figure < least]
        return (
            [gpu for gpu, figure in each if figure >= least],
            f" The same, but less, on {self.name(rest)}." if rest else "",
        )

    def since_start(self, time: float) -> str:
        return words.duration(time - (self.summary.span.start if self.summary.span else time))

    def finding(
        self,
        code: str,
        gpus: Sequence[Profile],
        evidence: str,
        advice: str,
        *,
        lost_s: float | None = None,
        problem: bool | None = None,
        spans: Iterable[Span] = (),
        sbatch: Sequence[str] = (),
    ) -> Finding:
        """Unless `problem` says, its cost decides."""
        costly = lost_s is not None and lost_s >= self.known_s * self.limits.problem_pct / 100
        chosen = set(map(id, gpus))
        return Finding(
            code=code,
            severity="problem" if (costly if problem is None else problem) else "note",
            gpus=tuple(place for place, gpu in enumerate(self.gpus) if id(gpu) in chosen),
            lost_gpu_hours=None if lost_s is None else lost_s / 3600,
            evidence=evidence[0].upper() + evidence[1:],
            advice=advice,
            sbatch=tuple(sbatch),
            spans=united(spans),
            threatens=bool(problem),
        )


def usual(values: Iterable[float | None]) -> float | None:
    """The median of those that are known."""
    known = sorted(value for value in values if value is not None)
    return (known[len(known) // 2] + known[(len(known) - 1) // 2]) / 2 if known else None


def far_apart(pcts: Sequence[float]) -> bool:
    return max(pcts) - min(pcts) > _CLOSE_PCT


def usual_pct(values: Iterable[float | None]) -> str:
    """`42%`, or `10% to 70%` where no one figure describes them. Empty if none is known."""
    known = [value for value in values if value is not None]
    if not known:
        return ""
    if far_apart(known):
        return f"{words.percent(min(known))} to {words.percent(max(known))}"
    return words.percent(usual(known) or 0.0)
