"""A header line, or --columns → how to cut the rows beneath it and what each cell means."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from pymon.errors import UsageError
from pymon.logs import names
from pymon.logs.names import Field

SPACES = " "
DELIMITERS = (",", ";", "\t", "|", SPACES)
# Cheap to test on every line, and true of every header.
HINT = r"(?i)util|utl|mem|pow|pwr|temp|tmptr|sm|cl(oc)?k|gract|usage|load|fb|vram|tenso|drama|gpu"
_LONGEST_HEADER = 1 << 15


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: tuple[str, ...]
    fields: tuple[Field | None, ...]
    tool: str = "CSV"
    # A spreadsheet that took each line for one cell has put quotes around it.
    quotes_protect: bool = True

    @property
    def known(self) -> int:
        return sum(field is not None for field in self.fields)

    def has(self, *targets: str) -> bool:
        return any(field and field.target in targets for field in self.fields)

    @property
    def has_readings(self) -> bool:
        return any(field and field.is_reading for field in self.fields)


@lru_cache(maxsize=4096)
def parse_header(line: str) -> Layout | None:
    # A command that the shell has echoed names fields too, but its output may go elsewhere.
    if len(line) > _LONGEST_HEADER or "--query-" in line:
        return None
    line = line.rstrip("\n").strip(" ").lstrip("#").strip(" ")
    wrapped = re.fullmatch(r'"([^"]*)"', line)
    layouts = [
        _layout(cut(wrapped[1] if wrapped else line, delimiter), delimiter, not wrapped)
        for delimiter in DELIMITERS
    ]
    best = max(layouts, key=lambda layout: layout.known)
    if best.delimiter == SPACES and layouts[0].known == len(layouts[0].names) == 1:
        best = layouts[0]  # "GPU utilization" is one name.
    # Prose has such words too, among many others.
    enough = 0.5 * len(best.names) if best.delimiter == SPACES else min(2, len(best.names) / 2)
    return best if best.has_readings and (best.known >= enough or best.tool != "CSV") else None


def given_layout(columns: str | Sequence[str], delimiter: str) -> Layout:
    listed = columns.split(",") if isinstance(columns, str) else list(columns)
    if listed:
        listed[0] = listed[0].removeprefix("--query-gpu=")
    layout = _layout(listed, delimiter)
    if not layout.has_readings:
        raise UsageError(
            f"--columns {','.join(listed)} names nothing that pymon reads. Give the log's fields "
            "in order, as they were given to nvidia-smi: --columns utilization.gpu,memory.used"
        )
    return layout


def cut(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        # A unit belongs to the word before it.
        return re.findall(r"\S+(?: [\[(]\S+[\])]| %| MiB| W| MHz)?(?!\S)", line)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _layout(cells: list[str], delimiter: str, quotes_protect: bool = True) -> Layout:
    cells = [cell.strip().lstrip("#").strip() for cell in cells]
    lowered = [cell.lower() for cell in cells]
    fields = [names.meaning(cell) for cell in cells]
    tool = "CSV"
    if "gpu" in lowered and names.DMON_ONLY & set(lowered):
        tool, fields = "nvidia-smi dmon", [names.DMON.get(cell) for cell in lowered]
    elif lowered[:1] == ["entity"] or len(names.DCGM.keys() & set(lowered)) > 0:
        tool = "dcgmi dmon"
    return Layout(delimiter, tuple(cells), tuple(fields), tool, quotes_protect)
