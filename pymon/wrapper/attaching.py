"""Is `pymon attach`: finds the jobs that are meant, and in a script keeps out of the job's way."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from pymon.config import load_config
from pymon.errors import PymonError, UsageError
from pymon.recording import destination
from pymon.slurm import conf, environment, queries
from pymon.store import missing
from pymon.store.description import describe
from pymon.wrapper import agent, command, whole_job
from pymon.wrapper.command import say
from pymon.wrapper.recording import Options

# The script goes on after this, even if the agents are still starting.
_SCRIPT_WAITS_S, _POLL_EVERY_S = 1.5, 0.01


def attach_own_job(root: str, options: Options) -> None:
    """Attach to the job that this runs in. A failure is one line, and never an exception."""
    slurm_id = environment.job_id() or ""
    if (found := agent.plugins_launch(slurm_id)) and found[1]:
        _note_unused(root, options)
        return
    if pid := os.fork():
        deadline = time.monotonic() + _SCRIPT_WAITS_S
        with suppress(ChildProcessError):
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(_POLL_EVERY_S)
        return
    try:
        os.setsid()
        command.release_inherited_descriptors()
        parts = missing.ask(slurm_id).rows if environment.is_heterogeneous() else ()
        for raw_id in [row.raw_id for row in parts] or [slurm_id]:
            if (name := _attach(raw_id, root, options)) and os.isatty(2):
                say(f"the job is recorded from now until it ends. See: pymon watch {name}")
    except Exception as error:
        say(f"the job runs, but is not recorded: {error}")
    finally:
        os._exit(0)


def attach_by_id(job_id: str, root: str, options: Options) -> Iterator[str]:
    """Attach to a job, or to each running task or part of it. Yield a line for each."""
    for row in _running(job_id):
        try:
            name = None if _plugin_records(row) else _attach(row.raw_id, root, options)
        except PymonError as error:
            raise PymonError(f"Job {row.id} cannot be recorded: {error}") from None
        if name is None:
            yield f"Job {row.id} is being recorded already. See: pymon watch {row.id}"
        else:
            shown = row.id if name == row.raw_id else name
            yield f"Job {row.id} is recorded from now until it ends. See: pymon watch {shown}"


def _attach(raw_id: str, root: str, options: Options) -> str | None:
    name, remarks = whole_job.attach(raw_id, root, options)
    if name is None:
        _note_unused(root, options)
    elif options.stacks == "allow":
        remarks.append(
            "attach cannot change a job's environment, so --stacks allow acts as on. Put "
            "`pymon run --stacks allow --` before the command too."
        )
    if remarks:
        say(" ".join(remarks))
    return name


def _note_unused(root: str, options: Options) -> None:
    asked = {"--dir": root, "--report": options.report, "--idle": options.idle != "off"}
    if given := [option for option, value in asked.items() if value]:
        say(f"the job is being recorded already, so these have no effect: {', '.join(given)}.")


def _running(job_id: str) -> list[queries.Row]:
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job_id):
        raise UsageError(
            f"{job_id!r} is not a job's id, such as 4711 or 4711_3. `squeue --me` lists them."
        )
    answer = missing.ask(job_id)
    if not answer.rows:
        if answer.absent:
            raise PymonError("There is no Slurm here. To record a command: pymon run -- COMMAND")
        if answer.failure:
            raise PymonError(f"Slurm gave no answer: {answer.failure}")
        raise PymonError(f"Slurm knows no job {job_id} of yours. `squeue --me` lists them.")
    first = answer.rows[0]
    if not missing.is_mine(first):
        raise PymonError(f"Job {job_id} belongs to {first.user}, and only its owner can attach.")
    if running := [row for row in answer.rows if row.state == "RUNNING"]:
        return running
    later = "Try again once it runs, or" if not first.final else "Next time,"
    raise PymonError(
        f"Job {job_id} is {first.state}, and only a running job can be recorded. {later} put the "
        "line `pymon attach` near the top of the script."
    )


def _plugin_records(row: queries.Row) -> bool:
    """Tell by the recording whether the plugin records all of this attempt. That spares a step."""
    cluster = row.cluster or conf.local_cluster() or ""
    about = describe(destination.find_directory(load_config(), cluster, row.raw_id))
    is_this_job = (about.last_start_ms or 0) >= (row.start_ms or 0)
    latest = [node for node in about.nodes if node.attempt == about.job.attempts - 1]
    recorded = {node.node for node in latest if node.launch == "extern" and not node.end_time}
    return is_this_job and bool(recorded) and recorded.issuperset(about.job.nodes)
