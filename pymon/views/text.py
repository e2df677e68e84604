"""Formats a summary as one screen of text."""

from pymon.analysis.model import Summary
from pymon.views import content, gpu_table
from pymon.views.terminal import GAP, Page, Terminal

_MOST_FINDINGS = 3
_SHORTEST_TIMELINE = 12
_VERDICT_STYLES = {"ok": "bold green", "problems": "bold red", "unknown": "bold yellow"}


def to_text(summary: Summary, terminal: Terminal | None = None, everything: bool = False) -> str:
    page = Page(terminal or Terminal())
    write_header(page, summary, everything)
    page.blank()
    write_verdict(page, summary)
    page.blank()
    if summary.gpus:
        _write_gpus(page, summary, everything)
    else:
        page.field("GPUs", _why_no_gpus(summary))
    page.blank()
    if hours := content.hours(summary):
        page.field("Time", str(hours))
    for label, text in (*content.idle_places(summary, everything), *content.resources(summary)):
        page.field(label, text)
    _write_findings(page, summary, everything)
    page.blank()
    for label, text in content.data_quality(summary, everything):
        page.field(label, text)
    if summary.sbatch:
        page.blank()
        page.paragraph(content.SBATCH_TITLE, "bold")
        for option in summary.sbatch:
            page.paragraph(f"#SBATCH {option}")
    return str(page)


def write_header(page: Page, summary: Summary, every_attempt: bool = False) -> None:
    header = content.header(summary, every_attempt)
    page.paragraph(header.title, "bold")
    for line in header.details:
        page.paragraph(line)
    for number, text in header.attempts:
        page.paragraph(text, lead=f"  {number:<4}")


def write_verdict(page: Page, summary: Summary) -> None:
    page.field("Verdict", content.verdict(summary), _VERDICT_STYLES[summary.verdict])


def _write_gpus(page: Page, summary: Summary, every_gpu: bool) -> None:
    groups = [[gpu] for gpu in summary.gpus] if every_gpu else gpu_table.group_gpus(summary)
    rows = gpu_table.figures(groups, summary)
    align = "<".ljust(len(rows[0]), ">")
    used = sum(min(width, gpu_table.LONGEST_LABEL) + GAP for width in page.widths(rows))
    room = page.terminal.width - used
    if room >= _SHORTEST_TIMELINE and summary.span and any(gpu.trace for gpu in summary.gpus):
        timelines = gpu_table.timelines(groups, summary, room, page.terminal.unicode)
        rows = [[*row, timeline] for row, timeline in zip(rows, timelines, strict=True)]
        align += "<"
    page.table(rows, align)
    if len(groups) < len(summary.gpus):
        text = "A group shows its means, and its highest peaks. --all lists each GPU."
        page.paragraph(text, "dim")
    if len(summary.gpus_at_once) < len(summary.gpus) and not summary.is_commands:
        text = "The attempts ran on different GPUs."
        if any(gpu.index_reused for gpu in summary.gpus):
            text += " The number after # is the attempt."
        page.paragraph(text, "dim")


def _why_no_gpus(summary: Summary) -> str:
    job, quality = summary.job, summary.quality
    if summary.other_gpus:
        return "None of the command's processes was seen on a GPU."
    if quality.no_gpus_allocated:
        is_command = job is None or job.is_command
        return "The command was given no GPUs." if is_command else "Slurm gave this job no GPUs."
    if quality.unobserved_gpus:
        return f"None was recorded, of the {quality.unobserved_gpus} that the job was given."
    if job is None:
        return "None was recorded."
    return "None was recorded, and pymon cannot tell whether the job had any."


def _write_findings(page: Page, summary: Summary, every_finding: bool) -> None:
    in_full = summary.findings if every_finding else summary.findings[:_MOST_FINDINGS]
    for finding in in_full:
        page.blank()
        style = "bold red" if finding.severity == "problem" else "bold yellow"
        title = content.titled(finding) + content.cost(finding, summary)
        page.field(finding.severity.capitalize(), title, "bold", style)
        page.paragraph(finding.evidence, lead="  Seen    ")
        if finding.where_text:
            page.paragraph(finding.where_text, lead="  Where   ")
        advice = filter(None, [finding.advice, finding.site_advice, finding.link])
        page.paragraph(" ".join(advice), lead="  Do      ")
    if rest := summary.findings[len(in_full) :]:
        page.blank()
        page.field("Also", f"{'. '.join(map(content.titled, rest))}. See --all.")
