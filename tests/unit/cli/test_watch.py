"""Following a recording that grows. tests/cluster has the screen, on a real job."""

import json
import time

import pytest

from pymon.analysis.summarize import summarize_all
from pymon.live.following import LiveJob
from pymon.store import find, seal_folder
from pymon.views.terminal import Terminal
from pymon.views.watch import frame
from tests.unit.logs.made_logs import SAMPLES, csv
from tests.unit.store.made_recordings import Made, now_ms, tick, ticks


def append(made, text):
    with made.journal.open("a") as file:
        file.write(text)


def screen(made, height):
    job = LiveJob(find(made.path)[0])
    list(job.poll())
    return frame([job], summarize_all([job.run()]), time.time(), Terminal(), height).splitlines()


def test_each_row_comes_once_across_torn_lines_and_sealing(tmp_path):
    made = Made(tmp_path).sampled(ticks(2, 10))
    job = LiveJob(find(made.path)[0])

    def poll():
        return [
            util
            for name, rows in job.poll()
            if name == "gpu"
            for util in rows["util_pct"].to_pylist()
        ]

    assert poll() == [10] * 4
    # What has been read is never read again, so damage to it goes unnoticed.
    whole = made.journal.read_bytes()
    made.journal.write_bytes(b"?" * len(whole) + tick(15, 20)[:40].encode())
    assert poll() == [20]
    made.journal.write_bytes(whole + (tick(15, 20) + tick(17, 99, partial=1)).encode())
    assert poll() == [20]
    append(made, tick(20, 30) + tick(21, 40, partial=1))
    seal_folder(made.path)
    assert (poll(), poll()) == ([30, 30, 40, 40], [])


def test_a_pipe_gets_samples_a_word_on_quiet_nodes_and_the_summary(pymon):
    start = now_ms() - 100_000
    made = Made(pymon.root, start=start).sampled(ticks(2, start=start), interval_s=5)
    watch = pymon.start("watch", "100", "--json")
    lines = map(json.loads, watch.stdout)

    def until(kind):
        seen = [next(lines)]
        while seen[-1]["type"] != kind:
            seen.append(next(lines))
        return seen

    *rows, quiet = until("status")
    assert [row["util_pct"] for row in rows if row["type"] == "gpu"] == [50] * 4
    assert (quiet["state"], quiet["node"]) == ("quiet", "c1")
    append(made, tick(0, 70, start=now_ms()))
    assert until("status")[-1]["state"] == "heard"
    made.ended(state="COMPLETED", end_ms=now_ms())
    assert until("summary")[-1]["gpus"][0]["samples"] == 3
    assert watch.wait() == 0


def test_a_log_gives_its_samples_and_its_summary(pymon):
    lines = pymon("watch", "-", input=csv()).stdout.splitlines()
    assert sum(" util_pct=" in line for line in lines) == 2 * SAMPLES
    assert any(line.startswith("Verdict") for line in lines)


def test_a_large_job_fits_the_screen_with_its_quiet_node_in_sight(tmp_path):
    start, names = now_ms() - 100_000, [f"n{n}" for n in range(30)]
    made = Made(tmp_path, start=start, nodes=names)
    for name in names:
        made.sampled(ticks(5 if name == "n29" else 20, gpus=8, start=start), node=name)
    lines = screen(made, 24)
    assert (len(lines) <= 24, max(map(len, lines)) <= 80) == (True, True)
    assert any(line.startswith("n29") and "QUIET" in line for line in lines)
    assert any(line.startswith("n0 ") and "50%  ▄▄▄▄▄▄▄▄" in line for line in lines)


def test_the_screen_shows_only_the_latest_attempts_gpus_and_metrics(tmp_path):
    start = now_ms() - 100_000
    made = Made(tmp_path, start=start, nodes=["c2"])
    for attempt, node in enumerate(["c2", "c1", "c1"]):
        began = start + 40_000 * attempt
        lines = ticks(4, 10 * (attempt + 1), gpus=1, start=began).replace("GPU-0", f"GPU-{began}")
        lines += f"#metrics\ttime\tstep\nmetrics\t{began}\t{attempt + 7}\n"
        made.sampled(lines, node=node, attempt=attempt, start=began)
    lines = screen(made, 40)
    assert [line.split()[:2] for line in lines if line.startswith(("c1:", "c2"))] == [
        ["c1:0", "30%"]
    ]
    assert "Training  step 9" in lines


@pytest.mark.parametrize(
    ("samplers_ago_s", "quiet_s"),
    [
        ([2], None),
        ([100], 100),
        ([100, 2], 100),  # A sampler that is restarted and gives no row does not hide the silence.
    ],
)
def test_a_node_is_not_quiet_for_the_time_before_recording_began(tmp_path, samplers_ago_s, quiet_s):
    now = now_ms()
    made = Made(tmp_path, start=now - 3_600_000, nodes=["c1", "c2"])
    for ago_s in samplers_ago_s:
        made.sampled("", start=now - 1000 * ago_s, interval_s=5)
    job = LiveJob(find(made.path)[0])
    list(job.poll())
    assert [job.quiet_s(node, now / 1000) for node in ("c1", "c2")] == [quiet_s, quiet_s]
    assert all(job.quiet_s(node, now / 1000 + 60) for node in ("c1", "c2"))
