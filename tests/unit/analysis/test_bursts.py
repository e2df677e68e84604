"""Steps whose lines arrived together have no times of their own."""

import numpy as np
import pyarrow as pa
import pytest

from pymon.analysis.summarize import summarize
from pymon.output.reader import OutputReader
from tests.unit.analysis.made_runs import at, busy_gpu, job
from tests.unit.analysis.test_training import stepped


@pytest.mark.parametrize("count", [201, 202, 300])
def test_steps_that_arrived_in_bursts_have_no_time_or_energy(count):
    steps = np.arange(count)  # One a second, and a buffer that holds 200 of them
    training = stepped(np.where(steps < 200, 200, 300), steps).training
    assert (training.time_per_step_s, training.energy_per_step_j) == (None, None)


def test_steps_that_queued_up_at_the_start_do_not_shorten_the_time():
    steps = np.arange(40)
    training = stepped(100 + np.maximum(steps, 9), steps).training
    assert training.time_per_step_s == 1
    assert training.energy_per_step_j == pytest.approx(500)


def test_steps_faster_than_the_clock_still_have_a_time():
    steps = np.arange(20_000)
    training = stepped(100 + steps // 4 / 1000, steps).training
    assert training.time_per_step_s == pytest.approx(0.00025, rel=0.01)


@pytest.mark.parametrize("start_up_s", [0.1, 2.0, 4.4, 33.0])
@pytest.mark.parametrize("with_loss_every", [1, 7])
def test_a_short_runs_printed_steps_give_the_true_pace(start_up_s, with_loss_every):
    """The output is read every 5 s, and the first step may have come at any time between two."""
    times = start_up_s + 0.5 * np.arange(24)
    reader, values = OutputReader(), []
    for look_s in range(5, 55, 5):
        if new := [n for n, time in enumerate(times) if look_s - 5 < time <= look_s]:
            lines = (f"step {n}/24{' loss 0.5' * (n % with_loss_every == 0)}\n" for n in new)
            reader.feed("".join(lines).encode())
            values += reader.take_values(100 + times[new[-1]], 100 + look_s - 5)
    rows = {"time": [at(it.time_s) for it in values], "step": [it.step for it in values]}
    training = summarize(job(busy_gpu(), logged={"printed": pa.table(rows)})).training
    assert training.time_per_step_s == pytest.approx(0.5, rel=0.001)
