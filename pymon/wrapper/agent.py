"""Records a job on one node, from inside it, in the plugin's place.

1. `pymon attach`, or a command's first task (its *leader*), asks `scontrol --details` once, and
   claims the recording.
2. It starts the agents in one step, with `--external-launcher` from Slurm 23.11 on and `--overlap`
   before. Each answers with one line, and then srun is killed. A lone process that sees all of its
   node's GPUs starts its agent directly.
3. An agent listens on an abstract socket that is named after the job, so a node has only one. The
   plugin's sampler stands by while that makes the job's recording, and an agent that finds the
   plugin's keeper leaves.
4. Each `pymon run` *holds* its node's agent through that socket. It gets the recording's directory
   and the guard's messages, and gives its command's wait status. Once the leader's node has no
   holder, its agent sends the step signal 61, and each agent ends when it has no holder. The last
   holder on a node waits for the delivery. An agent of `pymon attach` ends with the job.
"""

import contextlib
import json
import math
import os
import re
import select
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pymon.config import load_config
from pymon.recording import files, inbox, layout, spool
from pymon.recording.journal import escape
from pymon.recording.launch import Launch, Notice
from pymon.slurm import commands, environment, queries
from pymon.slurm.conf import SlurmConf
from pymon.system import procfs
from pymon.system.cgroups import find_job_cgroup
from pymon.text.number_text import whole_number
from pymon.wrapper import command, kernel
from pymon.wrapper.children import changed_children
from pymon.wrapper.recorder import Recorder

STATEMENT = "from pymon.wrapper.agent import main; main()"
# An agent's one line of output: its node, one of these words, and its step or the failure's cause
STARTED, NEEDLESS, FAILED = "started", "needless", "failed"
ANSWER = re.compile(r"pymon-agent (\S+) (\w+) (.*)\n?(?<=\n)")
_REQUEST_VARIABLE = "PYMON_AGENT"
_RELEASE_SIGNAL = 61  # A real-time signal, which no job script is likely to send
_POLL_EVERY_S, _ENDING_POLL_EVERY_S = 1.0, 0.05
_AWAIT_LEADER_S = 60.0
_LEAST_FREE_RAM = 128 << 20  # For agent, courier and a sampler with NVML, twice over
# Of Slurm's KillWait, this much is kept for delivering, sealing and the report.
_DEFAULT_KILL_WAIT_S, _KEPT_OF_KILL_WAIT_S, _LEAST_LINGER_S = 30, 15, 0.3


class Request(NamedTuple):
    """What an agent is told, besides the launch."""

    job: dict[str, Any]  # Slurm's description of the job
    job_file: dict[str, Any]  # The recording's
    directory: str
    key: str = ""  # If set, it records this command apart, even where the job is recorded already.
    home: str | None = None  # The node of the `pymon run` that started the agents
    report: bool = False  # The job's first node is to end the job's output with it.

    def to_environ(self, launch: Launch) -> dict[str, str]:
        return launch.to_environ() | {_REQUEST_VARIABLE: json.dumps(self)}


