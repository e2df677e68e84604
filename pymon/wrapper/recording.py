"""Creates, ends and discards a run's recording. Any of it can hang, so it runs in a child."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

from pymon import limits
from pymon.config import Config, expand, load_config, user_name
from pymon.errors import PymonError
from pymon.recording import access, destination, files, layout
from pymon.recording.launch import Launch
from pymon.slurm import environment
from pymon.slurm.conf import local_cluster

_CANCELLING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
# Sealing loads pyarrow, which must not be what pushes a small job over its limit.
_RAM_FOR_SEALING_MIB = 512


class Options(NamedTuple):
    """The options of `pymon run` that hold none of the user's own text."""

    interval_ms: int
    stacks: str
    idle: str
    report: bool


def begin(name: str, root: str, options: Options) -> tuple[Launch, tuple[str, ...]]:
    """Create and describe the recording. Return its launch, and any mistakes in the settings."""
    config = load_config()._replace(spool_dir=None)  # No epilog would come to empty the spool.
    start_ms = time.time_ns() // 1_000_000
    slurm_id, (job_gpus, hinted_gpus) = environment.job_id(), environment.gpu_numbers()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(start_ms // 1000))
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
        began_s=start_ms // 1000,
        interval_ms=options.interval_ms,
        launcher="run",
        stacks=options.stacks if config.stacks else "off",
        idle=idle,
        job_gpus=job_gpus,
        step_gpus=hinted_gpus,
        cuda_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    try:
        if root:
            launch = launch._replace(chosen_root=os.path.abspath(expand(root)))
        launch, directory = _claim_directory(launch, config)
        description = {
            "id": launch.job_id,
            "raw_id": launch.job_id,
            "cluster": launch.cluster,
            "name": name,
            "user": user_name(),
            "account": environment.variable("SLURM_JOB_ACCOUNT"),
            "partition": environment.variable("SLURM_JOB_PARTITION"),
            "nodes": [launch.node],
            "start_ms": start_ms,
        }
        if environment.task_among_several() is not None:
            description["step"] = environment.variable("SLURM_STEP_ID")
        files.write_json(layout.job_file(directory, launch.attempt), description)
    except OSError as error:
        raise PymonError(
            f"{root or config.root} cannot be written ({error.strerror}). "
            "Choose another directory with --dir."
        ) from error
    return launch._replace(run_directory=str(directory)), problems


def end(launch: Launch, status: int, end_ms: int) -> str:
    """Write the end marker, and return the line that tells the user what was recorded."""
    directory = _directory(launch)
    number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    state = "CANCELLED" if number in _CANCELLING else "FAILED" if status else "COMPLETED"
    code = None if number else os.WEXITSTATUS(status)
    outcome = {"end_ms": end_ms, "state": state, "exit_code": code, "exit_signal": number}
    files.write_end_marker(directory, launch.node, launch.attempt, outcome)
    recorded = _what_was_recorded(directory)
    return recorded and f"{recorded}. See: pymon summary {launch.job_id}"


def seal(launch: Launch) -> None:
    ram_mib = environment.ram_per_task_mib()
    if ram_mib is None or ram_mib >= _RAM_FOR_SEALING_MIB:
        limits.bound_libraries()
        from pymon import store

        store.seal_folder(_directory(launch))


def discard(launch: Launch) -> None:
    """Remove the recording of a command that never started, so a typo is not the latest job."""
    shutil.rmtree(_directory(launch))
    if launch.chosen_root:
        os.unlink(layout.pointer_file(load_config().root, launch.cluster, launch.job_id))


def _directory(launch: Launch) -> Path:
    assert launch.run_directory
    return Path(launch.run_directory)


def _claim_directory(wanted: Launch, config: Config) -> tuple[Launch, Path]:
    """Choose an id that no other run has, wherever it is stored, and make its directory."""
    roots = {os.path.realpath(root) for root in (config.root, wanted.chosen_root) if root}
    launch, count = wanted, 1
    while True:
        places = [layout.job_directory(root, launch.cluster, launch.job_id) for root in roots]
        with contextlib.ExitStack() as reservations:
            if all(_reserve(str(place), config, reservations) for place in sorted(places)):
                return launch, destination.prepare_directory(launch, config)
        count += 1
        launch = wanted._replace(job_id=f"{wanted.job_id}-{count}")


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
