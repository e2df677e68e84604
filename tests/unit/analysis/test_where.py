"""Idle time is charged to the right line, at the right price, and advice follows the evidence."""

import numpy as np
import pyarrow as pa
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.classifiers.frames import Frame, read_stack
from pymon.views.summary import to_text
from tests.unit.analysis import made_stacks as stacks
from tests.unit.analysis.made_runs import at, busy_gpu, host, job, report, task
from tests.unit.analysis.made_stacks import MAIN, Samples, either, in_bursts, library, own, torch


def run(samples, *gpus, cores=1.0, **facts):
    return job(*gpus, hosts=[host(cores)], logged=samples.tables, **facts)


def finding(result, code):
    (found,) = (each for each in result["findings"] if each["code"] == code)
    return found


def line(place):
    return place["function"], place["line"], place["inside"], place["activity"]


def stalled(t):
    return t % 100 >= 70


STALLS = {"util_pct": lambda t: np.where(stalled(t), 0.0, 96.0)}
STARVED = {"util_pct": 30.0, "util_instant_pct": lambda t: np.where(t % 15 < 5, 100, 0)}


def test_a_checkpoint_is_named_and_the_waiting_ranks_are_charged_to_it():
    samples = Samples()
    for gpu in range(4):
        stack = stacks.BARRIER if gpu else stacks.SAVE
        samples.add(lambda t, stack=stack: stack if stalled(t) else stacks.SYNC, gpu=gpu, gap_s=6)
    result = report(run(samples, *(busy_gpu(gpu, **STALLS) for gpu in range(4))))
    stalls = finding(result, "recurring_stalls")
    (place,) = stalls["where"]
    assert line(place) == ("save_checkpoint", 212, "torch.save", "saving_checkpoint")
    assert place["gpu_hours"] == pytest.approx(stalls["lost_gpu_hours"], rel=0.01)
    assert stalls["where_text"] == (
        "train.py:212 in save_checkpoint, inside torch.save, for 100% of that time. Rank 0 (node1, "
        "pid 100) was there; ranks 1-3 waited for it at train.py:161 in train, inside "
        "torch.distributed.barrier."
    )
    assert "Save less often" in stalls["advice"] and "another format" in stalls["advice"]
    waiting, saving = result["idle_in"]
    assert (waiting["activity"], saving["activity"]) == ("waiting_for_ranks", "saving_checkpoint")
    assert saving["gpu_hours"] * 3600 == pytest.approx(180, rel=0.01)
    assert waiting["gpu_hours"] * 3600 == pytest.approx(3 * 180, rel=0.01)


def test_ranks_that_all_wait_together_are_not_charged_to_what_they_did_earlier():
    samples = Samples()
    for gpu in range(2):
        samples.add(
            lambda t: stacks.IMPORT if t < 60 else stacks.BARRIER if t < 300 else stacks.SYNC,
            gpu=gpu,
        )
    late = {"util_pct": lambda t: np.where(t < 300, 0.0, 96.0)}
    start = finding(report(run(samples, busy_gpu(0, **late), busy_gpu(1, **late))), "slow_start")
    shares = {place["activity"]: place["share_pct"] for place in start["where"]}
    assert shares == pytest.approx({"waiting_for_ranks": 80, "importing": 20}, abs=2)


@pytest.mark.parametrize("seed", range(10))
def test_a_wait_for_the_gpu_explains_no_idle_time(seed):
    samples = Samples(seed).add(either(0.7, (*stacks.NEXT, *stacks.DECODE)))
    result = report(run(samples, busy_gpu(**STARVED)))
    (place,) = result["idle_in"]
    assert line(place) == ("decode", 88, "DataLoader", "loading_data")
    assert place["gpu_hours"] * 3600 == pytest.approx(0.7 * 600, rel=0.1)
    starved = finding(result, "input_starved")
    assert starved["title"] == "The GPU waits for data"
    assert starved["advice"].startswith("0 workers on 8 CPUs")
    assert "num_workers=7" in starved["advice"] and "storage" not in starved["advice"]


