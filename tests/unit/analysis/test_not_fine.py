"""Runs that look fine by their mean and are not, and true statements about odd runs."""

import re

import numpy as np
import pyarrow as pa
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.views.summary import to_text
from tests.unit.analysis.made_runs import at, busy_gpu, gpu, host, job, log, report, task
from tests.unit.analysis.test_findings import HOUR, between, every, found, problems


def text(*runs):
    return " ".join(to_text(summarize_all(runs), everything=True).split())


def stuck_rank(index, util, **columns):
    levels = {"power_w": between(0, 20, 55.0, 79.0 if util else 62.0), "power_limit_w": 400.0}
    return gpu(index, util_pct=between(0, 20, 0.0, util), memory_used_mib=1500, **levels, **columns)


@pytest.mark.parametrize("memory", [0.0, None, 40.0], ids=["at rest", "not logged", "misleading"])
def test_a_job_that_is_stuck_from_its_first_step(memory):
    ranks = [stuck_rank(n, 0.0 if n == 2 else 100.0, memory_util_pct=memory) for n in range(4)]
    [(code, hang)] = found(job(*ranks, state="TIMEOUT")).items()
    assert code == "possible_hang" and "The odd one out is GPU node1:2" in hang["evidence"]
    assert hang["lost_gpu_hours"] == pytest.approx(4 * 580 / HOUR)


def test_a_stuck_rank_in_a_short_run_is_not_called_unused():
    ranks = [stuck_rank(n, 100.0 * n, memory_util_pct=0.0, seconds=110) for n in range(2)]
    run = job(*ranks, seconds=110, ended=False)
    assert "gpu_unused" not in found(run) and "only to have waited" in text(run)


@pytest.mark.parametrize(
    ("ended", "reason"), [(True, "no GPU was recorded"), (False, "no GPU has been recorded so far")]
)
def test_a_running_job_may_still_deliver_its_gpus(ended, reason):
    assert report(job(hosts=[host()], ended=ended))["verdict_reason"] == reason


def test_low_power_at_full_utilisation_with_no_sign_of_a_hang_is_not_called_either():
    result = report(log(stuck_rank(0, 100.0), gpu(1, util_pct=None)))
    assert result["verdict"] == "unknown"
    assert "possible_hang" not in [finding["code"] for finding in result["findings"]]


@pytest.mark.parametrize(("last_step_s", "hung_s"), [(600, None), (300, 300)])
def test_light_work_is_a_hang_only_once_its_steps_stop(last_step_s, hung_s):
    steps = [{"time": at(s), "step": s, "name": "loss", "value": 2.0} for s in range(last_step_s)]
    light = stuck_rank(0, 100.0, memory_util_pct=0.0)
    hang = found(job(light, logged={"metrics": pa.Table.from_pylist(steps)})).get("possible_hang")
    assert (hang and round(hang["lost_gpu_hours"] * HOUR)) == hung_s


@pytest.mark.parametrize(("known_s", "codes"), [(30, []), (300, ["low_sm_activity"])])
def test_a_counter_that_was_known_briefly_does_not_speak_for_the_run(known_s, codes):
    assert problems(job(busy_gpu(sm_active_pct=between(0, known_s, 10.0, np.nan)))) == codes


def test_a_hang_shows_in_memory_activity_unless_the_power_shows_work():
    rests = {"util_pct": 100.0, "memory_util_pct": between(0, 300, 50.0, 0.0)}
    assert problems(log(gpu(**rests))) == ["possible_hang"]
    assert problems(log(busy_gpu(**rests))) == []


def test_power_that_lags_behind_a_burst_is_no_wait_for_another_rank():
    lagging = {"util_pct": every(10, 5, 0.0, 100.0), "power_w": lambda t: 100 + 500 * (t % 10 > 1)}
    result = report(log(*(busy_gpu(n, interval=1, **lagging) for n in range(2))))
    assert result["gpu_hours"]["working"] == pytest.approx(600 / HOUR)


def stuck_clock(clock=210):
    return log(busy_gpu(util_pct=100.0, sm_clock_mhz=clock, power_w=150.0, throttle_reasons=4))


def test_the_caps_flag_far_below_the_limit_is_a_fault_or_an_artefact():
    assert list(found(stuck_clock())) == problems(stuck_clock()) == ["clock_stuck"]
    assert "normal under" not in text(stuck_clock(1980))


