"""Describes a page apart from its medium. `terminal` renders it as text, and `html` as markup.

A page is a sequence of blocks. Their text is raw: each renderer escapes it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Style = Literal["", "heading", "strong", "quiet", "good", "doubt", "bad"]


class Text(NamedTuple):
    """A paragraph. Its later lines are indented by the width of `lead`."""

    text: str
    style: Style = ""
    lead: str = ""


class LabelledText(NamedTuple):
    """A labelled paragraph. One without a label continues the one before it."""

    label: str
    text: str
    style: Style = ""
    label_style: Style = "strong"


class Card(NamedTuple):
    """A finding: a title, fields that are set off beneath it, and a link after the last."""

    title: LabelledText
    fields: Sequence[LabelledText]
    link: str | None = None


class Code(NamedTuple):
    """Lines that the reader will copy."""

    lines: Sequence[str]


@dataclass(frozen=True)
class TableColumn:
    """A table's column, and how it gives way if a terminal is too narrow for the table.

    Columns give way one by one, the lowest `priority` first, and those without one never do.
    To give way is to be dropped, to fold into `heading=cell` beneath each row, or to show
    numbers that a key explains.
    """

    heading: str
    cells: Sequence[str]
    is_text: bool = False  # Text is aligned on the left, and figures on the right.
    priority: int | None = None
    gives_way: Literal["drop", "fold", "number"] = "drop"
    narrowest: int | None = None  # If given, its cells may be shortened to this width.
    widest: int | None = None
    keeps_start: bool = False  # A shortened cell loses its end, and not its middle.
    # Draws the heading and cells anew at the width that the other columns leave
    fill: Callable[[int], Sequence[str]] | None = None


class Table(NamedTuple):
    columns: Sequence[TableColumn]
    narrowest_gap: int = 2

    @classmethod
    def of_rows(cls, rows: Iterable[Mapping[str, str]], texts: Collection[str] = ()) -> "Table":
        """Make a table of one or more rows by heading. The first column and `texts` are text."""
        rows = list(rows)
        return cls(
            [
                TableColumn(heading, [row[heading] for row in rows], not place or heading in texts)
                for place, heading in enumerate(rows[0])
            ]
        )

    def with_column(self, column_heading: str, /, **changes: Any) -> "Table":
        """Change some attributes of the column with that heading, if there is one."""
        return self._replace(
            columns=[
                replace(column, **changes) if column.heading == column_heading else column
                for column in self.columns
            ]
        )

    def without(self, heading: str) -> "Table":
        return self._replace(columns=[c for c in self.columns if c.heading != heading])

    def dropping(self, *headings: str) -> "Table":
        """Let these columns be dropped, in this order."""
        table = self
        for priority, heading in enumerate(headings):
            table = table.with_column(heading, priority=priority)
        return table


Block = Text | LabelledText | Card | Code | Table
GAP = Text("")  # A blank line
