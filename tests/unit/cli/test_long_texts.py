"""Texts that are shortened stay different, and settings that are left out are noted."""

import json

from pymon.training import lines
from pymon.usage import records


def test_long_metric_names_stay_apart_and_keep_their_ends():
    names = [f"train/{'a' * 300}/{middle}/{'b' * 300}/loss" for middle in "xy"]
    rows = lines.metrics(0, 1, dict.fromkeys(names, 1.0)).splitlines()
    stored = {cell for row in rows for cell in row.split("\t") if cell.startswith("train/")}
    assert len(stored) == 2
    assert all(name.endswith("/loss") and len(name) == 200 for name in stored)


def test_long_settings_that_differ_only_at_their_ends_stay_apart():
    for values in (["x" * 5000 + end for end in "12"], [[*range(5000), end] for end in (1, 2)]):
        assert len({lines.as_json({"files": value})["files"] for value in values}) == 2


def test_settings_beyond_the_limit_are_noted():
    def left_out(count):
        return lines.as_json(dict.fromkeys(range(count), 1)).get("pymon.settings_left_out")

    assert left_out(1000) is None
    assert "after the first 1,000" in json.loads(left_out(1001))


def test_usage_keeps_long_account_names_apart():
    assert records._text("a" * 300 + "1") != records._text("a" * 300 + "2")