@pytest.mark.parametrize("shift", range(5))
def test_the_verdict_does_not_depend_on_where_a_long_run_starts(shift):
    rows = np.arange(20_880)  # 29 hours, of which a sample of 4,096 would take every fifth row
    util = np.where((rows + shift) % 5 == 0, 20.0, 96.0)
    [finding] = found(log(gpu(seconds=5 * len(rows), util_pct=util))).values()
    assert finding["lost_gpu_hours"] == pytest.approx(29 * 0.2 * 76 / 96, rel=0.01)


def with_losses(**curves):
    rows = [
        {"time": at(6 * step), "step": step, "name": name, "value": value}
        for name, values in curves.items()
        for step, value in enumerate(values)
    ]
    return job(busy_gpu(0), busy_gpu(1), logged={"metrics": pa.Table.from_pylist(rows)})


def diverging():
    return with_losses(loss=[2.0] * 60 + [None] * 40)


def test_the_time_after_the_loss_became_nan_is_lost():
    finding = found(diverging())["loss_diverged"]
    assert finding["lost_gpu_hours"] == pytest.approx(2 * 240 / HOUR)
    assert finding["severity"] == "problem" and "starting 6m in" in finding["evidence"]


def test_a_skipped_step_and_a_placeholder_are_no_divergence():
    passing = [2.0] * 50 + [None] * 3 + [1.0] * 47
    assert found(with_losses(loss=passing, val_loss=[None] * 100, accuracy=[None] * 100)) == {}


@pytest.mark.parametrize(("start_s", "verdict"), [(105, "problems"), (35, "ok")])
def test_a_start_up_counts_in_a_short_job_by_its_share(start_s, verdict):
    late = busy_gpu(seconds=300, util_pct=between(0, start_s, 0.0, 96.0))
    assert report(job(late, seconds=300))["verdict"] == verdict


def test_a_failed_job_is_never_fine():
    assert report(job(busy_gpu(), state="FAILED"))["verdict"] == "unknown"
    assert report(task(0, busy_gpu()), task(1, busy_gpu(), state="FAILED"))["verdict"] == "unknown"


def test_an_array_is_judged_by_a_broken_task_but_not_by_one_inefficient_task():
    def array(**odd):
        return [task(n, busy_gpu(**odd) if n == 3 else busy_gpu()) for n in range(20)]

    assert report(*array(util_pct=0.0))["verdict"] == "problems"
    assert report(*array(sm_active_pct=90.0, sm_occupancy_pct=5.0))["verdict"] == "ok"


def test_one_hot_gpu_is_one_finding():
    hot = {"sm_clock_mhz": between(0, 20, 1980, 1200), "throttle_reasons": between(0, 20, 0, 0x20)}
    assert list(found(job(busy_gpu(0), busy_gpu(1), busy_gpu(2, **hot)))) == ["thermal_throttling"]


def test_memory_is_still_held_only_if_it_was_throughout():
    def tail(memory):
        early = gpu(util_pct=between(0, 300, 95.0, 0.0), memory_used_mib=memory)
        return found(log(early))["idle_tail"]["evidence"]

    assert "still held" not in tail(lambda t: np.where((t < 300) | (t > 590), 9000, 0))
    assert "8.8 GiB of memory still held" in tail(9000)


@pytest.mark.parametrize("level", [3.0, 15.0])
def test_light_work_is_neither_a_start_up_nor_a_pause(level):
    run = log(busy_gpu(seconds=HOUR, util_pct=between(0, 1200, level, 97.0)))
    [(code, finding)] = found(run).items()
    assert code not in ("slow_start", "long_pause")
    assert f"worked at only {level:.0f}% for 20m" in finding["evidence"]


def test_a_loaded_model_has_reached_the_gpu():
    advice = found(log(gpu(util_pct=0.0, memory_used_mib=16_000)))["gpu_unused"]["advice"]
    assert advice.startswith("The program put data on the GPU")


def test_time_without_utilisation_is_not_called_gapless():
    said = text(log(gpu(util_pct=between(0, 270, np.nan, 95.0))))
    assert "5.5 GPU-minutes observed: 95% working" in said and "no gaps" not in said


def test_an_interactive_session_has_no_loader_to_blame():
    def commands(t):
        return np.where(
            (t < 8) | ((t > 84) & (t < 92)) | ((t > 130) & (t < 140)) | (t > 215), 90, 0
        )

    run = job(gpu(seconds=230, interval=1, util_pct=commands), hosts=[host(0.1)], seconds=230)
    assert problems(run) == ["long_pause"]
    assert "3 pauses; the longest was 1m 16s" in text(run) and "storage" not in text(run)


