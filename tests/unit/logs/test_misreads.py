"""Logs that could be taken for something else keep their GPUs, nodes and times apart."""

import json
import random

import pytest

import pymon
from tests.unit.logs import made_logs

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"


def loop(offset, util, mib, interval=15, count=40):
    noise = random.Random(offset)
    times = (1.7e9 + offset + n * interval + noise.random() / 50 for n in range(count))
    return [f"{time:.3f}, 0, {util + noise.randint(0, 2)} %, {mib} MiB\n" for time in times]


def figures(result):
    return sorted((gpu["samples"], gpu["memory_used_max_mib"]) for gpu in result["gpus"])


def assert_is_refused(load, log):
    with pytest.raises(pymon.LogError, match=r"several nodes or jobs .*`uuid`.* add --gpus 1\."):
        load(log)
    assert len(load(log, gpus=1).gpu) == log.count("\n") - 1


BUSY = loop(0, 90, 20_000)


@pytest.mark.parametrize("arrange", [sorted, list], ids=["side by side", "end to end"])
@pytest.mark.parametrize(
    "others",
    [
        [loop(2, 0, 3)],
        [loop(0.001, 0, 3)],
        [loop(7.5, 0, 3)],
        [loop(2, 60, 21_000)],
        [loop(2, 0, 3, interval=10, count=60)],
        [loop(182, 0, 3)],
        [loop(2, 90, 20_000)],
        [loop(1, 90, 20_001), loop(3, 90, 20_002), loop(4, 0, 3)],
        [loop(1, 90, 20_001), loop(2, 90, 20_002), loop(3, 0, 3)],
        [loop(n / 20, 90, 20_000) for n in (1, 2, 3)],
    ],
    ids=[
        *("later", "at once", "halfway", "both busy", "faster", "late start", "alike"),
        *("four", "four staggered", "four alike"),
    ],
)
def test_loops_that_share_a_file_are_refused(load, arrange, others):
    assert_is_refused(
        load, HEADER + "".join(arrange(line for lines in (BUSY, *others) for line in lines))
    )


def test_one_gpu_with_a_rhythm_or_pasted_twice_stays_one(summary):
    rhythm = [f"{1.7e9 + 5 * n}, 0, {90 * (n % 2)} %, 9000 MiB\n" for n in range(200)]
    for lines in (rhythm, BUSY + BUSY):
        assert len(summary(HEADER + "".join(lines))["gpus"]) == 1


def test_a_job_column_tells_jobs_apart(summary):
    lines = [f"{job}, {line}" for line in BUSY for job in (11, 12)]
    result = summary(f"job_id, {HEADER}" + "".join(lines))
    assert [gpu["node"] for gpu in result["gpus"]] == ["job 11", "job 12"]


def test_sruns_tasks_are_nodes(summary):
    pairs = zip([HEADER, *BUSY], [HEADER, *loop(0, 0, 3)], strict=True)
    result = summary("".join(f" 9: {a}10: {b}" for a, b in pairs) + " 9: oops\n")
    assert [gpu["node"] for gpu in result["gpus"]] == ["task 9", "task 10"]
    assert figures(result) == [(40, 3), (40, 20_000)]
    assert "line 83: oops" in " ".join(result["data_quality"]["notes"])


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    "name", ["index", "uuid", pytest.param("wide", marks=pytest.mark.extended)]
)
def test_a_thousand_gpus_are_all_read(load, name, rounds):
    times = [1700000000 + 10 * n for n in range(rounds)]
    if name == "wide":
        log = "time" + "".join(f",gpu{n:03}_util" for n in range(1000)) + "\n"
        log += "".join(f"{time}{',50' * 1000}\n" for time in times)
    else:
        log = f"time,{name},gpu_util\n"
        log += "".join(f"{time},{n},50\n" for time in times for n in range(1000))
    assert len(load(log).nodes[0].gpus) == 1000


@pytest.mark.parametrize("name", ["epoch", "epoch_time", "time"])
def test_epochs_and_their_durations_are_not_times(load, name):
    cells = [n if name == "epoch" else 12 + n * 7 % 10 / 10 for n in range(50)]
    run = load(f"{name},gpu_util\n" + "".join(f"{cell},31\n" for cell in cells))
    assert (len(run.gpu), run.gpu["time"].null_count) == (50, 50)


def test_an_epoch_can_be_unix_time(load):
    assert load("epoch,gpu_util\n1700000000,31\n1700000009,31\n").gpu["time"].null_count == 0


