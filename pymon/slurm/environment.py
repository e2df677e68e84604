"""Reads Slurm's environment variables: which job, step and task this process belongs to."""

import os
import re

from pymon.config import host_name
from pymon.slurm.commands import expand_hostlist, expand_numbers
from pymon.slurm.conf import SlurmConf
from pymon.system import procfs
from pymon.text.number_text import whole_number

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Such as the shell that salloc starts


def job_id() -> str | None:
    """Return the raw id of the job that this process runs in."""
    text = os.environ.get("SLURM_JOB_ID")
    return text if whole_number(text) is not None else None


def shown_job_id() -> str | None:
    """Return the job's id as Slurm shows it, which differs for an array's task."""
    array, task = variable("SLURM_ARRAY_JOB_ID"), variable("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else job_id()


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


def step_nodes() -> list[str] | None:
    """List the nodes of the srun that started this process. A shell, or mpirun, has the job's."""
    is_shell = _number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or variable("SLURM_PTY_PORT")
    # A batch script inherits the variables of a step that submitted it.
    if is_shell or _mpirun_size() or b"/step_batch" in procfs.read("/proc/self/cgroup"):
        return None
    return expand_hostlist(variable("SLURM_STEP_NODELIST") or "") or None


def is_one_of_several() -> bool:
    """Tell whether srun or mpirun has started other tasks with this one."""
    return (tasks_in_step() if step_nodes() else _mpirun_size()) > 1


def is_first_task() -> bool:
    return not _number("SLURM_PROCID" if step_nodes() else "OMPI_COMM_WORLD_RANK")


def command_key(*options: object) -> str:
    """Make a text that all tasks of one command share, and that tells it from other commands."""
    return f"step {variable('SLURM_STEP_ID')}" if step_nodes() else repr(options)


def is_visitor() -> bool:
    """Tell whether `srun --jobid` started this from outside the job."""
    return bool(step_nodes()) and not variable("SLURM_JOB_NUM_NODES")


def is_heterogeneous() -> bool:
    return bool(_number("SLURM_HET_SIZE"))


def gpus_of_job_here() -> int | None:
    """Count the job's GPUs on this node, where the variables tell. They are the batch node's."""
    is_batch_node = not step_nodes() or _number("SLURM_JOB_NUM_NODES") == 1
    numbers = expand_numbers(variable("SLURM_JOB_GPUS") or "")
    return len(numbers) if numbers and is_batch_node else None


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


def _mpirun_size() -> int:
    return _number("OMPI_COMM_WORLD_SIZE")


def _number(name: str) -> int:
    return whole_number(variable(name)) or 0
