"""What a job left, seen as its user would see it."""

import json
import tempfile
import time
from pathlib import Path

import pandas as pd

from tests.cluster.cluster import COMPUTE_NODES, SLOWNESS, USER

ROOT = f"/home/{USER}/.local/share/pymon/testbed"
FAST = "--gpu-monitor=500ms"
MONITOR_PROCESSES = (
    "pymon-keeper|pymon[.](sampler|courier|agent|ports|store[.]sealer|cli[.]job_report)"
)

# Prints `uuid NODE UUID` for each GPU that the driver shows to the process.
PRINT_UUIDS = """/opt/pymon/bin/python -c '
import socket, pynvml as n
n.nvmlInit()
for i in range(n.nvmlDeviceGetCount()):
    print("uuid", socket.gethostname(), n.nvmlDeviceGetUUID(n.nvmlDeviceGetHandleByIndex(i)))'"""

# For a job's script: returns once this node's first row has been delivered.
AWAIT_SAMPLER = f"""
for _ in $(seq 300); do
    grep -qs '^host' {ROOT}/$SLURM_JOB_ID/journal/$SLURMD_NODENAME.* && break
    sleep 0.1
done
"""


def summary(cluster, job, *options, user=USER):
    return json.loads(
        cluster.run(["pymon", "summary", "--json", str(job), *options], user=user).stdout
    )


def summary_text(cluster, job):
    """As one line, so that a test need not know where it wraps."""
    return " ".join(cluster.run(["pymon", "summary", str(job)]).stdout.split())


def folder(cluster, job, user=USER):
    return cluster.run(["pymon", "path", str(job)], user=user).stdout.removesuffix("\n")


def tables(cluster, job, *names):
    """The job's Parquet, read on the host by pandas alone."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = cluster.copy_out(folder(cluster, job), Path(scratch))
        return [pd.read_parquet(copy / name) for name in names]


def table(cluster, job, name):
    return tables(cluster, job, name)[0]


def mean(rows, column="util_pct"):
    return (rows[column] * rows.duration_s).sum() / rows.duration_s.sum()


def node_uuids(cluster, node):
    """In the order of the node's device files."""
    return [line.split()[2] for line in cluster.run(PRINT_UUIDS, node=node).stdout.splitlines()]


def monitor_processes(cluster, node):
    command = ["pgrep", "--list-full", "--full", MONITOR_PROCESSES]
    return cluster.run(command, node=node, user="root", check=False).stdout.splitlines()


def spools(cluster, node):
    listing = "ls -d /var/{spool/pymon/,tmp/pymon-}*/*/[0-9]*"
    return cluster.run(listing, node=node, user="root", check=False).stdout.split()


def leftovers(cluster, patience_s=20):
    """Processes, records and spools on the nodes, and drained nodes, once the couriers are done."""

    def look():
        found = cluster.drained()
        for node in COMPUTE_NODES:
            found += monitor_processes(cluster, node)
            records = cluster.run("ls -A /run/pymon", node=node, user="root", check=False)
            found += records.stdout.split() + spools(cluster, node)
        return found

    deadline = time.monotonic() + patience_s * SLOWNESS
    while (found := look()) and time.monotonic() < deadline:
        if not any("courier" in line for line in found) and look() == found:
            break
    return found


def report_of(cluster, job):
    """The job's output, once its report is there."""
    cluster.wait_for_output(job, "\nData ", timeout=120)
    return cluster.output(job)


def longest_gap_s(rows):
    rows = rows.sort_values("time")
    return (rows.time.diff().dt.total_seconds() - rows.duration_s).fillna(0).max()
