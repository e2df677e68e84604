"""What it costs to read stacks, on a node whose GPUs idle: CPU, and a week's bytes."""

import os
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

from pymon.sampler.stacks.pacing import Pacing
from pymon.store.sealing import seal_journals
from tests.benchmarks.sampling import INTERVAL_S, busy_node, cpu_ms

TABLES = ("stacks", "frames", "threads")
# The sampler measures shared pages only every minute or two, so a shorter time would be a lottery.
WARM_UP_S, MEASURED_S, WEEK_S = 40, 120, 7 * 86400
BURST_S, START_MS = 5, 1_767_225_600_000
FRAME_ID = re.compile(r"(?<=\t)\d{10,}(?=[\t\n])")


def children_cpu_ms(pid):
    """Give the CPU time of the programs that a process has run and waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return 1000 * (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def report_limit(what, value, unit, limit):
    verdict = "met" if value < limit else "MISSED"
    print(f"{what}: {value:.2f}{unit} (under {limit}{unit}: {verdict})", flush=True)


def cpu_pct(pids):
    """Give the share of a core that all of pymon takes, and py-spy's part of that."""
    all_ms, spy_ms = cpu_ms(pids), children_cpu_ms(pids[-1])
    time.sleep(MEASURED_S)
    all_ms, spy_ms = cpu_ms(pids) - all_ms, children_cpu_ms(pids[-1]) - spy_ms
    return all_ms / MEASURED_S / 10, spy_ms / MEASURED_S / 10


def cost(bench):
    """PYTORCH_PYTHON names a Python whose PyTorch the ranks load. Attaching then takes longer."""
    python, idle = os.environ.get("PYTORCH_PYTHON"), bench.scratch / "idle"
    print(f"The ranks run {'with' if python else 'WITHOUT'} PyTorch loaded.")
    ranks = (python or sys.executable, Path(__file__).with_name("idle_ranks.py"), idle)
    with busy_node(bench, *ranks, *(["torch"] if python else [])) as node:
        while len(node.gpus.sim("loads").splitlines()) < 8:
            time.sleep(1)
        pids = node.start_keepers(1000 * INTERVAL_S)
        time.sleep(WARM_UP_S)
        busy_pct, _ = cpu_pct(pids)
        idle.touch()
        time.sleep(WARM_UP_S)
        began, (idle_pct, spy_pct) = time.time(), cpu_pct(pids)
        time.sleep(30)  # Until the last rows have been delivered
        [journal] = bench.scratch.glob(".local/share/pymon/*/*/journal/*.log")
        lines = journal.read_text().splitlines(keepends=True)
    own = [line for line in lines if line.startswith(TABLES)]
    own = [line for line in own if 0 < int(line.split("\t")[1]) / 1000 - began < MEASURED_S]
    per_s = sum(line.startswith("stacks") for line in own) / MEASURED_S
    assert per_s, "no stack was read, so there is nothing to price: run `pymon doctor`"
    report_limit("CPU while 8 ranks' GPUs work", busy_pct, "% of a core", 0.3)
    report_limit("CPU while they idle", idle_pct, "% of a core", 3)
    print(f"    of which py-spy {spy_pct:.2f}%")
    print(f"Stacks a second: {per_s:.2f} (at least 5: {'met' if per_s >= 5 else 'MISSED'})")

    week = bench.scratch / "week"
    (week / "journal").mkdir(parents=True)
    headers = [line for line in lines if line[0] == "#"]
    rows = list(replay_for_a_week(lines, len("".join(own).encode()) / MEASURED_S))
    size = (week / "journal" / journal.name).write_bytes("".join(headers + rows).encode())
    seal_journals(week)
    sealed = sum(path.stat().st_size for table in TABLES for path in (week / table).iterdir())
    report_limit("A week of stacks, in the journal", size / 1e6, " MB", 30)
    report_limit("A week of stacks, in Parquet", sealed / 1e6, " MB", 30)
    counts = Counter(row.partition("\t")[0] for row in rows)
    print("    Rows:", ", ".join(f"{counts[table]:,} {table}" for table in TABLES))


def replay_for_a_week(lines, bytes_per_s):
    """Repeat the sampler's rows as its own pacing allows, on a clock that never waits.

    That is the worst case: the GPUs always wait, in twelve kinds of wait, reading takes no CPU, and
    each repeat's stacks are new, so that their frames are stored again.
    """
    dice = random.Random(0)

    def endless_rows():
        while salt := dice.getrandbits(48):
            for table, _, rest in (row.split("\t", 2) for row in lines if row.startswith(TABLES)):
                yield table, renumbered(rest, salt)

    now, pacing, source = 0.0, Pacing(0.0), endless_rows()
    while (now := pacing.next_at(now, gpus_wait=True)) < WEEK_S:
        if pacing.takes_turn(kind := now // 60 % 12):
            began, size, now = now, 0, now + BURST_S
            while size < bytes_per_s * BURST_S:
                table, rest = next(source)
                row = f"{table}\t{START_MS + round(1000 * (began + size / bytes_per_s))}\t{rest}"
                size += len(row.encode())
                yield row
            pacing.settle(began, now, size, kind)


def renumbered(cells, salt):
    return FRAME_ID.sub(lambda found: str(int(found[0]) ^ salt), cells)
