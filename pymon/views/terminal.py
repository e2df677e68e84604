"""Lays out text and tables with rich, for a terminal's width, colours and encoding."""

import io
import locale
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pymon.words import printable

GAP = 2  # Between a table's columns
NARROWEST = 60
LABEL_WIDTH = 10
_NARROWEST_FIRST_COLUMN = 8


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


class Page:
    """Collects lines of text. It escapes all that it is given, and reads none of it as markup."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self._lines: list[str] = []
        self._console = Console(
            file=io.StringIO(),
            width=terminal.width,
            height=1,  # Without it, rich ignores the width where TERM is dumb.
            color_system="standard" if terminal.color else None,
            force_jupyter=False,
        )

    def __str__(self) -> str:
        return "\n".join(self._lines).strip("\n")

    def blank(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def paragraph(self, text: str, style: str = "", lead: str = "", lead_style: str = "") -> None:
        """Add wrapped text after `lead`, with later lines indented to match."""
        margin = Text(lead, lead_style)
        for line in self._text(text, style).wrap(self._console, self.terminal.width - len(lead)):
            self._print(Text.assemble(margin, line))
            margin = Text(" " * len(lead))

    def lines(self, lines: Sequence[str], style: str = "") -> None:
        """Add lines that are already laid out. They are neither wrapped nor cut."""
        with self._console.capture() as capture:
            self._console.print(*(self._text(t, style) for t in lines), sep="\n", soft_wrap=True)
        self._lines += capture.get().splitlines()

    def field(self, label: str, text: str, style: str = "", label_style: str = "bold") -> None:
        self.paragraph(text, style, label.ljust(LABEL_WIDTH), label_style)

    def table(self, rows: Sequence[Sequence[str]], align: str) -> None:
        """Add a table whose first row is its heading. `align` has < or > for each column.

        If it is too wide, the first column is shortened, and then the right edge is cut off.
        """
        # The gaps are part of the cells, because rich's releases differ in how they count padding.
        first_width, *widths = self.widths(rows)
        widths = [GAP + width for width in widths]
        room = max(self.terminal.width - sum(widths), _NARROWEST_FIRST_COLUMN)
        widths.insert(0, min(first_width, room))
        table = Table.grid()
        table.width = sum(widths)  # Otherwise rich would cut digits off to make it fit.
        for side, width in zip(align, widths, strict=True):
            table.add_column(justify="left" if side == "<" else "right", width=width, no_wrap=True)
        for number, (first, *rest) in enumerate(rows):
            cells = [self.shortened(first, widths[0]), *(" " * GAP + cell for cell in rest)]
            table.add_row(*map(self._text, cells), style=None if number else "bold")
        self._print(table)

    def widths(self, rows: Sequence[Sequence[str]]) -> list[int]:
        """Measure each column in terminal cells."""
        columns = zip(*rows, strict=True)
        return [max(cell_len(self._escaped(cell)) for cell in column) for column in columns]

    def shortened(self, text: str, width: int) -> str:
        """Cut the middle out of text that is too wide. Labels usually differ at their ends."""
        text = self._escaped(text)
        if cell_len(text) <= width:
            return text
        tail = (width - 2) // 2
        return f"{set_cell_size(text, width - 2 - tail)}..{set_cell_size(text[::-1], tail)[::-1]}"

    def _escaped(self, text: str) -> str:
        text = printable(text)
        return text if self.terminal.unicode else text.encode("ascii", "backslashreplace").decode()

    def _text(self, text: str, style: str = "") -> Text:
        return Text(self._escaped(text), style)

    def _print(self, content: Text | Table) -> None:
        with self._console.capture() as capture:
            self._console.print(content, no_wrap=True, overflow="crop")
        self._lines += [line.rstrip() for line in capture.get().splitlines()]