@pytest.mark.parametrize(
    ("threads", "advice", "sbatch"),
    [
        (
            {"workers": 2, "workers_running": 2, "workers_io": 0},
            "2 workers, all busy in data.py:88 decode. With 8 CPUs, raise num_workers to 7.",
            [],
        ),
        (
            {"workers": 8, "workers_running": 8, "workers_io": 0},
            "8 workers, all busy in data.py:88 decode. Make that cheaper",
            ["--cpus-per-task=16"],
        ),
        (
            {"workers": 8, "workers_running": 1, "workers_io": 7},
            "The workers wait for I/O in data.py:88 decode",
            [],
        ),
    ],
)
def test_the_advice_follows_what_the_workers_do(threads, advice, sbatch):
    samples = Samples().add(either(0.7, stacks.WAIT_FOR_WORKERS), threads=threads)
    samples.add(lambda t: stacks.DECODE, gpu=None, pid=200, worker_of=100, gap_s=5)
    starved = finding(report(run(samples, busy_gpu(**STARVED))), "input_starved")
    assert starved["advice"].startswith(advice)
    assert starved["sbatch"] == sbatch
    assert line(starved["where"][0]) == ("train", 130, "DataLoader", "loading_data")


def test_without_stacks_the_threads_decide():
    threads = {"workers": 4, "workers_running": 0, "workers_io": 4}
    samples = Samples().add(lambda t: None, threads=threads, state="waiting")
    result = report(run(samples, busy_gpu(**STARVED)))
    starved = finding(result, "input_starved")
    assert result["idle_in"] == starved["where"] == []
    assert starved["advice"].startswith("The workers wait for I/O")


def test_cpu_code_between_steps_is_not_called_a_loader():
    samples = Samples().add(either(0.7, (MAIN, own("train", 145), own("augment", 40))))
    result = report(run(samples, busy_gpu(**STARVED)))
    assert "input_starved" not in [each["code"] for each in result["findings"]]
    assert finding(result, "waits_for_program")["advice"].startswith("augment in train.py runs on")


def test_a_model_that_launches_too_little_is_not_called_a_loader():
    result = report(run(Samples().add(either(0.9, stacks.FORWARD)), busy_gpu(util_pct=20.0)))
    assert "input_starved" not in [each["code"] for each in result["findings"]]
    assert "torch.compile" in finding(result, "gpu_underfilled")["advice"]


def test_a_model_beside_an_idle_gpu_runs_on_the_cpu():
    validate = (MAIN, own("validate", 60), own("forward", 20), *stacks.FORWARD[2:])
    samples = Samples().add(lambda t: validate if stalled(t) else stacks.SYNC)
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert stalls["where"][0]["activity"] == "cpu_code"
    assert "called from train.py:60 in validate" in stalls["where_text"]
    assert stalls["advice"].startswith("validate in train.py runs on the CPU")


def test_a_line_that_is_the_same_while_the_gpu_works_is_no_cause():
    samples = Samples().add(lambda t: (own("main", 9, "engine.run"),), state="waiting")
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert "may not be the cause" in stalls["where_text"]
    assert stalls["advice"].startswith("The readings do not show why")


def test_a_healthy_run_gets_no_blame():
    result = report(run(Samples().add(either(0.1, stacks.WAIT_FOR_WORKERS)), busy_gpu(), cores=6))
    assert (result["verdict"], result["idle_in"]) == ("ok", [])


