"""Does what the guard has decided: delivers its warning, and has the job ended."""

import os
import subprocess
from contextlib import suppress

from pymon.config import Config, expand, user_name
from pymon.courier.link import Link
from pymon.recording.journal import Row, escape
from pymon.recording.launch import Launch, Notice
from pymon.slurm import commands

_COMMAND_TIMEOUT_S = 30


class Actions:
    """Acts through Slurm, or through `pymon run`. Once the job has ended, it does nothing."""

    def __init__(self, link: Link, launch: Launch, site: Config, job: Row) -> None:
        self._link, self._launch, self._site, self._job = link, launch, site, job
        self._is_run = launch.guards_command
        # To scancel, the raw id of an array's last task means the whole array.
        self.job_id = str(job.get("in_job") or job.get("id") or launch.job_id)

    def tell_user(self, text: str) -> None:
        if self._is_run:
            self._link.send(Notice.GUARD, text)
            return
        self._await_output_file()
        if self._link.has_ended():
            return
        who = "gpu-monitor" if self._launch.has_plugin else "pymon"
        line = f"{who}: job {self.job_id}: {escape(text)}"
        try:
            commands.run("scontrol", "notify", self._launch.slurm_id or "", line)
        except commands.NoAnswerError as error:
            self._link.warn(f"the guard's message was not delivered: {error}")

    def run_sites_command(self, text: str, idle_s: float, cancels: bool) -> None:
        if not self._site.idle_command or self._link.has_ended():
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
            self._link.warn(f"idle_command failed: {error}")

    def end_job(self) -> None:
        """Raises NoAnswerError if Slurm refuses, or does not answer."""
        if self._is_run:
            self._link.send(Notice.CANCEL)
        elif not self._link.has_ended():  # A requeued job has the same id.
            commands.run("scancel", "--state=RUNNING", self.job_id)

    def _await_output_file(self) -> None:
        """Write nothing to it, which blocks while its file system is stalled.

        slurmstepd writes the message there, and the node is drained if that is stuck at the end.
        """
        with suppress(OSError):
            path = self._job.get("error_file") or os.devnull
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
            try:
                os.write(descriptor, b"")
            finally:
                os.close(descriptor)