def plugins_launch(slurm_id: str) -> tuple[Launch, bool] | None:
    """Find the plugin's keeper of the job on this node. Say whether it samples yet, too."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if procfs.read(f"/proc/{pid}/comm").strip() != procfs.KEEPER_NAME:
            continue
        entries = os.fsdecode(procfs.read_list(f"/proc/{pid}/environ")).split("\0")
        variables = dict(entry.partition("=")[::2] for entry in entries)
        launch = Launch.from_environ(variables)
        if (launch.job_id, launch.node) == (slurm_id, environment.node()):
            start_s = whole_number(variables.get("PYMON_START_AT")) or 0
            return launch, start_s <= time.time() or "PYMON_STARTED_EARLY" in variables
    return None


def release(steps: Sequence[str]) -> None:
    """Let the agents of these steps end, each once nothing holds it."""
    # If this fails, they record until the job ends.
    with contextlib.suppress(commands.NoAnswerError):
        if steps:
            commands.run("scancel", f"--signal={_RELEASE_SIGNAL}", *steps)


class _Agent:
    def __init__(self, launch: Launch, request: Request, listeners: list[socket.socket]) -> None:
        self._launch, self._request, self._listeners = launch, request, listeners
        self._signals = kernel.signal_descriptor()
        directory = spool.prepare(launch, load_config(with_users_file=False))
        # An earlier agent of this job may have left its spool.
        layout.end_marker(directory, launch.node, launch.attempt).unlink(missing_ok=True)
        files.write_json(layout.job_file(directory, launch.attempt), request.job_file)
        self._recorder = Recorder(launch, directory, self._hear)
        self._holders: list[socket.socket] = []
        self._last_holder: socket.socket | None = None  # It waits for the end.
        self._status: int | None = None  # Of the first command here that failed, or else 0
        self._steps: list[str] | None = None  # The leader tells the agent of its own node.
        self._is_released = self._has_complained = False
        self._leader_due_at = time.monotonic() + _AWAIT_LEADER_S
        self._job_ends_at = math.inf
        self._recorder.start()

    def run(self) -> None:
        while not self._is_done():
            pause_s = _POLL_EVERY_S if self._job_ends_at == math.inf else _ENDING_POLL_EVERY_S
            watched: list[Any] = [self._signals, *self._listeners, *self._holders]
            for ready in select.select(watched, [], [], pause_s)[0]:
                if ready in self._listeners:
                    self._accept(ready)
                elif ready in self._holders:
                    self._listen_to(ready)
                else:
                    self._take_signal(kernel.read_signal(self._signals))
            self._recorder.poll()
            self._let_last_holder_go()
        for listener in self._listeners:
            listener.close()
        if self._steps and self._job_ends_at == math.inf:
            release(self._steps)
        is_delivered, message = self._recorder.finish(self._status)
        if self._last_holder:
            is_worth_saying = not is_delivered or self._steps is not None
            kind = Notice.DELIVERED if is_delivered else Notice.TROUBLE
            _send(self._last_holder, kind, message if is_worth_saying else "")

    def _is_done(self) -> bool:
        now = time.monotonic()
        if now >= self._job_ends_at:
            return True
        if self._holders:
            return False
        if self._job_ends_at < math.inf:
            return not _job_has_processes(self._launch)
        is_home = self._request.home == self._launch.node
        has_led = self._steps is not None or now > self._leader_due_at
        return self._is_released or (is_home and has_led)

    def _let_last_holder_go(self) -> None:
        """Keep no command waiting while the recording goes on."""
        if self._last_holder and not self._is_done():
            self._last_holder.close()
            self._last_holder = None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            holder, _ = listener.accept()
            if inbox.is_own_user(holder):
                holder.setblocking(False)
                holder.send(os.fsencode(self._request.directory), socket.MSG_NOSIGNAL)
                self._holders.append(holder)

    def _listen_to(self, holder: socket.socket) -> None:
        """A leader names the agents' steps. Each holder ends with its command's wait status."""
        message = None
        with contextlib.suppress(OSError, ValueError):
            message = json.loads(holder.recv(inbox.LARGEST_MESSAGE))
        if isinstance(message, list):
            self._steps = message
            return
        self._holders.remove(holder)
        if isinstance(message, int):
            self._status = self._status or message
            self._recorder.hurry()
            self._last_holder = holder

    def _take_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            for pid, status in changed_children():
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    self._recorder.child_ended(pid, status)
        elif number == _RELEASE_SIGNAL:
            self._is_released = True
        elif number != signal.SIGCONT:
            self._recorder.hurry()
        # SIGTERM is also a warning, as of preemption, and then the job goes on.
        if number == signal.SIGTERM and self._job_ends_at == math.inf:
            signalled_at = time.monotonic()
            if not _job_goes_on(self._launch):
                self._job_ends_at = signalled_at + _linger_s()

    def _hear(self, kind: str, text: str) -> None:
        for holder in self._holders if kind == Notice.CANCEL else self._holders[:1]:
            _send(holder, kind, text)
        is_first = self._launch.node == self._launch.recorded_nodes[0]
        if kind == Notice.TROUBLE and is_first and not self._holders and not self._has_complained:
            self._has_complained = True
            with contextlib.suppress(commands.NoAnswerError):
                line = f"pymon: {escape(text)}"
                commands.run("scontrol", "notify", self._launch.slurm_id or "", line)


def _send(holder: socket.socket, kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        holder.send(os.fsencode(f"{kind}{text}"), socket.MSG_NOSIGNAL)


def _job_goes_on(launch: Launch) -> bool:
    """Without an answer, take the job for ended: Slurm would otherwise have to wait for pymon."""
    return any(
        (row.raw_id, row.state) == (launch.slurm_id, "RUNNING")
        for row in queries.queue([launch.slurm_id or ""]).rows
    )


def _linger_s() -> float:
    """Say for how long to go on recording a job that has been told to end, as it saves its work."""
    kill_wait_s = whole_number(SlurmConf().settings.get("killwait"))
    kill_wait_s = _DEFAULT_KILL_WAIT_S if kill_wait_s is None else kill_wait_s
    return max(kill_wait_s - _KEPT_OF_KILL_WAIT_S, _LEAST_LINGER_S)


def _job_has_processes(launch: Launch) -> bool:
    cgroup = find_job_cgroup(launch.slurm_id or "")
    own = [pid for pid in cgroup.pids() if procfs.owner(pid) == os.getuid()] if cgroup else []
    stats = filter(None, map(procfs.read_stat, own))
    return any(stat.running and stat.name not in procfs.MONITOR_NAMES for stat in stats)


def _listen(launch: Launch, key: str) -> list[socket.socket]:
    """Take the node for this job, or for one command of it. Give nothing if another agent has."""
    listeners = []
    for each in dict.fromkeys([key, ""]):
        listener = inbox.new_socket()
        try:
            listener.bind(inbox.agent_address(launch.slurm_id or "", launch.node, each))
        except OSError:
            listener.close()
            break
        listener.listen(socket.SOMAXCONN)
        listeners.append(listener)
    return listeners


def _on_this_node(launch: Launch, request: Request) -> Launch:
    node, job = environment.node(), request.job
    (share,) = (share for share in job["node_shares"] if node in share["nodes"])
    # The courier seals only where there is room, and this step has all of the job's.
    os.environ["SLURM_MEM_PER_NODE"] = str(share["ram_mib"] or 0)
    return launch._replace(
        node=node,
        root_pid=os.getpid(),
        job_gpus=environment.gpu_numbers()[0] or "",
        step_gpus=None,
        cuda_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        report_file=job["error_file"] if request.report and node == job["nodes"][0] else None,
    )


def _begin() -> _Agent | None:
    request = Request(*json.loads(os.environ.pop(_REQUEST_VARIABLE)))
    launch = _on_this_node(Launch.from_environ(), request)
    _, plugin_samples = plugins_launch(launch.slurm_id or "") or (None, False)
    if (plugin_samples and not request.key) or not (listeners := _listen(launch, request.key)):
        return None
    cgroup = find_job_cgroup(launch.slurm_id or "")
    limit = cgroup and launch.launcher == "attach" and cgroup.memory_limit()
    if cgroup and limit and limit - (cgroup.memory_used() or 0) < _LEAST_FREE_RAM:
        raise OSError(f"the job has less than {_LEAST_FREE_RAM >> 20} MiB of its RAM to spare")
    return _Agent(launch, request, listeners)


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    procfs.detach_from_jobs_signals(procfs.AGENT_NAME, b"pymon.agent")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    procfs.offer_to_oom_killer()
    step = f"{environment.job_id()}.{environment.variable('SLURM_STEP_ID')}"
    try:
        agent = _begin()
        answer = f"{STARTED if agent else NEEDLESS} {step}"
    except Exception as error:
        agent, answer = None, f"{FAILED} {escape(str(error))}"
    with contextlib.suppress(OSError):
        os.write(1, f"pymon-agent {environment.node()} {answer}\n".encode(errors="replace"))
    command.redirect_to_null(0, 1, 2)
    try:
        if agent:
            agent.run()
    finally:
        os._exit(0)  # Slurm would show any other code as the job's DerivedExitCode.