@pytest.mark.parametrize(
    ("odd", "others"),
    [
        ((MAIN, own("write_report", 77)), stacks.SYNC),
        (stacks.BARRIER, (own("train", 9), torch("distributed/distributed_c10d.py", "all_reduce"))),
    ],
)
def test_a_hang_names_the_odd_rank(odd, others):
    samples, gpus = Samples(), []
    for gpu in range(3):
        stack, util = (odd, 0.0) if gpu == 1 else (others, 100.0)
        samples.add(lambda t, stack=stack: stack if t > 300 else stacks.SYNC, gpu=gpu)
        gpus.append(
            busy_gpu(
                gpu,
                util_pct=lambda t, util=util: np.where(t > 300, util, 96.0),
                power_w=lambda t: np.where(t > 300, 117.0, 600.0),
            )
        )
    hang = finding(report(run(samples, *gpus, state="TIMEOUT")), "possible_hang")
    frame = read_stack(odd).frame
    assert (hang["where"][0]["function"], hang["where"][0]["line"]) == frame[1:3]
    assert "Rank 1 (node1, pid 101) was there; ranks 0,2 waited for it at" in hang["where_text"]
    assert hang["advice"].startswith("Find why rank 1 (node1, pid 101)")


def test_a_rank_whose_stack_was_not_read_lately_is_not_given_another_ranks_line():
    samples = Samples().add(
        lambda t: None if t > 450 else stacks.BARRIER if t > 300 else stacks.SYNC
    )
    samples.add(
        lambda t: stacks.SAVE if t > 300 else stacks.SYNC,
        gpu=1,
        util_pct=lambda t: 0 if t > 300 else 96,
    )
    gpus = (
        busy_gpu(
            gpu,
            util_pct=lambda t, util=util: np.where(t > 300, util, 96.0),
            power_w=lambda t: np.where(t > 300, 117.0, 600.0),
        )
        for gpu, util in enumerate((100.0, 0.0))
    )
    places = report(run(samples, *gpus, state="TIMEOUT"))["idle_in"]
    [saving] = [place for place in places if place["function"] == "save_checkpoint"]
    assert saving["gpu_hours"] * 3600 == pytest.approx(300, rel=0.03)


def test_a_slow_start_is_explained_though_no_stack_was_read_after_it():
    samples = Samples().add(
        lambda t: stacks.IMPORT if t < 300 else None, gpus=lambda t: "0" if t > 300 else None
    )
    late = busy_gpu(util_pct=lambda t: np.where(t < 300, 0.0, 96.0))
    [place] = finding(report(run(samples, late)), "slow_start")["where"]
    assert place["inside"] == "import torch"
    assert place["gpu_hours"] * 3600 == pytest.approx(300, rel=0.03)


def test_a_slow_start_is_split_also_before_the_gpu_is_touched():
    download = (own("<module>", 20), Frame("/usr/lib/python3.12/urllib/request.py", "urlopen", 1))
    compiling = (own("<module>", 30), torch("_dynamo/convert_frame.py", "_compile"))
    parts = [(180, stacks.IMPORT), (240, download), (270, compiling), (300, (own("setup", 5),))]
    samples = Samples().add(
        lambda t: next((stack for end, stack in parts if t < end), stacks.SYNC),
        gap_s=0.5,
        gpus=lambda t: "0" if t > 240 else None,
    )
    launcher = (torch("distributed/elastic/agent/server/api.py", "_invoke_run"),)
    samples.add(lambda t: launcher, gpu=None, pid=50)
    late = busy_gpu(util_pct=lambda t: np.where(t < 300, 0.0, 96.0))
    start = finding(report(run(samples, late)), "slow_start")
    assert start["where_text"].endswith(
        "In all: 60% importing, 20% downloading, 10% compiling, 10% the rest."
    )
    assert line(start["where"][0]) == ("<module>", 3, "import torch", "importing")
    assert "importtime" in start["advice"]


def test_an_idle_tail_names_what_never_exited():
    samples = Samples().add(lambda t: stacks.SYNC, seconds=300)
    samples.add(lambda t: None, gpu=None, pid=77, threads={"name": "tensorboard"})
    early = busy_gpu(util_pct=lambda t: np.where(t < 300, 96.0, 0.0))
    tail = finding(report(run(samples, early)), "idle_tail")
    assert tail["where_text"] == "Still running was tensorboard (node1, pid 77)."


