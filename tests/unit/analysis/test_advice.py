"""Advice names the setting to change, with numbers, and the line is quoted. All is simulated."""

import os

import pyarrow as pa
import pytest

from pymon.analysis.summarize import summarize
from pymon.classifiers.frames import Frame
from pymon.views.document import to_json
from pymon.views.summary import to_text
from pymon.views.terminal import Terminal
from tests.unit.analysis import made_stacks as stacks
from tests.unit.analysis.made_runs import at, busy_gpu, job, report
from tests.unit.analysis.made_stacks import MAIN, Samples, library, own
from tests.unit.analysis.test_where import STALLS, STARVED, either, finding, run, stalled

AUGMENT = (MAIN, own("train", 145), own("augment", 40))


def codes(result):
    return [each["code"] for each in result["findings"]]


def crowded(cores=7.9, **threads):
    samples = Samples().add(either(0.7, AUGMENT), threads={"cpu_wait_pct": 90.0, **threads})
    return run(samples, busy_gpu(**STARVED), cores=cores)


@pytest.mark.parametrize(
    ("job_", "seen", "advice", "sbatch"),
    [
        (crowded(), "for 90% of that time.", "Start fewer threads", ["--cpus-per-task=16"]),
        (
            crowded(cpu_wait_pct=63.0, running_pct=7.0),
            "for 90% of that time.",
            "Start fewer threads",
            ["--cpus-per-task=16"],
        ),
        (crowded(1.0, cpus=1), "pinned to 1 of the job's 8 CPUs.", "Remove what pins it", []),
        (crowded(0.1, cpus=8), "only 0.1 of 8 CPUs busy.", "Check that its processes", []),
    ],
)
def test_a_program_that_waits_for_a_cpu_is_not_told_to_change_its_line(job_, seen, advice, sbatch):
    result = report(job_)
    starved = finding(result, "cpu_starved")
    assert "waits_for_program" not in codes(result)
    assert starved["evidence"].endswith(seen) and starved["advice"].startswith(advice)
    assert (starved["sbatch"], starved["where"]) == (sbatch, [])


@pytest.mark.parametrize(("wait_pct", "is_starved"), [(90.0, True), (5.0, False)])
def test_imports_are_not_called_slow_while_they_wait_for_a_cpu(wait_pct, is_starved):
    samples = Samples().add(
        lambda t: stacks.IMPORT if t < 300 else stacks.SYNC, threads={"cpu_wait_pct": wait_pct}
    )
    result = report(run(samples, busy_gpu(util_pct=lambda t: 96.0 * (t >= 300)), cores=7.9))
    assert ("Imports are slow" in finding(result, "slow_start")["advice"]) is not is_starved
    assert ("cpu_starved" in codes(result)) is is_starved
    if is_starved:
        lost_s = 3600 * finding(result, "cpu_starved")["lost_gpu_hours"]
        assert lost_s == pytest.approx(0.9 * 300, rel=0.02)


def test_waits_for_a_cpu_beside_a_busy_gpu_cost_nothing():
    samples = Samples().add(lambda t: stacks.SYNC, threads={"cpu_wait_pct": 90.0})
    assert "cpu_starved" not in codes(report(run(samples, busy_gpu(), cores=7.9)))


@pytest.mark.parametrize(("allowed", "code"), [(1, "cpu_starved"), (8, "input_starved")])
def test_workers_that_share_one_cpu_are_named(allowed, code):
    threads = {"workers": 4, "workers_running": 4, "workers_io": 0, "workers_cpus": allowed}
    samples = Samples().add(either(0.7, stacks.WAIT_FOR_WORKERS), threads=threads)
    found = finding(report(run(samples, busy_gpu(**STARVED))), code)
    named = "The 4 loader workers of pid 100 on node1 are all pinned to one CPU, of the job's 8."
    assert (named in found["evidence"]) == (allowed == 1)
    assert ("raise num_workers" in found["advice"]) == (allowed == 8)


def test_another_loaders_idle_workers_do_not_make_the_busy_ones_seem_to_wait():
    threads = {"workers": 4, "workers_running": 2, "workers_io": 0}
    samples = Samples().add(either(0.7, stacks.WAIT_FOR_WORKERS), threads=threads)
    samples.add(lambda t: stacks.DECODE, gpu=None, pid=200, worker_of=100, gap_s=5)
    assert finding(report(run(samples, busy_gpu(**STARVED))), "input_starved")["advice"].startswith(
        "2 of 4 workers busy in data.py:88 decode. With 8 CPUs, raise num_workers to 7."
    )


