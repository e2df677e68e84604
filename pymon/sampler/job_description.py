"""job.<attempt>.json: what Slurm knows of the job, asked once for all of its nodes."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from pymon import layout
from pymon.config import Config, expand, user_name
from pymon.sampler import files
from pymon.sampler.identity import Identity, whole_number

_SCONTROL_PATIENCE_S = 20.0
_SLURM_KEYS = (
    *("name", "account", "partition", "nodes", "array_job_id", "array_task_id", "het_job_id"),
    *("het_offset", "submit_ms", "start_ms", "time_limit_s", "cpus", "ram_mib", "gpus", "tasks"),
    *("cpus_per_task", "gpus_shared", "node_shares", "gpus_per", "gpu_type", "cpus_per"),
    *("ram_per", "node_cpus", "node_ram_mib"),
)


def describe_job(
    environ: Mapping[str, str],
    config: Config,
    folder: str,
    patience_s: float = _SCONTROL_PATIENCE_S,
) -> dict[str, Any] | None:
    """Write the job file unless it is there, and return its content. Raises OSError.

    Returns None while another node is at it. If Slurm does not answer, the file has the job's
    identity and a null `nodes`, and a later call on the same node asks again.
    """
    job = Identity(environ)
    path = layout.job_file(folder, job.attempt)
    claim = os.path.join(folder, f".job.{job.attempt}.claim")
    known = files.read_json(path)
    if known.get("nodes") or not _take(claim, job.node):
        return known or None
    # The claim's last holder may have finished between our two looks.
    description = files.read_json(path)
    if not description.get("nodes"):
        description = {
            "id": job.job_id,
            "raw_id": job.job_id,
            "cluster": job.cluster,
            "user": user_name(),
            **dict.fromkeys(_SLURM_KEYS),
            **(ask_slurm(job.job_id, environ, config, patience_s) or {}),
        }
        files.write_json(path, description)
    if description["nodes"]:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(claim)
    return description


def ask_slurm(
    raw_id: str,
    environ: Mapping[str, str],
    config: Config,
    patience_s: float = _SCONTROL_PATIENCE_S,
) -> dict[str, Any] | None:
    """The job file's keys that come from Slurm, or None if it does not say."""
    import subprocess

    from pymon.sampler.scontrol import parse_job, parse_node

    folders = [expand(config.slurm_bin)] if config.slurm_bin else []
    settings = {
        **{
            name: value for name, value in environ.items() if name.startswith(("SLURM_CONF", "LD_"))
        },
        "PATH": os.pathsep.join([*folders, environ.get("PATH") or os.defpath]),
        "SLURM_TIME_FORMAT": "%s",
    }

    def ask(*arguments: str) -> str:
        try:
            return subprocess.run(
                ["scontrol", *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=settings,
                timeout=patience_s,
            ).stdout.decode(errors="backslashreplace")
        except (OSError, subprocess.TimeoutExpired):
            return ""

    if whole_number(raw_id) is None:
        return None
    question = ("--details", "show", "job", raw_id)
    job = parse_job(ask(*question), raw_id, lambda: ask("--oneliner", *question))
    if job and job["nodes"]:
        job |= parse_node(ask("show", "node", job["nodes"][0]))
    return job


def _take(claim: str, node: str) -> bool:
    """A node has one sampler at a time, so it may take its own claim again."""
    try:
        with open(files.create_file(claim), "wb") as file:
            file.write(os.fsencode(node))
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError), open(claim, "rb") as held:
            return held.read() == os.fsencode(node)
        return False
    except OSError:
        # An empty claim, left on a full disk, would be nobody's for ever.
        with contextlib.suppress(OSError):
            os.unlink(claim)
        raise
    return True
