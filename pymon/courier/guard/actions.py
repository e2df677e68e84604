"""Does what the guard has decided: words and delivers its warning, and has the job ended."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pymon.config import Config, expand, user_name
from pymon.courier.link import Link
from pymon.recording.evidence import Answer, Reason
from pymon.recording.journal import Row, escape
from pymon.recording.launch import Launch, Notice
from pymon.slurm import commands

_MOST_PLACES, _MOST_NAMED, _MOST_REASONS = 4, 3, 3
# Each follows "because". Signs of life come first.
_REASONS: dict[str, str] = {
    Reason.WRITES: "it has lately written output or files",
    Reason.LOGS: "it has lately logged steps or metrics",
    Reason.WAITS_FOR_IO: "a process has lately waited for a file system or a device",
    Reason.STOPPED: "a process was stopped, as by Ctrl-Z or a debugger",
    Reason.MOVES: "its Python code has lately run",
    Reason.COMPUTES: "a process has lately computed on the CPU",
    Reason.NO_STACKS: "Python stacks could not be read throughout",
    Reason.NO_COUNTERS: "a GPU's counters do not prove that it only waits",
    Reason.UNCERTAIN: "it is not certain which GPUs are the job's",
    Reason.UNOBSERVED: "a GPU could not be observed",
    Reason.UNWATCHED: "its processes could not be watched throughout",
    Reason.UNSAVED: "new readings could not be taken and saved",
    Reason.ELSEWHERE: "it may have started work on other machines or in other steps",
    Reason.SILENT: "a node did not answer",
    Reason.HETEROGENEOUS: "the other parts of a heterogeneous job cannot be seen",
}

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


def describe_idleness(answers: Sequence[Answer], whose: str, sees_all: bool) -> str:
    """Say for how long the GPUs have done nothing, and where the program is."""
    count = sum(answer.gpus for answer in answers)
    subject = f"{count} of {whose} GPUs {'have' if count > 1 else 'has'}"
    if sees_all:
        subject = f"All {subject}" if count > 1 else f"{whose.capitalize()} GPU has"
    state = "hung or idle" if any(answer.spinning for answer in answers) else "idle"
    seconds = int(min(answer.idle_s for answer in answers))
    length = f"{seconds // 60}m" if seconds >= 60 else f"{seconds}s"
    return f"{subject} been {state} for {length}. {_describe_places(answers)}".rstrip()


def describe_reasons(nodes_by_reason: Mapping[str, Sequence[str]], name_nodes: bool) -> str:
    parts = []
    for reason, text in _REASONS.items():
        if (nodes := nodes_by_reason.get(reason)) is not None:
            parts.append(f"{text} ({_some_of(nodes)})" if nodes and name_nodes else text)
    return ", and ".join(parts[:_MOST_REASONS]) or "a node objected"


def _describe_places(answers: Sequence[Answer]) -> str:
    """List the rarest places first, since the other ranks are likely to be waiting for those."""
    names: dict[str, list[str]] = {}
    for answer in answers:
        for rank, pid, place in answer.places:
            process = f"pid {pid}" if rank is None else f"rank {rank}"
            names.setdefault(place, []).append(f"{process} on {answer.node}")
    rarest = sorted(names.items(), key=lambda pair: len(pair[1]))[:_MOST_PLACES]
    parts = [f"{place} ({_some_of(who)})" for place, who in rarest]
    if len(names) > _MOST_PLACES:
        parts.append(f"{len(names) - _MOST_PLACES} other places")
    return f"The program is at: {'; '.join(parts)}." if parts else ""


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
