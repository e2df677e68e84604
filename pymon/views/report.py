"""Makes the report of `pymon plot`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from pymon import words
from pymon.analysis.findings.where import FEW_SAMPLES
from pymon.analysis.model import Finding, Place, Summary
from pymon.analysis.rules import Rules
from pymon.analysis.summarize import summarize_all
from pymon.frames import Frame
from pymon.run import Run
from pymon.views import content, gpu_table, html, idle_time, profiled
from pymon.views.figure import WHOLE_RUN, Figure, Window
from pymon.views.html import Html, element
from pymon.views.panels import describe_run
from pymon.words import printable

KINDS = ("html", "png", "svg", "pdf")
_HTML_POINTS, _IMAGE_POINTS = 2400, 350
_MOST_TABLE_ROWS, _MOST_PLACES = 1000, 12


class Report(NamedTuple):
    label: str  # The job's id or the log's name
    content: bytes


def plot(
    runs: Sequence[Run],
    rules: Rules | None = None,
    kind: str = "html",
    panels: Sequence[str] = (),
    title: str | None = None,
    window: Window = WHOLE_RUN,
) -> Report:
    """Draw a job as html, png, svg or pdf. `panels` keeps those with such a word in their title."""
    summary = summarize_all(runs, rules)
    figure = describe_run(runs, summary, _HTML_POINTS if kind == "html" else _IMAGE_POINTS, window)
    traces = profiled.read_traces(runs, summary)
    figure.shades += profiled.shades(traces, figure)
    if panels:
        figure.keep_panels(panels)
    header = content.header(summary, every_attempt=kind == "html")
    if title:
        header = header._replace(title=title, details=[header.title, *header.details])
    if window != WHOLE_RUN:
        header.details.append("panels: part of the run, text: all of it")
    if kind == "html":
        page = html.page(header.title, _run_parts(header, summary, figure, traces))
        return Report(summary.label, page.encode())
    from pymon.views.image import to_image  # matplotlib is slow to import.

    return Report(summary.label, to_image(figure, summary, kind, header))


def _run_parts(
    header: content.Header, summary: Summary, figure: Figure, traces: Sequence[profiled.Profiled]
) -> Iterator[Html]:
    for line in [*header.details, *map(" ".join, header.attempts)]:
        yield element("p", line, class_="quiet")
    yield element("p", content.verdict(summary), class_=f"verdict {summary.verdict}")
    if (spent := summary.gpu_hours) and (hours := content.hours(summary)):
        yield html.hours_bar({part: value / spent.total for part, value in asdict(spent).items()})
        yield html.hours_key(*hours)
    yield from (_finding(finding, summary) for finding in summary.findings)
    if summary.sbatch:
        yield element("p", content.SBATCH_TITLE)
        yield element("pre", *(element("div", f"#SBATCH {option}") for option in summary.sbatch))
    if summary.idle_in:
        yield element("h2", "Where the GPUs waited")
        yield from _places(summary.idle_in)
    if (idle := summary.idle_stacks) and (graphs := idle_time.flame_graphs(idle, summary.idle_in)):
        yield element("h2", "Flame graph of idle time")
        yield html.flame_graph(graphs)
    yield element("h2", "Timeline")
    yield html.chart(figure)
    yield from profiled.section(traces)
    if groups := [[gpu] for gpu in summary.gpus[:_MOST_TABLE_ROWS]]:
        yield element("h2", "GPUs")
        yield html.table(gpu_table.figures(groups, summary))
    if (rest := len(summary.gpus) - _MOST_TABLE_ROWS) > 0:
        yield element("p", f"`pymon summary --json` has {rest:,} more.", class_="quiet")
    yield element("h2", "Resources and data")
    yield from html.fields(content.resources(summary))
    yield from html.fields(content.data_quality(summary, everything=True))


def _places(places: Sequence[Place]) -> Iterator[Html]:
    heading = ["Line", "Inside", "Activity", "GPU-hours", "Share of idle time", "Samples"]
    shown, rest = places[:_MOST_PLACES], places[_MOST_PLACES:]
    yield html.table([heading, *map(_place_row, shown)], "places")
    if rest:
        share = words.percent(sum(place.share_pct for place in rest))
        text = f"`pymon summary --json` lists {len(rest):,} more, with {share} of the idle time."
        yield element("p", text, class_="quiet")


def _place_row(place: Place) -> list[str]:
    line = str(Frame(place.file, place.function, place.line))
    colour = f"background:{idle_time.colour_of(place.activity)}"
    key = element("span", class_="key", style=colour)
    bar = element("span", class_="share", style=f"{colour};width:{place.share_pct:.0f}px")
    hours, share = words.amount(place.gpu_hours), words.percent(place.share_pct)
    samples = f"{place.samples:,}"
    if place.samples < FEW_SAMPLES:
        rough = [text if text.startswith("<") else f"about {text}" for text in (hours, share)]
        rough.append(f"only {samples}")
        hours, share, samples = (element("span", text, class_="few") for text in rough)
    return [
        element("span", line, title=printable(place.file)),
        place.inside or "",
        element("span", key, idle_time.words_for(place.activity)),
        hours,
        element("span", bar, share),
        samples,
    ]


def _finding(finding: Finding, summary: Summary) -> Html:
    title = element("b", f"{finding.severity.capitalize()}: {content.titled(finding)}")
    advice = [f"{text} " for text in (finding.advice, finding.site_advice) if text]
    if link := finding.link:
        is_web = link.startswith(("https://", "http://"))
        advice.append(element("a", link, href=link, rel="noreferrer") if is_web else link)
    return element(
        "div",
        element("p", title, content.cost(finding, summary)),
        element("p", finding.evidence),
        *html.fields([("Where", finding.where_text)] if finding.where_text else []),
        element("p", *advice),
        class_=f"finding {finding.severity}",
    )
