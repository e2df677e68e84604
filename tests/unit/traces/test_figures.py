"""The split of a trace's time, its operators, and the advice that follows from them."""

import json
import random

import pytest

from pymon import traces
from pymon.traces.advice import advise
from tests.unit.traces import made_traces as made
from tests.unit.traces.made_traces import NCCL, copy, kernel, launched, loader, operator, step


def test_each_moment_counts_once_under_the_first_part_that_holds(tmp_path):
    events = [step(0, 100), loader(0, 25), copy(15, 22), kernel(20, 40), kernel(30, 50)]
    events += [kernel(45, 60, NCCL), kernel(60.5, 70), loader(65, 70)]
    trace = made.read(tmp_path, events)
    assert made.split_ms(trace) == {
        "compute": 39.5,
        "communication": 10,
        "copies": 5,
        "loader": 15,
        "launch_gaps": 0.5,
        "pauses": 30,
    }
    assert (trace.kernel_busy_s, trace.loader_wait_s) == pytest.approx((0.0495, 0.03))
    assert (trace.start_s, trace.end_s) == (made.BASE_S, pytest.approx(made.BASE_S + 0.1, abs=1e-6))
    assert [(each.name, each.count) for each in trace.kernels] == [("gemm", 3), (NCCL, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_the_split_equals_a_count_of_each_moment(seed, tmp_path):
    rng = random.Random(seed)

    def spans():
        starts = rng.sample(range(180), rng.randint(1, 8))
        return [(start, start + rng.randint(1, 20)) for start in starts]

    events, expected, loads = [step(0, 200)], {}, spans()
    events += [loader(*span) for span in loads]
    for gpu in range(rng.randint(1, 3)):
        parts = {"compute": spans(), "communication": spans(), "copies": spans(), "loader": loads}
        events += [kernel(*span, gpu=gpu) for span in parts["compute"]]
        events += [kernel(*span, NCCL, gpu) for span in parts["communication"]]
        events += [copy(*span) | {"pid": gpu} for span in parts["copies"]]
        for moment in range(200):
            holding = (p for p in parts if any(start <= moment < end for start, end in parts[p]))
            part = next(holding, "pauses")
            expected[part] = expected.get(part, 0) + 1
    rng.shuffle(events)
    assert made.split_ms(made.read(tmp_path, events)) == expected


def test_old_categories_and_absolute_times_give_the_same_figures(tmp_path):
    events = [step(0, 50), loader(0, 9), copy(9, 10), operator("aten::mm", 10, 12)]
    events += launched(11, 12, 40)
    old_names = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "cuda_runtime": "Runtime"}
    old = [
        each
        | {"cat": old_names.get(each["cat"], "Operator"), "tid": str(each["tid"])}
        | {"ts": each["ts"] + made.BASE_S * 10**6}
        for each in events
    ]
    (tmp_path / "old.json").write_text(json.dumps({"traceEvents": old}))
    ours, theirs = made.read(tmp_path, events), traces.read(tmp_path / "old.json")
    assert (theirs.split, theirs.start_s, theirs.steps) == (ours.split, ours.start_s, 1)
    assert (theirs.operators[0].name, theirs.operators[0].gpu_s) == ("aten::mm", 0.028)


def test_a_clock_that_is_not_unix_time_gives_no_start(tmp_path):
    trace = made.read(tmp_path, [kernel(5, 6)], base_s=0)
    assert (trace.start_s, trace.end_s) == (None, None)


def test_what_repeats_an_event_on_the_gpus_line_is_not_counted(tmp_path):
    echoes = [
        each | {"cat": "gpu_user_annotation", "pid": 0} for each in (step(0, 9), loader(0, 9))
    ]
    trace = made.read(tmp_path, [kernel(0, 1), *echoes, made.event("cuda_sync", "Sync", 1, 9, 0)])
    assert (trace.steps, trace.loader_wait_s, made.split_ms(trace)) == (0, None, {"compute": 1})


def test_a_kernel_is_charged_to_the_innermost_operator_of_the_thread_that_launched_it(tmp_path):
    events = [operator("linear", 0, 10), operator("addmm", 1, 5), operator("backward", 0, 9, tid=5)]
    events += [*launched(2, 20, 50), *launched(6, 50, 55), *launched(3, 55, 65, tid=5)]
    events += launched(11, 65, 66)
    found = [(o.name, o.total_s, o.cpu_s) for o in made.read(tmp_path, events).operators]
    assert found == [("addmm", 0.03, 0.004), ("backward", 0.01, 0.009), ("linear", 0.005, 0.006)]


ADVICE = {
    "no workers": ([loader(0, 60), kernel(60, 100)], "loader", "has no workers"),
    "few workers": ([loader(0, 60, "MultiProcessing"), kernel(60, 100)], "loader", "Raise the"),
    "hidden loader": ([loader(0, 60), kernel(0, 100)], "compute", "Start with gemm: 100%"),
    "prefetching thread": ([loader(0, 60, tid=5), *launched(59, 60, 100)], "pauses", "No one call"),
    "no loader": ([kernel(60, 100)], "pauses", "No one call"),
    "checkpoint": ([kernel(0, 40), operator("save", 40, 100)], "pauses", "Look at save"),
    "other thread": ([kernel(0, 40), operator("poll", 40, 100, tid=5)], "pauses", "No one call"),
    "hidden NCCL": ([kernel(0, 100), kernel(5, 95, NCCL)], "compute", "faster kernels"),
    "exposed NCCL": ([kernel(0, 50), kernel(5, 100, NCCL)], "communication", "every rank's"),
    "pageable": ([copy(0, 50), kernel(50, 100)], "copies", "pin_memory"),
    "pinned": ([copy(0, 50, "Pinned"), kernel(50, 100)], "copies", "another stream"),
    "small kernels": ([kernel(n / 2, n / 2 + 0.1) for n in range(200)], "launch_gaps", "fewer"),
    "CPU only": ([operator("aten::mm", 0, 100)], "no_gpu", "ProfilerActivity.CUDA"),
}


@pytest.mark.parametrize("case", ADVICE)
def test_advice_names_only_what_the_trace_shows(case, tmp_path):
    events, code, words = ADVICE[case]
    advice = advise(made.read(tmp_path, [step(0, 100), *events]))
    assert advice.code == code and words in advice.change
    assert ("loader" in f"{advice.verdict} {advice.change}".lower()) == (code == "loader")


def test_start_up_is_not_taken_for_launch_gaps(tmp_path):
    trace = made.read(tmp_path, [operator("aten::to", 0, 900), kernel(900, 1000)])
    assert made.split_ms(trace) == {"compute": 100, "startup": 900}
    assert "warm-up" in advise(trace).change


def test_real_pytorch_has_the_operator_times_that_its_own_table_gave():
    trace = traces.read(made.REAL / "rank0.pt.trace.json.gz")
    [addmm] = (each for each in trace.operators if each.name == "aten::addmm")
    assert (addmm.count, addmm.total_s) == (3, pytest.approx(0.00083349, rel=1e-4))
    assert (trace.rank, trace.world_size, trace.steps, trace.split) == (0, 2, 3, None)
