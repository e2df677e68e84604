"""Parses a column of cells into numbers in the schema's unit, or into times."""

import re
from contextlib import suppress
from datetime import UTC
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pymon.arrays import Flags, Floats
from pymon.logs.names import ELAPSED, REASONS, TIME, UNITS, Field, unit_scales
from pymon.logs.text import distinct
from pymon.text.number_text import COMMA, POINT, readings

# A cell such as [N/A] is NaN. One that cannot be parsed is INVALID, and its line is skipped.
INVALID = -np.inf
QUOTED_COMMA = "\x01"  # Replaces a delimiter that is inside quotes

_UNKNOWN = re.compile(
    r"|-+|\?+|\[[^\]0-9]*\]|#?n/?a|nan|null|none|err!?|error|unknown( error)?|not (supported|found)"
    r"|gpu is lost|gpu requires reset|insufficient permissions?"
)
DRIVER_ERROR = r"(?i)gpu is lost|gpu requires reset|unknown error|err!"
_NUMBER = re.compile(r"([-+]?[0-9.,][0-9.,' \u202f]*(?:e[-+]?[0-9]{1,3})?) ?[°\ufffd]?([a-z%]*)")
_BOOLEANS = {"active": 1, "true": 1, "yes": 1, "not active": 0, "false": 0, "no": 0}
_MAX_NUMBER = 1e30

# These patterns only separate a date from its time of day. dateutil parses the date.
_DATE = (
    r"(?P<date>\d{4}[-/._]\d\d?[-/._]\d\d?|\d\d?(?P<mark>[-/.])\d\d?[-/.](?:\d{4}|\d\d)"
    r"|(?:[a-z]+\.?,? +)?(?:[a-z]{3,}\.? +\d\d?[a-z.]{0,2},? |\d\d?[a-z.]{0,2}[ -][a-z]{3,}[ ,.-]+)"
    r"(?:\d{4}|\d\d))"
)
_FRACTION = r"(?:[.,:_](?P<fraction>\d{1,9}))?"
_CLOCK = rf"(?P<hour>\d\d?)[:.h_-](?P<minute>\d\d)(?:[:.m_-](?P<second>\d\d)s?{_FRACTION})?"
_AM_PM = r" ?(?:(?P<am_pm>[ap])\.?m\.?)?"
_ZONE = r"(?: ?[a-z]{1,5})?(?: ?(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_TIMESTAMPS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_DATE}(?:(?:[ t_,-]+| at ){_CLOCK}{_AM_PM}{_ZONE})?",
        r"(?P<date>(?:19|2[01])\d{6})"  # 20260314 23:58:00
        rf"(?:[ t_-]*(?P<hour>\d\d):?(?P<minute>\d\d):?(?P<second>\d\d){_FRACTION}{_ZONE})?",
        rf"(?P<date>[a-z][a-z., ]+ \d\d?[a-z.]{{0,2}}) {_CLOCK}{_AM_PM}{_ZONE} (?P<year>\d{{4}})",
        r"(?P<minute>\d\d):(?P<second>\d\d)[.,](?P<fraction>\d{1,3})",  # A spreadsheet's 58:00.2
        rf"(?P<hour>\d{{1,3}}):(?P<minute>\d\d)(?::(?P<second>\d\d){_FRACTION})?{_AM_PM}",
    )
]
_UNIX_TIMES = (5e8, 7e9)  # The years 1985 to 2191
_SPREADSHEET_DAYS = (32_000, 73_000)  # Days since 1900, for the years 1987 to 2099
_SPREADSHEET_1970 = 25_569


def unquote(cell: str) -> str:
    return cell.replace(QUOTED_COMMA, ",").strip(" \t\n\"'")


def is_unknown(cell: str) -> bool:
    return bool(_UNKNOWN.fullmatch(cell.lower()))


