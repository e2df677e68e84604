"""Has agents record a Slurm job: for `pymon attach`, and for a `pymon run` inside the job."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from pymon.config import Config
from pymon.courier.job_description import describe_running_job
from pymon.errors import PymonError
from pymon.recording import destination, inbox
from pymon.recording.launch import Launch
from pymon.slurm import commands, environment
from pymon.wrapper import agent, recording, step
from pymon.wrapper.children import ChildError, must_quit, run_in_child
from pymon.wrapper.command import say
from pymon.wrapper.hold import Hold

_ATTACH_TIMEOUT_S = 120.0  # Many nodes may load Python from one home at once.
# A command waits this long for the agents, and another task of its step a little longer.
_START_TIMEOUT_S, _FOLLOW_TIMEOUT_S, _FOLLOW_EVERY_S = 15.0, 20.0, 0.05

Job = dict[str, Any]
Hear = Callable[[str, str], None]


def attach(slurm_id: str, root: str, options: recording.Options) -> tuple[str | None, list[str]]:
    """Record a running job until it ends. Raises PymonError.

    Return the recording's id, or None if the job is recorded already, and what the user must know.
    """
    config = recording.users_config()
    launch, problems = recording.plan(root, options, config, slurm_id)
    launch, job = _with_job(launch._replace(launcher="attach"), nodes=None)
    has_report = options.report and bool(job["error_file"])
    # With the turn, a `pymon run` later in the script waits for these agents.
    with _take_turn(launch, "") or nullcontext():
        launch, job_file = _claim(launch, job, "", config)
        directory = str(destination.final_directory(launch, config))
        request = agent.Request(job, job_file, directory, report=has_report)
        started = _start(step.start_everywhere, launch, request, _ATTACH_TIMEOUT_S, config)
    remarks = [*problems, *_missing_nodes(started)]
    if options.report and not has_report:
        remarks.append("there will be no report, as only a batch job has a file for it.")
    return launch.job_id if started.nodes else None, remarks


def hold_for_command(
    launch: Launch, name: str, program: str, is_apart: bool, config: Config, hear: Hear
) -> Hold | None:
    """Have the command's nodes recorded. Give None if it is to be recorded by itself.

    `name` is empty unless the user chose it. With `is_apart`, the command does not share a
    recording that is under way.
    """
    if not environment.job_id():
        return None
    launch = launch._replace(launcher="run-job")
    key = environment.command_key(launch.chosen_root, name) if is_apart else ""
    began = time.monotonic()
    try:
        if _has_only_some_gpus(launch):
            return None
        while not (hold := _join(launch, key, config, hear)):
            if not commands.find("srun"):  # As in most containers
                return None
            if environment.is_heterogeneous():
                raise PymonError("a heterogeneous job needs the line `pymon attach` first.")
            if environment.is_first_task() and (turn := _take_turn(launch, key)):
                with turn:
                    return _join(launch, key, config, hear) or _lead(
                        launch, name, program, key, config, hear
                    )
            if (waited_s := time.monotonic() - began) > _FOLLOW_TIMEOUT_S or must_quit(waited_s):
                return None
            time.sleep(_FOLLOW_EVERY_S)
    except PymonError as error:
        if environment.is_first_task():
            say(f"only this command's own processes and GPUs are recorded, because {error}")
        return None
    return hold


def _has_only_some_gpus(launch: Launch) -> bool:
    """Tell whether this is one process with a share of the node's GPUs, as in a packed sweep."""
    if environment.is_one_of_several() or environment.is_visitor():
        return False
    given = environment.gpus_of_job_here()
    may_have_some = environment.step_nodes() or launch.cuda_devices
    if given is None and may_have_some and commands.find("scontrol"):
        given = _gpus_here(_with_job(launch, nodes=None)[1], launch.node)
    return _cuda_count(launch) != (given or 0)


def _cuda_count(launch: Launch) -> int:
    names = (launch.cuda_devices or "").split(",")
    return sum(name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names)


def _gpus_here(job: Job, node: str) -> int:
    return next((int(each["gpus"]) for each in job["node_shares"] if node in each["nodes"]), 0)


def _join(launch: Launch, key: str, config: Config, hear: Hear) -> Hold | None:
    """Share the recording that this node is making, if it is making one."""
    hold = Hold.connect(launch, key, hear)
    found = None if hold or key else agent.plugins_launch(launch.slurm_id or "")
    plugins, samples = found or (launch, False)
    if samples:
        directory = str(destination.final_directory(plugins, config))
        hold = Hold(launch._replace(job_id=plugins.job_id, run_directory=directory), None, hear)
    if hold and environment.is_first_task():
        hold.last_words = _already_recorded(hold.launch)
    return hold


