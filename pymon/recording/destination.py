"""Decides where a job's recording goes, and makes that directory."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any

from pymon.config import Config, expand
from pymon.recording import access, files, layout
from pymon.recording.launch import Launch

# Well beyond what OverTimeLimit, a suspension or a raised limit adds to most jobs
_LONGEST_OVERRUN_MS = 30 * 86_400_000
_CLOCKS_DIFFER_MS = 60_000


def final_directory(job: Launch, config: Config) -> Path:
    """Return where readers find the recording. No file is touched."""
    if job.run_directory:
        return Path(job.run_directory)
    root = config.root
    if job.chosen_root:
        root = os.path.join(job.work_dir or expand("~"), expand(job.chosen_root))
    return layout.job_directory(root, job.cluster, job.job_id)


def find_directory(config: Config, cluster: str, job_id: str) -> Path:
    """Return where a job's recording is, if it has one."""
    place = (config.root, cluster, job_id)
    return layout.read_pointer(layout.pointer_file(*place)) or layout.job_directory(*place)


def prepare_directory(job: Launch, config: Config) -> Path:
    """Make `final_directory`, so that the job's id finds it, and return it. Raises OSError."""
    directory = final_directory(job, config)
    place = (config.root, job.cluster, job.job_id)
    pointer, pending = layout.pointer_file(*place), layout.pending_pointer_file(*place)
    # A full or read-only home is a reason to store elsewhere, and must not prevent that.
    with contextlib.suppress(OSError):
        _prepare_pointer(directory, job, config)
    _make_job_directory(directory, job, config)
    with contextlib.suppress(OSError):
        pending.replace(pointer)
    if job.slurm_id and job.slurm_id != job.job_id:
        with contextlib.suppress(OSError):
            _set_first_command_apart(find_directory(config, job.cluster, job.slurm_id), job)
    return directory


def _set_first_command_apart(directory: Path, later: Launch) -> None:
    """Make a job's recording that of its first `pymon run`, now that the job has another.

    The directory keeps its name: the command has been told it, and a courier may still write there.
    """
    paths = layout.job_files(directory).values()
    commands = {path: files.read_json_or_empty(path).get("command") or {} for path in paths}
    if not commands or not all(commands.values()):
        return  # An attempt was recorded as a whole job.
    streams = layout.described_streams(directory)
    here = (stream.node_file for stream in streams if stream.node == streams[0].node)
    if any(files.read_json_or_empty(path).get("launch") != "run-job" for path in here):
        return  # `pymon attach` or the plugin has added to it.
    own_id = list(commands.values())[-1]["id"]
    if later.job_id.startswith(own_id):  # Both began in one second.
        own_id += "-1"
    for path, command in commands.items():
        files.write_json(path, command | {"id": own_id, "raw_id": own_id})


def _make_job_directory(directory: Path, job: Launch, config: Config) -> None:
    shared = access.make_cluster_directory(directory.parent, config)
    _move_earlier_job_aside(directory, job)
    access.make_directories(directory, config)
    if shared:
        access.require_own(directory)


def _prepare_pointer(directory: Path, job: Launch, config: Config) -> None:
    """Note where the recording goes, so that a reader can say why it does not arrive."""
    place = (config.root, job.cluster, job.job_id)
    usual, pending = layout.job_directory(*place), layout.pending_pointer_file(*place)
    if os.path.realpath(usual) == os.path.realpath(directory):
        pending.unlink(missing_ok=True)
        if job.attempt == 0:
            layout.pointer_file(*place).unlink()  # An earlier job of this id may have left one.
        return
    access.make_cluster_directory(usual.parent, config)
    _move_earlier_job_aside(usual, job)
    files.write_atomically(pending, os.fsencode(os.path.realpath(directory)))


def _move_earlier_job_aside(directory: Path, job: Launch) -> None:
    """Rename the directory of an earlier job with the same id to `<id>.<its first start ms>`.

    Slurm's ids wrap around, and start again when its state is lost. All nodes derive the same name,
    and a rename onto a directory with files fails. So a late node cannot move the new directory
    that a quicker one has made.
    """
    if job.attempt:
        return
    try:
        # Read through one descriptor: another node may rename the path at any moment.
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    try:
        first_start_ms = _start_of_earlier_job(Path(f"/proc/self/fd/{descriptor}"), job)
    finally:
        os.close(descriptor)
    if first_start_ms is not None:
        try:
            directory.rename(f"{directory}.{first_start_ms}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE):
                raise


def _start_of_earlier_job(directory: Path, job: Launch) -> int | None:
    """Return when the job in `directory` started, or None if that is, or may be, this job."""
    streams = layout.described_streams(directory)
    starts = [stream.start_ms for stream in streams]
    here = [
        files.read_json_or_empty(stream.node_file)
        for stream in streams
        if (stream.node, stream.attempt) == (layout.safe_name(job.node), 0)
    ]
    # Monitoring begins once for each node and attempt, so another beginning here is another job's.
    plugins = [node for node in here if Launch(launcher=node.get("launch")).has_plugin]
    beginnings = _numbers(plugins, "began_ms")
    if job.began_ms in beginnings:
        return None
    markers = layout.numbered_files(directory / layout.ENDED).values()
    ends = _numbers([files.read_json_or_empty(marker) for marker in markers], "end_ms")
    # A job whose nodes all died has no end marker, but cannot long outlive its time limit.
    limits_s = _numbers([files.read_json_or_empty(layout.job_file(directory, 0))], "time_limit_s")
    latest_ends = [max(starts) + s * 1000 + _LONGEST_OVERRUN_MS for s in limits_s if starts]
    # An agent's beginning is the job's, by the controller's clock.
    began_ms = job.began_ms - (_CLOCKS_DIFFER_MS if job.has_agent else 0)
    over = any(times and max(times) < began_ms for times in (ends, beginnings, latest_ends))
    return min(starts or ends) if over else None


def _numbers(contents: list[dict[str, Any]], key: str) -> list[int]:
    return [content[key] for content in contents if isinstance(content.get(key), int)]
