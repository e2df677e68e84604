"""The faults that train.py can plant, and what the summary must say about each.

The cluster tests run them on simulated GPUs, and tests/gpu on CUDA.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

PROGRAMS = Path(__file__).parent
# Only the durations are shortened, so that the jobs can be.
SITE = """
[thresholds]
shortest_run_s = 30
idle_s = 30
slow_start_s = 30
hang_s = 10
stall_period_s = 8
"""
PRICE_TOLERANCE = 0.2


class Line(NamedTuple):
    file: str
    function: str
    code: str

    @property
    def number(self):
        lines = (PROGRAMS / self.file).read_text().splitlines()
        [number] = [number for number, line in enumerate(lines, 1) if self.code in line]
        return number

    def __str__(self):
        return f"{self.file}:{self.number}"


class Fault(NamedTuple):
    options: str
    code: str
    line: Line
    activity: str
    inside: str | None  # None accepts any.
    # Patterns for the finding's text. `cpus` and the last rank's account fill in the braces.
    says: tuple[str, ...]
    cpus: int = 1  # For each rank
    ranks: int = 1


DECODE = Line("data.py", "decode", "zlib.decompress(")
NEXT_BATCH = Line("train.py", "main", "in enumerate(loader")
SAVE = Line("train.py", "save_checkpoint", "torch.save(")
SORT = Line("train.py", "validate", "sorted(scores)")
LOCK = Line("train.py", "write_log", "lock.acquire(timeout")
ALL_REDUCE = Line("train.py", "main", "all_reduce(")
BARRIER = Line("train.py", "main", "barrier(")
IMPORT = Line("train.py", "main", "import bulky")
ODD_RANK = (r"[Rr]ank {rank}\b", r"\b{node}\b", r"\b{pid}\b", str(LOCK), "all_reduce")

HEALTHY = "--steps 110 --workers 2 --decode-s 0.05"
# fmt: off
FAULTS = {
    "no_workers": Fault(
        "--steps 110 --step-s 0.2 --decode-s 0.3",
        "input_starved", DECODE, "loading_data", None,
        ("0 workers on {cpus} CPUs", "num_workers"), cpus=3,
    ),
    "too_few_workers": Fault(
        "--steps 55 --step-s 0.4 --workers 1 --decode-s 1",
        "input_starved", NEXT_BATCH, "loading_data", "DataLoader",
        (r"\b1 worker\b", "num_workers"), cpus=4,
    ),
    "slow_decode": Fault(
        "--steps 44 --workers 2 --decode-s 2.5",
        "input_starved", NEXT_BATCH, "loading_data", "DataLoader",
        (f"2 workers, all busy in {DECODE} (in )?decode",), cpus=2,
    ),
    "checkpoint": Fault(
        "--steps 77 --save-s 5",
        "recurring_stalls", SAVE, "saving_checkpoint", "torch.save", ("Save less often",),
    ),
    "checkpoint_and_barrier": Fault(
        "--steps 77 --save-s 5",
        "recurring_stalls", SAVE, "saving_checkpoint", "torch.save",
        ("Save less often", r"[Rr]ank 0\b", r"[Rr]ank 1 waited.*barrier"), ranks=2,
    ),
    "validation": Fault(
        "--steps 77 --validate-s 5",
        "recurring_stalls", SORT, "cpu_code", None, ("CPU",),
    ),
    "stuck_rank": Fault(
        "--steps 50 --stuck-s 35", "idle_tail", LOCK, "waiting", None, ODD_RANK, ranks=2,
    ),
    "stuck_rank_with_spinning_peers": Fault(
        "--steps 50 --stuck-s 35 --spin", "possible_hang", LOCK, "waiting", None, ODD_RANK, ranks=4,
    ),
    "slow_import": Fault(
        "--steps 50 --slow-import",
        "slow_start", IMPORT, "importing", "import bulky", ("importing",),
    ),
}
# fmt: on


def accounts(output):
    """Give each rank's own account, by rank."""
    lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"node')]
    return sorted(lines, key=lambda account: account["rank"])


def check_fault(fault, summary, text, output, cpus):
    """Hold a summary, as JSON and as text, against the program's source and its own clock."""
    told = accounts(output)
    assert len(told) == fault.ranks, output
    truth_s = sum(account["lost_s"] for account in told)
    print(f"{text}\nPlanted: {truth_s:.1f} GPU-seconds", *summary["idle_in"][:4], sep="\n")
    # On a busy machine, `import torch` really is a slow start, and can cost more than the fault.
    problems = [
        finding
        for finding in summary["findings"]
        if finding["severity"] == "problem"
        if [place["inside"] for place in finding["where"][:1]] != ["import torch"]
    ]
    assert [finding["code"] for finding in problems] == [fault.code]
    [finding] = problems

    places = [place for place in summary["idle_in"] if place["inside"] != "import torch"]
    own = [place for place in places if place["activity"] != "waiting_for_ranks"]
    # `idle_in` has each rank's own line. A finding charges their waits to the rank at fault.
    waiting_s = truth_s * (1 - 1 / fault.ranks)
    for place, price_s in ((own[0], truth_s - waiting_s), (finding["where"][0], truth_s)):
        named = (Path(place["file"]).name, place["line"], place["function"], place["activity"])
        assert named == (fault.line.file, fault.line.number, fault.line.function, fault.activity)
        assert fault.inside in (None, place["inside"])
        assert place["gpu_hours"] * 3600 == pytest.approx(price_s, rel=PRICE_TOLERANCE)
    if waiting_s:
        collective = ALL_REDUCE if fault.line == LOCK else BARRIER
        [wait] = [place for place in places if place["line"] == collective.number]
        assert wait["activity"] == "waiting_for_ranks"
        assert wait["gpu_hours"] * 3600 == pytest.approx(waiting_s, rel=PRICE_TOLERANCE)
    assert finding["lost_gpu_hours"] * 3600 == pytest.approx(truth_s, rel=PRICE_TOLERANCE)

    said = " ".join(finding[key] for key in ("evidence", "where_text", "advice"))
    for pattern in fault.says:
        assert re.search(pattern.format(cpus=cpus, **told[-1]), said), (pattern, said)
    assert "storage" not in finding["advice"] or fault.activity != "loading_data"
    assert str(fault.line) in text
    assert all(place["line"] > 0 for place in summary["idle_in"])


def check_healthy(summary, text, output):
    """Check that nothing is blamed. The start-up is idle time, but the training loop has none."""
    print(text, *summary["idle_in"][:4], sep="\n")
    [account] = accounts(output)
    assert summary["verdict"] == "ok"
    assert not any(finding["where"] for finding in summary["findings"])
    assert "Where" not in text
    in_loop = [
        place["gpu_hours"] * 3600
        for place in summary["idle_in"]
        if place["function"] in ("compute", "run_kernels") or place["activity"] == "loading_data"
    ]
    assert sum(in_loop) <= account["lost_s"] + 0.05 * summary["run_time_s"]