@pytest.mark.parametrize(
    ("columns", "code", "said"),
    [
        ({"util_pct": 45.0}, "gpu_underfilled", "token generation"),
        ({"util_pct": 6.0}, "input_starved", "repeat one batch"),
        ({"util_pct": 6.0, "pcie_rx_mib_s": 9000.0}, "gpu_underfilled", "points to offloading"),
    ],
)
def test_a_loader_leads_only_where_the_readings_point_to_one(columns, code, said):
    assert said in found(log(busy_gpu(**columns)))[code]["advice"]


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"seconds": 5, "util_pct": 93.0}, "The GPU read 93%, with 58.6 GiB of 79.6 GiB in use."),
        ({"seconds": 60, "util_pct": between(0, 20, 0.0, 12.0)}, "40s from first work to last"),
        ({"seconds": 60, "interval": 1, "util_pct": every(6, 4, 0.0, 95.0)}, "in bursts"),
        ({"seconds": 60, "util_pct": 0.0}, "The GPU did no work"),
    ],
)
def test_a_short_test_is_told_what_its_work_looks_like(columns, said):
    run = log(busy_gpu(**columns))
    assert report(run)["verdict"] == "unknown"
    assert said in report(run)["first_look"] and said in text(run)


@pytest.mark.parametrize("util", [0.0, 60.0, None])
@pytest.mark.parametrize("seconds", [5, 100])
def test_a_job_that_fails_with_its_memory_full_is_told_so_at_any_length(seconds, util):
    filling = busy_gpu(
        seconds=seconds, util_pct=util, memory_used_mib=lambda t: 81_000 - 400 * (seconds - t)
    )
    assert "memory_near_full" in problems(job(filling, seconds=seconds, state="FAILED"))


def untuned():
    return job(busy_gpu(memory_used_mib=9 * 1024, sm_active_pct=90.0, tensor_active_pct=0.0))


def test_spare_memory_and_idle_tensor_cores_are_notes():
    notes = found(untuned())
    assert report(untuned())["verdict"] == "ok"
    assert "about 7 times as large" in notes["memory_headroom"]["advice"]
    assert "bf16" in notes["tensor_cores_idle"]["advice"]


def test_reserved_memory_and_token_generation_get_no_tuning_note():
    counters = {"sm_active_pct": 70.0, "tensor_active_pct": 3.0, "dram_active_pct": 70.0}
    run = job(busy_gpu(memory_used_mib=79_000, **counters))
    assert found(run) == {}
    assert "SMs (the GPU's processors) 70%, tensor cores 3%, DRAM 70%" in text(run)


def test_no_request_is_trimmed_to_save_next_to_nothing():
    sampler = {"cpus": 4, "ram_limit_mib": 4096}
    small = job(
        busy_gpu(), hosts=[host(1.0, ram_used_mib=900)], sampler=sampler, cpus=4, ram_mib=4096
    )
    assert report(small)["sbatch"] == []


def test_a_well_used_gpu_with_passing_dips_does_not_get_too_little_work():
    dipping = np.where(np.random.default_rng(0).random(720) < 0.12, 15.0, 90.0)
    assert list(found(log(gpu(seconds=HOUR, util_pct=dipping)))) == ["recurring_stalls"]


def test_the_gaps_between_blips_are_no_stalls():
    blips = np.where(np.random.default_rng(0).random(1800) < 0.07, 16.0, 0.0)
    assert list(found(log(gpu(seconds=9000, util_pct=blips)))) == ["gpu_underfilled"]


def test_a_servers_idle_days_are_no_start_up():
    days = gpu(seconds=20 * 86400, interval=1800, util_pct=between(0, 9 * 86400, 0.0, 95.0))
    late = found(log(days))["slow_start"]
    assert "9 days" in late["title"] and "not have been in use" in late["advice"]


def live_until(seconds, frozen_w=301.44):
    chance = np.random.default_rng(0)

    def reading(level, spread, digits, last):
        return lambda t: np.where(
            t < seconds, chance.normal(level, spread, len(t)).round(digits), last
        )

    return gpu(
        seconds=1800, util_pct=reading(95, 1, 0, 99.0), power_w=reading(300, 20, 2, frozen_w)
    )


def test_readings_that_repeat_to_the_last_digit_have_frozen():
    [(code, frozen)] = found(log(live_until(600))).items()
    assert (code, frozen["title"]) == (
        "possible_hang",
        "The readings of the GPU froze for 20 minutes",
    )
    assert "at 301.44 W" in frozen["evidence"]


def test_readings_that_froze_and_moved_again_are_no_hang_and_no_wait():
    power = np.random.default_rng(0).normal(300, 20, 360).round(2)
    power[100:200] = 301.44
    [(code, pause)] = found(log(gpu(seconds=1800, util_pct=99.0, power_w=power))).items()
    assert code == "long_pause" and "readings were stale" in pause["advice"]


