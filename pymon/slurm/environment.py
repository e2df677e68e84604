"""Reads Slurm's environment variables: which job, step and task this process belongs to."""

import os
import re

from pymon.config import host_name
from pymon.number_text import whole_number
from pymon.slurm.conf import SlurmConf

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def job_id() -> str | None:
    """Return the raw id of the job that this process runs in."""
    text = os.environ.get("SLURM_JOB_ID")
    return text if whole_number(text) is not None else None


def variable(name: str) -> str | None:
    """Return one of the job's variables. Outside a job, a stray one means nothing."""
    return os.environ.get(name) if job_id() else None


def node() -> str:
    return variable("SLURMD_NODENAME") or host_name()


def rank() -> int | None:
    """Return the process's rank, as torchrun, mpirun or srun set it."""
    ranks = (whole_number(os.environ.get(name)) for name in _RANK_VARIABLES)
    return next((number for number in ranks if number is not None), None)


def rank_in(environ: bytes) -> int | None:
    """Return another process's rank, given its /proc/PID/environ. Nothing else is kept of that."""
    for name in _RANK_VARIABLES:
        if found := re.search(rb"(?:^|\0)%s=([0-9]{1,9})\0" % name.encode(), environ):
            return int(found[1])
    return None


def task_among_several() -> int | None:
    """Return this task's number, if its step has more than one."""
    return _number("SLURM_PROCID") if tasks_in_step() > 1 else None


def tasks_in_step() -> int:
    return _number("SLURM_STEP_NUM_TASKS") or 1


def has_other_ranks() -> bool:
    """Tell whether this process is part of work that spans other ranks or other nodes."""
    sizes = [whole_number(os.environ.get(name)) or 0 for name in _WORLD_SIZE_VARIABLES]
    return (
        max(tasks_in_step(), _number("SLURM_JOB_NUM_NODES"), _number("SLURM_HET_SIZE"), *sizes) > 1
    )


def gpu_numbers() -> tuple[str | None, str | None]:
    """Return Slurm's numbers for this process's GPUs, or else numbers that are only a hint.

    The first is empty if Slurm hands out this node's GPUs and gave the job none.
    """
    step, job = variable("SLURM_STEP_GPUS"), variable("SLURM_JOB_GPUS")
    cuda_is_set = "CUDA_VISIBLE_DEVICES" in os.environ
    if step:
        return step, None
    if job:
        # An salloc shell and mpirun are steps with no GPUs of their own, and set CUDA's variable.
        # In any other step, the job's numbers are those of the batch node.
        return (job, None) if cuda_is_set or variable("SLURM_STEP_ID") is None else (None, job)
    has_none = job_id() and not cuda_is_set and SlurmConf(node()).schedules_gpus
    return "" if has_none else None, None


def ram_per_task_mib() -> float | None:
    """Return a low estimate of one task's RAM, or None where no limit is known."""
    per_node = _number("SLURM_MEM_PER_NODE")
    per_node = per_node or _number("SLURM_MEM_PER_CPU") * (_number("SLURM_CPUS_ON_NODE") or 1)
    tasks = re.findall("(?:^|,)([1-9][0-9]{0,8})", variable("SLURM_STEP_TASKS_PER_NODE") or "")
    return per_node / max(map(int, tasks), default=1) if per_node else None


def _number(name: str) -> int:
    return whole_number(variable(name)) or 0
