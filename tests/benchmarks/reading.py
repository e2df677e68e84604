"""Storing and reading: Parquet's size, summaries, logs and usage."""

import json
import os
import shutil
import sys

import numpy as np
import pandas
import pyarrow as pa

from pymon.arrays import conform
from pymon.recording.journal import SharedJournal
from pymon.store import seal_folder
from pymon.store.parquet import ROW_GROUP_ROWS, TableWriter
from pymon.training import lines
from tests.benchmarks.measuring import PYMON, report
from tests.unit.analysis.made_runs import START
from tests.unit.analysis.realistic import training_job
from tests.unit.store.made_recordings import Made, write_json
from tests.unit.store.made_running import AT_WORK, Running

DAY_S = 86400
TEN_FIELDS = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.total [MiB], "
    "memory.used [MiB], power.draw [W], clocks.current.sm [MHz], temperature.gpu\n"
)
PANDAS_MEANS = """
import pandas, sys
pandas.read_parquet(sys.argv[1]).groupby("gpu_uuid").mean(numeric_only=True)
"""
PANDAS_JOB = """
import pandas, sys
for table in ("gpu", "host"):
    pandas.read_parquet(f"{sys.argv[1]}/{table}")
"""
PANDAS_ARRAY = """
import pandas, pathlib, sys
for job in pathlib.Path(sys.argv[1]).glob("*/gpu"):
    for table in ("gpu", "host"):
        pandas.read_parquet(job.parent / table).mean(numeric_only=True)
"""
PANDAS_ARRAY_AT_ONCE = """
import glob, pandas, sys
for table in ("gpu", "host"):
    pandas.read_parquet(glob.glob(f"{sys.argv[1]}/*/{table}/*.parquet")).mean(numeric_only=True)
"""
PANDAS_LOG = """
import pandas, sys
rows = pandas.read_csv(sys.argv[1], skipinitialspace=True)
for name in rows.columns:
    if "[" in name:
        rows[name] = rows[name].str.rstrip(" %MiBWHz").astype(float)
"""
READ_LOG = "import pymon, sys; pymon.load(sys.argv[1]).gpu"


def in_turns(rows):
    """As a sampler writes them."""
    return rows.sort_by([("time", "ascending"), ("gpu_index", "ascending")])


def recording(root, nodes, gpus, seconds):
    """A sealed job. Every node has the first one's readings, under its own names."""
    start = round(START.timestamp() * 1000)
    names = [f"node{n + 1}" for n in range(nodes)]
    made = Made(root, start=start, nodes=names, gpus=nodes * gpus, cpus=8 * nodes)
    run = training_job(1, gpus, seconds)
    tables = {"gpu": in_turns(run.gpu), "host": run.host}
    del run
    for number, node in enumerate(names):
        uuids = [f"GPU-{number:08x}-5f1c-4000-8000-{n:012x}" for n in range(gpus)]
        described = [{"index": n, "uuid": it, "name": "NVIDIA H100"} for n, it in enumerate(uuids)]
        stream = f"{node}.0.{start}"
        write_json(made.path / "nodes" / f"{stream}.json", interval_s=5, gpus=described)
        made.ended(node, state="COMPLETED", end_ms=start + 1000 * seconds)
        for table, rows in tables.items():
            (made.path / table).mkdir(exist_ok=True)
            with (made.path / table / f"{stream}.parquet").open("wb") as file:
                writer = TableWriter(file, table)
                for first in range(0, len(rows), ROW_GROUP_ROWS):
                    part = rows.slice(first, ROW_GROUP_ROWS)
                    part = part.set_column(1, "node", pa.repeat(node, len(part)))
                    if table == "gpu":
                        part = part.set_column(
                            4, "gpu_uuid", pa.array(uuids).take(part["gpu_index"])
                        )
                    writer.add(part)
                writer.finish(node, 0)
    return made.path


def ten_field_csv(rows):
    frame = rows.to_pandas()
    stamps = frame.time + pandas.to_timedelta(3 * frame.gpu_index, unit="ms")
    cells = zip(
        stamps.dt.strftime("%Y/%m/%d %H:%M:%S.%f"),
        *(frame[it] for it in ("gpu_index", "util_instant_pct", "memory_util_pct")),
        *(frame[it] for it in ("memory_used_mib", "sm_clock_mhz", "temperature_c")),
        frame.power_w + np.random.default_rng(0).random(len(frame)) / 10,
        strict=True,
    )
    return "".join(
        f"{when[:-3]}, {n}, NVIDIA H100 80GB HBM3, {util} %, {busy:.0f} %, 81559 MiB, {mib} MiB, "
        f"{watts:.2f} W, {mhz} MHz, {celsius}\n"
        for when, n, util, busy, mib, mhz, celsius, watts in cells
    )


