"""Formats figures and lists for people to read, in ASCII, and escapes untrusted text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby

_SHORT_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def duration(seconds: float) -> str:
    """Format as `250ms`, `4.5s`, `4m 10s`, `2h 5m` or `3d 4h`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.0005 else "0s"
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return _two_units(whole, 60, "m", "s")
    minutes = round(seconds / 60)
    if minutes < 48 * 60:
        return _two_units(minutes, 60, "h", "m")
    return _two_units(round(seconds / 3600), 24, "d", "h")


def spelled_duration(seconds: float) -> str:
    """Format in one rounded unit, for a sentence: `45 seconds`, `30 minutes` or `2.5 hours`."""
    if seconds >= 3 * 86400:
        return f"{seconds / 86400:.0f} days"
    if seconds >= 2 * 3600:
        return f"{round(seconds / 3600, 1):g} hours"
    if seconds >= 2 * 60:
        return f"{round(seconds / 60, 1 if seconds < 600 else 0):g} minutes"
    return count(max(round(seconds), 1), "second")


def _two_units(count: int, per_large: int, large: str, small: str) -> str:
    whole, rest = divmod(count, per_large)
    return f"{whole}{large} {rest}{small}" if rest else f"{whole}{large}"


def amount(value: float) -> str:
    """Format with two or three significant digits, without an exponent."""
    if value == 0 or value >= 99.95:
        return f"{value:,.0f}"
    if value >= 0.995:
        return f"{value:.1f}"
    return f"{value:.2f}" if value >= 0.095 else f"{value:.3f}" if value >= 0.0005 else "<0.001"


def gpu_time(hours: float) -> str:
    """Format as `3.1 GPU-hours`, or under an hour as `25 GPU-minutes`."""
    if hours >= 0.995:
        return f"{amount(hours)} GPU-hours"
    if 0 < (minutes := hours * 60) < 0.095:
        return "under 0.1 GPU-minutes"
    return f"{minutes:.{0 if minutes >= 9.95 or not minutes else 1}f} GPU-minutes"


def size(mib: float) -> str:
    if mib < 1024:
        return f"{mib:.0f} MiB"
    return f"{amount(mib / 1024).removesuffix('.0')} GiB"


def energy(wh: float) -> str:
    return f"{amount(wh)} Wh" if wh < 1000 else f"{amount(wh / 1000)} kWh"


def joules(amount_j: float) -> str:
    for unit, size_j in (("MJ", 1e6), ("kJ", 1e3)):
        if amount_j >= size_j:
            return f"{amount(amount_j / size_j)} {unit}"
    return f"{amount(amount_j)} J"


def small_joules(amount_j: float) -> str:
    """Format with three digits down to millijoules, which a token or an image may take."""
    return f"{figure(amount_j * 1000)} mJ" if amount_j < 0.9995 else joules(amount_j)


def figure(value: float) -> str:
    """Format with at least three significant digits, for figures that are ranked."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def step_time(seconds: float) -> str:
    """Format with three digits, down to microseconds, because a few percent matter here."""
    if 0 < seconds < 0.0009995:
        return f"{seconds * 1e6:.3g}us"
    if seconds >= 99.95:
        return duration(seconds)
    return f"{seconds:.3g}s" if seconds >= 0.9995 else f"{seconds * 1000:.3g}ms"


def percent(pct: float) -> str:
    return "<1%" if 0 < pct <= 0.5 else f"{pct:.0f}%"


def whole_shares(percents: Mapping[str, float], total: int = 100) -> dict[str, int]:
    """Round percentages so that they add up to `total`. The largest remainders are rounded up."""
    whole = {part: int(pct) for part, pct in percents.items()}
    by_remainder = sorted(percents, key=lambda part: whole[part] - percents[part])
    for part in by_remainder[: max(total - sum(whole.values()), 0)]:
        whole[part] += 1
    return whole


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listing(items: Sequence[str], most: int = 4) -> str:
    """Join as `a, b and c`, or as `a, b, c and 5 more`."""
    if len(items) > most:
        return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Format numbers as Slurm does: `0-3,6`."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts if len(parts) <= most else [*parts[: most - 1], "..."])


def natural_order(name: str | None) -> list[str | int]:
    """Give a sort key that puts node2 before node10."""
    parts = re.split(r"([0-9]{1,18})", name or "")
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def iso_time(moment: datetime) -> str:
    """Format for JSON: `2026-01-31T14:25:01.000Z`."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def cut(text: str, most: int) -> str:
    """Keep that many characters of a longer text, and add three dots."""
    return text if len(text) <= most else f"{text[:most]}..."


def printable(text: str) -> str:
    """Return the text on one line, escaping whatever could control a terminal or hide text.

    That covers control characters, bidirectional overrides, invisible characters and the bytes of
    a file name that could not be decoded.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # How Python carries an undecodable byte
        code -= 0xDC00
    if code <= 0xFF:
        return _SHORT_ESCAPES.get(char, f"\\x{code:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
