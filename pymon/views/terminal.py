"""Renders a page as text, for a terminal's width, colours and encoding."""

import io
import locale
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TextIO

from rich import text as rich_text
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from pymon.text.words import printable
from pymon.views.page import Block, Card, Code, LabelledText, Style, Table, TableColumn, Text

NARROWEST = 60
LABEL_WIDTH = 10
_COLUMN_GAP = 2
_ANSI = {
    "heading": "1",
    "strong": "1",
    "quiet": "2",
    "good": "1;32",
    "doubt": "1;33",
    "bad": "1;31",
}


@dataclass(frozen=True)
class Terminal:
    width: int = 80
    color: bool = False
    unicode: bool = True

    @classmethod
    def of(cls, stream: TextIO) -> "Terminal":
        """Describe what a stream can show. A pipe gets 80 columns and no colour."""
        is_tty = stream.isatty()
        width = max(NARROWEST, min(80, shutil.get_terminal_size().columns)) if is_tty else 80
        color = is_tty and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        # Python writes UTF-8 in the C locale, which says nothing of what the terminal can show.
        plain_locale = (os.environ.get("LC_ALL") or os.environ.get("LANG")) in ("C", "POSIX")
        encodings = (stream.encoding or "", locale.getencoding())
        utf8 = all(name.lower().replace("-", "") == "utf8" for name in encodings)
        return cls(width, color, utf8 and not plain_locale)

    def render(self, blocks: Iterable[Block]) -> str:
        return "\n".join(self.lines(blocks))

    def lines(self, blocks: Iterable[Block]) -> list[str]:
        """Render the blocks, with no blank line at either end or after another."""
        lines: list[str] = []
        for block in blocks:
            for line in self._block_lines(block):
                if line or (lines and lines[-1]):
                    lines.append(line)
        return lines[:-1] if lines and not lines[-1] else lines

    def escaped(self, text: str) -> str:
        text = printable(text)
        return text if self.unicode else text.encode("ascii", "backslashreplace").decode()

    def shortened(self, text: str, width: int, keeps_start: bool = False) -> str:
        """Cut the middle out of text that is too wide. Labels usually differ at their ends."""
        text = self.escaped(text)
        if cell_len(text) <= width:
            return text
        tail = 0 if keeps_start else (width - 2) // 2
        return f"{set_cell_size(text, width - 2 - tail)}..{set_cell_size(text[::-1], tail)[::-1]}"

    def _block_lines(self, block: Block) -> Iterator[str]:
        match block:
            case Text(text, style, lead):
                yield from self._wrapped(text, style, lead)
            case LabelledText(label, text, style, label_style):
                yield from self._wrapped(text, style, label.ljust(LABEL_WIDTH), label_style)
            case Card(title, fields, link):
                yield ""
                yield from self._block_lines(title)
                for field in fields:
                    text = f"{field.text} {link}" if link and field is fields[-1] else field.text
                    yield from self._wrapped(text, "", f"  {field.label}".ljust(LABEL_WIDTH))
                yield ""
            case Code(lines):
                yield from map(self.escaped, lines)
            case Table():
                layout = _fitted(block, self)
                heading, *rows = layout.lines()
                yield from (self._styled(heading, "strong"), *rows)
                for key in layout.keys:
                    yield from self._wrapped(key, "")

    def _wrapped(
        self, text: str, style: Style, lead: str = "", lead_style: Style = ""
    ) -> Iterator[str]:
        margin = self._styled(lead, lead_style)
        console = Console(file=io.StringIO(), force_jupyter=False)
        for line in rich_text.Text(self.escaped(text)).wrap(console, self.width - len(lead)):
            yield (margin + self._styled(line.plain.rstrip(), style)).rstrip()
            margin = " " * len(lead)

    def _styled(self, text: str, style: Style) -> str:
        return f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if self.color and style and text else text