@pytest.mark.parametrize(
    ("age_s", "are_new"), [(lambda t: t % 100 - 70, True), (lambda t: t, False)]
)
def test_a_wait_for_the_first_batch_of_new_workers_is_not_a_lack_of_workers(age_s, are_new):
    samples = Samples().add(
        lambda t: stacks.WAIT_FOR_WORKERS if stalled(t) else stacks.SYNC,
        gap_s=0.5,
        threads={"workers": 2, "workers_running": 2, "workers_io": 0},
        workers_age_s=lambda t: age_s(t) if stalled(t) else None,
    )
    advice = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")["advice"]
    assert ("persistent_workers=True" in advice) is are_new
    assert ("raise num_workers" in advice) is not are_new


@pytest.mark.parametrize(
    ("frame", "advice"),
    [
        (library("datasets/arrow_dataset.py", "_map_single"), "num_proc=8, which would recover"),
        (library("gymnasium/core.py", "step"), "Vectorise it with gymnasium.vector.AsyncVectorEnv"),
        (library("gymnasium/vector/sync_vector_env.py", "step"), "in place of SyncVectorEnv"),
        (library("gymnasium/vector/async_vector_env.py", "step_wait"), "already run in processes"),
        (own("fetch", 9, "batch.to"), "pin_memory=True"),
    ],
)
def test_the_advice_fits_the_library_that_was_called(frame, advice):
    samples = Samples().add(
        lambda t: (MAIN, own("train", 145), frame) if stalled(t) else stacks.SYNC
    )
    assert advice in finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")["advice"]


def test_sampling_from_a_policy_is_not_told_to_move_to_the_gpu():
    policy = (MAIN, own("act", 9), stacks.torch("distributions/categorical.py", "__init__"))
    result = report(run(Samples().add(either(0.75, policy, AUGMENT)), busy_gpu(util_pct=20.0)))
    small = finding(result, "gpu_underfilled")
    assert "act, inside torch.categorical" in small["where_text"]
    assert "torch.compile" in small["advice"] and "runs on the CPU" not in small["advice"]


def test_saves_are_counted_in_steps_if_those_were_logged():
    samples = Samples().add(lambda t: stacks.SAVE if stalled(t) else stacks.SYNC)
    times = [t for t in range(0, 600, 2) if not stalled(t)]
    rows = [{"time": at(t), "step": n, "name": "loss", "value": 1.0} for n, t in enumerate(times)]
    logged = {**samples.tables, "metrics": pa.Table.from_pylist(rows)}
    advice = finding(report(job(busy_gpu(**STALLS), logged=logged)), "recurring_stalls")["advice"]
    assert advice.startswith("It saves every 35 steps or so, for 30s. Saving every 350 steps")


def test_saves_get_their_numbers_beside_another_cause():
    loading = (*stacks.NEXT, *stacks.DECODE)
    samples = Samples().add(
        lambda t: stacks.SAVE if t % 100 >= 79 else loading if stalled(t) else stacks.SYNC,
        gap_s=0.2,
    )
    advice = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")["advice"]
    assert advice.startswith("It saves every 1m 40s, for 21s.") and "90% of the saves'" in advice


def test_nothing_is_called_stalled_in_a_run_that_never_stalled():
    steady, stalling = (
        to_text(summarize(job(busy_gpu(**c)))) for c in ({"util_pct": 91.0}, STALLS)
    )
    assert "Fine" in steady and "9% between kernels" in steady and "stalled" not in steady
    assert "% stalled" in stalling


@pytest.fixture
def blamed(tmp_path):
    """Give a file, and the summary of a run that stalled on its second line."""
    file = tmp_path / "train.py"
    file.write_bytes("\ufeffimport é\r\n    solve(é, '\x1b[2J')\r\n".encode())
    stack = (Frame(str(file), "train", 2),)
    tables = Samples().add(lambda t: stack if stalled(t) else stacks.SYNC).tables
    modified = pa.repeat(file.stat().st_mtime_ns // 1000, len(tables["frames"]))
    tables["frames"] = tables["frames"].append_column("file_modified_us", modified)
    return file, summarize(job(busy_gpu(**STALLS), logged=tables))


def test_the_blamed_line_is_quoted_as_text_and_only_where_it_is_not_kept(blamed):
    _, summary = blamed
    shown = to_text(summary, Terminal(unicode=True), with_source=True)
    assert "Code    2: solve(é, " in shown and "\x1b" not in shown
    assert "solve" not in to_text(summary) + to_json(summary)


@pytest.mark.parametrize("change", ["edited", "removed", "a pipe"])
def test_a_line_of_a_file_that_has_changed_is_not_quoted(blamed, change):
    file, summary = blamed
    modified_ns = file.stat().st_mtime_ns
    file.unlink()
    if change == "edited":
        file.write_text("import os\nother()\n")
        os.utime(file, ns=(0, modified_ns + 10**9))
    elif change == "a pipe":
        os.mkfifo(file)
        os.utime(file, ns=(0, modified_ns))
    assert to_text(summary, with_source=True) == to_text(summary)