def test_the_runs_in_a_wandb_chart_stay_apart(summary):
    names = [f'"{run} - system/gpu.0.gpu{band}"' for run in "ab" for band in ("", "__MAX")]
    rows = "".join(f'"{n}","90","99","",""\n"{n}.5","","","10","99"\n' for n in range(30))
    gpus = summary(f'"Relative Time (Process)",{",".join(names)}\n{rows}')["gpus"]
    assert [(gpu["node"], gpu["samples"], gpu["util_mean_pct"]) for gpu in gpus] == [
        ("a", 30, 90),
        ("b", 30, 10),
    ]


def test_wandbs_memory_is_activity_and_its_share_gives_the_capacity(load):
    cells = {"memory": 40, "memoryAllocated": 25, "memoryAllocatedBytes": 1 << 30}
    cells |= {"pipeTensorActive": 7, "dramActive": 8}
    log = ",".join(f"system.gpu.0.{name}" for name in cells)
    [row] = load(f"{log}\n{','.join(map(str, cells.values()))}\n").gpu.to_pylist()
    names = ("memory_util_pct", "memory_total_mib", "tensor_active_pct", "dram_active_pct")
    assert [row[name] for name in names] == [40, 4096, 7, 8]


def test_the_hosts_memory_is_not_the_gpus(load):
    rows = load("CPU Usage: 12%\nMemory: 9GB\nGPU Usage: 93%\n" * 3).gpu.to_pydict()
    assert (rows["util_pct"], rows["memory_used_mib"]) == ([93] * 3, [None] * 3)


def test_one_table_above_a_jobs_output_is_called_so(load):
    table = "".join(made_logs.box().splitlines(keepends=True)[:11])
    assert "job's own output" in load(table + "epoch 1 done\n" * 9).quality.notes[-1]


def test_two_loops_without_times_are_refused(load):
    log = "index, utilization.gpu, memory.used\n" + "0, 97, 20000\n0, 0, 3\n" * 40
    assert_is_refused(load, log)


def test_a_labelled_value_may_have_a_thousands_mark(load):
    [row] = load("GPU Load: 97%, GPU Memory: 20,000 MB / 24,576 MB\n").gpu.to_pylist()
    assert (row["memory_used_mib"], row["memory_total_mib"]) == (20_000, 24_576)


@pytest.mark.parametrize("interval", [1, 15, 60])
def test_loops_with_a_coarse_clock_are_refused(load, interval):
    noise, lines = random.Random(1), []
    for n in range(60):
        cells = noise.sample(["90 %, 20000 MiB", "0 %, 3 MiB"], 2)
        lines += [f"{1_700_000_040 + n * interval}, 0, {own}\n" for own in cells]
    assert_is_refused(load, HEADER + "".join(lines))


def test_loops_without_memory_are_refused(load):
    log = HEADER + "".join(sorted(BUSY + loop(2, 0, 3)))
    assert_is_refused(load, made_logs.without_columns(log, 3))


CAPTIONED = "".join(
    f"[2026-03-14 10:{n:02}:00] GPU Status:\n0, {n}, 8000, 24576\n" for n in range(60)
)


@pytest.mark.parametrize(
    "stray", ["GPU 0: Memory: 85MB/ 24576MB - Utilization: 45%\n", "gpu_util,gpu_mem\n45,85\n"]
)
def test_a_stray_sample_is_not_taken_for_the_log(load, stray):
    with pytest.raises(pymon.LogError, match=r"Only 1 sample .* 60 other lines .*--columns"):
        load(stray + CAPTIONED)
    run = load(stray + CAPTIONED, columns="index,utilization.gpu,memory.used,memory.total")
    assert run.gpu["util_pct"].to_pylist() == list(range(60))
    assert [time.minute for time in run.gpu["time"].to_pylist()] == list(range(60))


def test_rows_left_unread_beneath_a_box_table_are_pointed_out(load):
    table = "".join(made_logs.box().splitlines(keepends=True)[:11])
    assert "60 other lines look like rows" in " ".join(load(table + CAPTIONED).quality.notes)


def test_wandbs_json_lines_keep_the_host_and_damage_out(load):
    sample = {"system.memory": 16, "system.gpu.0.gpu": 40, "system.gpu.0.temp": None}
    lines = [json.dumps({**sample, "_runtime": 30 * n}) for n in range(3)]
    run = load("\n".join([*lines, '{"system.cpu": 5}', lines[0][:40], "[1]", ""]))
    rows = run.gpu.to_pydict()
    assert (rows["util_pct"], rows["memory_used_mib"]) == ([40] * 3, [None] * 3)
    assert [time.timestamp() for time in rows["time"]] == [0, 30, 60]
    assert run.quality.skipped_lines == 2


def test_a_figure_far_into_a_line_is_read_whole(load):
    line = "GPU utilization: 90%, " + "; " * 483 + "GPU power: 345 W\n"
    assert set(load(line * 20).gpu["power_w"].to_pylist()) == {345}
