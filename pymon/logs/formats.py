"""Finds the rows among a log's lines, in tables with a header or in nvidia-smi's box table."""

import re
from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pymon.arrays import Flags, Indices
from pymon.logs import headers
from pymon.logs.cells import QUOTED_COMMA, TimeKind, Times, parse_timestamps
from pymon.logs.headers import SPACES, Layout
from pymon.logs.names import PROCESS, TIME, Field
from pymon.logs.rows import Rows
from pymon.logs.text import distinct, groups, matching, split_lines, take

_HAS_NUMBER = r'(^|[,;\t|])[ "]*[-+.]?\d|\d\s+[-\dN]|\s\s\d'
_BLANK = r'^([\s,;|"]*|"?sep=."?\s*)$'
# Every header matches this, so other lines need not be parsed.
_HEADER_WORD = (
    r"(?i)util|utl|mem|pow|pwr|temp|tmptr|sm|cl(oc)?k|gract|usage|load|fb|vram|tenso|drama|gpu"
)
# A space inside a cell: before a unit, in dcgmi's "GPU 0", or between a date and a time
_INNER_SPACE = r"(?i)(\d) (%|MiB|W|MHz)|^\s*(GPU|GPU-I|GPU-CI) +(\d)|(\d[-/]\d\d) (\d\d?:\d\d)"
_CAPTION = r"(?i)[\] -]+gpu[a-z ]*:\s*$"  # As in "[2026-03-14 23:58:00] GPU status:"
_PROTECTED_SPACE = "\x02"
_MAX_LAYOUTS = 64
_SAMPLE_LINES = 400

# The box table gives each GPU two lines.
_BOX_FIRST = (
    r"^\s*\|\s+(?P<gpu_index>\d+)\s+(?P<name>\S.*?)\s+(?:On|Off|N/A|ERR!|TCC|WDDM|MCDM)\s*"
    r"\|\s*(?P<slot>\S+:\S+).*\|.*\|"
)
_BOX_SECOND = (
    r"^\s*\|\s*\S+\s+(?P<temperature_c>\S+)\s+\S+\s+(?P<power_w>N/A|[^\s/]+)\s*/\s*"
    r"(?P<power_limit_w>\S+)\s*\|\s*(?:(?P<memory_used_mib>\d+MiB)\s*/\s*"
    r"(?P<memory_total_mib>\d+MiB)|[^|0-9]*)\s*\|\s*(?P<util_pct>\d+%|N/A|ERR!)[^|]*\|"
)
_BOX_FRAME = r"^\s*([|+].*[|+]\s*)?$"
_BOX_TARGETS = tuple(re.findall(r"\(\?P<(\w+)>", _BOX_FIRST + _BOX_SECOND))
_BOX_LAYOUT = Layout("|", _BOX_TARGETS, tuple(map(Field, _BOX_TARGETS)))


class FormatReader(ABC):
    """Reads one format, a block of lines at a time."""

    layout: Layout | None = None  # The first header, if the format is a table
    tasks: frozenset[str] = frozenset()  # The nodes that are named after srun's tasks

    @abstractmethod
    def read(self, lines: pa.Array, first_number: int, rows: Rows) -> None:
        """Add the samples in these lines to `rows`, and count the lines that are skipped."""

    def close(self, rows: Rows) -> None:  # noqa: B027
        """Add a last sample, which further lines could have continued."""


class _DateLines:
    """Gives rows the time on the nearest line above them that holds only a time, as from `date`."""

    def __init__(self) -> None:
        self._indices = np.full(1, -1)
        self._times = Times(TimeKind.FULL, np.full(1, np.nan), np.full(1, np.nan))
        self.seen = False

    def find(self, lines: pa.Array, candidates: Indices) -> Indices:
        """Remember the times among a new block's candidate lines, and return the other lines."""
        likely = candidates[matching(take(lines, candidates), r"\d:\d\d")]
        bare = pc.replace_substring_regex(take(lines, likely), _CAPTION, "")
        old, new = self._times, parse_timestamps(bare)
        found = new.known & (new.kind > TimeKind.TIME_IN_HOUR)
        self.seen |= bool(found.any())
        # The previous block's last time holds until this block's first.
        self._indices = np.append(-1, likely[found])
        self._times = Times(
            new.kind if found.any() else old.kind,
            np.append(old.day_first[-1], new.day_first[found]),
            np.append(old.month_first[-1], new.month_first[found]),
        )
        return candidates[~np.isin(candidates, likely[found])]

    def times_of(self, indices: Indices) -> Times:
        above = np.searchsorted(self._indices, indices) - 1
        kind, day_first, month_first = self._times
        return Times(kind, day_first[above], month_first[above])


