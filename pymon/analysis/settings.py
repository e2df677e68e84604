"""Reads the settings that a run recorded, and finds those that differ between runs."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pymon.run import Run

Settings = Mapping[str, Any]


def read_settings(run: Run) -> dict[str, Any]:
    """Give each setting's last value, from the lowest rank of the latest attempt that has it."""
    chosen: dict[str, tuple[tuple[int, int], str]] = {}
    names = ["attempt", "rank", "name", "value"]
    for _, rows in run.scan("params", names):
        for attempt, rank, name, text in zip(*(rows[c].to_pylist() for c in names), strict=True):
            standing = (attempt or 0, -(rank or 0))
            if name and text and (name not in chosen or standing >= chosen[name][0]):
                chosen[name] = standing, text
    found = {}
    for name, (_, text) in chosen.items():
        with suppress(ValueError, RecursionError):  # The line was damaged.
            value = json.loads(text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            found[name] = value
    return found


def differing(runs: Sequence[Settings]) -> list[str]:
    """Name the settings that are not the same in all the runs that recorded any."""
    recorded = [settings for settings in runs if settings]
    names = dict.fromkeys(name for settings in recorded for name in settings)
    return [
        name
        for name in names
        if any(name not in own or own[name] != recorded[0].get(name) for own in recorded)
    ]


def shared_settings(runs: Sequence[Settings]) -> dict[str, Any]:
    """Give the settings on which all the runs that recorded any agree."""
    first, varying = next(filter(None, runs), {}), differing(runs)
    return {name: value for name, value in first.items() if name not in varying}
