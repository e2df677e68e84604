"""Does what the guard has decided: delivers its warning, and has the job ended."""

import os
import subprocess

from pymon.config import Config, expand, user_name
from pymon.recording.journal import Row, escape
from pymon.recording.launch import Launch
from pymon.sampler import keeper_link
from pymon.slurm import commands

_COMMAND_TIMEOUT_S = 30


class Actions:
    """Reaches the user through Slurm or, under `pymon run`, through the process that keeps us."""

    def __init__(self, launch: Launch, site: Config, job: Row) -> None:
        self._launch, self._site, self._job = launch, site, job
        self._is_run = launch.launcher == "run"
        # To scancel, the raw id of an array's last task means the whole array.
        self.job_id = str(job.get("id") or launch.job_id)

    def tell_user(self, text: str) -> None:
        if self._is_run:
            keeper_link.send("tell", text)
            return
        line = f"gpu-monitor: job {self.job_id}: {escape(text)}"
        try:
            commands.run("scontrol", "notify", self._launch.job_id, line)
        except commands.NoAnswerError as error:
            keeper_link.send("warning", f"the guard's message was not delivered: {error}")

    def run_sites_command(self, text: str, idle_s: float, cancels: bool) -> None:
        if not self._site.idle_command:
            return
        variables = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": expand("~"),
            "USER": user_name(),
            "PYMON_IDLE_JOB": self.job_id,
            "PYMON_IDLE_JOB_NAME": escape(self._job.get("name") or ""),
            "PYMON_IDLE_SECONDS": str(int(idle_s)),
            "PYMON_IDLE_ACTION": "cancel" if cancels else "warn",
        }
        try:
            subprocess.run(
                [expand(self._site.idle_command)],
                input=f"{escape(text)}\n".encode(errors="replace"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables,
                timeout=_COMMAND_TIMEOUT_S,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            keeper_link.send("warning", f"idle_command failed: {error}")

    def end_job(self) -> None:
        """Raises NoAnswerError if Slurm refuses, or does not answer."""
        if self._is_run:
            keeper_link.send("cancel")
        else:
            commands.run("scancel", "--state=RUNNING", self.job_id)
