"""A rank is named as slow only where the traces show it."""

import pytest

from pymon import traces
from pymon.traces.advice import about_ranks, advise_ranks
from pymon.traces.ranks import compare
from tests.unit.traces import made_traces as made
from tests.unit.traces.made_traces import NCCL, kernel, loader, step


def rank(directory, number, load_ms=0, compute_ms=50, later_s=0, late_ms=0):
    """Each step takes 100 ms on every rank, and what is left of it is spent in NCCL."""
    events = []
    for start in (0, 100):
        loaded, computed = start + load_ms, start + load_ms + compute_ms
        events += [step(start, start + 100), loader(start, loaded), kernel(loaded, computed)]
        events.append(kernel(computed, start + 100 + (late_ms if start else 0), NCCL))
    name = f"{number}.{later_s}.json"
    return made.read(directory, events, name, rank=number, base_s=made.BASE_S + later_s)


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ({2: {"load_ms": 40}}, "Rank 2 is slow: 40ms more a step than the others"),
        ({2: {"load_ms": 40}}, "mostly loader wait. The others wait in communication."),
        ({0: {"compute_ms": 90}}, "mostly compute kernels"),
        ({2: {"load_ms": 40}, 3: {"load_ms": 43}}, "Ranks 2-3 are slow"),
        ({1: {"compute_ms": 56}}, "No rank stands out"),
        ({1: {"compute_ms": 10}}, "No rank stands out"),
        ({n: {"compute_ms": 50 + 7 * n} for n in range(4)}, "No rank stands out"),
        ({1: {"late_ms": 500}}, "No rank stands out"),
        ({2: {"load_ms": 40, "later_s": 3600}}, "not recorded at the same time"),
    ],
)
def test_the_slow_rank_is_the_one_that_waits_least(odd, said, tmp_path):
    assert said in about_ranks(compare([rank(tmp_path, n, **odd.get(n, {})) for n in range(4)]))


def test_each_ranks_latest_trace_is_compared(tmp_path):
    earlier = [rank(tmp_path, 0, load_ms=40), rank(tmp_path, 1)]
    later = [rank(tmp_path, 0, later_s=900), rank(tmp_path, 1, load_ms=40, later_s=900)]
    assert compare(later + earlier).slow == [later[1]]
    assert compare([earlier[0], later[0]]).doubt == "they are all of one rank"


def test_a_longer_recording_is_not_a_slower_rank(tmp_path):
    found = [
        made.read(tmp_path, [kernel(0, 5, NCCL), kernel(5, end)], f"{n}.json", rank=n)
        for n, end in enumerate([100, 300])
    ]
    said = "No rank stands out as slow. But only 2 of 8 ranks' traces are here."
    assert about_ranks(compare(found)) == said


@pytest.mark.parametrize(("step_ms", "said"), [(100, "show no communication"), (200, "Rank 1 is")])
def test_without_communication_only_longer_steps_count(step_ms, said, tmp_path):
    first = made.read(tmp_path, [step(0, 100), kernel(0, 100)], rank=0)
    second = made.read(tmp_path, [step(0, step_ms), kernel(0, 200)], rank=1)
    text = about_ranks(compare([first, second]))
    assert said in text and "others wait" not in text


def test_communication_is_blamed_once_every_rank_is_seen(tmp_path):
    found = [rank(tmp_path, number) for number in range(8)]
    assert "No rank holds the others back" in advise_ranks(compare(found)).change
    assert "every rank's trace" in advise_ranks(compare(found[:7])).change


def test_traces_without_ranks_are_not_taken_for_ranks(tmp_path):
    found = [made.read(tmp_path, [step(0, end), kernel(0, end)], f"{end}.json") for end in (9, 90)]
    assert compare(found).doubt == "they name no ranks"


def test_the_slow_data_set_of_a_real_pytorch_rank_is_found():
    ranks = compare([traces.read(path) for path in made.REAL.glob("rank*")])
    assert ([trace.rank for trace in ranks.slow], ranks.part) == ([1], "loader")
    assert ranks.others_wait and ranks.excess_s == pytest.approx(0.2, rel=0.1)
