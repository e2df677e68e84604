"""Rows come out the same from a journal and from its Parquet, whatever happened to the journal."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import pymon
from pymon import schema, store
from pymon.store import journal, reading
from tests.unit.store.made_recordings import GPU_HEADER, HOST_HEADER, T0, tick, ticks


@pytest.fixture(params=["journal", "parquet"])
def load(request):
    def load(recording):
        if request.param == "parquet":
            store.seal_folder(recording)
        return pymon.load(recording)

    return load


def seconds(rows):
    return [(time - T0) / 1000 for time in rows["time"].cast("int64").to_pylist()]


def test_tables_have_every_column_and_unknown_is_null(made, load):
    run = load(made().sampled(tick(5, 93.4) + tick(10, "")))
    for table, columns in schema.TABLES.items():
        assert getattr(run, table).column_names == [column.name for column in columns]
    assert run.gpu["util_pct"].to_pylist() == [93.4, 93.4, None, None]
    assert run.gpu["power_w"].null_count == 4
    assert run.gpu["time"][0].as_py().isoformat() == "2026-01-01T00:00:05+00:00"
    assert run.host.select(["node", "attempt", "cpu_time_s"]).to_pylist()[0] == {
        "node": "c1",
        "attempt": 0,
        "cpu_time_s": 10,
    }


@pytest.mark.parametrize("text", ['"half quoted', "NA", "null", "a,b \\x09 é #1", " padded "])
def test_text_stays_as_written(made, load, text):
    run = load(made().sampled(f"events\t{T0}\txid\t79\t{text}\n"))
    assert run.events["message"].to_pylist() == [text]


@pytest.mark.parametrize("block_bytes", [7, 100, 1 << 20])
def test_only_the_last_partial_rows_count(made, load, monkeypatch, block_bytes):
    monkeypatch.setattr(journal, "BLOCK_BYTES", block_bytes)
    partial = [tick(second, partial=1, duration=second % 5) for second in (1, 7, 11, 12, 12)]
    run = load(made().sampled(partial[0] + tick(5) + partial[1] + tick(10) + "".join(partial[2:])))
    assert seconds(run.gpu) == [5, 5, 10, 10, 12, 12]
    assert run.host["duration_s"].to_pylist() == [5, 5, 2]


def test_a_whole_row_replaces_a_partial_one_of_the_same_moment(made, load):
    assert seconds(load(made().sampled(tick(5, partial=1) + tick(5))).host) == [5]


@pytest.mark.parametrize(("last_second", "expected"), [(7, [5, 7, 13]), (9, [5, 13])])
def test_a_partial_row_counts_unless_the_next_sampler_overlaps_it(
    made, load, last_second, expected
):
    job = made().sampled(tick(5) + tick(last_second, partial=1, duration=last_second - 5))
    job.sampled(tick(13), start=T0 + 8000)
    assert seconds(load(job).host) == expected


def test_nodes_come_in_order_with_all_their_attempts(made, load):
    job = made().sampled(node="c10").sampled(node="c2")
    job.sampled(node="c2", attempt=1, start=T0 + 60_000)
    scanned = load(job).scan("host", ["attempt"])
    assert [(node, rows.to_pydict()) for node, rows in scanned] == [
        ("c2", {"attempt": [0, 0, 0, 1, 1, 1]}),
        ("c10", {"attempt": [0, 0, 0]}),
    ]


@pytest.mark.parametrize(
    "damage",
    [
        b"gpu\t17672" + b"\0" * 5000,
        b"\0" * 200_000,
        b"gpu\t1767225607000\t0\t0\n",
        b"gpu\t17672gpu\t1767225607000\t0\t0\tGPU-0\t5\t50\n",
        b"gpu\t1767225607000\t0\t0\tGPU-0\t5\tmuch\n",
        b"gpu\t1767225607000\t0\t0\tGPU-0\t5\tinf\n",
        b"gpu\t1767225607000\t0\t0\tGPU-\xff\t5\t50\n",
        b"gpu\t1767225607000\t0\t0\tGPU\r0\t5\t50\n",
        b"gpu\t1767225607000\t\t0\tGPU-0\t5\t50\n",
        b"gpu\t\t0\t0\tGPU-0\t5\t50\n",
        b"gpu\t999999999999999999\t0\t0\tGPU-0\t5\t50\n",
        b"#gpu\tti\xff\n",
        b"\xff\xfe nonsense\n",
    ],
    ids=lambda damage: repr(damage[-20:]),
)
def test_a_damaged_line_is_counted_and_costs_no_other(made, load, monkeypatch, damage):
    monkeypatch.setattr(journal, "BLOCK_BYTES", 50_000)
    run = load(made().sampled(tick(5).encode() + damage + tick(10).encode()))
    assert seconds(run.gpu) == [5, 5, 10, 10]
    assert seconds(run.host) == [5, 10]
    list(run.scan("gpu"))
    assert run.quality.skipped_lines == 1


def test_a_torn_last_line_is_damage_only_once_the_job_has_ended(made):
    job = made().sampled(tick(5, 87) + tick(10, 87, gpus=1).partition("7\n")[0])
    live = pymon.load(job)
    assert (live.gpu["util_pct"].to_pylist(), live.quality.skipped_lines) == ([87, 87], 0)
    ended = pymon.load(job.ended())
    assert (ended.quality.skipped_lines, ended.gpu["util_pct"].to_pylist()) == (1, [87, 87])


def test_random_damage_never_raises_and_spares_the_other_lines(made):
    chance = random.Random(7)
    lines = ticks(20).encode().splitlines(keepends=True)
    for number in range(40):
        hit = set(chance.sample(range(len(lines)), 4))
        text = b"".join(
            line[: chance.randrange(len(line))] + chance.randbytes(chance.randrange(9)) + b"\n"
            if place in hit
            else line
            for place, line in enumerate(lines)
        )
        job = made(number).sampled(text)
        live = pymon.load(job)
        assert len(lines) - 4 <= len(live.gpu) + len(live.host) <= len(lines)
        assert pymon.load(job.ended()).gpu.equals(live.gpu)


def test_a_later_versions_columns_are_left_out_but_not_thrown_away(made):
    headers = GPU_HEADER.replace("\n", "\tfan_pct\n") + HOST_HEADER + "#disks\ttime\tfree_mib\n"
    lines = f"gpu\t{T0}\t0\t0\tGPU-0\t5\t70\t33\ndisks\t{T0}\t9\n"
    job = made().sampled(lines, headers="#pymon-journal\t1\tc1\t0\n" + headers)
    run = pymon.load(job)
    assert run.gpu["util_pct"].to_pylist() == [70]
    assert run.quality.skipped_lines == 0
    assert "disks, gpu.fan_pct" in run.quality.notes[-1]
    assert pymon.load(job.ended()).gpu.equals(run.gpu)
    assert job.journal.with_suffix(".log.kept").read_text().endswith(lines)


def test_rows_whose_headers_are_lost_are_counted_and_kept(made):
    job = made().sampled(ticks(2), headers="\0" * 100).ended()
    run = pymon.load(job)
    assert (len(run.gpu), run.quality.skipped_lines) == (0, 7)
    assert job.journal.with_suffix(".log.kept").exists()


def test_a_newer_journal_is_refused_and_left_as_it_is(made):
    job = made().sampled(headers="#pymon-journal\t2\tc1\t0\n").ended()
    before = job.files()
    with pytest.raises(pymon.PymonError, match=r"format version 2.*Install a newer pymon"):
        pymon.load(job)
    assert job.files() == before


def test_reading_and_sealing_never_import_pandas(made):
    job = made().sampled(ticks(2) + "gpu\tjunk\n" + tick(11, partial=1))
    script = """
