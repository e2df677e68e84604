"""Names, describes and ends a run's recording."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

from pymon.config import Config, expand, user_name
from pymon.recording import access, destination, files, layout, spool
from pymon.recording.launch import Launch
from pymon.slurm import environment
from pymon.slurm.conf import local_cluster

_CANCELLING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


class Options(NamedTuple):
    """The options of `pymon run` that hold none of the user's own text."""

    interval_ms: int
    stacks: str
    idle: str
    report: bool


def plan(root: str, options: Options, config: Config) -> tuple[Launch, tuple[str, ...]]:
    """Return the run's launch, with the id that it would like, and any mistakes in the settings."""
    began_s = int(time.time())
    slurm_id, (job_gpus, hinted_gpus) = environment.job_id(), environment.gpu_numbers()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(began_s))
    idle, problems = options.idle, config.problems
    if idle.endswith(",cancel") and environment.has_other_ranks():
        idle = idle.removesuffix(",cancel")
        if not environment.rank():
            reason = "it cannot see the GPUs of the job's other tasks or nodes"
            problems += (f"--idle will only warn: {reason}. Use sbatch --gpu-monitor-idle.",)
    launch = Launch(
        job_id=layout.run_id(slurm_id, stamp, environment.task_among_several()),
        cluster=(slurm_id and local_cluster()) or layout.NO_CLUSTER,
        node=environment.node(),
        began_s=began_s,
        interval_ms=options.interval_ms,
        launcher="run",
        stacks=options.stacks if config.stacks else "off",
        idle=idle,
        job_gpus=job_gpus,
        step_gpus=hinted_gpus,
        cuda_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        chosen_root=os.path.abspath(expand(root)) if root else None,
    )
    return launch, problems


def claim(wanted: Launch, name: str, config: Config) -> Launch:
    """Choose an id that no other run has, and make its directory. This can hang, or fail."""
    roots = {os.path.realpath(root) for root in (config.root, wanted.chosen_root) if root}
    launch, count = wanted, 1
    while True:
        places = [layout.job_directory(root, launch.cluster, launch.job_id) for root in roots]
        with contextlib.ExitStack() as reservations:
            if all(_reserve(str(place), config, reservations) for place in sorted(places)):
                directory = destination.prepare_directory(launch, config)
                _describe(launch, name, directory)
                return launch._replace(run_directory=str(directory))
        count += 1
        launch = wanted._replace(job_id=f"{wanted.job_id}-{count}")


def without_claim(wanted: Launch, config: Config) -> Launch:
    """Choose an id that is unique by chance, for when the recording's place cannot be written."""
    launch = wanted._replace(job_id=f"{wanted.job_id}-{os.urandom(3).hex()}")
    return launch._replace(run_directory=str(destination.final_directory(launch, config)))


def begin(launch: Launch, name: str, site: Config) -> Path:
    """Make the run's spool, describe the run there, and return it. Raises OSError."""
    _describe(launch, name, directory := spool.prepare(launch, site))
    return directory


def _describe(launch: Launch, name: str, directory: Path) -> None:
    description = {
        "id": launch.job_id,
        "raw_id": launch.job_id,
        "cluster": launch.cluster,
        "name": name,
        "user": user_name(),
        "account": environment.variable("SLURM_JOB_ACCOUNT"),
        "partition": environment.variable("SLURM_JOB_PARTITION"),
        "nodes": [launch.node],
        "start_ms": time.time_ns() // 1_000_000,
    }
    if environment.task_among_several() is not None:
        description["step"] = environment.variable("SLURM_STEP_ID")
    files.write_json(layout.job_file(directory, launch.attempt), description)


def end(launch: Launch, directory: Path, status: int, end_ms: int) -> str:
    """Write the end marker in the spool. Return the line that tells the user what was recorded."""
    number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    state = "CANCELLED" if number in _CANCELLING else "FAILED" if status else "COMPLETED"
    code = None if number else os.WEXITSTATUS(status)
    outcome = {"end_ms": end_ms, "state": state, "exit_code": code, "exit_signal": number}
    files.write_end_marker(directory, launch.node, launch.attempt, outcome)
    recorded = _what_was_recorded(directory)
    return recorded and f"{recorded}. See: pymon summary {launch.job_id}"


def discard(launch: Launch, config: Config) -> None:
    """Take back the claim of a command that never started, so a typo is not the latest job."""
    layout.pointer_file(config.root, launch.cluster, launch.job_id).unlink(missing_ok=True)
    shutil.rmtree(destination.final_directory(launch, config))


def _reserve(directory: str, config: Config, reservations: contextlib.ExitStack) -> bool:
    """Reserve the name, and tell whether it is free. Only mkdir is atomic on every file system."""
    parent, name = os.path.split(directory)
    reservation = os.path.join(parent, f".{name}.reserved")
    # Where nothing can be written, nothing can collide.
    with contextlib.suppress(OSError):
        access.make_cluster_directory(Path(parent), config)
        try:
            os.mkdir(reservation)
        except FileExistsError:
            return False
        reservations.callback(os.rmdir, reservation)
    return not any(os.path.lexists(directory + suffix) for suffix in ("", layout.POINTER_SUFFIX))


def _what_was_recorded(directory: Path) -> str:
    nodes = [
        files.read_json_or_empty(stream.node_file) for stream in layout.described_streams(directory)
    ]
    if not nodes:
        return ""  # The keeper has said why.
    if count := max(len(node.get("gpus") or ()) for node in nodes):
        return f"recorded {count} GPU{'s' if count > 1 else ''} and the host"
    if any(node.get("driver_version") or node.get("gpus_allocated") == 0 for node in nodes):
        return "recorded the host only, as the command was given no GPU"
    return "recorded the host only, as there is no working NVIDIA driver"