def bytes_per_sample(bench):
    [path] = recording(bench.scratch, 1, 8, bench.scale * DAY_S).glob("gpu/*")
    rows = pa.parquet.read_table(path)
    theirs = len(ten_field_csv(rows[:100_000])) / 100_000
    ours = path.stat().st_size / len(rows)
    report("Bytes per GPU sample", ours, theirs, "B", "nvidia-smi's ten fields", 1 / 3)


def large_summary(bench):
    folder = recording(bench.scratch, 8, 8, 3 * bench.scale * DAY_S)
    commands = [(*PYMON, "summary", folder), (sys.executable, "-c", PANDAS_MEANS, folder / "gpu")]
    what = f"Summary of 64 GPUs for {3 * bench.scale} days"
    if bench.scale > 3:  # pandas would need more memory than a machine is likely to have.
        [ours] = bench.side_by_side(commands[0], rounds=3)
        print(f"{what}: {ours.seconds:.3g} s, {ours.mib:.0f} MiB")
        return
    ours, theirs = bench.side_by_side(*commands)
    report(f"{what}, time", ours.seconds, theirs.seconds, "s", "pandas", 1)
    report(f"{what}, memory", ours.mib, theirs.mib, "MiB", "pandas", 1)


def small_summary(bench):
    folder = recording(bench.scratch, 1, 1, 3600 * bench.scale)
    bare = (sys.executable, "-c", "import pyarrow.parquet")
    ours, theirs = bench.side_by_side((*PYMON, "summary", folder), bare, rounds=15)
    what = f"Summary of one GPU for {bench.scale} h"
    report(what, ours.seconds, theirs.seconds, "s", "importing pyarrow.parquet", 3)


def many_nodes(bench):
    folder = recording(bench.scratch, 512 * bench.scale, 8, 600)
    commands = [(*PYMON, "summary", folder), (sys.executable, "-c", PANDAS_JOB, folder)]
    ours, theirs = bench.side_by_side(*commands, rounds=3)
    what = f"Summary of {512 * bench.scale:,} nodes of 8 GPUs for 10 minutes"
    report(what, ours.seconds, theirs.seconds, "s", "pandas reading the files", 2)


def running_journal(bench):
    small = recording(bench.scratch / "small", 1, 1, 3600)
    seconds = DAY_S * bench.scale
    Running(bench.scratch / "root", age_s=seconds).node(*[[(seconds, AT_WORK)]] * 8)
    ours, theirs = bench.side_by_side(
        (*PYMON, "list", "--dir", bench.scratch / "root"), (*PYMON, "summary", small), rounds=9
    )
    what = f"`pymon list` with 8 GPUs running for {24 * bench.scale} h"
    report(what, ours.seconds, theirs.seconds, "s", "a small summary", 2)


