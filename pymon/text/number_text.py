"""Reads numbers as programs print them, with a decimal point or comma and thousands marks."""

import re

POINT, COMMA = ".", ","


def _form(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    mark = f"[{thousands_mark}'_ \u00a0\u202f]"
    grouped = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+"
    return re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|{grouped})(?:[{decimal_mark}](?P<fraction>\d*))?"
        r"(?P<exponent>(?:[eE][-+]?\d+)?)"
    )


_FORMS = {POINT: _form(POINT, COMMA), COMMA: _form(COMMA, POINT)}


def readings(text: str) -> dict[str, float]:
    """Return the text's value under each decimal mark with which it is one number.

    "0,123" has one reading and the list "1,2,3" has none. "1,234" has two that differ.
    """
    values = {}
    for mark, form in _FORMS.items():
        if (parts := form.fullmatch(text)) and (parts["whole"] or parts["fraction"]):
            whole = re.sub(r"\D", "", parts["whole"])
            values[mark] = float(
                f"{parts['sign']}{whole}.{parts['fraction'] or ''}{parts['exponent']}"
            )
    return values


def whole_number(text: str | None) -> int | None:
    """Parse plain ASCII digits that fit in 64 bits. Anything else gives None."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None
