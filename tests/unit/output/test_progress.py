"""The run's own counter is told from the others, and its lines get their times."""

import math
import os
import time

import pytest

from pymon.output.following import GrowingFile
from pymon.output.reader import OutputReader
from pymon.slurm.scontrol import own_files
from tests.unit.output.made_outputs import bar, read, steps, traceback

SHARDS = bar(0, 4, 4, "Loading checkpoint shards") + "\n"
LOSS = ", loss=0.5"
MEGATRON = (
    " iteration {:8}/    1000 | elapsed time per iteration (ms): 2500.0 | lm loss: 8.3E+00 | "
    "loss scale: 16384.0 | number of nan iterations: 0 |\n"
)
KERAS = "Epoch 3/10\n" + steps(1, 40, "{}/100 ━━━━━━ 3s 50ms/step - loss: 0.5\r")
TRAINER = "".join(
    bar(0, n, 500).split("\r")[-1] + "\r{'loss': 0.5, 'epoch': 0.1}\n" for n in range(50)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SHARDS + bar(0, 50, 200), (50, 200, 2)),
        (bar(0, 3, 200), (3, 200, None)),
        (bar(600, 650, 1000, "Training"), (650, 1000, 2)),
        (TRAINER + bar(0, 7, 30), (49, 500, 2)),
        (bar(0, 20, 20, "Epoch 1/5", extra=LOSS) + bar(0, 10, 20, "Epoch 2/5"), (30, 100, 2)),
        (bar(0, 20, 20, "Epoch 0", extra=LOSS) + bar(0, 5, 20, "Epoch 1"), (25, None, 2)),
        (bar(0, 9, 20, "Epoch 1/5", extra=LOSS) + bar(0, 3, 9, "Validation"), (9, 100, 2)),
        (bar(0, 0, 50, "Epochs") + bar(0, 9, 20, extra=LOSS), (0, 50, None)),
        (steps(1, 90, MEGATRON), (90, 1000, 2.5)),
        (KERAS, (240, 1000, 0.05)),
        (steps(1, 20, "ep0 step {}/100 loss 0.497\n"), (20, None, None)),
        (steps(1, 20, "Epoch: [2][{}/30]\tLoss 0.9 (0.8)\n"), (50, None, None)),
        (steps(10, 50, "2026-03-01 12:00:{0} Step: {0} | Loss: 7.2\n"), (50, None, 1)),
        (steps(1, 20, "Epoch {}/50, train loss: 0.3\n"), (20, 50, None)),
        (steps(1, 20, "iter {}/10000000 loss 0.3\n"), (20, None, None)),
        (steps(1, 9, "0: step {0}/100 loss 0.5\n1: step {0}/100 loss 0.6\n"), (9, 100, None)),
        (SHARDS + bar(0, 50, 200, "Map", unit=" examples"), None),
        (bar(0, 20, 20) + bar(0, 5, 20), None),
        (bar(0, 10, 10) + "\nTraining\n", None),
        ("batch_size: 32\nlog_step = 10\nloss_scale: 128.0\nbatches per epoch: 9\n", None),
    ],
    ids=lambda value: repr(value[-40:]) if isinstance(value, str) else "",
)
def test_step_total_and_pace(text, expected):
    progress = read(text)[0].progress
    assert (progress and progress[1:4]) == expected


def test_each_metric_is_kept_once_for_a_step_and_only_numbers_are():
    line = "step {0} | Loss: {0}.5 | lr 1e-4 | Tokens per second: 6,895.5 | password 1234\n"
    _, values = read(steps(1, 2, line * 2) + "Validation loss: 0.25\nstep 3 | loss nan\n")
    assert [value[1:] for value in values[3:-1]] == [
        (2, "loss", 2.5),
        (2, "lr", 1e-4),
        (2, "tokens_per_s", 6895.5),
        (2, "validation_loss", 0.25),
    ]
    assert math.isnan(values[-1].value)


def test_an_epochs_title_counts_where_its_lines_are_skipped():
    reader = OutputReader()
    reader.feed(f"\n{KERAS}".encode(), most_lines=3)
    assert (len(reader.take_values()), reader.result().progress.step) == (3, 240)


def arriving(*batches):
    reader, values = OutputReader(), []
    for arrived_s, text in batches:
        reader.feed(text.encode())
        values += reader.take_values(arrived_s)
    return reader.result().progress, values


def test_lines_that_a_buffer_held_back_give_the_true_pace():
    progress, values = arriving(*((1000 + 2 * n, steps(n - 99, n)) for n in range(100, 500, 100)))
    assert (progress.time_per_step_s, progress.is_steady) == (pytest.approx(2), True)
    assert values[249].time_s == pytest.approx(1500)
    assert progress.will_time_out(800, 1500, 1800) and not progress.will_time_out(800, 1990, 1800)


def test_of_steps_that_share_a_time_only_the_last_is_kept():
    _, values = arriving((1000, steps(1, 1) + steps(2, 9, "step {}/1000\n")))
    assert values == [(1000, 1, "loss", 0.5), (1000, 9, None, None)]


def test_a_pace_that_is_still_changing_is_not_steady():
    progress, _ = arriving(*((1000 + n**2, steps(n, n)) for n in range(1, 30)))
    assert progress.remaining_s and not progress.will_time_out(900, 1000, 1900)


def test_a_resumed_run_counts_its_epochs_as_the_first_attempt_did():
    for first_epoch, step in ((0, 102), (1, 82)):
        reader = OutputReader(first_epoch=first_epoch)
        reader.feed((bar(0, 2, 20, "Epoch 5", extra=LOSS) + "\n").encode())
        assert reader.result().progress.step == step


def test_a_growing_file_is_read_from_the_jobs_start_and_after_a_truncation(tmp_path):
    (path := tmp_path / "out").write_text(traceback("KeyError: 'earlier'"))
    os.utime(path, (1e9, 1e9))
    file = GrowingFile(str(path), None, time.time(), None, is_later=False)
    assert (file.look(False), file.result.failure) == ([], None)
    with path.open("a") as output:
        output.write("step 1/9 loss 0.5\nstep 2/9 loss 0.2")
    assert [value.value for value in file.look(False)] == [0.5]
    path.write_text("step 7/9 loss 0.125")
    assert [value.value for value in file.look(True)] == [0.125]


@pytest.mark.harm
def test_a_pipe_is_never_read(tmp_path):
    os.mkfifo(path := tmp_path / "out")
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, b"step 1/9 loss 0.5\n")
    assert GrowingFile(str(path), None, time.time(), None, is_later=False).look(True) == []
    assert os.read(pipe, 100) == b"step 1/9 loss 0.5\n"
    os.close(pipe)


@pytest.mark.parametrize(
    ("path", "is_read"),
    [("/a/7_%2a.out", True), ("/a/task1/log", True), ("/a/%j", True), ("/user1/7.out", False)],
)
def test_a_file_that_an_arrays_tasks_share_is_left_out(path, is_read):
    task = {"raw_id": "8", "array_job_id": 7, "array_task_id": 1, "streams": [path]}
    assert bool(own_files(task)) is is_read
