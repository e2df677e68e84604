"""watch and export, on recordings that have stacks."""

import io
import json

import pandas
import pytest

from pymon.analysis.summarize import summarize_all
from pymon.live.following import LiveJob
from pymon.recording.journal import header, lines
from pymon.store import find, seal_folder
from pymon.views.terminal import Terminal
from pymon.views.watch import frame, print_rows
from tests.unit.store.made_recordings import GPU_HEADER, HOST_HEADER, Made, now_ms, ticks

TORCH = "/env/site-packages/torch/"
BARRIER, ODD, LAUNCHING = 3, 4, 5
FRAMES = [
    (1, None, "/u/train.py", "<module>", 9),
    (2, 1, "/u/train.py", "step", 88),
    (BARRIER, 2, f"{TORCH}distributed/distributed_c10d.py", "barrier", 40),
    (ODD, 1, "/u/a;b.py", "[red]\u202eread", 31),
    (LAUNCHING, 1, f"{TORCH}multiprocessing/spawn.py", "join", 7),
]
START = now_ms() - 60_000


def visit(second, pid, frame_id=None, state="waiting", **about):
    when, row = START + 1000 * second, {"pid": pid, "state": state, **about}
    text = "" if "worker_of" in about else lines("threads", when, [{**row, "name": "solver"}])
    return text + (lines("stacks", when + 1, [{**row, "frame_id": frame_id}]) if frame_id else "")


def record(made, visits, node="c1", frames=FRAMES):
    names = ("frame_id", "caller_id", "file", "function", "line")
    text = lines("frames", START, [dict(zip(names, each, strict=True)) for each in frames])
    headers = header(node, 0, ("stacks", "frames", "threads")) + GPU_HEADER + HOST_HEADER
    samples = ticks(12, 0, gpus=8, start=START)
    return made.sampled(samples + text + "".join(visits), node=node, headers=headers, interval_s=60)


def now_lines(made, height=40):
    job = LiveJob(find(made.path)[0])
    list(job.poll())
    now = START / 1000 + 60
    screen = frame([job], summarize_all([job.run()]), now, Terminal(), height)
    assert screen.endswith("The job keeps running.")
    assert max(map(len, screen.splitlines())) <= 80
    shown = screen.partition("\nNow ")[2].partition("\nVerdict")[0]
    return [line.strip() for line in shown.splitlines()]


@pytest.mark.parametrize("sealed", [False, True])
def test_the_odd_rank_of_many_is_on_a_small_screen(tmp_path, sealed):
    names = [f"n{n}" for n in range(8)]
    made = Made(tmp_path, start=START, nodes=names)
    for number, node in enumerate(names):
        ranks = enumerate(range(8 * number, 8 * number + 8))
        visits = [
            visit(50 + gpu, 100 + gpu, ODD if rank == 45 else BARRIER, "io", rank=rank, gpus=gpu)
            for gpu, rank in ranks
        ]
        record(made, [*visits, visit(59, 900, ODD, worker_of=100, rank=8 * number)], node)
    if sealed:
        seal_folder(made.path)
    assert now_lines(made, 24) == [
        "Ranks 0-44,46-63: waiting for other ranks, 3s to 10s ago",
        "train.py:88 in step, inside torch.distributed.barrier",
        "Rank 45 (n5, pid 105): waiting for I/O, 5s ago",
        "a;b.py:31 in [red]\\u202eread",
    ]


def test_spawned_ranks_go_by_gpu_without_their_launcher_or_predecessors(tmp_path):
    visits = [visit(1, 50, ODD, gpus=0, rank=0), visit(40, 10, LAUNCHING, rank=0)]
    visits += [visit(50, 100 + gpu, BARRIER, gpus=gpu, rank=0) for gpu in range(3)]
    assert now_lines(record(Made(tmp_path, start=START), visits))[::2] == [
        "GPUs c1:0-2: waiting for other ranks, 10s ago"
    ]


def test_a_process_that_is_no_longer_visited_is_dropped_and_so_is_an_old_stack(tmp_path):
    visits = [visit(1, 50, ODD, gpus=1), visit(2, 100, BARRIER, gpus=0)]
    visits += [visit(second, 100, state="running", gpus=0) for second in range(50, 58)]
    assert now_lines(record(Made(tmp_path, start=START), visits)) == [
        "GPU c1:0 (solver 100): running, 3s ago"
    ]


def test_the_judgement_so_far_has_the_stacks(tmp_path):
    visits = [visit(second, 100, BARRIER, gpus=0) for second in range(1, 60)]
    job = LiveJob(find(record(Made(tmp_path, start=START), visits).path)[0])
    list(job.poll())
    [place] = summarize_all([job.run()]).idle_in
    assert (place.line, place.activity) == (88, "waiting_for_ranks")


def test_a_pipe_names_each_stacks_activity_or_else_the_threads_state(tmp_path, capsys):
    made = Made(tmp_path, start=START, nodes=["c1", "c2"])
    record(made, [visit(50, 100, BARRIER, rank=0)])
    record(made, [visit(50, 200, state="io", rank=1)], "c2", frames=[])

    def printed(as_json):
        job = LiveJob(find(made.path)[0])
        for table, rows in job.poll():
            if table not in ("gpu", "host"):
                print_rows(table, job, rows, as_json)
        return capsys.readouterr().out.splitlines()

    assert [line.split(" ", 2)[2] for line in printed(False)] == [
        'stacks c1 rank=0 pid=100 inside="torch.distributed.barrier" activity="waiting_for_ranks"',
        'threads c2 rank=1 pid=200 name="solver" state="io"',
    ]
    [stack] = [row for row in map(json.loads, printed(True)) if row["type"] == "stacks"]
    assert (stack["frame_id"], stack["activity"]) == (BARRIER, "waiting_for_ranks")


def test_exported_stacks_are_whole_and_each_nodes_own(pymon):
    made = Made(pymon.root, start=START, nodes=["c1", "c2"])
    record(made, [visit(50, 100, ODD), visit(51, 100, 999)])
    record(made, [visit(50, 200, ODD)], "c2", frames=[(ODD, None, "=cmd.py", "f", 1)])
    pymon("export", "100", "--table", "stacks", "-o", "stacks.parquet")
    folded = ["/u/train.py:9 <module>;/u/a\\x3bb.py:31 [red]\u202eread", "", "=cmd.py:1 f"]
    assert list(pandas.read_parquet(pymon.home / "stacks.parquet")["stack"].fillna("")) == folded
    text = pymon("export", "100", "--table", "stacks", "--to", "csv").stdout
    assert list(pandas.read_csv(io.StringIO(text))["stack"].fillna("")) == [
        folded[0].replace("\u202e", "\\u202e"),
        "",
        "'=cmd.py:1 f",
    ]
