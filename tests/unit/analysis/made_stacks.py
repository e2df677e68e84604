"""Simulated samples of a program's stacks and threads, for the analysis and view tests."""

import numpy as np
import pyarrow as pa

from pymon.classifiers.frames import Frame
from tests.unit.analysis.made_runs import at

TORCH = "/opt/env/lib/python3.12/site-packages/torch"
MAIN = Frame("/home/user1/train.py", "<module>", 300)


def own(function, line, calls="", file="train.py"):
    return Frame(f"/home/user1/{file}", function, line, calls)


def library(path, function):
    return Frame(f"/opt/env/lib/python3.12/site-packages/{path}", function, 1)


def torch(path, function):
    return Frame(f"{TORCH}/{path}", function, 1)


SYNC = (MAIN, own("train", 150, "loss.item"))
FORWARD = (MAIN, own("train", 140), torch("nn/modules/linear.py", "forward"))
SAVE = (MAIN, own("train", 160), own("save_checkpoint", 212), torch("serialization.py", "save"))
BARRIER = (MAIN, own("train", 161), torch("distributed/distributed_c10d.py", "barrier"))
NEXT = (MAIN, own("train", 130), torch("utils/data/dataloader.py", "__next__"))
WAIT_FOR_WORKERS = (*NEXT, torch("utils/data/dataloader.py", "_try_get_data"))
DECODE = (torch("utils/data/_utils/fetch.py", "fetch"), own("decode", 88, file="data.py"))
IMPORT = (
    own("<module>", 3),
    Frame("<frozen importlib._bootstrap>", "_find_and_load", 1),
    torch("__init__.py", "<module>"),
)


class Samples:
    """Collects the three tables. Pass `tables` to `made_runs.job` as `logged`."""

    def __init__(self, seed=0):
        self.chance = np.random.default_rng(seed)
        self._rows = {"stacks": [], "frames": [], "threads": []}
        self._ids = {}

    def add(self, stack_at, seconds=600, gap_s=2.0, gpu=0, node="node1", threads=None, **cells):
        """Sample a process at random. `stack_at(t)` is a stack, or None for /proc alone."""
        process = {"node": node, "attempt": 0, "pid": 100 + (gpu or 0), "rank": gpu}
        process |= {"gpus": None if gpu is None else str(gpu), "state": "running"}
        for t in np.cumsum(self.chance.uniform(0, 2 * gap_s, round(2 * seconds / gap_s))):
            if t > seconds:
                break
            extra = {name: value(t) if callable(value) else value for name, value in cells.items()}
            row = {"time": at(round(t, 3)), **process, **extra}
            if "worker_of" not in cells:
                shared = {name: row[name] for name in ("time", *process)}
                self._rows["threads"].append(
                    {**shared, "name": "python", "workers": 0, **(threads or {})}
                )
            if stack := stack_at(t):
                self._rows["stacks"].append({**row, "frame_id": self._store(stack, row)})
        return self

    def _store(self, stack, row):
        caller = None
        for frame in stack:
            key = (row["node"], caller, frame)
            if key not in self._ids:
                self._ids[key] = len(self._ids) + 1
                place = {name: row[name] for name in ("time", "node", "attempt")}
                ids = {"frame_id": self._ids[key], "caller_id": caller}
                self._rows["frames"].append({**place, **ids, **frame._asdict()})
            caller = self._ids[key]
        return caller

    @property
    def tables(self):
        found = {}
        for table, rows in self._rows.items():
            rows = sorted(rows, key=lambda row: row["time"])
            if names := {name for row in rows for name in row}:
                found[table] = pa.table({name: [row.get(name) for row in rows] for name in names})
        return found


def either(share, stack, otherwise=SYNC):
    """The program alternates much faster than any row or sample shows."""
    return lambda t: stack if t * 7.3 % 1 < share else otherwise


def in_bursts(stack_at, share=1.0, seed=0, **cells):
    """Take six samples a second, in that share of the stretches of five seconds."""
    watched = np.random.default_rng(seed).random(1000) < share
    return Samples(seed).add(
        lambda t: stack_at(t) if watched[int(t / 5)] else None, gap_s=1 / 6, **cells
    )