class _FittedTable:
    """Lays out a table after some of its columns have given way."""

    def __init__(self, table: Table, given_way: Sequence[TableColumn], terminal: Terminal) -> None:
        self._terminal = terminal
        self._columns: list[TableColumn] = []
        self._folded: list[TableColumn] = []
        self.keys: list[str] = []
        for column in table.columns:
            if not any(column is other for other in given_way):
                self._columns.append(column)
            elif column.gives_way == "fold":
                self._folded.append(column)
            elif column.gives_way == "number":
                self._columns.append(self._numbered(column))
        self._wanted = [max(map(cell_len, [c.heading, *c.cells])) for c in self._columns]
        self._least = [
            column.narrowest or 0 if column.fill else min(wanted, column.narrowest or wanted)
            for column, wanted in zip(self._columns, self._wanted, strict=True)
        ]
        self._gap = _COLUMN_GAP
        if self._spare(self._least) < 0:
            self._gap = table.narrowest_gap

    @property
    def fits(self) -> bool:
        return self._spare(self._least) >= 0

    def lines(self) -> Iterator[str]:
        """Yield the heading and rows. Figures are never cut, even if a line is then too long."""
        columns = map(self._padded, self._columns, self._widths())
        for row, cells in enumerate(zip(*columns, strict=True), -1):
            yield (" " * self._gap).join(cells).rstrip()
            if row >= 0 and self._folded:
                yield from self._folded_lines(row)

    def _spare(self, widths: Sequence[int]) -> int:
        return self._terminal.width - sum(widths) - self._gap * (len(widths) - 1)

    def _widths(self) -> list[int]:
        """Give the spare room to shortened columns from the left, and the rest to a filling one."""
        widths = list(self._least)
        for place in sorted(range(len(widths)), key=lambda n: bool(self._columns[n].fill)):
            wanted = self._terminal.width if self._columns[place].fill else self._wanted[place]
            widths[place] = min(wanted, widths[place] + max(self._spare(widths), 0))
        return widths

    def _padded(self, column: TableColumn, width: int) -> Iterator[str]:
        for cell in column.fill(width) if column.fill else [column.heading, *column.cells]:
            text = self._terminal.shortened(cell, width, column.keeps_start)
            space = " " * (width - cell_len(text))
            yield text + space if column.is_text else space + text

    def _folded_lines(self, row: int) -> Iterator[str]:
        line = ""
        for column in self._folded:
            pair = f"  {column.heading}={column.cells[row]}"
            if line and cell_len(line + pair) > self._terminal.width:
                yield line
                line = ""
            line += pair
        yield line

    def _numbered(self, column: TableColumn) -> TableColumn:
        """Replace each cell that is wider than the heading with a number, and note the key."""
        counts = Counter(cell for cell in column.cells if len(cell) > len(column.heading))
        marks = {cell: f"[{n}]" for n, (cell, _) in enumerate(counts.most_common(), 1)}
        key = ", ".join(f"{mark} {cell} ({counts[cell]:,})" for cell, mark in marks.items())
        self.keys += ["", f"{column.heading}s: {key}."] if key else []
        return replace(column, cells=[marks.get(cell, cell) for cell in column.cells])


def _fitted(table: Table, terminal: Terminal) -> _FittedTable:
    """Let columns give way until the table fits. Then bring back those that there is room for."""

    def prepared(column: TableColumn) -> TableColumn:
        heading, *cells = (
            terminal.shortened(text, column.widest) if column.widest else terminal.escaped(text)
            for text in (column.heading, *column.cells)
        )
        return replace(column, heading=heading, cells=cells)

    def layout(priorities: set[int]) -> _FittedTable:
        return _FittedTable(table, [c for c in table.columns if c.priority in priorities], terminal)

    table = table._replace(columns=[*map(prepared, table.columns)])
    given_way: set[int] = set()
    for priority in sorted({c.priority for c in table.columns if c.priority is not None}):
        if not layout(given_way).fits:
            given_way.add(priority)
    for priority in sorted(given_way, reverse=True):
        if layout(given_way - {priority}).fits:
            given_way.remove(priority)
    return layout(given_way)
