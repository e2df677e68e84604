"""Corrected requests, in the form that the job itself used: sbatch refuses some mixtures."""

import math
from collections import Counter
from collections.abc import Sequence

from pymon.store.job import Job


def gpus_option(job: Job, used_on: Sequence[str | None]) -> list[str]:
    """`used_on` has each used GPU's node. Nothing where no one line would do."""
    per_node, kind = Counter(used_on), f"{job.gpu_type}:" if job.gpu_type else ""
    if not per_node or job.gpus_per in ("task", "socket"):
        return []
    nodes = [f"--nodes={len(per_node)}"] if len(per_node) < len(job.nodes) else []
    if nodes and (job.tasks or 1) > len(per_node):
        return []  # Its tasks are laid out over the nodes that would go.
    if job.gpus_per == "job":
        return [*nodes, f"--gpus={kind}{len(used_on)}"]
    if not nodes and job.gpus and max(per_node.values()) * len(job.nodes) >= job.gpus:
        return []
    return [*nodes, f"--gres=gpu:{kind}{max(per_node.values())}"]


def cpus_option(job: Job, node_has: int, node_needs: float) -> list[str]:
    """For the CPUs that one node needs, and no more than a node has."""
    nodes = max(len(job.nodes), 1)
    if job.cpus_per == "gpu":
        option, shares = "--cpus-per-gpu", math.ceil((job.gpus or 1) / nodes)
    else:
        option, shares = "--cpus-per-task", math.ceil((job.tasks or 1) / nodes)
    most = job.node_cpus or 10**6
    if job.ram_per == "cpu" and job.ram_mib and job.cpus and job.node_ram_mib:
        most = min(most, job.node_ram_mib * job.cpus // job.ram_mib)  # Each CPU brings its RAM.
    each = min(math.ceil(node_needs / shares), most // shares)
    # Under --exclusive a job has more CPUs than it asked for, and a line would change nothing.
    asked = (job.cpus_per_task or 1) * shares if job.cpus_per != "gpu" else node_has
    helps = each * shares > node_has if node_needs > node_has else each * shares < asked
    return [f"{option}={each}"] if each >= 1 and helps else []


def ram_option(job: Job, node_needs_mib: float, cpus: int | None) -> list[str]:
    """`cpus` is what a node will have once the other lines are taken up too."""
    node_needs_mib = min(node_needs_mib, job.node_ram_mib or math.inf)
    option, shares = "--mem", 1
    if job.ram_per == "cpu" and cpus:
        option, shares = "--mem-per-cpu", cpus
    elif job.ram_per == "gpu" and job.gpus:
        option, shares = "--mem-per-gpu", max(job.gpus // max(len(job.nodes), 1), 1)
    each = node_needs_mib / shares
    step = 1024 if each >= 4096 else 100
    mib = math.ceil(each / step) * step
    if job.node_ram_mib and mib * shares > job.node_ram_mib:
        mib = job.node_ram_mib // shares
    return [f"{option}={mib // 1024}G" if mib % 1024 == 0 else f"{option}={mib}M"]


def time_option(seconds: float) -> list[str]:
    step = 5 if seconds < 7200 else 30
    hours, minutes = divmod(math.ceil(seconds / 60 / step) * step, 60)
    days, hours = divmod(hours, 24)
    return [f"--time={f'{days}-' if days else ''}{hours:02}:{minutes:02}:00"]
