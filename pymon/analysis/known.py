"""Arithmetic on figures that may be unknown. What is unknown is left out, never counted as 0."""

from collections.abc import Iterable
from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def known_sum(values: Iterable[_Number | None]) -> _Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[_Number | None]) -> _Number | None:
    return max((value for value in values if value is not None), default=None)


def known_min(values: Iterable[_Number | None]) -> _Number | None:
    return min((value for value in values if value is not None), default=None)


def known_mean(weighted: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Of (value, weight) pairs. Where no weight is known, they count alike."""
    known = [(value, weight or 0.0) for value, weight in weighted if value is not None]
    whole = sum(weight for _, weight in known)
    if whole > 0:
        return sum(value * weight for value, weight in known) / whole
    return sum(value for value, _ in known) / len(known) if known else None
