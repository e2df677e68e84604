"""What pymon recorded on a real H100 with driver 580, of PyTorch programs whose doings are known.

Never regenerate tests/data/h100. Each recording has a row for every second.

- `phases` does each of `PHASES` for 8 s, after it has imported its libraries and warmed up.
- `late-rank` has two NCCL ranks on the one GPU. After 9 s of steps, rank 1 sleeps for 20 s on line
  19. Rank 0 has called `all_reduce` on line 20, and waits in `.item()` on line 22.
- `bad-index` ends with an index that is out of an embedding's range. Its output was not recorded.
- `ring.json` has the driver's samples, as drained, and the times of a known load's kernels.
"""

import json
from itertools import pairwise
from pathlib import Path

import pytest

import pymon
from pymon.analysis.rules import Rules
from pymon.analysis.summarize import summarize
from pymon.analysis.thresholds import Thresholds
from pymon.classifiers import waiting
from pymon.sampler.gpu.utilisation import RingMean
from pymon.sampler.guard.spells import Spells
from pymon.sampler.source import Tick
from pymon.sampler.states import StateSource

DATA = Path(__file__).parents[1] / "data/h100"
SHORT = Rules(Thresholds(shortest_run_s=20, hang_s=10))
PHASES_BEGAN, PHASE_S = 1798894965.39, 8.012
PHASES = {
    "sleep, on line 31": waiting.IDLE,
    "large matrix products": waiting.WORKING,
    "copies within the GPU": waiting.WORKING,
    "training a ResNet-50": waiting.WORKING,
    "small kernels, on line 29": waiting.WORKING,
    "a CUDA graph of small kernels": waiting.WORKING,
    "uploads from the host": waiting.WORKING,
    "decoding with GPT-2, on line 33": waiting.WORKING,
    "sleep, on line 33": waiting.IDLE,
}


def test_the_mean_of_the_drivers_ring_is_the_share_of_time_in_kernels():
    drains, kernels = json.loads((DATA / "ring.json").read_text()).values()
    ring, busy_s = RingMean(), 0.0
    ring.restart(*map(list, zip(*drains[0]["samples"], strict=True)))
    for before, drain in pairwise(drains):
        stamps_us, values = map(list, zip(*drain["samples"], strict=True))
        ring.add(drain["at"] - before["at"], stamps_us, values, drain["point"])
        start, end = before["samples"][-1][0] / 1e6, stamps_us[-1] / 1e6
        in_kernels_s = sum(max(min(end, to) - max(start, since), 0) for since, to in kernels)
        assert ring.mean(None) == pytest.approx(100 * in_kernels_s / (end - start), abs=1.1)
        ring.clear()
        busy_s += in_kernels_s
    assert busy_s > 10


@pytest.mark.parametrize("phase", PHASES)
def test_real_work_is_told_from_waiting(phase):
    start = PHASES_BEGAN + PHASE_S * list(PHASES).index(phase)
    finder, states = waiting.LevelFinder(), []
    for row in pymon.load(DATA / "phases").gpu.to_pylist():
        finder.add(readings := waiting.readings_of(row))
        if start + 2 < row["time"].timestamp() < start + PHASE_S:
            states.append(waiting.classify(readings, finder.levels))
    assert states == [PHASES[phase]] * 6


def test_each_phase_is_charged_its_own_idle_time():
    places = summarize(pymon.load(DATA / "phases")).idle_in
    seconds = {place.line: place.gpu_hours * 3600 for place in places}
    # The small kernels ran at 45%, and the decoding at 25%. The last sleep lasted to the exit.
    assert [seconds[31], seconds[29], seconds[33]] == pytest.approx([8, 4.4, 6 + 9], abs=1)


def test_a_wait_in_nccl_is_a_hang_and_the_late_rank_is_named():
    [hang, *_] = summarize(pymon.load(DATA / "late-rank"), SHORT).findings
    assert hang.code == "possible_hang"
    assert hang.lost_gpu_hours * 3600 == pytest.approx(20, abs=1.5)
    assert [(place.line, place.inside) for place in hang.where] == [
        (19, "time.sleep"),
        (22, "item"),
    ]


def test_the_guard_is_sure_of_a_wait_in_nccl_from_its_start():
    states, spells = StateSource(), Spells()
    for now, row in enumerate(pymon.load(DATA / "late-rank").gpu.to_pylist()[:-2]):
        tick = Tick(now, whole=True)
        tick.rows["gpu"] = [row]
        states.read(tick)
        spells.take(now, [row], states.states, states.levels)
    assert (spells.quiet.spinning, list(spells.doubts(expected_gpus=1))) == ({0}, [])
    assert spells.quiet.at - spells.quiet.since == pytest.approx(20, abs=2)


def test_a_bad_index_is_not_called_a_fault_of_the_gpu():
    [finding] = summarize(pymon.load(DATA / "bad-index")).findings
    assert "Xid 43" in finding.evidence
    assert finding.title == "The driver reported an error that points to the program"