def test_few_samples_are_shown_as_few_and_speak_only_for_the_time_around_them():
    samples = Samples().add(lambda t: stacks.IMPORT, seconds=4, gap_s=1.5)
    late = busy_gpu(util_pct=lambda t: np.where(t < 300, 0.0, 96.0))
    start = finding(report(run(samples, late)), "slow_start")
    assert start["where"][0]["share_pct"] < 10
    assert f"(only {start['where'][0]['samples']} samples)" in start["where_text"]
    assert start["advice"].startswith("If that time goes on")


@pytest.mark.parametrize(
    ("times", "named"),
    [(np.arange(69, 600, 100), True), (np.arange(20, 600, 100), False), (np.arange(600), False)],
)
def test_a_stall_that_follows_a_mark_is_called_that(times, named):
    marks = {"time": [at(int(t)) for t in times], "text": [f"checkpoint {t}" for t in times]}
    result = report(job(busy_gpu(**STALLS), logged={"marks": pa.table(marks)}))
    stalls = finding(result, "recurring_stalls")
    assert stalls["title"].endswith('at "checkpoint"') == named
    assert stalls["advice"].startswith("Save less often") == named


def test_an_arrays_places_are_added_up():
    logged = Samples().add(lambda t: stacks.SAVE if stalled(t) else stacks.SYNC).tables
    tasks = [task(number, busy_gpu(**STALLS), logged=logged) for number in range(3)]
    summary = summarize_all(tasks)
    assert summary.idle_in[0].gpu_hours * 3600 == pytest.approx(3 * 180, rel=0.01)
    assert summary.idle_stacks.by_activity["saving_checkpoint"].sum() == pytest.approx(540, 0.01)
    assert "Where   train.py:212 in save_checkpoint" in to_text(summary)


@pytest.mark.parametrize(("stack", "util_pct"), [(stacks.NEXT, 36), (stacks.SYNC, 99)])
def test_a_sample_at_the_edge_of_a_stall_is_not_blamed_for_it(stack, util_pct):
    """A stall's last row holds some of the work after it. Here that is rank 0's only sample."""

    def saving(t):
        return stack if 598 < t < 600 else stacks.SAVE if stalled(t) and t < 500 else None

    samples = Samples().add(saving, gap_s=0.5, util_pct=lambda t: util_pct if t > 598 else 0)
    samples.add(lambda t: stacks.BARRIER if stalled(t) else None, gpu=1, util_pct=0)
    load = {"util_pct": lambda t: np.where(stalled(t), np.where(t % 100 > 95, 40.0, 0.0), 96.0)}
    result = report(run(samples, busy_gpu(0, **load), busy_gpu(1, **load)))
    places = [*finding(result, "recurring_stalls")["where"], *result["idle_in"]]
    assert {place["line"] for place in places} == {212, 161}


def test_two_ranks_on_one_gpu_are_charged_to_the_one_that_saves():
    samples = Samples()
    for rank, stack in enumerate([stacks.SAVE, stacks.BARRIER]):
        samples.add(
            lambda t, stack=stack: stack if stalled(t) else stacks.SYNC, pid=rank, rank=rank
        )
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert [place["function"] for place in stalls["where"]] == ["save_checkpoint"]


@pytest.mark.parametrize(("util", "charged"), [(0, 2), (96, 0)])
def test_a_gpu_whose_rank_has_exited_waits_only_for_a_rank_that_idles_too(util, charged):
    last = (MAIN, own("upload", 9)) if util == 0 else stacks.SYNC
    samples = Samples().add(lambda t: stacks.SYNC, seconds=300, gpu=1)
    samples.add(
        lambda t: last if t > 300 else stacks.SYNC, util_pct=lambda t: util if t > 300 else 96
    )
    gpus = [
        busy_gpu(n, util_pct=lambda t, u=u: np.where(t > 300, u, 96.0))
        for n, u in enumerate([util, 0])
    ]
    idle_s = sum(place["gpu_hours"] * 3600 for place in report(run(samples, *gpus))["idle_in"])
    assert idle_s == pytest.approx(charged * 300, abs=20)