def test_readings_that_never_moved_or_are_whole_watts_have_not_frozen():
    whole_watts = gpu(util_pct=100.0, power_w=lambda t: np.where(t < 60, 290 + t % 7 // 1, 300.0))
    assert found(log(live_until(0))) == found(log(whole_watts)) == {}


@pytest.mark.parametrize("watts", [98.0, 115.0])
def test_a_gpu_that_is_pinned_at_a_third_of_its_limit_from_the_start_is_not_fine(watts):
    levels = {"power_w": between(0, 40, 20.0, watts), "power_limit_w": 300.0}
    run = log(*(gpu(n, util_pct=between(0, 40, 0.0, 100.0), **levels) for n in range(2)))
    assert report(run)["verdict"] != "ok" and "it may have hung" in text(run)
    at_rest = gpu(util_pct=between(0, 40, 0.0, 100.0), memory_util_pct=0.0, **levels)
    assert problems(log(at_rest)) == ["possible_hang"]


def sinking(first=50, last=6):
    chance = np.random.default_rng(0)

    def util(t):
        return np.clip(first * (last / first) ** (t / 7200) + chance.normal(0, 1.5, len(t)), 0, 100)

    return log(gpu(seconds=7200, interval=20, util_pct=util))


@pytest.mark.parametrize(("first", "last"), [(50, 6), (98, 65)])
def test_a_utilisation_that_sinks_is_said_to_fall(first, last):
    [(code, falls)] = found(sinking(first, last)).items()
    said = [int(pct) for pct in re.search(r"from (\d+)% to (\d+)%", falls["evidence"]).groups()]
    assert code == "utilisation_falls" and said == pytest.approx([first, last], abs=2.5)


@pytest.mark.parametrize("seed", range(20))
def test_a_change_of_phase_or_noise_is_no_decline(seed):
    chance = np.random.default_rng(seed)
    step = between(0, chance.uniform(60, 540), 90.0, 30.0)
    for util in (step, 97.0 * (chance.random(120) < 0.5)):
        assert "utilisation_falls" not in found(log(gpu(util_pct=util)))


@pytest.mark.parametrize(("wanders_mhz", "codes"), [(0, []), (30, ["power_capped"])])
def test_a_clock_that_never_moves_under_load_was_locked_and_not_capped(wanders_mhz, codes):
    def clock(t):
        return np.where(t < 10, 2400, 1200 + wanders_mhz * np.sin(t))

    levels = {"util_pct": between(0, 10, 0.0, 99.0), "power_w": between(0, 10, 10.0, 62.0)}
    assert list(found(log(gpu(sm_clock_mhz=clock, **levels)))) == codes


@pytest.mark.parametrize(
    ("interval", "idle_mib", "said"),
    [
        (86_400, 11_000, "cannot show why"),
        (86_400, 3, "between programs"),
        (5, 3, "between programs"),
    ],
)
def test_rare_readings_or_an_empty_gpu_show_no_loader(interval, idle_mib, said):
    busy = np.random.default_rng(0).random(120) < 0.5
    columns = {"util_pct": 97.0 * busy, "memory_used_mib": np.where(busy, 11_000, idle_mib)}
    run = log(gpu(seconds=120 * interval, interval=interval, **columns))
    assert said in text(run) and "loader" not in text(run)


@pytest.mark.parametrize("opening_pct", [24.0, 0.0])
def test_nothing_fell_in_a_log_that_opens_low(opening_pct):
    def util(t):
        return np.select([t < 20, t < 100, t < 200], [24.0, opening_pct, 95.0], 0.0)

    run = log(gpu(seconds=300, interval=1, util_pct=util))
    assert "fell" not in text(run)


def test_an_idle_tail_of_most_of_a_log_stands_out():
    run = log(gpu(seconds=135, interval=1, util_pct=between(0, 32, 90.0, 0.0)))
    assert problems(run) == ["idle_tail"]


@pytest.mark.parametrize("seconds", [100, 600])
def test_a_mean_that_leaves_out_spinning_says_so(seconds):
    work_s = 0.4 * seconds
    levels = {"memory_util_pct": between(0, work_s, 20.0, 0.0), "power_w": None}
    run = log(busy_gpu(seconds=seconds, util_pct=between(0, work_s, 30.0, 100.0), **levels))
    assert "72%" in text(run)
    assert re.search("averaged 72%.*only to have waited|Apart from waits at 100%", text(run))