class NumberParser:
    """Parses one field's cells, and remembers whether they had units or needed a guess."""

    def __init__(self, field: Field, decimal_comma: bool) -> None:
        self._field = field
        self._scales = unit_scales(field.target)
        self._decimal_comma = decimal_comma
        # nvidia-smi prints these as integers, so the comma in 24,268 marks thousands.
        self._integer = field.target.endswith(("_mib", "_mhz")) and field.unit not in ("gib", "ghz")
        self._parse_cached = lru_cache(1 << 18)(self._parse_cell)
        self.saw_units = bool(field.unit)
        self.guess: str | None = None  # A note on how an ambiguous cell was read

    def parse(self, cells: pa.Array) -> Floats:
        texts, indices = distinct(cells)
        values = self._cast(texts)
        if values is None:
            values = np.array([self._parse_cached(text) for text in texts.to_pylist()], float)
        return values[indices]

    def _cast(self, cells: pa.Array) -> Floats | None:
        """Convert the cells with Arrow, if all are plain numbers with the same unit or none."""
        if self._field.target == REASONS or self._decimal_comma or not len(cells):
            return None
        cells = pc.ascii_trim_whitespace(cells)
        _, space, suffix = cells[0].as_py().partition(" ")
        unit = UNITS.get(suffix.lower(), "?") if space else self._field.unit
        if unit not in self._scales or not pc.all(pc.ends_with(cells, space + suffix)).as_py():
            return None
        if space:
            cells = pc.utf8_slice_codeunits(cells, 0, -len(space + suffix))
        with suppress(pa.ArrowInvalid):
            values: Floats = np.from_dlpack(cells.cast(pa.float64())).astype(float)
            if (np.abs(values) < _MAX_NUMBER).all():
                self.saw_units |= bool(unit)
                return values * self._scales[unit]
        return None

    def _parse_cell(self, cell: str) -> float:
        cell = unquote(cell).lower()
        if is_unknown(cell):
            return np.nan
        if cell.endswith("mhz)"):  # rocm-smi writes (1700Mhz).
            cell = cell.strip("()")
        if self._field.target == REASONS:
            if cell in _BOOLEANS:
                return _BOOLEANS[cell]
            if re.fullmatch("0x[0-9a-f]{1,16}", cell):
                return int(cell, 16) & 0xFFFF
        parts = _NUMBER.fullmatch(cell) if len(cell) < 60 else None
        unit = parts and (UNITS.get(parts[2]) if parts[2] else self._field.unit)
        if not parts or unit is None or unit not in self._scales:
            return INVALID
        self.saw_units |= bool(unit)
        value = self._parse_number(parts[1].strip(), self._integer and unit != "gib")
        return value * self._scales[unit] if abs(value) < _MAX_NUMBER else INVALID

    def _parse_number(self, number: str, integer: bool) -> float:
        """Parse a number, choosing the decimal mark where it is ambiguous, as in 1,234."""
        values = readings(number)
        if len(set(values.values())) < 2:
            return next(iter(values.values()), INVALID)
        if COMMA not in number:
            return values[COMMA if integer and self._decimal_comma else POINT]
        if integer:
            return values[POINT]
        if not self._decimal_comma and not self.guess:
            self.guess = f"In {self._field.target}, {number} is read as {values[COMMA]:g}."
        return values[COMMA]


class TimeKind(IntEnum):
    """Says what a column of times holds, from the least informative to the most."""

    DATE = 0
    TIME_IN_HOUR = 1
    TIME_OF_DAY = 2
    ELAPSED = 3
    FULL = 4


class Times(NamedTuple):
    """Holds seconds under both readings of a date such as 03/09, with NaN for what is no time."""

    kind: TimeKind
    day_first: Floats
    month_first: Floats

    @property
    def known(self) -> Flags:
        return np.isfinite(self.day_first) | np.isfinite(self.month_first)


def parse_times(cells: pa.Array, field: Field, decimal_comma: bool) -> Times:
    """Parse a column as timestamps or as numbers, whichever fits more of its cells."""
    stamps, count = None, 0
    sample = cells[:50].to_pylist() + cells[-50:].to_pylist()
    if (field.target != ELAPSED or not field.unit) and any(map(_parse_timestamp, sample)):
        stamps = parse_timestamps(cells)
        count = int(stamps.known.sum())
        if 2 * count > len(cells):
            return stamps
    kind, seconds = _to_seconds(NumberParser(Field(TIME), decimal_comma).parse(cells), field.unit)
    return (
        stamps if stamps and count >= np.isfinite(seconds).sum() else Times(kind, seconds, seconds)
    )


