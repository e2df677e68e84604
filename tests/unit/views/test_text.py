"""The summary as one screen."""

from dataclasses import replace

import numpy as np
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.job import Node
from pymon.views.content import verdict
from pymon.views.summary import to_text
from pymon.views.terminal import Terminal
from tests.unit.analysis.made_runs import busy_gpu, gpu, host, job, log, task


def screen(*runs, **options):
    lines = to_text(summarize_all(runs), **options).splitlines()
    assert max(map(len, lines)) <= options.get("terminal", Terminal()).width
    return lines


def test_a_healthy_run_is_told_that_there_is_nothing_to_fix():
    assert "Verdict   Fine: there is nothing to fix." in screen(job(busy_gpu(), hosts=[host()]))


def test_the_verdict_says_the_problem_in_words_and_whether_it_is_final():
    summary = summarize_all([job(busy_gpu(0), gpu(1, util_pct=0.0))])
    assert verdict(summary) == "One GPU did no work (gpu_unused)."
    assert verdict(replace(summary, ended=False)) == "So far: One GPU did no work (gpu_unused)."


def test_the_timeline_tells_idle_from_unobserved():
    rows = gpu(util_pct=lambda t: np.where(t < 200, 0.0, 100.0))
    run = log(rows.filter(np.arange(120) // 20 != 4))
    for terminal, full in ((Terminal(), "█"), (Terminal(60, unicode=False), "#")):
        line = next(line for line in screen(run, terminal=terminal) if line.startswith("node1:0"))
        assert line.index("_" * 10) < line.index(f"{full}     ") < line.index(f"     {full}")
        assert line.isascii() != terminal.unicode


def test_the_corrected_lines_come_last():
    assert screen(job(busy_gpu(0), gpu(1, util_pct=0.0)))[-1] == "#SBATCH --gres=gpu:1"


def test_64_gpus_fit_a_screen_with_the_outliers_named():
    odd = {("node3", 5): {"sm_clock_mhz": 1300}, ("node7", 0): {"util_pct": 0.0}}
    places = [(f"node{n}", index) for n in range(1, 9) for index in range(8)]
    run = job(*(busy_gpu(index, node=node, **odd.get((node, index), {})) for node, index in places))
    lines = screen(run)
    assert len(lines) <= 40
    assert {line.split("  ")[0] for line in lines} >= {"62 GPUs", "node3:5", "node7:0"}
    assert len(screen(run, everything=True)) > 64


def test_500_tasks_fit_a_screen_with_the_outliers_named():
    utils = [0.0 if n == 77 else 30.0 if n % 5 == 0 else 90.0 + n % 8 for n in range(500)]
    lines = screen(*(task(n, busy_gpu(util_pct=util, interval=20)) for n, util in enumerate(utils)))
    assert len(lines) <= 40
    assert {line.split("  ")[0] for line in lines} >= {"399 GPUs", "100 GPUs", "900_77 node1:0"}


def test_a_job_that_died_shows_its_last_moments():
    dying = busy_gpu(memory_used_mib=lambda t: np.where(t > 590, 81_000, 30_000))
    text = " ".join(screen(job(dying, state="FAILED", exit_code=1)))
    assert "FAILED (exit code 1)" in text
    assert "GPU memory reached 79.1 GiB" in " ".join(text.split())


@pytest.mark.parametrize(
    ("attributions", "facts", "said"),
    [
        (["none", "none"], {}, "Slurm gave this job no GPUs."),
        (["none", "none"], {"id": "run-1"}, "The command was given no GPUs."),
        (["none", "none"], {"gpus": 2}, "None was recorded, of the 2 that the job was given."),
        (["none", "unattributed"], {}, "None was recorded, and pymon cannot tell"),
        (["none", None], {}, "None was recorded, and pymon cannot tell"),
        (["none"], {}, "None was recorded, and pymon cannot tell"),
    ],
)
def test_a_job_has_no_gpus_only_if_every_node_says_so(attributions, facts, said):
    run = job(hosts=[host(), host(node="node2")], **facts)
    run.nodes = [Node(node=f"node{n}", attribution=how) for n, how in enumerate(attributions, 1)]
    assert any(line.startswith(f"GPUs      {said}") for line in screen(run))