class BoxReader(FormatReader):
    """Reads the box table that plain `nvidia-smi` prints, appended to a file in a loop."""

    MARK = _BOX_SECOND

    def __init__(self) -> None:
        self._dates = _DateLines()
        self._carried = split_lines("")  # A GPU's first line, if the previous block ended with it
        self.tables = 0

    def read(self, lines: pa.Array, first_number: int, rows: Rows) -> None:
        self.tables += int(matching(lines, r"^\s*\| NVIDIA-SMI ").sum())
        first_number -= len(self._carried)
        lines = pa.concat_arrays([self._carried, lines])
        is_first, is_second = matching(lines, _BOX_FIRST), matching(lines, _BOX_SECOND)
        skipped = is_first | is_second
        self._carried = lines[:0]
        if is_first[-1]:
            self._carried, skipped[-1] = lines[-1:], False
        skipped[self._dates.find(lines, np.flatnonzero(~matching(lines, _BOX_FRAME)))] = True
        filled = np.flatnonzero(matching(lines, r"\S"))
        paired = np.flatnonzero(is_first[filled[:-1]] & is_second[filled[1:]])
        firsts, seconds = filled[paired], filled[paired + 1]
        if len(firsts):
            cells = pc.extract_regex(take(lines, firsts), _BOX_FIRST).flatten()
            cells += pc.extract_regex(take(lines, seconds), _BOX_SECOND).flatten()
            [columns], valid = rows.parse(_BOX_LAYOUT, dict(enumerate(cells)))
            if self._dates.seen:
                rows.set_times(columns, self._dates.times_of(firsts))
            rows.add(columns, first_number + firsts, valid)
            skipped[firsts[valid]] = skipped[seconds[valid]] = False
        rows.skip(lines, np.flatnonzero(skipped), first_number)


class TableReader(FormatReader):
    """Reads CSV and the output of both dmon commands. A new header applies unless `fixed`."""

    layout: Layout

    def __init__(self, layout: Layout, fixed: bool = False) -> None:
        self.layout = layout
        self._fixed = fixed
        self._layouts = [layout]
        self._current = 0  # An index into `_layouts`, or _MAX_LAYOUTS if there were too many
        self._dates = _DateLines()

    def read(self, lines: pa.Array, first_number: int, rows: Rows) -> None:
        wordy = np.flatnonzero(~matching(lines, _HAS_NUMBER))
        layout_numbers, handled = self._follow_headers(_find_headers(lines, wordy), len(lines))
        handled[wordy[matching(take(lines, wordy), _BLANK)]] = True
        if self.layout.tool != headers.CSV:  # dmon prints a line of units under each header.
            handled[wordy[matching(take(lines, wordy), r"(?i)^\s*(#|id\b)")]] = True
        batches = []
        candidates = np.flatnonzero(~handled)
        for number, group in groups(layout_numbers[candidates]):
            if number == _MAX_LAYOUTS or (layout := self._layouts[number]).has(PROCESS):
                continue
            fitting, cells = _split_cells(take(lines, candidates[group]), layout)
            if len(indices := candidates[group][fitting]):
                parts, valid = rows.parse(layout, cells)
                batches += [(columns, indices, valid) for columns in parts]
                handled[indices[valid]] = True
        rows.skip(lines, self._dates.find(lines, np.flatnonzero(~handled)), first_number)
        for columns, indices, valid in batches:
            if TIME not in columns and self._dates.seen:
                rows.set_times(columns, self._dates.times_of(indices))
            rows.add(columns, first_number + indices, valid)

    def _follow_headers(
        self, found: list[tuple[Layout, Indices]], count: int
    ) -> tuple[Indices, Flags]:
        """Return the number of the layout that applies to each line, and which are headers."""
        numbers = np.full(count, -1)
        for layout, indices in found:
            if len(layout.fields) == 1 and len(self.layout.fields) > 1:
                continue  # A single word amid a wider table is a message, not a header.
            if self._fixed:
                layout = self.layout
            elif layout not in self._layouts and len(self._layouts) < _MAX_LAYOUTS:
                self._layouts.append(layout)
            numbers[indices] = (
                self._layouts.index(layout) if layout in self._layouts else _MAX_LAYOUTS
            )
        is_header = numbers >= 0
        above = np.maximum.accumulate(np.where(is_header, np.arange(count), -1))
        numbers = np.where(above >= 0, numbers[above], self._current)
        self._current = int(numbers[-1])
        return numbers, is_header