def parse_timestamps(cells: pa.Array) -> Times:
    """Parse dates and times of day. Cells that are not of the commonest kind become NaN."""
    first = _parse_timestamp(cells[0].as_py()) if len(cells) else None
    if first and first[0] == TimeKind.FULL:
        # Arrow casts a whole column of ISO 8601, which nvidia-smi writes with slashes.
        iso = pc.replace_substring(pc.ascii_trim_whitespace(cells), "/", "-")
        zone = "UTC" if re.search(r":.*[-+Z]", iso[0].as_py()) else None
        with suppress(pa.ArrowInvalid):
            microseconds = iso.cast(pa.timestamp("us", zone)).cast(pa.int64())
            seconds = np.from_dlpack(microseconds).astype(float) / 1e6
            if _is_unix_time(seconds).all():
                return Times(TimeKind.FULL, seconds, seconds)
    texts, indices = distinct(cells)
    parsed = [_parse_timestamp(text) or (-1, np.nan, np.nan) for text in texts.to_pylist()]
    kinds, day_first, month_first = np.array(parsed).reshape(-1, 3)[indices].T
    kind = TimeKind(int(np.bincount(kinds[kinds >= 0].astype(int), minlength=1).argmax()))
    # A spreadsheet leaves the time off at midnight.
    fits = (kinds == kind) | ((kinds == TimeKind.DATE) & (kind == TimeKind.FULL))
    return Times(kind, np.where(fits, day_first, np.nan), np.where(fits, month_first, np.nan))


def is_timestamp(text: str) -> bool:
    parsed = _parse_timestamp(text)
    return bool(parsed and parsed[0] > TimeKind.TIME_IN_HOUR)


def _parse_timestamp(cell: str) -> tuple[TimeKind, float, float] | None:
    """Return a cell's kind, and its seconds with the day first and with the month first."""
    text = re.sub(r"[^\0-\x7f]", " ", unquote(cell[:100])).strip("[]#=- ").lower()
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _TIMESTAMPS)), None)
    if not match:
        return None
    parts = match.groupdict("")
    hour, minute, second, zone_hour, zone_minute = (
        int(parts.get(name) or 0)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    if am_pm := parts.get("am_pm"):
        hour = hour % 12 + (12 if am_pm == "p" else 0)
    zone_s = (3600 * zone_hour + 60 * zone_minute) * (-1 if parts.get("sign") == "-" else 1)
    seconds = 3600 * hour + 60 * minute + second + float(f"0.{parts['fraction']}") - zone_s
    if minute > 59 or second > 60 or ("date" in parts and hour > 24):
        seconds = np.nan
    if "date" not in parts:
        return TimeKind.TIME_OF_DAY if "hour" in parts else TimeKind.TIME_IN_HOUR, seconds, seconds
    date, mark = f"{parts['date']} {parts.get('year', '')}", parts.get("mark")
    return (
        TimeKind.FULL if parts["hour"] else TimeKind.DATE,
        seconds + _midnight(date, day_first=bool(mark)),
        seconds + _midnight(date, day_first=mark == "."),  # Nobody writes 03.14.2026.
    )


@lru_cache(maxsize=4096)
def _midnight(date: str, day_first: bool) -> float:
    """Return the Unix time at which a date begins in UTC, or NaN if there is no such date."""
    try:
        parsed = dateutil.parser.parse(date.replace("_", "-"), dayfirst=day_first, ignoretz=True)
    except (ValueError, OverflowError):
        return np.nan
    # dateutil would swap an impossible month with the day, hiding which of them comes first.
    leading = re.match(r"(\d\d?)[-/.]\d", date)
    if leading and int(leading[1]) != (parsed.day if day_first else parsed.month):
        return np.nan
    return parsed.replace(tzinfo=UTC).timestamp() if 1970 <= parsed.year < 2200 else np.nan


def _to_seconds(values: Floats, unit: str) -> tuple[TimeKind, Floats]:
    """Interpret numbers as Unix time in any unit, a spreadsheet's days, or time since the start."""
    values = np.where(values >= 0, values, np.nan)
    known = values[~np.isnan(values)]
    if not len(known):
        return TimeKind.DATE, values
    median = np.median(known)
    for per_second in (1, 1e3, 1e6, 1e9):
        if _is_unix_time(median / per_second):
            seconds = values / per_second
            return TimeKind.FULL, np.where(_is_unix_time(seconds), seconds, np.nan)
    steps = np.diff(np.unique(known))
    in_days = _SPREADSHEET_DAYS[0] < median < _SPREADSHEET_DAYS[1] and not unit
    if in_days and len(steps) and np.median(steps) < 0.005:
        return TimeKind.FULL, (np.where(values < 1e5, values, np.nan) - _SPREADSHEET_1970) * 86400
    seconds = values * unit_scales(TIME)[unit]
    return TimeKind.ELAPSED, np.where(seconds < _UNIX_TIMES[0], seconds, np.nan)


def _is_unix_time(seconds: Floats | float) -> Flags:
    return np.asarray((seconds > _UNIX_TIMES[0]) & (seconds < _UNIX_TIMES[1]))
