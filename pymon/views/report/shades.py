"""What is drawn across all panels: findings, attempts and marks."""

from collections.abc import Iterator, Sequence

from pymon.analysis.arrays import numbers
from pymon.analysis.model import Summary
from pymon.run import Run
from pymon.views.report.model import Shade

_MOST_MARKS = 120
_SAME_MARK_S = 2.0  # Every rank may make it.


def shades_of(runs: Sequence[Run], summary: Summary, origin: float) -> list[Shade]:
    shades = [
        Shade(f"attempt {it.attempt + 1}", "attempt", it.span.start - origin, it.span.end - origin)
        for it in (summary.attempts if len(summary.attempts) > 1 else ())
    ]
    for finding in summary.findings:
        shades += [
            Shade(finding.code, finding.severity, span.start - origin, span.end - origin)
            for span in finding.spans
        ]
    marks = list(_marks(runs))
    step = len(marks) // _MOST_MARKS + 1
    return shades + [Shade(text, "mark", at - origin, at - origin) for at, text in marks[::step]]


def _marks(runs: Sequence[Run]) -> Iterator[tuple[float, str]]:
    found: list[tuple[float, str | None]] = []
    for run in runs:
        for _, rows in run.scan("marks", ["time", "text"]):
            if (times := numbers(rows["time"])) is not None:
                found += zip((times / 1000).tolist(), rows["text"].to_pylist(), strict=True)
    last_made: dict[str, float] = {}
    for at, text in sorted((at, text or "") for at, text in found):
        if at - last_made.get(text, -_SAME_MARK_S) >= _SAME_MARK_S:
            last_made[text] = at
            yield at, text
