"""Does what the guard has decided: words its warning, delivers it, and has the job ended."""

import os
import subprocess
from collections.abc import Sequence

from pymon.config import Config, expand, user_name
from pymon.recording.journal import Row, escape
from pymon.recording.launch import Launch
from pymon.sampler import keeper_link
from pymon.sampler.guard.questions import Answer
from pymon.slurm import commands

_COMMAND_TIMEOUT_S = 30
_MOST_PLACES, _MOST_NAMED = 4, 3


def describe_idleness(answers: Sequence[Answer], whose: str) -> str:
    """Say for how long the GPUs have done nothing, and where the program is."""
    count = sum(answer.gpus for answer in answers)
    subject = f"All {count} of {whose} GPUs have" if count > 1 else f"{whose.capitalize()} GPU has"
    state = "hung or idle" if any(answer.spinning for answer in answers) else "idle"
    seconds = int(min(answer.idle_s for answer in answers))
    length = f"{seconds // 60}m" if seconds >= 60 else f"{seconds}s"
    return f"{subject} been {state} for {length}. {_describe_places(answers)}".rstrip()


def _describe_places(answers: Sequence[Answer]) -> str:
    """List the rarest places first, since the other ranks are likely to be waiting for those."""
    names: dict[str, list[str]] = {}
    for answer in answers:
        for rank, pid, place in answer.places:
            process = f"pid {pid}" if rank is None else f"rank {rank}"
            names.setdefault(place, []).append(f"{process} on {answer.node}")
    parts = []
    for place, who in sorted(names.items(), key=lambda pair: len(pair[1]))[:_MOST_PLACES]:
        more = f" and {len(who) - _MOST_NAMED} more" if len(who) > _MOST_NAMED else ""
        parts.append(f"{place} ({', '.join(who[:_MOST_NAMED])}{more})")
    if len(names) > _MOST_PLACES:
        parts.append(f"{len(names) - _MOST_PLACES} other places")
    return f"The program is at: {'; '.join(parts)}." if parts else ""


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
