"""Makes the content of job.<attempt>.json: what Slurm knows of the job."""

from typing import Any

from pymon.config import user_name
from pymon.recording.launch import Launch
from pymon.slurm import scontrol
from pymon.slurm.commands import expand_counts, expand_hostlist
from pymon.slurm.conf import SlurmConf

_SLURM_KEYS = (
    *("name", "account", "partition", "nodes", "array_job_id", "array_task_id", "het_job_id"),
    *("het_offset", "submit_ms", "start_ms", "time_limit_s", "cpus", "ram_mib", "gpus", "tasks"),
    *("cpus_per_task", "gpus_shared", "node_shares", "gpus_per", "gpu_type", "cpus_per"),
    *("ram_per", "node_cpus", "node_ram_mib", "error_file"),
)


def is_first_node(launch: Launch) -> bool:
    """Tell whether this node asks Slurm, on behalf of all."""
    nodes = expand_hostlist(launch.step_nodes or launch.job_nodes)
    return launch.node not in nodes[1:]


def ask_slurm(launch: Launch) -> dict[str, Any]:
    """Describe the job. If Slurm does not answer, only its identity is known: `nodes` is null."""
    return {
        "id": launch.job_id,
        "raw_id": launch.job_id,
        "cluster": launch.cluster,
        "user": user_name(),
        **dict.fromkeys(_SLURM_KEYS),
        **(_slurms_keys(launch) or {}),
    }


def _slurms_keys(launch: Launch) -> dict[str, Any] | None:
    """Return the job file's keys that come from Slurm, or None if it does not say."""
    found = scontrol.show_job(launch.job_id) if launch.job_id.isdecimal() else None
    if found is None:
        return None
    per_node_mib, per_cpu_mib = found.pop("ram_per_node_mib"), found.pop("ram_per_cpu_mib")
    if found["ram_per"] == "gpu":
        per_node_mib = per_cpu_mib = None
    nodes, counts = found["nodes"] or [], expand_counts(launch.job_cpus)
    if len(nodes) == 1 and found["cpus"]:
        counts = [found["cpus"]]
    shares: dict[int | None, list[str]] = {}
    for index, node in enumerate(nodes):
        shares.setdefault(counts[index] if len(counts) == len(nodes) else None, []).append(node)
    conf = SlurmConf(launch.node)
    return found | {
        "node_shares": [
            {
                "nodes": names,
                "cpus": cpus,
                "ram_mib": per_cpu_mib * cpus if per_cpu_mib and cpus else per_node_mib,
            }
            for cpus, names in shares.items()
        ],
        "node_cpus": conf.node_cpus,
        "node_ram_mib": conf.node_ram_mib,
    }
