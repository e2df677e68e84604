"""Starts an agent on each of a job's nodes, in a step that takes nothing from the job's own.

srun kills its step when it is told to end, as at a logout, so it stays only until the agents run.
"""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pymon.errors import PymonError
from pymon.recording.launch import Launch, python_command_line
from pymon.slurm import commands
from pymon.system import procfs
from pymon.wrapper import agent, command, keeper, kernel
from pymon.wrapper.children import must_quit

_FIRST_RELEASE = (22, 5)  # Before it, an overlapping step still held the job's memory and GPUs.
# From then on, a launcher's step has all of the job's GPUs, and leaves its nodes idle in Slurm's
# eyes. An overlapping one would not, and from 24.05 on a plain `srun` may wait for idle nodes.
_LAUNCHER_RELEASE = (23, 11)
_OPTIONS = (
    *("--job-name=pymon-agent", "--whole", "--mem=0", "--ntasks-per-node=1"),
    *("--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=0", "--no-kill", "--wait=0"),
    *("--input=none", "--chdir=/", "--export=ALL", "--quiet"),
    "--propagate=NONE",  # A login node's limit on CPU time would end the recording.
)
# srun takes options from these, and they describe the caller's own step.
_STEPS_VARIABLES = re.compile(
    r"SLURM_(?!CONF|CLUSTER_NAME$|JWT$|SACK_)|SLURMD_|SRUN_|_SLURM_|CUDA_VISIBLE_DEVICES$"
)
_QUIET_S, _LOOK_EVERY_S = 1.0, 900.0
_LISTENING = "0A"  # A socket's state in /proc/net/tcp


class Started(NamedTuple):
    """What became of the agents. A node that is in neither list was being recorded already."""

    nodes: list[str]
    steps: list[str]  # As scancel takes them
    failures: dict[str, str]  # By node


def start_here(launch: Launch, request: agent.Request, timeout_s: float) -> Started:
    """Start this node's agent without Slurm. It reaches only the GPUs that the caller does."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as output:
        with open(os.devnull, "rb") as null, open(writer, "wb") as its_output:
            descriptors = [null.fileno(), its_output.fileno(), its_output.fileno()]
            variables = request.to_environ(launch)
            os.waitpid(keeper.spawn(agent.STATEMENT, descriptors, variables, outlives_us=True), 0)
        started = _hear(output.fileno(), [launch.node], time.monotonic() + timeout_s)
    return started._replace(steps=[])


def start_everywhere(launch: Launch, request: agent.Request, timeout_s: float) -> Started:
    """Start the agents of the launch's nodes. Raises PymonError if Slurm cannot do that."""
    try:
        release = commands.release()
    except commands.NoAnswerError as error:
        raise PymonError(str(error)) from None
    deadline = time.monotonic() + timeout_s
    if release >= _LAUNCHER_RELEASE:
        everywhere = (launch.recorded_nodes, ["--external-launcher"])
        return _run_steps(launch, request, [everywhere], deadline)
    if release >= _FIRST_RELEASE:
        return _start_overlapping(launch, request, deadline)
    raise PymonError("this needs Slurm 22.05 or later")


def _start_overlapping(launch: Launch, request: agent.Request, deadline: float) -> Started:
    wanted = set(launch.recorded_nodes)
    # A step inherits the job's request, such as one GPU for each task, so it must ask for them all.
    groups: dict[int, list[str]] = defaultdict(list)
    for share in request.job["node_shares"]:
        groups[share["gpus"]] += (node for node in share["nodes"] if node in wanted)
    alike = [(nodes, ["--overlap", f"--gres=gpu:{gpus}"]) for gpus, nodes in groups.items() if gpus]
    first = _run_steps(launch, request, [*alike, (groups.pop(0, []), ["--overlap"])], deadline)
    # Slurm refuses more GPUs for each node than the job asked for in that form.
    refused = {
        node: ([node], ["--overlap", f"--gpus={gpus}"])
        for gpus, nodes in groups.items()
        for node in nodes
        if "gres" in first.failures.get(node, "").lower()
    }
    second = _run_steps(launch, request, list(refused.values()), deadline)
    failures = {node: why for node, why in first.failures.items() if node not in refused}
    return Started(
        first.nodes + second.nodes, first.steps + second.steps, failures | second.failures
    )


def _run_steps(
    launch: Launch,
    request: agent.Request,
    groups: Sequence[tuple[list[str], list[str]]],
    deadline: float,
) -> Started:
    """Run a step for each group of nodes, with that group's options."""
    variables = keeper.environment_with(request.to_environ(launch))
    variables = {name: text for name, text in variables.items() if not _STEPS_VARIABLES.match(name)}
    sruns = [
        (nodes, _start_srun([*_job_options(launch, request.job), *options], nodes, variables))
        for nodes, options in groups
        if nodes
    ]
    whole, ports = Started([], [], {}), []
    for nodes, srun in sruns:
        with srun:
            assert srun.stdout
            started = _hear(srun.stdout.fileno(), nodes, deadline)
            if started.nodes:
                ports += _listening_ports(srun.pid)
            # SIGKILL also reaches the child that would end the step. SIGTERM has srun end it.
            with contextlib.suppress(ProcessLookupError):
                if not started.nodes:
                    srun.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        srun.wait(_QUIET_S)
                os.killpg(srun.pid, signal.SIGKILL)
        whole.nodes.extend(started.nodes)
        whole.steps.extend(started.steps)
        whole.failures.update(started.failures)
    if ports:
        _keep_ports(ports, whole.steps)
    return whole