def sample_rows(lines: pa.Array) -> list[str]:
    """Return an evenly spaced sample of the lines that hold numbers."""
    indices = np.flatnonzero(matching(lines, _HAS_NUMBER))
    sample = take(lines, indices[:: len(indices) // _SAMPLE_LINES + 1])
    return [line.strip()[: 1 << 15] for line in sample.to_pylist()]


def best_header(lines: pa.Array) -> Layout | None:
    """Return the first header, preferring one that has valid rows and several columns."""

    def merit(header: tuple[Layout, Indices]) -> tuple[bool, bool, int]:
        layout, indices = header
        fitting, cells = _split_cells(lines[indices[0] + 1 :][:_SAMPLE_LINES], layout)
        has_rows = len(fitting) > 0 and bool(Rows().parse(layout, cells)[1].any())
        return has_rows, len(layout.fields) > 1, -int(indices[0])

    found = _find_headers(lines, np.flatnonzero(~matching(lines, _HAS_NUMBER)))
    candidates = [header for header in found if not header[0].has(PROCESS)][:_MAX_LAYOUTS]
    return max(candidates, key=merit)[0] if candidates else None


def lists_processes(lines: pa.Array) -> bool:
    found = _find_headers(lines, np.flatnonzero(~matching(lines, _HAS_NUMBER)))
    return any(layout.has(PROCESS) for layout, _ in found)


def _find_headers(lines: pa.Array, candidates: Indices) -> list[tuple[Layout, Indices]]:
    """Return each distinct header among the candidate lines, with the indices where it occurs."""
    likely = candidates[matching(take(lines, candidates), _HEADER_WORD)]
    texts, codes = distinct(take(lines, likely))
    return [
        (layout, likely[group])
        for code, group in groups(codes)
        if (layout := headers.parse_header(texts[code].as_py()))
    ]


def _split_cells(lines: pa.Array, layout: Layout) -> tuple[Indices, dict[int, pa.Array]]:
    """Return which lines have the layout's number of cells, and their cells by column number."""
    width = len(layout.fields)
    protects_spaces = layout.delimiter == SPACES and layout.tool != headers.SMI_DMON
    if protects_spaces:
        lines = pc.replace_substring_regex(lines, _INNER_SPACE, rf"\1\3\5{_PROTECTED_SPACE}\2\4\6")
    if layout.delimiter == SPACES:
        cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    else:
        if matching(lines, '"').any():
            lines = split_lines("".join(_remove_quotes(line, layout) for line in lines.to_pylist()))
        cells = pc.split_pattern(lines, layout.delimiter)
        if (np.diff(np.from_dlpack(cells.offsets)) != width).sum() > 0.4 * len(lines):
            # The rows may end with a delimiter while the header does not, or the other way round.
            lines = pc.replace_substring_regex(lines, rf"[ \{layout.delimiter}]+\n", "\n")
            cells = pc.split_pattern(lines, layout.delimiter)
            width = max(column for column, name in enumerate(layout.names, 1) if name)
    offsets = np.from_dlpack(cells.offsets).astype(np.intp)
    fitting = np.flatnonzero(np.diff(offsets) == width)
    columns = {}
    for column, field in enumerate(layout.fields):
        if field:
            columns[column] = take(cells.values, offsets[fitting] + column)
            if protects_spaces:
                columns[column] = pc.replace_substring(columns[column], _PROTECTED_SPACE, " ")
    return fitting, columns


def _remove_quotes(line: str, layout: Layout) -> str:
    """Unquote one line. In a CSV reader, a stray quote would swallow the lines after it."""
    parts = line.split('"')
    if not layout.quoted_lines:
        parts[1::2] = [part.replace(layout.delimiter, QUOTED_COMMA) for part in parts[1::2]]
    return " ".join(parts)