@pytest.mark.parametrize(("at_work", "blamed"), [("running", True), ("sleeping", False)])
def test_a_sleeping_thread_is_a_cause_only_if_it_wakes_while_the_gpu_works(at_work, blamed):
    samples = Samples().add(lambda t: None, state=lambda t: "sleeping" if stalled(t) else at_work)
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert "The main thread slept" in stalls["evidence"]
    assert stalls["advice"].startswith("Find why the program sleeps") == blamed


def test_a_thread_that_outlives_the_work_is_named():
    samples = Samples().add(
        lambda t: stacks.SYNC if t < 300 else (own("upload", 5, "time.sleep"),),
        thread=lambda t: None if t < 300 else "uploader",
    )
    early = busy_gpu(util_pct=lambda t: np.where(t < 300, 96.0, 0.0))
    assert "its thread uploader" in finding(report(run(samples, early)), "idle_tail")["advice"]


def queue_readings(step_s, idle_share):
    """Give a GPU's reading over the sixth of a second that holds `t`. It idles as a step begins."""

    def reading(t):
        window = (np.floor(t * 6) + np.linspace(0, 1, 50)) / 6
        return round(100 * np.mean(window / step_s % 1 >= idle_share))

    return reading


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize(
    ("idle", "busy", "step_s"),
    [
        ("augment", "x.to", 0.65),
        ("augment", "check", 0.65),  # An `if` on a tensor, whose line names nothing that waits
        ("augment", "x.to", 0.0317),  # The GPU's readings cannot tell the two lines apart.
        ("solve cost.cpu", "x.to", 0.65),
        ("solve cost.cpu", "loss.item", 0.0317),
    ],
)
def test_a_line_is_blamed_only_if_the_gpu_was_idle_there(idle, busy, step_s, share):
    lines = (MAIN, own("idles", 5, idle)), (MAIN, own("waits", 9, busy))
    readings = queue_readings(step_s, 0.4)
    samples = in_bursts(lambda t: lines[int(t / step_s % 1 >= 0.4)], share, util_pct=readings)
    first, *others = report(run(samples, busy_gpu(util_pct=60.0)))["idle_in"]
    assert line(first) == ("idles", 5, idle.split()[0], "cpu_code")
    assert first["gpu_hours"] * 3600 == pytest.approx(240, rel=0.12)
    assert sum(place["gpu_hours"] for place in others) * 3600 < 24


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("phases", [[(450, 35), (150, 55)], [(200, 30), (200, 40), (200, 60)]])
def test_one_phase_does_not_pay_for_another(phases, share):
    """Each phase launches small kernels from a line of its own, for so long and at such a level."""
    seconds, levels = np.array(phases).T

    def phase(t):
        return np.minimum(np.searchsorted(np.cumsum(seconds), t), len(phases) - 1)

    samples = in_bursts(
        lambda t: (MAIN, own("phase", int(phase(t)) + 1)),
        share,
        util_pct=lambda t: levels[phase(t)],
    )
    places = report(run(samples, busy_gpu(util_pct=lambda t: levels[phase(t)])))["idle_in"]
    prices = [place["gpu_hours"] * 3600 for place in sorted(places, key=lambda it: it["line"])]
    assert prices == pytest.approx(seconds * (1 - levels / 100), rel=0.12)


def test_each_of_two_causes_gets_its_price_and_its_advice():
    def stack_at(t):
        return stacks.SAVE if t % 100 >= 80 else stacks.WAIT_FOR_WORKERS

    samples = in_bursts(lambda t: stack_at(t) if stalled(t) else stacks.SYNC)
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert [place["share_pct"] for place in stalls["where"][:2]] == pytest.approx([67, 33], abs=2)
    assert (
        "67% of that time the program was saving a checkpoint. Save less often" in stalls["advice"]
    )
    assert (
        "33% of that time the program was loading data. Use more loader workers" in stalls["advice"]
    )


