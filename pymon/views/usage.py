"""Formats the usage of many jobs as text, JSON, an Arrow table, HTML or an image."""

import json
from collections.abc import Iterator
from datetime import datetime

import pyarrow as pa

from pymon import words
from pymon.analysis.model import GpuHours
from pymon.usage.records import LOST_PARTS, PARTS
from pymon.usage.totals import Row, Usage, key_of
from pymon.views import html
from pymon.views.content import PART_NAMES, Field
from pymon.views.document import iso_time
from pymon.views.html import Html, element
from pymon.views.terminal import GAP, Page, Terminal

_WORST_IN_TEXT = 5
_NARROWEST_NAME = 12
_MOST_BARS = 200
_ROWS_IN_A_PAGE = 2000
_SKIPPED = {
    "running": "not ended yet",
    "damaged": "damaged",
    "unsafe": "with links or special files",
    "unreadable": "unreadable",
    "private": "that you may not read",
    "elsewhere": "stored elsewhere by their owner",
    "too large": "that crashed the reader or took too long",
}


def to_text(usage: Usage, terminal: Terminal, limit: int) -> str:
    page = Page(terminal)
    page.paragraph(_title(usage), "bold")
    for label, text in _overview(usage):
        page.field(label, text)
    rows = usage.rows if usage.by == "month" else usage.rows[: limit or None]
    if rows:
        page.blank()
        _write_table(page, _table(rows, usage.by, usage.scope.everyone))
    if len(rows) < len(usage.rows):
        page.paragraph(f"{len(usage.rows) - len(rows):,} more: --limit 0 shows all.", "dim")
    if usage.worst_jobs and usage.by != "job":
        page.blank()
        page.paragraph("The jobs that lost most. `pymon summary JOB` says what to change.")
        _write_table(page, _table(usage.worst_jobs[:_WORST_IN_TEXT], "job", usage.scope.everyone))
    page.blank()
    for remark in _remarks(usage):
        page.paragraph(remark)
    return str(page)


def to_json(usage: Usage) -> str:
    content = {
        "format_version": 1,
        "since": iso_time(usage.scope.since_s),
        "until": iso_time(usage.scope.until_s),
        "by": usage.by,
        "total": usage.total,
        "rows": usage.rows,
        "worst_jobs": usage.worst_jobs,
        "unmonitored": usage.unmonitored,
        "skipped": {why: sorted(paths) for why, paths in usage.gathered.skipped.items()},
        "analysed": usage.gathered.analysed,
        "notes": list(_remarks(usage)),
    }
    return json.dumps(content, indent=2, allow_nan=False)


def to_arrow(usage: Usage) -> pa.Table:
    columns = {}
    for name in usage.rows[0] if usage.rows else [key_of(usage.by), *usage.total]:
        values = [row.get(name) for row in usage.rows]
        if name == "jobs" or name.endswith(("gpu_hours", "_kwh")):
            columns[name] = pa.array(values, pa.int64() if name == "jobs" else pa.float64())
        else:  # A name may hold bytes that are not UTF-8, which Arrow refuses.
            texts = [text and text.encode(errors="backslashreplace") for text in values]
            columns[name] = pa.array(texts, pa.string())
    return pa.table(columns)


def to_html(usage: Usage, title: str | None = None) -> str:
    most = max((row["gpu_hours"] for row in usage.rows), default=0.0) or 1.0

    def with_bars(rows: list[Row], by: str) -> Html:
        heading, *lines = _table(rows, by, with_users=True)
        for row, line in zip(rows, lines, strict=True):
            shares = {part: row[f"{part}_gpu_hours"] / most for part in PART_NAMES}
            line.append(html.hours_bar(shares, "hours in-table"))
        return html.table([[*heading, "Where the hours went"], *lines])

    parts = [*html.fields(_overview(usage)), element("h2", f"By {usage.by}")]
    parts += [html.hours_key("", PART_NAMES), with_bars(usage.rows[:_ROWS_IN_A_PAGE], usage.by)]
    if len(usage.rows) > _ROWS_IN_A_PAGE:
        parts.append(element("p", f"These are the first {_ROWS_IN_A_PAGE:,}. A CSV has them all."))
    if usage.worst_jobs and usage.by != "job":
        parts += [element("h2", "The jobs that lost most"), with_bars(usage.worst_jobs, "job")]
    remarks = [*_remarks(usage), *([f"{_title(usage)}."] if title else [])]
    return html.page(title or _title(usage), [*parts, *(element("p", text) for text in remarks)])


def to_image(usage: Usage, kind: str, limit: int, title: str | None = None) -> bytes:
    """Draw working against lost hours. Rows beyond `limit` share the last bar."""
    from pymon.views.hours_image import usage_image  # matplotlib is slow to import.

    by, key = usage.by, key_of(usage.by)
    bars = [
        (f"{row[key] or '(none)'} {row.get('name') or ''}".strip(), _hours(row))
        for row in usage.rows
    ]
    notes = [f"{_title(usage)}."] if title else []
    notes += [f"{label}: {text}." for label, text in _overview(usage)]
    count = _MOST_BARS if by == "month" else min(limit or _MOST_BARS, _MOST_BARS)
    bars, rest = bars[:count], bars[count:]
    if by == "finding":
        notes.append(
            "A bar has all the hours of the jobs with that finding, which may have others."
        )
    elif others := GpuHours.sum(hours for _, hours in rest):
        bars.append((f"{len(rest):,} more", others))
    by = by.replace("gpu-", "GPU ")
    return usage_image(title or _title(usage), by, bars, [*notes, *_remarks(usage)], kind)