def _job_options(launch: Launch, job: Mapping[str, Any]) -> list[str]:
    if job.get("het_job_id"):
        return [f"--jobid={job['het_job_id']}", f"--het-group={job['het_offset']}"]
    return [f"--jobid={launch.slurm_id}"]


def _start_srun(
    options: list[str], nodes: list[str], variables: dict[str, str]
) -> "subprocess.Popen[bytes]":
    size = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    line = [commands.find("srun") or "srun", *options, *size, *_OPTIONS]
    try:
        return subprocess.Popen(
            [*line, *python_command_line(agent.STATEMENT)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
        )
    except OSError as error:
        raise PymonError(f"srun cannot be run: {error.strerror}") from None


def _hear(output: int, nodes: Sequence[str], deadline: float) -> Started:
    """Read until each node's agent has answered. Any other line may say why one does not."""
    began, text = time.monotonic(), ""
    answers: dict[str, tuple[str, str]] = {}
    cause = "it did not start in time"
    while len(answers) < len(nodes) and time.monotonic() < deadline:
        if must_quit(time.monotonic() - began):
            break
        if select.select([output], [], [], _QUIET_S)[0]:
            if not (received := os.read(output, 1 << 16)):
                others = [line for line in text.splitlines() if not agent.ANSWER.match(line)]
                told = [line for line in others if not re.search(r"task.*: Exited with", line)]
                cause = (told or others or ["it ended at once"])[-1].strip()
                break
            text += received.decode(errors="replace")
            answers = {node: (word, rest) for node, word, rest in agent.ANSWER.findall(text)}
    steps = {node: rest for node, (word, rest) in answers.items() if word == agent.STARTED}
    failures = {node: rest for node, (word, rest) in answers.items() if word == agent.FAILED}
    failures |= {node: cause for node in nodes if node not in answers}
    return Started(list(steps), sorted(set(steps.values())), failures)


def _listening_ports(group: int) -> list[tuple[socket.AddressFamily, int]]:
    """Find the TCP ports of a process group: a site's srun may be a script around the real one."""
    sockets = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getpgid(int(pid)) == group:
                descriptors = os.listdir(f"/proc/{pid}/fd")
                sockets |= {procfs.link(f"/proc/{pid}/fd/{number}") for number in descriptors}
    return [
        (family, int(cells[1].rpartition(":")[2], 16))
        for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6"))
        for cells in map(str.split, procfs.read_list(f"/proc/net/{table}").decode().splitlines())
        if cells[3] == _LISTENING and f"socket:[{cells[9]}]" in sockets
    ]


def _keep_ports(ports: Sequence[tuple[socket.AddressFamily, int]], steps: Sequence[str]) -> None:
    """Leave a process that keeps srun's ports for as long as the steps run.

    Slurm sends the job's end to them. Another of the user's sruns that had been given one of those
    ports would take that message for its own, and abort.
    """
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        if os.fork() == 0:
            os.setsid()
            os.chdir("/")
            procfs.detach_from_jobs_signals(procfs.PORTS_NAME, b"pymon.ports")
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            command.redirect_to_null(0, 1, 2)
            os.closerange(3, max(kernel.open_descriptors()) + 1)
            _turn_callers_away(_listen_on(ports), steps)
    finally:
        os._exit(0)


def _listen_on(ports: Sequence[tuple[socket.AddressFamily, int]]) -> list[socket.socket]:
    listeners = []
    for family, port in ports:
        with contextlib.suppress(OSError):
            both = family == socket.AF_INET6
            listeners.append(socket.create_server(("", port), family=family, dualstack_ipv6=both))
    return listeners


def _turn_callers_away(listeners: list[socket.socket], steps: Sequence[str]) -> None:
    """Read nothing. Slurm calls when a step ends, so ask about the steps once calls have ceased."""
    pause_s = _LOOK_EVERY_S
    while listeners:
        if callers := select.select(listeners, [], [], pause_s)[0]:
            pause_s = _QUIET_S
            for listener in callers:
                with contextlib.suppress(OSError):
                    listener.accept()[0].close()
        elif _any_runs(steps):
            pause_s = min(2 * pause_s, _LOOK_EVERY_S)
        else:
            return


def _any_runs(steps: Sequence[str]) -> bool:
    job = steps[0].partition(".")[0]
    try:
        listed = commands.run("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i")
    except commands.NoAnswerError as error:
        return not error.absent and "Invalid job id" not in str(error)
    numbers = {step.rpartition(".")[2] for step in steps}
    return any(step.rpartition(".")[2] in numbers for step in listed.split())
