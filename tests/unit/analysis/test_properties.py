"""What holds for any trace."""

import numpy as np
import pytest

from pymon.analysis.summarize import summarize
from pymon.views.summary import to_text
from tests.unit.analysis.made_runs import gpu, host, job, log, report

PARTS = ("working", "startup", "stalled", "idle_tail", "unused", "unobserved")


def steps(chance, count, levels):
    values = np.repeat(
        chance.choice(levels, count), chance.geometric(chance.uniform(0.02, 1), count)
    )
    return values[:count].astype(float)


@pytest.mark.parametrize("seed", range(60))
def test_the_parts_add_up_to_the_total_and_no_finding_costs_more(seed):
    chance = np.random.default_rng(seed)
    interval, count = chance.choice([0.2, 1, 5, 60]), int(chance.choice([1, 2, 7, 90, 700]))
    shape = {"seconds": interval * count, "interval": interval}
    tables = []
    for index in range(chance.integers(1, 5)):
        rows = gpu(
            index,
            **shape,
            util_pct=steps(chance, count, chance.choice([0, 0, 1, 8, 50, 100, 100, np.nan], 3)),
            power_w=steps(chance, count, [0, 70, 115, 650, np.nan]),
            sm_clock_mhz=steps(chance, count, [0, 900, 1980, np.nan]),
            throttle_reasons=steps(chance, count, [0, 1, 4, 0x20, 0x80]),
            memory_used_mib=np.sort(steps(chance, count, range(0, 81_000, 500))),
            memory_total_mib=81_000,
        )
        kept = steps(chance, count, [1, 1, 1, 0]) > 0
        kept[0] = True
        tables.append(rows.filter(kept))
    seconds = shape["seconds"] + chance.choice([0, 500])
    run = log(*tables) if seed % 2 else job(*tables, hosts=[host(**shape)], seconds=seconds)
    result = report(run)
    hours = result["gpu_hours"]
    held = sum(each["held_s"] for each in result["gpus"]) / 3600
    assert hours["total"] == pytest.approx(held, abs=1e-5)
    assert sum(hours[part] for part in PARTS) == pytest.approx(hours["total"])
    assert min(hours.values()) >= 0
    for finding in result["findings"]:
        assert 0 <= (finding["lost_gpu_hours"] or 0) <= hours["total"] + 1e-9
        assert finding["code"] not in result["data_quality"]["checks_not_run"]
    assert max(map(len, to_text(summarize(run)).splitlines())) <= 80


def slow_pattern(chance):
    """An hour at one reading a second, and its verdict. None is near the line between the two."""
    t = np.arange(3600)
    util = np.full(3600, chance.uniform(86, 97))
    kind = chance.choice(["healthy", "rare dips", "stalls", "tail", "start", "low"])
    period = chance.integers(150, 600)
    if kind in ("rare dips", "stalls"):
        share = chance.uniform(0.25, 0.5) if kind == "stalls" else 0.05
        util[(t + chance.integers(period)) % period < share * period] = chance.uniform(0, 30)
    elif kind in ("tail", "start"):
        util[(t if kind == "start" else t[::-1]) < chance.integers(500, 2500)] = 0
    elif kind == "low":
        util[:] = chance.uniform(8, 50)
    noisy = np.where(util > 0, np.clip(util + chance.normal(0, 2, 3600), 0, 100), 0)
    return noisy, "ok" if kind in ("healthy", "rare dips") else "problems"


@pytest.mark.parametrize("seed", range(40))
def test_the_verdict_does_not_depend_on_the_interval(seed):
    util, verdict = slow_pattern(np.random.default_rng(seed))
    outcomes = set()
    for interval in (1, 5, 15):
        # As pymon records it, and as nvidia-smi does
        for rows in (util.reshape(-1, interval).mean(axis=1), util[::interval]):
            result = report(log(gpu(seconds=3600, interval=interval, util_pct=rows)))
            codes = (it["code"] for it in result["findings"] if it["severity"] == "problem")
            outcomes.add((result["verdict"], *codes))
    assert [outcome[0] for outcome in outcomes] == [verdict]
