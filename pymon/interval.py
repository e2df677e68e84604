"""Intervals and idle limits as people write them. spank/interval.c accepts the same text."""

import re
from contextlib import suppress
from typing import NamedTuple

from pymon.errors import UsageError

DEFAULT_MS = 5_000
SHORTEST_MS = 100
LONGEST_MS = 3_600_000
SHORTEST_IDLE_MS = 60_000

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


class IdleRule(NamedTuple):
    """Says for how long all of a job's GPUs may be idle, and whether the job is then ended."""

    seconds: float
    cancel: bool


def parse_idle_rule(text: str, shortest_ms: int = SHORTEST_IDLE_MS) -> IdleRule | None:
    """Parse `15m` or `15m,cancel`. `off` gives None."""
    if text == "off":
        return None
    time = text.removesuffix(",cancel")
    # The unit is required: Slurm's users would take a bare 120 for minutes.
    with suppress(UsageError):
        if time.endswith(("s", "m", "h")) and (milliseconds := parse_interval(time)) >= shortest_ms:
            return IdleRule(milliseconds / 1000, cancel=time != text)
    raise UsageError(
        f"{text!r} is not a limit on idle time. Give at least 1m, with its unit (s, m or h): "
        "15m to be warned, 15m,cancel to end the job too, or off."
    )
