"""Runs made from functions of time, for the analysis and view tests."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from pymon.analysis.summarize import summarize_all
from pymon.job import Gpu, Job, Node
from pymon.run import Run
from pymon.views.document import to_document

START = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def rows(seconds=600, interval=5, since=0, node="node1", attempt=0, **columns):
    """Each column is a constant, a list, or a function of the middle of each row's time."""
    ends = since + interval * np.arange(1, round(seconds / interval) + 1)
    times = np.round((START.timestamp() + ends) * 1000).astype("int64")
    cells = {"time": times, "node": node, "attempt": attempt, "duration_s": float(interval)}
    table = {}
    for name, value in {**cells, **columns}.items():
        value = value(ends - interval / 2) if callable(value) else value
        if value is None or np.ndim(value) == 0:
            value = pa.repeat(value, len(ends))
        elif isinstance(value, np.ndarray) and name.endswith(("_mib", "_c", "_mhz", "reasons")):
            value = np.round(value)
        table[name] = pa.array(value, from_pandas=True)
    return Run.from_tables({"gpu" if "gpu_index" in table else "host": pa.table(table)})


def gpu(index=0, **columns):
    node = columns.get("node", "node1")
    return rows(**{"gpu_index": index, "gpu_uuid": f"GPU-{node}-{index}", **columns}).gpu


def busy_gpu(index=0, **columns):
    """An H100 that trains well."""
    healthy = {
        "util_pct": 96.0,
        "memory_used_mib": 60_000,
        "memory_total_mib": 81_559,
        "power_w": lambda t: 600 + 25 * np.sin(t),
        "power_limit_w": 700.0,
        "temperature_c": 66,
        "sm_clock_mhz": 1980,
        "throttle_reasons": 0,
    }
    return gpu(index, **{**healthy, **columns})


def host(cores=6.0, **columns):
    cpu_time = lambda t: (cores(t) if callable(cores) else cores) * columns.get("interval", 5)  # noqa: E731
    usual = {"cpu_cores": cores, "cpu_time_s": cpu_time, "ram_used_mib": 28_000, "read_mib_s": 0.0}
    return rows(**{**usual, **columns}).host


def events(*each):
    usual = {"time": at(100), "node": "node1", "gpu_index": None, "gpu_uuid": None, "code": None}
    return pa.Table.from_pylist([{**usual, "message": None, **event} for event in each])


def log(*gpus, **options):
    return Run.from_tables({"gpu": pa.concat_tables(gpus)}, **options)


def job(
    *gpus,
    hosts=(),
    events=None,
    seconds=600,
    sampler=None,
    ended=True,
    quality=None,
    logged=None,
    **facts,
):
    """A monitored job, with the samplers' accounts that its rows imply."""
    tables = {"gpu": gpus, "host": hosts, "events": [events] if events else []}
    tables |= {name: [rows] for name, rows in (logged or {}).items()}
    places = {}
    for table in (*gpus, *hosts):
        first = table.slice(0, 1).to_pylist()[0]
        devices = places.setdefault((first["node"], first["attempt"]), (first["duration_s"], {}))[1]
        if "gpu_uuid" in first:
            uuid = first["gpu_uuid"]
            devices[uuid] = Gpu(index=first["gpu_index"], uuid=uuid, name="NVIDIA H100 80GB HBM3")
    nodes = [
        Node(
            node=node,
            attempt=attempt,
            **{
                "interval_s": interval,
                "cpus": 8,
                "ram_limit_mib": 32_768,
                "attribution_certain": True,
                "gpus": tuple(devices.values()),
                **(sampler or {}),
            },
        )
        for (node, attempt), (interval, devices) in places.items()
    ]
    latest = [each for each in nodes if each.attempt == max(other.attempt for other in nodes)]
    usual = {
        "id": "4711",
        "name": "train",
        "user": "user1",
        "partition": "gpu",
        "nodes": tuple(each.node for each in latest),
        "cpus": 8 * len(latest),
        "ram_mib": 32_768 * len(latest),
        "gpus": sum(len(each.gpus) for each in latest),
        "tasks": len(latest),
        "cpus_per_task": 8,
        "time_limit_s": 60 * round(seconds * 1.25 / 60 + 0.5),
        "state": "COMPLETED" if ended else "RUNNING",
        "exit_code": 0 if ended else None,
        "start_time": START,
        "end_time": at(seconds) if ended else None,
        "elapsed_s": seconds,
    }
    return Run.from_tables(
        {name: pa.concat_tables(parts) for name, parts in tables.items() if parts},
        job=Job(**{**usual, **facts}),
        nodes=nodes,
        ended=ended,
        quality=quality,
    )


def task(number, *gpus, **facts):
    return job(*gpus, id=f"900_{number}", array_job_id=900, array_task_id=number, **facts)


def report(*runs):
    return to_document(summarize_all(runs))
