"""A GPU is blamed for its silence only if it lasts, and other GPUs answer."""

import pytest

from tests.unit.analysis.made_runs import at, busy_gpu, events, job, report
from tests.unit.analysis.test_not_fine import text


def logged(kind, second, gpus, code=None):
    return [{"kind": kind, "time": at(second), "gpu_index": gpu, "code": code} for gpu in gpus]


@pytest.mark.parametrize(
    ("last_rows_s", "kind", "gpus", "verdict"),
    [
        ([400, 600], "gpu_skipped", [0], "problems"),
        ([400], "gpu_skipped", [0], "problems"),
        ([400, 400], "gpu_skipped", [0, 1], "unknown"),
        ([600, 600], "gpu_skipped", [0], "ok"),
        ([400], "driver_blocked", [0], "unknown"),
        ([400, 400], "driver_blocked", [0, 1], "unknown"),
    ],
    ids=[
        "one of two",
        "the only GPU crashes",
        "all crash",
        "read again",
        "one blocks",
        "all block",
    ],
)
def test_the_verdict_follows_what_answered_later(last_rows_s, kind, gpus, verdict):
    tables = (busy_gpu(index, seconds=seconds) for index, seconds in enumerate(last_rows_s))
    result = report(job(*tables, events=events(*logged(kind, 410, gpus))))
    codes = [finding["code"] for finding in result["findings"]]
    assert (result["verdict"], "hardware_error" in codes) == (verdict, verdict == "problems")


def test_several_blocks_are_one_remark():
    spells = [
        event
        for second, seconds in ((100, 45), (300, 15))
        for event in logged("driver_blocked", second, [0, 1])
        + logged("readings_resumed", second + seconds, [0, 1], seconds)
    ]
    said = text(job(busy_gpu(0), busy_gpu(1), events=events(*spells)))
    assert "did not answer on node1 (GPUs 0-1) for about 1m in all, in 2 spells" in said
    assert "driver_blocked" not in said