import sys, pymon.store
for _ in range(2):
    run = pymon.load(sys.argv[1])
    print(len(run.gpu), len(run.events), run.quality.skipped_lines, "pandas" in sys.modules)
    pymon.store.seal_folder(sys.argv[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, job.path], text=True)
    assert output == "6 0 1 False\n" * 2


@pytest.mark.extended
def test_sealing_holds_only_a_part_of_a_long_journal_in_memory(made):
    job = made().sampled(ticks(1000, gpus=8) * 200)
    script = """
import sys, pyarrow, pymon.store
pymon.store.seal_folder(sys.argv[1])
peak = pyarrow.default_memory_pool().max_memory()
gpu = pymon.load(sys.argv[1]).gpu
print(len(gpu), peak / gpu.nbytes)
"""
    rows, share = subprocess.check_output([sys.executable, "-c", script, job.path]).split()
    assert int(rows) == 1_600_000
    assert float(share) < 0.25


@pytest.mark.parametrize("name", ["job.0.json", f"c1.0.{T0}.log"])
def test_a_lack_of_descriptors_is_not_taken_for_damage(made, monkeypatch, name):
    job = made().sampled()

    def failing(real_open):
        def open_file(path, *arguments):
            if Path(path).name == name:
                raise OSError(errno.EMFILE, "Too many open files")
            return real_open(path, *arguments)

        return open_file

    monkeypatch.setattr(Path, "open", failing(Path.open))
    monkeypatch.setattr(os, "open", failing(os.open))
    with pytest.raises(OSError, match="Too many"):
        pymon.load(job).gpu.validate()


def bytes_read_so_far():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_one_pass_over_a_running_jobs_journal_serves_every_table(made):
    folder = made().sampled(ticks(20_000))
    [path] = Path(folder).glob("journal/*.log")
    pymon.load(folder).host  # noqa: B018 (Imports what reading needs.)
    run, before = pymon.load(folder), bytes_read_so_far()
    sizes = [len(getattr(run, table)) for table in ("gpu", "host", "events", "metrics", "stacks")]
    assert sizes == [40_000, 20_000, 0, 0, 0]
    assert bytes_read_so_far() - before < 1.1 * path.stat().st_size


@pytest.mark.parametrize("budget", [0, 30_000, 1 << 30])
def test_a_growing_journal_gives_each_row_once_whatever_is_held(made, monkeypatch, budget):
    monkeypatch.setattr(reading, "_MOST_HELD_BYTES", budget)
    monkeypatch.setattr(journal, "BLOCK_BYTES", 1000)
    later = tick(1005) + tick(1007, partial=1, duration=2)
    folder = made().sampled(ticks(200) + tick(1002, partial=1, duration=2) + later[:9])
    run = pymon.load(folder)
    [(_, rows)] = run.scan("host")
    assert seconds(rows) == [*range(5, 1001, 5), 1002]
    with next(Path(folder).glob("journal/*.log")).open("a") as file:
        file.write(later[9:])
    for table, each in (("gpu", 2), ("host", 1)):
        [(_, rows)] = run.scan(table)
        assert seconds(rows) == sorted([*range(5, 1006, 5), 1007] * each)
    assert run.quality.skipped_lines == 0