def test_one_burst_at_the_edge_of_a_stall_gives_no_advice():
    samples = Samples().add(lambda t: stacks.WAIT_FOR_WORKERS if 70 < t < 73 else None, gap_s=1 / 6)
    one_stall = {"util_pct": lambda t: np.where((t > 70) & (t <= 100), 0.0, 96.0)}
    [found] = report(run(samples, busy_gpu(**one_stall)))["findings"][:1]
    assert found["where"][0]["samples"] > 10 and "workers" not in found["advice"].split(".")[0]


def test_no_line_leads_by_chance():
    lines = (MAIN, own("first", 5)), (MAIN, own("second", 9))
    said = []
    for seed in range(20):
        samples = Samples(seed).add(either(0.5, *lines), gap_s=4)
        stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
        said.append(stalls["where_text"].startswith("The samples cannot yet tell which line"))
    assert sum(said) >= 18


def test_a_rank_whose_gpu_spins_waits_wherever_its_line_is():
    samples, gpus = Samples(), []
    for gpu, stack in enumerate([own("read_shard", 7), own("next_batch", 20, "prefetch")]):
        samples.add(lambda t, stack=stack: (MAIN, stack) if t > 300 else stacks.SYNC, gpu=gpu)
        load = {
            "util_pct": lambda t, gpu=gpu: np.where(t > 300, 100.0 * gpu, 96.0),
            "power_w": lambda t: np.where(t > 300, 117.0, 600.0),
        }
        gpus.append(busy_gpu(gpu, **load))
    hang = finding(report(run(samples, *gpus, state="TIMEOUT")), "possible_hang")
    assert [place["function"] for place in hang["where"]] == ["read_shard"]
    assert "rank 1 waited for it at train.py:20 in next_batch" in hang["where_text"]


def test_a_line_is_listed_once_whatever_it_does_there():
    load = (MAIN, own("train", 160), torch("serialization.py", "load"))
    save = (MAIN, own("train", 160), torch("serialization.py", "save"))
    samples = Samples().add(lambda t: either(0.7, save, load)(t) if stalled(t) else stacks.SYNC)
    [place] = report(run(samples, busy_gpu(**STALLS)))["idle_in"]
    assert line(place) == ("train", 160, "torch.save", "saving_checkpoint")


def test_a_notebook_has_its_cell_or_says_that_none_ran():
    kernel = (
        library("ipykernel_launcher.py", "<module>"),
        library("ipykernel/kernelapp.py", "start"),
    )
    cell = Frame("/tmp/ipykernel_77/1234.py", "<module>", 3)
    assert str(read_stack([*kernel, cell]).frame) == "notebook cell 1234, line 3 in <module>"
    waiting = (*kernel, Frame("/usr/lib/python3.12/selectors.py", "select", 1))
    samples = Samples().add(lambda t: waiting if stalled(t) else (*kernel, cell))
    stalls = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")
    assert stalls["where_text"].startswith("the notebook, while no cell was running, for 100%")
    assert stalls["advice"].startswith("End the session")


@pytest.mark.parametrize(
    ("file", "saving", "workers"),
    [
        (
            "transformers/trainer.py",
            "raise save_steps",
            "TrainingArguments dataloader_num_workers=7",
        ),
        ("lightning/pytorch/loops/loop.py", "every_n_train_steps", "the DataLoader num_workers=7"),
    ],
)
def test_the_advice_is_in_the_frameworks_words(file, saving, workers):
    loop = (MAIN, library(file, "train"))
    samples = Samples().add(lambda t: (*loop, stacks.SAVE[-1]) if stalled(t) else stacks.SYNC)
    advice = finding(report(run(samples, busy_gpu(**STALLS))), "recurring_stalls")["advice"]
    assert saving in advice and "async" not in advice
    assert advice.startswith("It saves every 1m 40s, for 30s. Saving every 12m 10s would recover")
    samples = Samples().add(either(0.7, (*loop, *stacks.DECODE)))
    assert workers in finding(report(run(samples, busy_gpu(**STARVED))), "input_starved")["advice"]
