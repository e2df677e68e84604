"""What the guard counts as idle or hung, row by row."""

import json
from pathlib import Path

import pytest

import pymon
from pymon.config import load_config
from pymon.recording.evidence import Reason
from pymon.sampler.guard.spells import Spells
from pymon.sampler.source import Tick
from pymon.sampler.states import StateSource

IDLE = {"util_pct": 0.0, "util_readings": 30, "power_w": 70.0, "power_limit_w": 700.0}
HUNG = IDLE | {"util_pct": 100.0, "memory_util_pct": 0.0, "sm_clock_mhz": 1980, "power_w": 117.0}
HUNG_WITH_SMS = HUNG | {"sm_active_pct": 18.0, "dram_active_pct": 0.0}
AT_WORK = HUNG | {"memory_util_pct": 50.0, "power_w": 600.0}
POINT = IDLE | {"util_readings": 0}


class Node:
    """The guard's evidence from rows alone."""

    def __init__(self):
        self.states, self.spells = StateSource(), Spells()

    def take(self, now, rows):
        tick = Tick(now, whole=True)
        tick.rows["gpu"] = rows
        self.states.read(tick)
        self.spells.take(now, rows, self.states.states, self.states.levels)
        return self.spells.quiet.at - self.spells.quiet.since


def judge(*gpus, times=range(5, 105, 5), expected=None):
    """Each GPU is a row, or a function from the time to a row or to None."""
    node = Node()
    for now in times:
        rows = [gpu(now) if callable(gpu) else gpu for gpu in gpus]
        rows = [{"gpu_index": i, "duration_s": 5.0, **row} for i, row in enumerate(rows) if row]
        idle_s = node.take(now, rows)
    return idle_s, list(node.spells.doubts(expected or len(gpus)))


@pytest.mark.parametrize(
    "gpus",
    [
        [IDLE],
        [IDLE, HUNG_WITH_SMS],
        [HUNG_WITH_SMS | {"power_w": 235.0}],
        [HUNG_WITH_SMS | {"sm_active_pct": 0.5}],
        [{"sm_active_pct": 0.0}],
        [POINT | {"energy_j": 350.0}],
    ],
    ids=["idle", "one waits", "a third of the limit", "one SM", "a slice", "points and energy"],
)
def test_these_are_proof(gpus):
    assert judge(*gpus) == (95, [])


T4 = {"power_limit_w": 70.0}


@pytest.mark.parametrize(
    ("before", "after"),
    [(AT_WORK, HUNG), (IDLE | T4 | {"power_w": 27.0}, HUNG | T4 | {"power_w": 35.0})],
    ids=["its working level", "its idle level, at half of its limit"],
)
def test_without_sm_counters_a_gpus_own_level_is_proof(before, after):
    assert judge(lambda now: before if now <= 20 else after) == (75, [])


DOUBTFUL = {
    "a MIG slice without counters": ({"power_w": 70.0}, 95, Reason.UNOBSERVED),
    "point readings alone": (POINT, 95, Reason.UNOBSERVED),
    "a lost GPU": (lambda now: AT_WORK if now < 50 else None, 50, Reason.UNOBSERVED),
    "no level of its own": (HUNG, 95, Reason.NO_COUNTERS),
    "no counter at all": (
        lambda now: AT_WORK if now < 50 else HUNG | {"memory_util_pct": None},
        50,
        Reason.NO_COUNTERS,
    ),
}


