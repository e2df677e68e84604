"""Compares jobs, or an array's tasks, and offers the result in every format."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from pymon import words
from pymon.analysis.comparison import Compared, compare, last_values, loss_name, speeds_of
from pymon.analysis.model import Summary
from pymon.analysis.ranking import Order, order_by, ranked
from pymon.analysis.rules import Rules
from pymon.analysis.settings import differing, read_settings
from pymon.analysis.summarize import summarize_all
from pymon.analysis.throughput import Rate, likely_rate, rate_of, unit_of
from pymon.errors import UsageError
from pymon.run import Run
from pymon.views import html, side_by_side, sweep_table
from pymon.views.html import Html, element
from pymon.views.panels import describe_overlay
from pymon.views.terminal import Page, Terminal

_MOST_OVERLAID = 8  # As many as there are colours
_WORK_PER_STEP = re.compile(r"batch|^bsz?$|seq.?len|accum", re.IGNORECASE)


def compare_jobs(
    jobs: Sequence[Sequence[Run]],
    rules: Rules | None = None,
    *,
    weak: bool = False,
    throughput: str | None = None,
    sort: str | None = None,
    reverse: bool = False,
    rate_per: str = "rank",
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> "Comparison":
    """Compare each job with the first. A job is what `load_all` returns; one array is a sweep."""
    array = None
    if len(jobs) == 1 and (job := jobs[0][0].job) and job.array_job_id is not None:
        array, jobs = job.array_job_id, [[run] for run in jobs[0]]
    elif len(jobs) < 2:
        raise UsageError("Give an array, or two or more jobs or logs, such as 4711 and 4712.")
    if rate_per not in ("rank", "gpu", "job"):
        raise UsageError(f"A rate is per rank, gpu or job, not per {rate_per!r}.")
    summaries = []
    for runs in jobs:
        summaries.append(summarize_all(runs, rules))
        progress(len(summaries), len(jobs))
    logged = [
        name for name, _ in Counter(n for s in summaries for n in last_values(s)).most_common()
    ]
    # Between jobs, speed-up has always come from steps, so only a sweep picks a rate by itself.
    metric = throughput or (likely_rate(logged) if array is not None and not weak else None)
    rates = [
        rate_of(runs[0], summary, metric, rate_per) if len(runs) == 1 else None
        for runs, summary in zip(jobs, summaries, strict=True)
        if metric
    ]
    if not any(rates):
        if throughput:
            raise UsageError(_no_such_rate(throughput, logged))
        metric, rates = None, []
    baseline = 0
    if array is not None:  # The first task may have failed before its first step.
        baseline = next((n for n, speed in enumerate(speeds_of(summaries, rates)) if speed), 0)
    settings = [_shared_settings(runs) for runs in jobs]
    rows = compare(summaries, weak, settings=settings, rates=rates, baseline=baseline)
    order = order_by(rows, sort or "task", metric, reverse) if sort or reverse else None
    return Comparison(
        runs=ranked(rows, order) if order else rows,
        baseline=rows[baseline],
        array=array,
        weak=weak,
        rate=metric,
        rate_per=rate_per,
        rates=rates,
        loss=loss_name(summaries),
        order=order,
        sources={r.label: (j, s) for r, j, s in zip(rows, jobs, summaries, strict=True)},
    )


def _no_such_rate(name: str, logged: Sequence[str]) -> str:
    if name in logged:
        return f"{name!r} is not a rate: its mean is not above 0 in any run. Choose another metric."
    choice = f"Choose from {words.listing(logged, 40)}, or record" if logged else "Record"
    return f"No run logged {name!r}. {choice} a rate with pymon.log(samples_per_s=...)."


def _shared_settings(runs: Sequence[Run]) -> dict[str, Any]:
    """Read a job's settings. A whole array has those that its tasks agree on."""
    each = [settings for settings in map(read_settings, runs) if settings] or [{}]
    varying = differing(each)
    return {name: value for name, value in each[0].items() if name not in varying}


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """Holds compared runs, and formats them."""

    runs: list[Compared]
    baseline: Compared
    array: int | None  # The array's id, if the runs are its tasks
    weak: bool
    rate: str | None  # The metric that throughput comes from
    rate_per: str
    rates: Sequence[Rate | None]
    loss: str | None
    order: Order | None
    sources: dict[str, tuple[Sequence[Run], Summary]]  # By label

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return dict(json.loads(self.to_json()))

    def to_json(self) -> str:
        content = {
            "format_version": 1,
            "scaling": "weak" if self.weak else "strong",
            "baseline": self.baseline.label,
            "throughput_metric": self.rate,
            "loss_metric": self.loss,
            "assumes_same_work_per_step": self._counts_steps() and not self.weak,
            "notes": self.speed_notes(),
            "runs": [asdict(run) for run in self.runs],
        }
        return json.dumps(content, indent=2, allow_nan=False)

    def to_text(self, terminal: Terminal | None = None, limit: int = 0) -> str:
        """Format for a terminal. `limit` keeps only the first rows of a sweep."""
        page, notes = Page(terminal or Terminal()), self._notes()
        if self._has_rows():
            page.paragraph(self.title, "bold")
            shown = [c._replace(cells=c.cells[: limit or None]) for c in self._columns()]
            (heading, *lines), key = sweep_table.text_lines(page, shown)
            page.lines([heading], "bold")
            page.lines(lines)
            if 0 < limit < len(self.runs):
                page.paragraph(f"{len(self.runs) - limit:,} more: --limit 0 shows all.", "dim")
            page.blank()
            notes = [f"Findings: {key}.", *notes] if key else notes
        else:
            side_by_side.write(page, self._cells())
        for note in notes:
            page.paragraph(note)
        return str(page)

    def to_html_table(self) -> Html:
        """Format the table and its notes as markup with no scripts, for a notebook."""
        notes = (element("p", note) for note in self._notes())
        return element("div", html.table(self._cells()), *notes, class_=html.NO_MATHS)

    def to_html(self, title: str | None = None) -> str:
        """Format a whole page, which also overlays the runs on elapsed time."""
        shown = self.runs[:_MOST_OVERLAID] if self._has_rows() else self.runs
        figure = describe_overlay([(run.label, *self.sources[run.label]) for run in shown])
        which = f" of the first {len(shown)}" if len(shown) < len(self.runs) else ""
        parts = [self.to_html_table(), element("h2", f"Timeline{which}"), html.chart(figure)]
        return html.page(title or self.title, parts)

    def to_arrow(self) -> pa.Table:
        """Make a row for each run. Each says what its speed-up rests on, as a CSV has no notes."""
        basis = self.rate or f"steps, taken to be the same work{' per GPU' if self.weak else ''}"
        cells = [None if run.speedup is None else basis for run in self.runs]
        table = sweep_table.to_arrow(self.runs)
        return table.append_column("speedup_from", pa.array(cells, pa.string()))

    def to_image(self, kind: str, title: str | None = None) -> bytes:
        """Draw speed-up and GPU-hours as png, svg or pdf."""
        from pymon.views.comparison_image import draw  # matplotlib is slow to import.

        hours = [self.sources[run.label][1].gpu_hours for run in self.runs]
        notes = self.speed_notes(hints=False)
        return draw(title or self.title, self.runs, self.baseline, hours, notes, kind)

    @property
    def title(self) -> str:
        if self.array is None:
            others = [run.label for run in self.runs if run is not self.baseline]
            text = f"{words.listing(others, 6)} against {self.baseline.label}"
        else:
            text = f"Array {self.array}, {words.count(len(self.runs), 'recorded task')}"
        if order := self.order:
            text += f", by {order.name}, {'highest' if order.descending else 'lowest'} first"
        return text

    def speed_notes(self, hints: bool = True) -> list[str]:
        """Say what speed-up rests on. A figure, which others read, leaves out the `hints`."""
        notes = (f"{fact} {hint}" if hints else fact for fact, hint in self._speed_facts())
        return [note.strip() for note in notes if note]

    def _speed_facts(self) -> Iterator[tuple[str, str]]:
        """Yield each fact, with a hint at what to change."""
        if self.rate:
            yield from self._rate_facts()
        if self._counts_steps():
            yield self._step_assumption()
        if not self.rate and not all(run.speedup for run in self.runs):
            yield "", "For speed-up, record steps in every run: pymon.log(step=...) or pymon tee."
        if any(run.scaling_efficiency_pct for run in self.runs):
            hint = "" if self.weak or self.rate else "If each GPU keeps its batch size, add --weak."
            yield "Efficiency is speed-up divided by the growth in GPUs.", hint

    def _counts_steps(self) -> bool:
        if self.rate:
            return unit_of(self.rate) == "step"
        return any(run.time_per_step_s for run in self.runs)

    def _step_assumption(self) -> tuple[str, str]:
        work = "the same work for each GPU" if self.weak and not self.rate else "the same work"
        fact = f"Speed-up over {self.baseline.label} assumes that a step is {work} in every run."
        varying = differing([run.params for run in self.runs])
        if sizes := [name for name in varying if _WORK_PER_STEP.search(name)]:
            fact += f" It may not be: the runs differ in {words.listing(sizes)}."
        if rate := likely_rate(name for run in self.runs for name in run.metrics):
            return fact, f"To compare by work done, add --throughput {rate}."
        return fact, "To compare by work done, log a rate and name it with --throughput."

    def _rate_facts(self) -> Iterator[tuple[str, str]]:
        base = self.baseline
        yield f"Speed-up over {base.label} is from {self.rate}, averaged after warm-up.", ""
        if self.rate_per == "gpu":
            yield "The rate is taken to be one GPU's, and is multiplied by the run's GPUs.", ""
        elif any(rate and rate.ranks_added > 1 for rate in self.rates):
            hint = "If each logged the whole job's, add --rate-per job."
            yield "Where several ranks logged it, their rates are added up.", hint
        elif self.rate_per == "rank" and any(run.gpus > 1 for run in self.runs):
            hint = "If it is one GPU's, add --rate-per gpu."
            yield "The rate is taken to be the whole job's.", hint
        if lacking := [run.label for run in self.runs if run.throughput is None]:
            hint = "" if base.throughput else "Name a run that has it first."
            yield f"No {self.rate} from {words.listing(lacking)}, and so no speed-up.", hint

    def _has_rows(self) -> bool:
        """Tell whether each run gets a row. Otherwise each gets a column."""
        return self.array is not None or self.order is not None

    def _columns(self) -> list[sweep_table.Column]:
        return sweep_table.columns(self.runs, self.rate, self.loss, self.order)

    def _cells(self) -> list[list[str]]:
        if not self._has_rows():
            return side_by_side.table(self.runs, unit_of(self.rate or ""))
        columns = ([column.heading, *column.cells] for column in self._columns())
        return [list(row) for row in zip(*columns, strict=True)]

    def _notes(self) -> list[str]:
        notes = list(self._sweep_notes() if self._has_rows() else self._finding_changes())
        varying = differing([run.params for run in self.runs])
        if rest := varying[sweep_table.MOST_SETTINGS :]:
            notes.append(
                f"More settings differ: {words.listing(rest)}. CSV and JSON have them all."
            )
        return [*notes, *self.speed_notes()]

    def _sweep_notes(self) -> Iterator[str]:
        """Name the winners, which a long table hides, and say why runs were not judged."""
        best = []
        if (fast := [run for run in self.runs if run.throughput])[1:]:
            best.append(f"Highest throughput: {max(fast, key=lambda r: r.throughput or 0).label}.")
        if (scored := [run for run in self.runs if run.last_loss is not None])[1:]:
            best.append(f"Lowest {self.loss}: {min(scored, key=lambda r: r.last_loss or 0).label}.")
        if best:
            yield " ".join(best)
        if unjudged := [run for run in self.runs if run.verdict == "unknown"]:
            first, labels = unjudged[0], words.listing([run.label for run in unjudged])
            same = all(run.verdict_reason == first.verdict_reason for run in unjudged)
            example = "" if same else f"in {first.label}, "
            yield f"{labels} could not be judged: {example}{first.verdict_reason}."
        if not any(run.params for run in self.runs):
            yield "To see settings here, record them: pymon.log_params(...) or pymon params."

    def _finding_changes(self) -> Iterator[str]:
        """Say which findings came or went."""
        for run in self.runs:
            if run is self.baseline:
                parts, otherwise = [words.listing(run.findings, 9)], "no findings"
            else:
                changes = {
                    "gone": run.findings_gone,
                    "new": run.findings_new,
                    "could not be checked": run.findings_not_checked,
                }
                parts = [f"{words.listing(c, 9)} {how}" for how, c in changes.items() if c]
                otherwise = "no finding came or went" if run.findings else "no findings"
            if run.verdict == "unknown":
                parts.append(f"the run could not be judged: {run.verdict_reason}")
            yield f"{run.label}: {'; '.join(filter(None, parts)) or otherwise}."
