"""Real frameworks with planted causes, on simulated GPUs. Each piece of advice is followed.

PYTORCH_PYTHON names a Python that has PyTorch, transformers, accelerate, Lightning, datasets and
Gymnasium.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pymon
from tests import simulator
from tests.planted.faults import PRICE_TOLERANCE, PROGRAMS, SITE

PYTHON = os.environ.get("PYTORCH_PYTHON")
pytestmark = [pytest.mark.extended, pytest.mark.skipif(not PYTHON, reason="needs PYTORCH_PYTHON")]
WORDS = {
    "trainer": ("dataloader_num_workers", "save_steps"),
    "lightning": ("num_workers", "every_n_train_steps"),
    "plain": ("num_workers", "Save less often"),
}
STEPS, SAVE_STEPS = 330, 30
PLANTED = ("--decode-s", 0.2, "--save-s", 8)


def monitored(home, program, *options, site=""):
    """Return the program's own account, and pymon's summary."""
    (home / "gpus").mkdir(parents=True, exist_ok=True)
    (home / "site.toml").write_text(site)
    env = simulator.GpuNode(simulator.build(), home / "gpus").env
    env |= {"HOME": str(home), "CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1"}
    env |= {"PYMON_CONFIG": str(home / "site.toml"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "pymon", "run", "--", PYTHON, PROGRAMS / program]
    done = subprocess.run(
        [*command, *map(str, options)], cwd=home, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    newest = max(home.glob(".local/share/pymon/*/run-*"))
    return json.loads(done.stdout.splitlines()[-1]), pymon.summary(newest)


def train(home, framework, *options):
    return monitored(home, "frameworks.py", framework, *options)


def for_each(work):
    with ThreadPoolExecutor(len(WORDS)) as pool:
        return dict(zip(WORDS, pool.map(work, WORDS), strict=True))


def advice_of(summary):
    return " ".join(finding["advice"] for finding in summary["findings"])


def times_rarer(advice):
    """Work out, as a reader would, how many times the steps between saves the advice asks for."""
    periods = r"every (\d+)s, for ([\d.]+)s\. Saving every (\d+)m(?: (\d+)s)? would"
    now_s, save_s, minutes, seconds = map(float, re.search(periods, advice).groups("0"))
    return round((60 * minutes + seconds - save_s) / (now_s - save_s))


def in_the_loop(summary):
    return [each for each in summary["findings"] if each["code"] != "slow_start" and each["where"]]


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    root = tmp_path_factory.mktemp("before")
    options = ("--steps", STEPS, "--save-steps", SAVE_STEPS, *PLANTED)
    return for_each(lambda name: train(root / name, name, *options))


@pytest.fixture(scope="module")
def after(before, tmp_path_factory):
    """Follow the advice, and then resume from the last checkpoint."""
    root = tmp_path_factory.mktemp("after")

    def follow(name):
        workers = re.search(rf"{WORDS[name][0]}=(\d+)", advice_of(before[name][1]))[1]
        times = times_rarer(advice_of(before[name][1]))
        options = ("--workers", workers, "--save-steps", times * SAVE_STEPS, *PLANTED)
        fixed = train(root / name, name, "--steps", STEPS, *options)
        return *fixed, train(root / name, name, "--steps", STEPS + 5, "--resume", *options)[0]

    return for_each(follow)


@pytest.mark.parametrize("name", WORDS)
def test_both_causes_are_priced_and_advised_on(before, name):
    account, summary = before[name]
    print(summary, account)
    for cause in ("loading_data", "saving_checkpoint"):
        hours = sum(
            place["gpu_hours"] for place in summary["idle_in"] if place["activity"] == cause
        )
        assert 3600 * hours == pytest.approx(account[cause], rel=PRICE_TOLERANCE), cause
    assert [word for word in WORDS[name] if word not in advice_of(summary)] == []


@pytest.mark.parametrize("name", WORDS)
def test_the_advice_gains_what_was_predicted_and_the_job_still_resumes(before, after, name):
    (slow, summary), (fixed, _, resumed) = before[name], after[name]
    predicted_s = 3600 * sum(finding["lost_gpu_hours"] for finding in in_the_loop(summary))
    print(predicted_s, slow, fixed, resumed)
    assert slow["waited_s"] - fixed["waited_s"] >= 0.7 * predicted_s > 0
    assert resumed["steps"] <= STEPS + 5 - times_rarer(advice_of(summary)) * SAVE_STEPS


def test_healthy_runs_get_no_blame(tmp_path):
    options = ("--steps", STEPS, "--save-steps", SAVE_STEPS, "--workers", 1, "--decode-s", 0.05)
    for _, summary in for_each(lambda name: train(tmp_path / name, name, *options)).values():
        print(summary)
        assert (summary["verdict"], in_the_loop(summary)) == ("ok", [])


@pytest.mark.parametrize(
    ("program", "code", "advice", "option"),
    [
        ("epochs", "input_starved", "persistent_workers=True.$", "--persistent-workers"),
        ("mapping", "slow_start", r"num_proc=(\d+)", "--num-proc={}"),
        ("playing", "waits_for_program", r"AsyncVectorEnv. (\d+) env", "--environments={}"),
        ("pinned", "cpu_starved", "worker_init_fn, with os.sched_setaffinity", "--free-workers"),
        ("crowded", "cpu_starved", "Start fewer .*processes", "--processes=0"),
    ],
)
def test_other_advice_gains_what_was_predicted(
    tmp_path, monkeypatch, program, code, advice, option
):
    monkeypatch.setenv("PYMON_CONFIG", str(tmp_path / "site.toml"))
    command = ("advised.py", program)
    slow, summary = monitored(tmp_path, *command, site=SITE)
    print(summary, slow)
    [finding] = [each for each in summary["findings"] if each["severity"] == "problem"]
    assert finding["code"] == code
    numbers = re.search(advice, finding["advice"]).groups()
    predicted_s = 3600 * finding["lost_gpu_hours"]
    if part := re.search(r"recover up to (\d+)%", finding["advice"]):
        predicted_s = 3600 * finding["where"][0]["gpu_hours"] * int(part[1]) / 100
    fixed, later = monitored(tmp_path, *command, option.format(*numbers), site=SITE)
    print(pymon.compare(summary["path"], later["path"]), predicted_s, fixed)
    assert slow["idle_s"] - fixed["idle_s"] >= 0.7 * predicted_s > 0
