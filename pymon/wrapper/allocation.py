"""What the environment says about the Slurm job, if any, in which `pymon run` was started."""

import os
import re
from collections.abc import Mapping

from pymon.layout import NO_CLUSTER


class Allocation:
    def __init__(self, environ: Mapping[str, str]) -> None:
        job_id = environ.get("SLURM_JOB_ID", "")
        self.job_id = job_id if re.fullmatch("[0-9]{1,18}", job_id) else None
        self._environ = environ
        self._slurm = environ if self.job_id else {}
        self.cluster = self._slurm.get("SLURM_CLUSTER_NAME") or NO_CLUSTER
        self.node = self._slurm.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
        self.account = self._slurm.get("SLURM_JOB_ACCOUNT")
        self.partition = self._slurm.get("SLURM_JOB_PARTITION")

    def run_id(self, stamp: str) -> str:
        """With the rank, so that a thousand tasks do not queue for the same name."""
        prefix = f"{self.job_id}-" if self.job_id else ""
        several = (self._number("SLURM_STEP_NUM_TASKS") or 1) > 1
        suffix = f"-r{self._number('SLURM_PROCID') or 0}" if several else ""
        return f"{prefix}run-{stamp}{suffix}"

    def gpu_variables(self) -> dict[str, str]:
        """For the sampler: see docs/architecture.md."""
        variables = {}
        if "CUDA_VISIBLE_DEVICES" in self._environ:
            variables["PYMON_CUDA_DEVICES"] = self._environ["CUDA_VISIBLE_DEVICES"]
        if self.job_id:
            # Inside srun, SLURM_JOB_GPUS is still that of the batch script's node.
            name = "SLURM_STEP_GPUS" if "SLURM_STEP_ID" in self._slurm else "SLURM_JOB_GPUS"
            variables["PYMON_JOB_GPUS"] = self._slurm.get(name, "")
        return variables

    def ram_per_task_mib(self) -> float | None:
        """A low estimate. None where no limit is known."""
        per_node = self._number("SLURM_MEM_PER_NODE")
        if not per_node and (per_cpu := self._number("SLURM_MEM_PER_CPU")):
            per_node = per_cpu * (self._number("SLURM_CPUS_ON_NODE") or 1)
        layout = self._slurm.get("SLURM_STEP_TASKS_PER_NODE", "")  # Such as 4(x2),3
        tasks = [int(count) for count in re.findall("(?:^|,)([1-9][0-9]{0,8})", layout)]
        return per_node / max(tasks, default=1) if per_node else None

    def _number(self, name: str) -> int | None:
        text = self._slurm.get(name, "")
        return int(text) if re.fullmatch("[0-9]{1,18}", text) else None