@pytest.mark.parametrize(("gpu", "idle_s", "reason"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_these_allow_only_a_warning(gpu, idle_s, reason):
    assert judge(IDLE, gpu) == (idle_s, [reason])


def test_a_gpu_that_was_never_found_allows_only_a_warning():
    assert judge(IDLE, expected=2) == (95, [Reason.UNOBSERVED])


@pytest.mark.parametrize(
    ("row", "may_work"),
    [
        ({"process_count": 1}, True),
        ({}, True),
        ({"process_count": 1, "sm_active_pct": 0.0}, False),
        ({"process_count": 0}, False),
    ],
    ids=["a process", "no list of processes", "SM activity", "no process"],
)
def test_an_idle_gpu_may_hide_slight_work(row, may_work):
    node = Node()
    node.take(1, [IDLE | {"gpu_index": 0, "duration_s": 1.0} | row])
    assert bool(node.spells.quiet.may_work) == may_work


WORK = {
    "the lightest work": IDLE | {"util_pct": 0.01},
    "work that only the SM counters show": IDLE | {"sm_active_pct": 0.1},
    "a copy without kernels": IDLE | {"pcie_rx_mib_s": 9000.0},
    "bursts between point readings": POINT | {"energy_j": 600.0},
    "light work that uses memory": HUNG | {"memory_util_pct": 4.0},
    "kernels too small to keep one SM active": HUNG | {"sm_active_pct": 0.3},
    "light work on every SM": HUNG | {"sm_active_pct": 90.0},
    "work without memory": HUNG | {"power_w": 400.0},
    "work at a stuck clock": HUNG | {"sm_clock_mhz": 345},
    "a transfer over NVLink": HUNG | {"nvlink_tx_mib_s": 20_000.0},
    "light work on tensor cores": HUNG | {"tensor_active_pct": 4.0},
    "100% of unknown power": HUNG | {"power_w": None},
    "power that varies": lambda now: HUNG | {"power_w": 117.0 if now % 10 else 150.0},
}


@pytest.mark.parametrize("gpu", WORK.values(), ids=WORK)
def test_these_are_work_even_beside_an_idle_gpu(gpu):
    assert judge(IDLE, gpu)[0] == 0


def test_the_count_starts_again_after_work_or_unobserved_time():
    assert judge(lambda now: IDLE | {"util_pct": 0.1 * (now == 70)})[0] == 25
    assert judge(IDLE, times=[*range(5, 50, 5), *range(80, 105, 5)])[0] == 20


LOGS = Path(__file__).parents[4] / "shared" / "gpu-logs"
CASES = json.loads((LOGS / "cases.json").read_text()) if LOGS.exists() else []


def spells_in(case):
    """Yield, for each tick, the seconds without work and the highest utilisation in them."""
    arguments = case.get("args", [])
    named = dict(zip(arguments[::2], arguments[1::2], strict=True))
    interval_s = float(named["--interval"].removesuffix("s")) if "--interval" in named else None
    options = pymon.LogOptions(columns=named.get("--columns"), interval_s=interval_s)
    rows = pymon.load(LOGS / case["file"], log=options).gpu.to_pylist()
    by_gpu = {}
    for row in rows:
        by_gpu.setdefault(row["gpu_uuid"] or row["gpu_index"], []).append(row)
    node, now, highest_pct = Node(), 0.0, 0.0
    before = rows[0]["time"]
    for tick in zip(*by_gpu.values(), strict=False):
        when = tick[0]["time"]
        step_s = (when - before).total_seconds() if when else tick[0]["duration_s"] or 1.0
        now, before = now + max(step_s, 0.01), when
        # The worst case: each point reading is trusted as the mean of its whole row.
        seen = {"duration_s": min(step_s, 60.0), "util_readings": 1}
        idle_s = node.take(now, [row | seen | {"gpu_index": i} for i, row in enumerate(tick)])
        highest_pct = max(highest_pct, *(row["util_pct"] or 0 for row in tick)) if idle_s else 0.0
        yield idle_s, highest_pct


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_no_work_in_a_public_log_is_taken_for_a_hang(case):
    """Some logs hold minutes at exactly 0%, as before a late start. The labels are a model's."""
    spells = list(spells_in(case))
    busy_looking_s = max(idle_s for idle_s, highest_pct in spells if highest_pct or not idle_s)
    if "possible_hang" in case.get("finds_one_of", []):
        assert busy_looking_s > 30
    else:
        assert busy_looking_s < 10
    if case.get("verdict") == "ok":
        assert max(spells)[0] < 60  # The shortest limit


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ('idle = "2h,cancel"\nidle_exempt_partitions = ["debug"]', "2h,cancel"),
        ('idle = "2h,cancel"\nidle_exempt_partitions = "debug"', "off"),
        ('idle = "2h,cancel"\nidle_exempt_partition = ["debug"]', "off"),
        ('idle = "30s,cancel"', "off"),
        ("idle = 120", "off"),
    ],
)
def test_a_mistake_in_a_sites_settings_turns_its_default_off(tmp_path, monkeypatch, settings, idle):
    (tmp_path / "site.toml").write_text(settings)
    monkeypatch.setenv("PYMON_CONFIG", str(tmp_path / "site.toml"))
    config = load_config(with_users_file=False)
    assert (config.idle, bool(config.problems)) == (idle, idle == "off")
