"""What users see, kept whole, so that any change to it shows in a diff. All GPUs are simulated.

After a change that is meant: UPDATE_GOLDEN=1 pytest tests/unit/golden, and read the diff.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.config import user_name
from pymon.views.document import to_document
from pymon.views.summary import to_text
from tests.unit.analysis.made_runs import busy_gpu, events, gpu, host, job, log, task
from tests.unit.analysis.made_stacks import MAIN, Samples, own
from tests.unit.analysis.realistic import training_job
from tests.unit.analysis.test_findings import BURSTS, HOUR, between, hanging, modest
from tests.unit.analysis.test_requeues import PLACES, requeued
from tests.unit.analysis.test_where import STARVED, either

EXPECTED = Path(__file__).with_name("expected")
DATA = Path(__file__).parents[2] / "data"
COMMANDS = (
    "summary plot watch top compare trace usage list path attach run mark params tee "
    "export import seal prune doctor"
)


def check(name, text):
    if os.environ.get("UPDATE_GOLDEN"):
        (EXPECTED / name).write_text(text)
    assert text == (EXPECTED / name).read_text()


def rounded(text):
    """Sort the keys, and drop the digits in which builds of numpy differ."""
    document = json.loads(text, parse_float=lambda it: round(float(f"{float(it):.7g}"), 9) + 0.0)
    return json.dumps(document, indent=1, sort_keys=True) + "\n"


@pytest.fixture
def pymon(tmp_path):
    """The command, with the kept recordings as its user's jobs, and no Slurm."""
    root = tmp_path / ".local/share/pymon"
    shutil.copytree(DATA / "v1/sealed", root / "testbed/25")
    for name in ("journal", "imported"):
        shutil.copytree(DATA / "v1" / name, tmp_path / name)
    env = {"HOME": str(tmp_path), "PATH": "", "TZ": "UTC", "LANG": "C.UTF-8", "PYMON_CONFIG": ""}

    def run(line):
        words = [sys.executable, "-m", "pymon", *line.split()]
        done = subprocess.run(words, env=env, cwd=tmp_path, capture_output=True, text=True)
        text = (done.stdout + done.stderr).replace(str(tmp_path), "~")
        text = text.replace("Dec 25  2026", "Dec 25 06:11")  # `list` shows an earlier year.
        return text.replace(f'"{user_name()}"', '"user1"')  # `usage` goes by the files' owner.

    return run


def test_help(pymon):
    lines = [f"{command} --help".strip() for command in ["", *COMMANDS.split()]]
    check("help.txt", "\n".join(f"$ pymon {line}\n{pymon(line)}" for line in lines))


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"summary {job} {form}"
            for job in ("25", "journal", "imported")
            for form in ("", "--json")
        ),
        *(f"{line} {form}" for line in ("list", "compare 25 imported") for form in ("", "--json")),
        "export 25 --to csv -o -",
        "watch 25",
        "usage --since 2026-12-01 --until 2026-12-31 --json",
    ],
)
def test_the_kept_recordings(pymon, line):
    text, name = pymon(line), "-".join(re.findall("[a-z]+|25", line))
    if "--json" in line:
        check(f"{name.removesuffix('-json')}.json", rounded(text))
    else:
        check(f"{name}.txt", text)


def idle(index):
    return busy_gpu(index, util_pct=0.0, memory_used_mib=500, power_w=70.0)


def pauses(t):
    return np.where((t < 700) | ((t > 1500) & (t < 2400)) | (t > 3000), 0.0, 95.0)


def augmenting():
    return Samples().add(either(0.7, (MAIN, own("train", 145), own("augment", 40)))).tables


XID = {"kind": "xid", "code": 79, "gpu_index": 1, "gpu_uuid": "GPU-node1-1"}
HOT = {"sm_clock_mhz": between(0, 100, 1980, 1100), "throttle_reasons": between(0, 100, 0, 0x20)}
SCENARIOS = {
    "stalls": lambda: [training_job(gpus=4, seconds=6 * HOUR, time_limit_s=24 * HOUR, stacks=True)],
    "many-gpus": lambda: [training_job(nodes=3, gpus=4, slow=("node2", 1))],
    "unused": lambda: [job(busy_gpu(0), idle(1), hosts=[host()], gpus_per="node")],
    "pauses": lambda: [log(gpu(seconds=HOUR, util_pct=pauses))],
    "starved": lambda: [job(busy_gpu(**BURSTS), hosts=[host(7.7, interval=1)])],
    "program": lambda: [job(busy_gpu(**STARVED), hosts=[host(1.0)], logged=augmenting())],
    "underfilled": lambda: [log(gpu(util_pct=5.0, memory_used_mib=2000, memory_total_mib=81_920))],
    "empty-sms": lambda: [job(busy_gpu(sm_active_pct=15.0, sm_occupancy_pct=12.0))],
    "hang": lambda: [job(hanging(0, 100.0), hanging(1, 0.0), hanging(2, 100.0), state="TIMEOUT")],
    "hardware": lambda: [job(busy_gpu(0, **HOT), busy_gpu(1), events=events(XID))],
    "capped": lambda: [log(busy_gpu(power_w=300.0, power_limit_w=300.0, throttle_reasons=4))],
    "memory": lambda: [job(busy_gpu(memory_used_mib=lambda t: 57_000 + 40 * t), state="FAILED")],
    "out-of-ram": lambda: [modest(state="OUT_OF_MEMORY")],
    "modest": lambda: [modest()],
    "requeued": lambda: [requeued(PLACES["other node"], [range(1, 81), range(41, 121)])],
    "array": lambda: [task(0, busy_gpu()), task(1, idle(0)), task(2, busy_gpu(), state="FAILED")],
}


@pytest.fixture
def utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_simulated_job(name, utc):
    summary = summarize_all(SCENARIOS[name]())
    check(f"{name}.txt", to_text(summary) + "\n")
    check(f"{name}.json", rounded(json.dumps(to_document(summary))))