def _already_recorded(launch: Launch) -> str:
    return (
        "the job was being recorded already, and the command is in that recording. "
        f"--name gives it one of its own. See: pymon summary {launch.job_id}"
    )


def _take_turn(launch: Launch, key: str) -> socket.socket | None:
    """Be the only process on the node that starts agents, until the socket is closed."""
    turn = inbox.new_socket()
    try:
        turn.bind(inbox.agent_address(launch.slurm_id or "", launch.node, f"{key} starting"))
    except OSError:
        turn.close()
        return None
    return turn


def _lead(launch: Launch, name: str, program: str, key: str, config: Config, hear: Hear) -> Hold:
    launch, job = _with_job(launch, environment.step_nodes())
    nodes = launch.recorded_nodes
    if (launch.idle or "").endswith(",cancel") and len(nodes) < len(job["nodes"]):
        launch = launch._replace(idle=(launch.idle or "").removesuffix(",cancel"))
        say("--idle will only warn: the command runs on only some of the job's nodes.")
    if name or job["name"] == "pymon":  # A job that srun makes is named after its program.
        job |= {"name": name or program, "slurm_name": job["name"]}
    claimed, job_file = _claim(launch, job, name or program, config)
    directory = str(destination.final_directory(claimed, config))
    is_on_a_node = launch.node in nodes
    request = agent.Request(job, job_file, directory, key, launch.node if is_on_a_node else None)
    is_enough = nodes == [launch.node] and _cuda_count(launch) >= _gpus_here(job, launch.node)
    is_enough &= not environment.is_one_of_several()
    start = step.start_here if is_enough else step.start_everywhere
    started = _start(start, claimed, request, _START_TIMEOUT_S, config)
    for remark in _missing_nodes(started):
        say(remark)
    # Only an agent that descends from this process may use the permission that it gives.
    claimed = claimed._replace(run_directory=directory, root_pid=os.getpid() if is_enough else None)
    hold = Hold.connect(claimed, key, hear) if launch.node in started.nodes else None
    hold = hold or Hold(claimed, None, hear)
    hold.lead(started.steps)
    if not started.nodes:
        hold.launch = claimed._replace(job_id=launch.slurm_id or "", run_directory=None)
        hold.last_words = _already_recorded(hold.launch)
    return hold


def _start(
    start: Callable[[Launch, agent.Request, float], step.Started],
    launch: Launch,
    request: agent.Request,
    timeout_s: float,
    config: Config,
) -> step.Started:
    """Start the agents, and take the claim back if none runs. Raises PymonError if all failed."""
    started = None
    try:
        started = start(launch, request, timeout_s)
    finally:
        if not (started and started.nodes):
            recording.discard(launch, config)
    if started.failures and not started.nodes:
        raise PymonError(_first_failure(started))
    return started


def _with_job(launch: Launch, nodes: list[str] | None) -> tuple[Launch, Job]:
    """Ask Slurm about the job, and make the launch of those of its nodes, or of all."""
    job, attempt = describe_running_job(launch)
    chosen = [node for node in job["nodes"] if node in (nodes or ())] or job["nodes"]
    # All who start agents in this attempt must name its spool alike.
    began_s = job["start_ms"] // 1000
    return launch._replace(attempt=attempt, began_s=began_s, step_nodes=",".join(chosen)), job


def _claim(launch: Launch, job: Job, name: str, config: Config) -> tuple[Launch, Job]:
    """Choose the recording, and make its job file. A destination that fails stops nothing."""
    has_plugin = bool(agent.plugins_launch(launch.slurm_id or ""))
    try:
        return run_in_child(
            lambda: recording.claim_in_job(launch, job, name, has_plugin, config),
            touches=recording.roots(launch, config),
        )
    except ChildError:
        if launch.launcher == "attach":
            return launch._replace(job_id=launch.slurm_id or ""), job
        part = recording.without_claim(launch, config)
        return part, recording.describe_command(part, name, job)


def _first_failure(started: step.Started) -> str:
    node, cause = next(iter(started.failures.items()))
    return f"its sampler did not start on {node}: {cause}"


def _missing_nodes(started: step.Started) -> list[str]:
    if not (count := len(started.failures)):
        return []
    return [f"{count} of the job's nodes cannot be recorded: {_first_failure(started)}"]
