"""Points in the past, as people write them."""

import re
import time
from datetime import datetime

import click

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def moment(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Unix seconds of `30d` ago, or of `2026-01-31` in local time."""
    if text is None:
        return None
    if age := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([shdwy]|min)", text):
        return max(time.time() - float(age[1]) * _UNIT_S[age[2][0]], 86400.0)
    try:
        if "-" in text:
            return max(datetime.fromisoformat(text).timestamp(), 86400.0)
    except (ValueError, OverflowError):
        pass
    # A bare m could be minutes or months, and one of those mistakes deletes everything.
    raise click.BadParameter(
        f"{text!r} is no age or date. Write one like 90d, 12h, 30min, 4w, 1y or 2026-01-31."
    )
