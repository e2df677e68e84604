"""One GPU's log is never taken for several writers', whatever its pace, clock and load."""

import math
import random

import pytest

from pymon import LogError

HEADER = "timestamp,index,utilization.gpu,memory.used,power.draw,temperature.gpu"
LOADS = {
    "idle": lambda noise, n, phase: (noise.choice([0, 0, 1]), 295),
    "steady": lambda noise, n, phase: (noise.randint(90, 99), 12_000),
    "erratic": lambda noise, n, phase: (noise.randint(0, 100), noise.randint(900, 9000)),
    "growing": lambda noise, n, phase: (80, 1000 + 7 * n),
    "late start": lambda noise, n, phase: (95, 12_000) if n > 40 else (0, 0),
    "periodic": lambda noise, n, phase: (95 * (phase < 0.6), 9000),
    "in step": lambda noise, n, phase: (95 * (n % 2), 9000),
    "short jobs": lambda noise, n, phase: (95, 9000) if phase < 0.5 else (0, 3),
    "spikes": lambda noise, n, phase: (90, 9000 + 4000 * (n % 20 == 0)),
}


def one_gpu(seed, load):
    noise = random.Random(f"{seed} {load}")
    pace = noise.choice([0.05, 0.1, 0.125, 0.22, 0.25, 1 / 3, 0.5, 1, 1.5, 2.5, 5, 15, 30, 90])
    jitter, tick = noise.choice([0, 0.01, 0.1, 0.5]), noise.choice([0.001, 0.1, 1, 1, 1, 60])
    period, slow_rows = pace * noise.uniform(2.3, 40), noise.choice([0, 0, 11])
    time, lines = 1_700_000_040 + noise.random(), [HEADER]
    for n in range(noise.choice([30, 120, 400])):
        util, mib = LOADS[load](noise, n, time / period % 1)
        watts, celsius = 40 + 3 * util + noise.randint(0, 3), 47 + (noise.random() < 0.3)
        lines.append(f"{math.floor(time / tick) * tick:.3f},0,{util},{mib},{watts},{celsius}")
        time += 60 if n < slow_rows else pace * (1 + jitter * noise.uniform(-1, 1))
    if noise.random() < 0.3:  # No memory
        lines = [",".join(line.split(",")[:3] + line.split(",")[4:]) for line in lines]
    return "\n".join([*lines, ""])


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.extended)], ids=str
)
@pytest.mark.parametrize("kind", LOADS)
def test_one_gpu_is_read_as_one(load, kind, seeds):
    for seed in seeds:
        assert [len(node.gpus) for node in load(one_gpu(seed, kind)).nodes] == [1], seed


def test_a_clock_that_is_set_back_makes_no_second_writer(load):
    rows = [f"{1_700_000_000 + n - 30 * (n > 260)},0,{90 + n % 7},9000,300,60" for n in range(300)]
    assert len(load("\n".join([HEADER, *rows, ""])).nodes) == 1


def unnamed(times):
    noise = random.Random(1)
    rows = (f"{1_700_000_000 + int(time)},{noise.randint(90, 99)},9000\n" for time in times)
    return "timestamp,utilization.gpu,memory.used\n" + "".join(rows)


@pytest.mark.parametrize(("pace", "count"), [(0.5, 2), (0.25, 4), (0.24, 4)])
def test_rows_that_fill_every_tick_could_be_one_gpus_or_severals(load, pace, count):
    log = unnamed(n * pace for n in range(400))
    with pytest.raises(LogError, match=f"Add --gpus {count} .* or --gpus 1"):
        load(log)
    assert [len(load(log, gpus=n).nodes[0].gpus) for n in (1, count)] == [1, count]


@pytest.mark.parametrize("batches", [3, 10])
def test_a_training_loop_that_pauses_after_each_epoch_is_one_logger(load, batches):
    times = [1_700_000_000 + 2 * n + 30 * (n // batches) for n in range(300)]
    rows = [f"{time},0,{90 + time % 7},9000,300,60" for time in times]
    assert len(load("\n".join([HEADER, *rows, ""])).gpu) == 300


@pytest.mark.parametrize("pace", [1.04, 5])
def test_pauses_between_whole_rounds_show_gpus_that_are_alike(load, pace):
    assert len(load(unnamed(n // 4 * pace for n in range(400))).nodes[0].gpus) == 4
