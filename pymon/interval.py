"""Sampling intervals as people write them. spank/interval.c accepts exactly the same text."""

import re

from pymon.errors import UsageError

DEFAULT_MS = 5_000
SHORTEST_MS = 100
LONGEST_MS = 3_600_000

_FORM = re.compile(r"([0-9]{1,9})(?:\.([0-9]{1,6}))?(ms|s|m|h)?")
_UNIT_MS = {"ms": 1, "s": 1_000, None: 1_000, "m": 60_000, "h": 3_600_000}


def parse_interval(text: str) -> int:
    """Whole milliseconds in `5s`, `5`, `1.5s`, `500ms`, `2m` or `1h`."""
    form = _FORM.fullmatch(text)
    if form:
        whole, fraction, unit = form.groups()
        millionths = int((fraction or "").ljust(6, "0"))
        milliseconds = int(whole) * _UNIT_MS[unit] + millionths * _UNIT_MS[unit] // 1_000_000
        if milliseconds > 0:
            return milliseconds
    raise UsageError(f"{text!r} is not an interval. Write one like 5s, 1.5s, 500ms or 2m.")
