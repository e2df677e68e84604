"""The summary, `pymon top`, the guard and the stack sampler agree on what has hung."""

import numpy as np
import pytest

from pymon.analysis.thresholds import Thresholds
from pymon.classifiers import waiting
from pymon.live.running import RunningJobs
from pymon.sampler.guard.spells import Spells
from pymon.sampler.source import Tick
from pymon.sampler.stacks.attention import Attention
from pymon.sampler.states import StateSource
from tests.unit.analysis.made_runs import busy_gpu, gpu, host, job, report
from tests.unit.analysis.made_stacks import MAIN, SYNC, either, in_bursts, own
from tests.unit.store.made_running import Running


def row(util, watts, memory=None, **more):
    return {"util_pct": util, "power_w": watts, "memory_util_pct": memory, **more}


def gpm(sm_active, dram=0.0):
    return {"sm_active_pct": sm_active, "dram_active_pct": dram}


# The power limit; the GPU when idle, at first and at last; whether it has then hung
CASES = {
    "240 to 85 W": (250, row(0, 45), row(98, 240), row(100, 85), True),
    "the same, never seen idle": (700, None, row(98, 240), row(100, 85), True),
    "a T4 at half of its limit": (70, row(0, 27, 0), row(98, 68, 40), row(100, 36, 0), True),
    "a third of the limit": (700, None, row(95, 640, 47), row(100, 235, 0, **gpm(18)), True),
    "from its first step": (400, row(0, 55, 0), None, row(100, 79, 0), True),
    "from the first row": (700, None, None, row(100, 123, 0, **gpm(18)), True),
    "decoding after training": (700, row(0, 118, 0), row(98, 690, 50), row(100, 140, 4), False),
    "every SM at idle power": (700, row(0, 118, 0), None, row(100, 122, 0, **gpm(90)), False),
    "sums that need no memory": (400, row(0, 60, 0), None, row(100, 280, 0), False),
    "a lighter phase": (300, row(0, 45), row(98, 240), row(100, 150), False),
    "a chip that draws little": (None, row(0, 12), None, row(99, 42), False),
}


@pytest.fixture(autouse=True)
def without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


def ticks_of(limit_w, idle, first, last):
    same = {"power_limit_w": limit_w, "util_readings": 30, "duration_s": 5.0}
    return [each | same for each in [idle] * 4 + [first] * 60 + [last] * 60 if each]


def summary_says_hung(ticks, hosts=()):
    names = {name for tick in ticks for name in tick}
    columns = {name: np.array([tick.get(name) for tick in ticks], float) for name in names}
    seconds = 5 * len(ticks)
    run = job(gpu(seconds=seconds, **columns), hosts=hosts, seconds=seconds)
    return "possible_hang" in [finding["code"] for finding in report(run)["findings"]]


def top_says_hung(root):
    [running] = RunningJobs([str(root)], False, None, Thresholds()).snapshot().jobs
    return running.finding is not None and running.finding.code == "possible_hang"


@pytest.mark.parametrize("name", CASES)
def test_all_agree(tmp_path, name):
    *phases, has_hung = CASES[name]
    ticks, states, spells = ticks_of(*phases), StateSource(), Spells()
    attention = Attention(states)
    for number, readings in enumerate(ticks):
        tick = Tick(5.0 * number, whole=True)
        tick.rows["gpu"] = rows = [{"gpu_index": 0, **readings}]
        states.read(tick)
        spells.take(tick.now, rows, states.states, states.levels)
        attention.take_rows(tick.now, rows)
    Running(tmp_path).node([(5, each) for each in ticks], **states.describe())
    verdicts = {
        "summary": summary_says_hung(ticks),
        "top": top_says_hung(tmp_path),
        "guard": spells.quiet.at - spells.quiet.since > 280,
        "stacks": attention.is_needed,
    }
    assert verdicts == dict.fromkeys(verdicts, has_hung)


@pytest.mark.parametrize(
    ("writes", "has_hung"),
    [
        (lambda t: np.full(len(t), 10), False),
        (lambda t: (t % 60 < 5).astype(int), False),
        (lambda t: np.zeros(len(t), int), True),
        (lambda t: (t < 400).astype(int), True),
        (lambda t: (t > 595).astype(int), True),
    ],
    ids=["prints", "prints every minute", "silent", "falls silent", "only an error at the end"],
)
def test_a_light_loop_that_prints_has_not_hung_in_the_summary(writes, has_hung):
    ticks = ticks_of(700, None, row(95, 640, 47), row(100, 116, 0))
    assert summary_says_hung(ticks, [host(spinning_writes=writes)]) == has_hung


REPLAY = (MAIN, own("train", 16, "graph.replay"))
NAP = (MAIN, own("train", 18, "time.sleep"))


@pytest.mark.parametrize("works_first", [True, False])
@pytest.mark.parametrize(
    ("stack_at", "thread", "has_hung"),
    [
        (either(0.3, REPLAY), None, False),
        (lambda t: SYNC, None, True),
        (lambda t: either(0.3, REPLAY)(t) if t < 400 else SYNC, None, True),
        (either(0.7, NAP), None, True),
        (either(0.3, REPLAY), "heartbeat", True),
    ],
    ids=["a loop", "one line", "a loop that stops", "a loop that polls", "another thread's loop"],
)
def test_work_that_reads_as_a_wait_is_told_by_its_stacks(stack_at, thread, has_hung, works_first):
    def light(heavy, then):
        return lambda t: np.where(works_first & (t < 200), heavy, then)

    readings = {"power_w": light(600.0, 130.0), "memory_util_pct": light(40.0, 0.0)}
    samples = in_bursts(stack_at, 0.3, thread=thread)
    one = busy_gpu(util_pct=99.0, power_limit_w=700.0, **readings)
    result = report(job(one, hosts=[host(1.0)], logged=samples.tables))
    assert ("possible_hang" in [each["code"] for each in result["findings"]]) == has_hung


@pytest.mark.parametrize("writes", [0, 10])
def test_in_top_one_rank_that_prints_speaks_for_every_node(tmp_path, writes):
    phases = [(600, row(100, 116, 0))]
    made = Running(tmp_path, nodes=["c1", "c2"], gpus=2).node(phases, writes=0)
    made.node(phases, name="c2", writes=writes)
    [running] = RunningJobs([str(tmp_path)], False, None, Thresholds()).snapshot().jobs
    assert [gpu.spinning for gpu in running.gpus] == [not writes] * 2


def test_levels_in_a_damaged_node_file_are_ignored(tmp_path):
    levels = {"0": {"idle_w": "low", "working_w": [1], "limit_w": -1}, "1": 3}
    Running(tmp_path).node([(600, row(100, 116, 0))], gpu_levels=levels)
    assert top_says_hung(tmp_path)


def test_a_spike_is_no_working_level_and_lagging_power_is_no_idle_level():
    finder = waiting.LevelFinder()
    for util, watts in [(50, 200), (99, 650), (50, 200), (50, 210), (0, 90), (0, 60)]:
        finder.add(waiting.readings_of(row(util, watts)))
    assert finder.levels()[:2] == (60, 200)


def test_a_point_reading_that_is_in_step_with_the_loop_does_not_hide_a_low_row():
    attention = Attention(StateSource())
    for now, util_pct in ((5, 95), (10, 57)):
        attention.take_rows(now, [{"gpu_index": 0, "util_pct": util_pct, "util_instant_pct": 95}])
    attention.take_readings(11, {0: 95})
    assert attention.is_needed