def write_log(path, is_enough):
    """Repeat half a day of eight GPUs until `is_enough` holds for the rows and bytes so far."""
    day = ten_field_csv(in_turns(training_job(1, 8, 43_000).gpu))
    with path.open("w") as file:
        file.write(TEN_FIELDS)
        for days, date in enumerate(pandas.date_range(START, periods=2000)):
            if not is_enough(days * 8 * 43_000 // 5, file.tell()):
                file.write(day.replace(f"{START:%Y/%m/%d}", f"{date:%Y/%m/%d}"))
    return path


def log_memory(bench):
    path = write_log(bench.scratch / "gpu.csv", lambda rows, size: rows >= 10_000_000)
    cost = bench.cost(*PYMON, "summary", path)
    what = f"Summary of a log of 10 million rows, in {cost.seconds:.2g} s"
    report(what, cost.mib, 1536, "MiB", "the limit", 1)


def log(bench):
    path = write_log(bench.scratch / "gpu.csv", lambda rows, size: size >= bench.scale * 100e6)
    ours, theirs = bench.side_by_side(
        *((sys.executable, "-c", code, path) for code in (READ_LOG, PANDAS_LOG)),
        rounds=5 if bench.scale == 1 else 1,
    )
    what = f"Reading a log of {path.stat().st_size / 1e6:.0f} MB"
    report(what, ours.seconds, theirs.seconds, "s", "pandas", 1)
    print(f"    pymon {ours.mib:.0f} MiB; pandas {theirs.mib:.0f} MiB")


def copy_as_array(first, count):
    """Make array 1000 of hard links, which spare the disk."""
    job = json.loads((first / "job.0.json").read_text())
    for number in range(count):
        raw_id = str(1000 + number)
        copy = shutil.copytree(first, first.with_name(raw_id), copy_function=os.link)
        (copy / "job.0.json").unlink()
        identity = {"id": f"1000_{number}", "raw_id": raw_id, "array_job_id": 1000}
        write_json(copy / "job.0.json", **job | identity)
    shutil.rmtree(first)


def array_summary(bench):
    count, first = 5000 * bench.scale, recording(bench.scratch / "root", 1, 1, 3600)
    copy_as_array(first, count)
    root = first.parents[1]
    identity = {
        "id": f"1000_{count}",
        "array_job_id": 1000,
        "submit_ms": round(START.timestamp() * 1000),
    }
    Running(root, 1000 + count, **identity).node([(1000, AT_WORK)])
    peers = {"pandas, task by task": PANDAS_ARRAY, "pandas, all at once": PANDAS_ARRAY_AT_ONCE}
    summary = bench.cost(*PYMON, "summary", "1000", "--dir", root)
    what = f"Summary of {count:,} tasks, of which one runs, in {summary.mib:.0f} MiB"
    for name, code in peers.items():
        theirs = bench.cost(sys.executable, "-c", code, first.parent)
        report(what, summary.seconds, theirs.seconds, "s", name, 1)
    for line in ("summary 1000 --json", "compare 1000", "usage --since 2026-01-01"):
        [again] = bench.side_by_side((*PYMON, *line.split(), "--dir", root), rounds=3)
        report(f"`{line}` after it", again.seconds, summary.seconds, "s", "the first summary", 0.1)


def many_metrics(bench):
    """Eight ranks each log ten metrics a second for 40 hours."""
    hours, names = 40 * bench.scale, pa.array([f"metric_{n}" for n in range(9)] + ["loss"])
    folder = recording(bench.scratch, 1, 8, hours * 3600)
    (folder / "metrics").mkdir()
    with (folder / "metrics/node1.0.0.parquet").open("wb") as file:
        writer = TableWriter(file, "metrics")
        for first in range(0, hours * 3600, 1800):
            row = np.arange(first * 80, (first + 1800) * 80)
            step, rank, name = row // 80, row // 10 % 8, row % 10
            columns = {
                "time": round(START.timestamp() * 1000) + 1000 * step + rank,
                "node": pa.repeat("node1", len(row)),
                "attempt": 0 * row,
                "rank": rank,
                "step": step,
                "name": names.take(name),
                "value": np.round(name + 1 / (1 + step / 5000), 4),
            }
            writer.add(conform(pa.table(columns), "metrics"))
        writer.finish("node1", 0)
    for command in (["summary"], ["plot", "-o", bench.scratch / "report.html"]):
        cost = bench.cost(*PYMON, *command, folder)
        what = f"`pymon {command[0]}` with {80 * hours * 3600:,} values, in {cost.seconds:.2g} s"
        report(what, cost.mib, 500, "MiB", "the limit", 1)


def piped_watch(bench):
    peaks = []
    for minutes in (15, 60):
        folder = recording(bench.scratch / str(minutes), 256, 8, 60 * minutes * bench.scale)
        peaks.append(bench.cost(*PYMON, "watch", folder).mib)
    report("Piped watch of 256 nodes for an hour", peaks[1], 300, "MiB", "the limit", 1)
    print(f"    for a quarter of that time {peaks[0]:.0f} MiB")


def sweep(bench):
    """An array of one-hour tasks on one GPU, each of which logged settings and 720 steps."""
    count, first = 500 * bench.scale, recording(bench.scratch / "root", 1, 1, 3600)
    shared = SharedJournal(first, "node1", 0)
    for step in range(720):
        values = {"loss": 1 / (step + 1), "samples_per_s": 100}
        shared.append(bytearray(lines.metrics(START.timestamp() + 5 * step, step, values).encode()))
    shared.append(bytearray(lines.params(START.timestamp(), {"batch_size": 64}).encode()))
    shared.close()
    seal_folder(first)
    copy_as_array(first, count)
    costs = []
    for name in ("compare", "summary"):
        shutil.rmtree(bench.scratch / ".cache", ignore_errors=True)
        costs.append(bench.cost(*PYMON, name, "1000", "--dir", first.parents[1]))
    ours, theirs = costs
    what = f"Comparing {count:,} tasks"
    report(f"{what}, CPU time", ours.cpu_s, theirs.cpu_s, "s", "their summary", 1.5)
    report(f"{what}, memory", ours.mib, theirs.mib, "MiB", "their summary", 1.5)


def usage(bench):
    """Two GPUs for an hour each. They are hard links, to spare the disk."""
    count, first = 10_000 * bench.scale, recording(bench.scratch / "root", 1, 2, 3600)
    for number in range(1, count):
        copy = first.with_name(str(100 + number))
        shutil.copytree(first, copy, copy_function=os.link if number % 30_000 else shutil.copy)
        first = first if number % 30_000 else copy
    command = (*PYMON, "usage", "--dir", bench.scratch / "root", "--since", "2026-01-01")
    cold, warm = bench.cost(*command), bench.cost(*command)
    report(f"Usage of {count:,} jobs, again", warm.seconds, cold.seconds, "s", "at first", 0.1)
    print(f"    again {warm.mib:.0f} MiB; at first {cold.mib:.0f} MiB")