def _title(usage: Usage) -> str:
    scope = usage.scope
    since, until = (
        f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}" for at in (scope.since_s, scope.until_s)
    )
    whose = "GPU jobs" if scope.everyone else "Your GPU jobs"
    part = f", share {scope.shard[0]} of {scope.shard[1]}" if scope.shard else ""
    return f"{whose} that ended from {since} to {until}{part}"


def _overview(usage: Usage) -> Iterator[Field]:
    total = usage.total
    used = f"{words.amount(total['gpu_hours'])} GPU-hours in {words.count(total['jobs'], 'job')}"
    if total["energy_kwh"] is not None:
        used += f", {words.energy(1000 * total['energy_kwh'])}"
    if total["unobserved_gpu_hours"] > 0.01 * total["gpu_hours"]:
        used += f"; {words.amount(total['unobserved_gpu_hours'])} of them unobserved"
    yield "Recorded", used
    if total["lost_gpu_hours"] is not None:
        parts = sorted((total[f"{part}_gpu_hours"], PART_NAMES[part]) for part in LOST_PARTS)
        lost = f"{words.amount(total['lost_gpu_hours'])} ({_lost_share(total)} of observed)"
        why = ", ".join(f"{words.amount(hours)} {name}" for hours, name in parts[::-1] if hours)
        yield (
            "Lost",
            ": ".join(filter(None, [lost, why])),
        )
    if missed := usage.unmonitored:
        readable = " that you can read" if usage.gathered.skipped.get("private") else ""
        text = f"{words.amount(missed['gpu_hours'])} more GPU-hours went unmonitored, by sacct: "
        text += f"no recording{readable} of {words.count(missed['jobs'], 'job')}"
        yield "Missed", text if missed["jobs"] else "None: sacct knows of no other GPU job"


def _table(rows: list[Row], by: str, with_users: bool) -> list[list[str]]:
    title = by.capitalize().replace("Gpu-", "GPU ")
    columns = {title: [row[key_of(by)] or "(none)" for row in rows]}
    if by == "job":
        if with_users:
            columns["User"] = [row["user"] for row in rows]
        columns["Name"] = [row["name"] or "" for row in rows]
    else:
        columns["Jobs"] = [f"{row['jobs']:,}" for row in rows]
    columns["GPU-hours"] = [_amount(row, "gpu_hours") for row in rows]
    lost = "To save" if by == "finding" else "Lost"
    columns[lost] = [_amount(row, "lost_gpu_hours") for row in rows]
    columns["Share"] = [_lost_share(row) for row in rows]
    columns["kWh"] = [_amount(row, "energy_kwh") for row in rows]
    if rows and "unmonitored_gpu_hours" in rows[0]:
        columns["Missed"] = [_amount(row, "unmonitored_gpu_hours") for row in rows]
    if by != "finding":
        columns["Top finding"] = [row["top_finding"] or "" for row in rows]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _write_table(page: Page, rows: list[list[str]]) -> None:
    if "Name" in rows[0]:
        rows = _fit_names(page, rows)
    texts = ("User", "Name", "Top finding")
    page.table(rows, "<" + "".join("<" if title in texts else ">" for title in rows[0][1:]))


def _fit_names(page: Page, rows: list[list[str]]) -> list[list[str]]:
    """Shorten the jobs' names to fit the page. Where they would be too short, drop the energy."""
    widths = dict(zip(rows[0], page.widths(rows), strict=True))
    room = page.terminal.width - sum(w + GAP for title, w in widths.items() if title != "Name")
    if room < min(widths["Name"], _NARROWEST_NAME):
        room += widths.pop("kWh") + GAP
    return [
        [
            page.shortened(cell, max(room, _NARROWEST_NAME // 2)) if title == "Name" else cell
            for title, cell in zip(rows[0], row, strict=True)
            if title in widths
        ]
        for row in rows
    ]


def _hours(row: Row) -> GpuHours:
    return GpuHours(**{part: row[f"{part}_gpu_hours"] for part in PARTS})


def _amount(row: Row, key: str) -> str:
    return "-" if row.get(key) is None else words.amount(row[key])


def _lost_share(row: Row) -> str:
    lost, hours = row["lost_gpu_hours"], _hours(row).observed
    return "-" if lost is None or not hours else words.percent(100 * lost / hours)


def _remarks(usage: Usage) -> Iterator[str]:
    gathered = usage.gathered
    if usage.by == "month":
        yield "A job's hours all count in the month in which it ended."
    skipped = ((gathered.skipped.get(why), text) for why, text in _SKIPPED.items())
    if counts := [f"{len(paths):,} {text}" for paths, text in skipped if paths]:
        yield f"Directories not counted: {', '.join(counts)}. --json lists them."
    if partly := sum(record["partly_damaged"] for record in gathered.records):
        yield f"In {words.count(partly, 'job')}, the time in damaged files counts as unobserved."
    yield from gathered.notes
