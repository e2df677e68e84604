"""The journal's lines."""

import re
from typing import Any

from pymon.schema import FORMAT_VERSION, SAMPLED_TABLES, TABLES

Row = dict[str, Any]

_CAN_BE_PARTIAL = ("gpu", "host")
_CELLS = {
    table: [column.name for column in columns if column.name not in ("time", "node", "attempt")]
    for table, columns in TABLES.items()
}
# Controls, and the stand-ins that Python decodes stray bytes to.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\udc80-\udcff]")


def escape(text: str) -> str:
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def header(node: str, attempt: int, tables: tuple[str, ...] = (*SAMPLED_TABLES,)) -> str:
    lines = [f"#pymon-journal\t{FORMAT_VERSION}\t{escape(node)}\t{attempt}"]
    for table in tables:
        when = ["time", "partial"] if table in _CAN_BE_PARTIAL else ["time"]
        lines.append("\t".join([f"#{table}", *when, *_CELLS[table]]))
    return "\n".join(lines) + "\n"


def lines(table: str, time_ms: int, rows: list[Row], partial: bool = False) -> str:
    """Text in the rows is already escaped. A column that a row lacks is null."""
    start = f"{table}\t{time_ms}\t"
    if table in _CAN_BE_PARTIAL:
        start += "1\t" if partial else "0\t"
    names = _CELLS[table]
    return "".join(
        start
        + "\t".join(["" if cell is None else f"{cell}" for cell in map(row.get, names)])
        + "\n"
        for row in rows
    )


class EventLog:
    """Events wait here, from any thread, for the next write to the journal."""

    def __init__(self) -> None:
        self._waiting: list[Row] = []

    def add(self, kind: str, message: str, code: int | None = None, gpu: Row | None = None) -> None:
        self._waiting.append(
            {**(gpu or {}), "kind": kind, "code": code, "message": escape(message)}
        )

    def take(self) -> list[Row]:
        taken = self._waiting[:]
        del self._waiting[: len(taken)]
        return taken
