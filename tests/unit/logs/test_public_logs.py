"""Real logs from public repositories, where they lie beside the checkout. Labels are a model's."""

import json
from pathlib import Path

import pytest

import pymon
from pymon.analysis.summarize import summarize
from pymon.interval import parse_interval
from pymon.views.document import to_document

FOLDER = Path(__file__).parents[4] / "shared" / "gpu-logs"
CASES = json.loads((FOLDER / "cases.json").read_text()) if FOLDER.is_dir() else []
TOLERANCES = {"util_mean_pct": {"abs": 2}, "power_mean_w": {"rel": 0.03}}


@pytest.mark.parametrize("case", CASES, ids=[case["file"] for case in CASES])
def test_a_real_log(case):
    flags = dict(zip(case.get("args", [])[::2], case.get("args", [])[1::2], strict=True))
    interval_s = parse_interval(flags["--interval"]) / 1000 if "--interval" in flags else None
    options = pymon.LogOptions(columns=flags.get("--columns"), interval_s=interval_s)
    result = to_document(summarize(pymon.load(FOLDER / case["file"], log=options)))
    for gpu, expected in zip(result["gpus"], case["gpus"], strict=True):
        for key, value in expected.items():
            assert gpu[key] == (value and pytest.approx(value, **TOLERANCES.get(key, {}))), key
    codes = {finding["code"] for finding in result["findings"]}
    assert result["verdict"] == case.get("verdict", result["verdict"])
    assert "finds_one_of" not in case or codes & set(case["finds_one_of"])
    assert not codes & set(case.get("finds_none_of", []))
