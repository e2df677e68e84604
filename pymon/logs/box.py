"""The box table that plain `nvidia-smi` prints, appended in a loop. A GPU takes two lines."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pymon.logs.date_lines import DateLines
from pymon.logs.header import Layout
from pymon.logs.lines import matching, split_lines, take
from pymon.logs.names import Field
from pymon.logs.rows import Rows

_FIRST = (
    r"^\s*\|\s+(?P<gpu_index>\d+)\s+(?P<name>\S.*?)\s+(?:On|Off|N/A|TCC|WDDM|MCDM)\s*"
    r"\|\s*\S+:\S+.*\|.*\|"
)
_SECOND = (
    r"^\s*\|\s*\S+\s+(?P<temperature_c>\S+)\s+\S+\s+(?P<power_w>N/A|[^\s/]+)\s*/\s*"
    r"(?P<power_limit_w>\S+)\s*\|\s*(?:(?P<memory_used_mib>\d+MiB)\s*/\s*"
    r"(?P<memory_total_mib>\d+MiB)|[^|0-9]*)\s*\|\s*(?P<util_pct>\d+%|N/A|ERR!)[^|]*\|"
)
_FRAME = r"^\s*([|+].*[|+]\s*)?$"
_TARGETS = tuple(re.findall(r"\(\?P<(\w+)>", _FIRST + _SECOND))
_LAYOUT = Layout("|", _TARGETS, tuple(map(Field, _TARGETS)))


def count_gpu_lines(lines: pa.Array) -> int:
    return int(matching(lines, _SECOND).sum())


class BoxReader:
    tool = "nvidia-smi's table"

    def __init__(self) -> None:
        self._dates = DateLines()
        self._carried = split_lines(b"")

    def read(self, lines: pa.Array, first_number: int, rows: Rows) -> None:
        first_number -= len(self._carried)
        lines = pa.concat_arrays([self._carried, lines])
        is_first, is_second = matching(lines, _FIRST), matching(lines, _SECOND)
        self._carried = lines[len(lines) - int(is_first[-1]) :]
        filled = np.flatnonzero(~matching(lines, r"^\s*$"))
        paired = np.flatnonzero(is_first[filled[:-1]] & is_second[filled[1:]])
        firsts, seconds = filled[paired], filled[paired + 1]
        foreign = np.flatnonzero(~matching(lines, _FRAME))
        spoilt = is_first | is_second
        spoilt[-1] &= not is_first[-1]
        spoilt[foreign[~self._dates.find(lines, foreign)]] = True
        if len(firsts):
            cells = pc.extract_regex(take(lines, firsts), _FIRST).flatten()
            cells += pc.extract_regex(take(lines, seconds), _SECOND).flatten()
            (columns,), sound = rows.convert(_LAYOUT, dict(enumerate(cells)))
            if self._dates.seen:
                rows.put_times(columns, self._dates.times_of(firsts))
            rows.add(columns, first_number + firsts, sound)
            spoilt[firsts[sound]] = spoilt[seconds[sound]] = False
        rows.skip(lines, np.flatnonzero(spoilt), first_number)
