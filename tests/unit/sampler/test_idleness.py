"""What the guard counts as idle or hung, row by row."""

import pytest

from pymon.config import load_config
from pymon.sampler.guard.idleness import Idleness

IDLE = {"util_pct": 0.0, "util_readings": 30, "power_w": 70.0, "power_limit_w": 700.0}
HUNG = IDLE | {"util_pct": 100.0, "memory_util_pct": 0.0, "sm_clock_mhz": 1980, "power_w": 117.0}
POINT = IDLE | {"util_readings": 0}


def idle_s(*gpus, times=range(5, 105, 5), expected=None):
    """Each GPU is a row, or a function from the time to a row or to None."""
    idleness = Idleness()
    for now in times:
        rows = [gpu(now) if callable(gpu) else gpu for gpu in gpus]
        key = {"gpu_uuid": None, "duration_s": 5.0}
        rows = [{"gpu_index": i, **key, **row} for i, row in enumerate(rows) if row is not None]
        idleness.take(now, rows, expected or len(gpus))
    return idleness.evidence.idle_s


@pytest.mark.parametrize(
    "gpus",
    [[IDLE], [HUNG], [IDLE, HUNG], [{"sm_active_pct": 0.0}], [POINT | {"energy_j": 350.0}]],
    ids=["idle", "hung", "one waits for the other", "a slice with counters", "points and energy"],
)
def test_these_count(gpus):
    assert idle_s(*gpus) == 95


NOT_IDLE = {
    "the lightest work": IDLE | {"util_pct": 0.5},
    "a MIG slice without counters": {"power_w": 70.0},
    "work that only the SM counters show": IDLE | {"sm_active_pct": 3.0},
    "point readings alone": POINT,
    "bursts between point readings": POINT | {"energy_j": 600.0},
    "light work that uses memory": HUNG | {"memory_util_pct": 4.0},
    "work without memory": HUNG | {"power_w": 400.0},
    "work at a stuck clock": HUNG | {"sm_clock_mhz": 345},
    "a transfer over NVLink": HUNG | {"nvlink_tx_mib_s": 20_000.0},
    "light work on tensor cores": HUNG | {"tensor_active_pct": 4.0},
    "100% of unknown power": HUNG | {"power_w": None},
    "a lost GPU": lambda now: IDLE if now < 50 else None,
    "power that varies": lambda now: HUNG | {"power_w": 117.0 if now % 10 else 150.0},
}


@pytest.mark.parametrize("gpu", NOT_IDLE.values(), ids=NOT_IDLE)
def test_these_do_not_even_beside_an_idle_gpu(gpu):
    assert idle_s(IDLE, gpu) == 0


def test_a_gpu_that_was_never_found_is_not_idle():
    assert idle_s(IDLE, expected=2) == 0


def test_the_count_starts_again_after_work_or_unobserved_time():
    assert idle_s(lambda now: IDLE | {"util_pct": 2.0 * (now == 70)}) == 25
    assert idle_s(IDLE, times=[*range(5, 50, 5), *range(80, 105, 5)]) == 20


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
