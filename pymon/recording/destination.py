"""Decides where a job's recording goes, and makes that directory."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any

from pymon.config import USER_FILE, Config, expand, load_config
from pymon.recording import access, files, layout, mounts
from pymon.recording.launch import Launch

SPOOL_KEEPS_DAYS = 30

# Well beyond what OverTimeLimit, a suspension or a raised limit adds to most jobs
_LONGEST_OVERRUN_MS = 30 * 86_400_000


def load_users_config() -> Config:
    """Load the site's and the user's settings. This waits for as long as the home is down."""
    mounts.locate(expand(USER_FILE))
    return load_config()


def final_directory(job: Launch, config: Config) -> Path:
    """Return where readers find the recording. No file is touched."""
    if job.run_directory:
        return Path(job.run_directory)
    root = config.root
    if job.chosen_root:
        root = os.path.join(job.work_dir or expand("~"), expand(job.chosen_root))
    return layout.job_directory(root, job.cluster, job.job_id)


def spool_directory(job: Launch, config: Config) -> Path | None:
    """Return where the recording waits on the node until the job ends, if the site wants that."""
    if not config.spool_dir or job.run_directory:
        return None
    users_spool = Path(expand(config.spool_dir), str(os.getuid()))
    return layout.job_directory(users_spool, job.cluster, job.job_id)


def prepare_directory(job: Launch, config: Config) -> Path:
    """Make the directory in which the sampler writes, and return it. Raises OSError."""
    directory = spool_directory(job, config)
    if directory is None:
        return prepare_final_directory(job, config)
    users_spool = directory.parent.parent
    access.make_directories(users_spool, Config())
    access.require_own(users_spool)
    _make_job_directory(directory, job, config)
    return directory


def prepare_final_directory(job: Launch, config: Config) -> Path:
    """Make `final_directory`, so that the job's id finds it, and return it. Raises OSError."""
    directory = final_directory(job, config)
    mounts.locate(directory)
    if job.run_directory:
        access.make_directories(directory, config)
        return directory
    _make_job_directory(directory, job, config)
    # A full or read-only home is a reason to store elsewhere, and must not prevent that.
    with contextlib.suppress(OSError):
        _write_pointer(directory, job, config)
    return directory


def obstacle_to_delivery(job: Launch) -> str | None:
    """Say why a spooled recording will not be delivered, if a check that is safe shows that."""
    if mounts.locate(expand(USER_FILE)).may_hang_unkillably:
        return None
    directory = final_directory(job, load_config())
    if mounts.locate(directory).may_hang_unkillably:
        return None
    existing = next(filter(os.path.lexists, (directory, *directory.parents)))
    if existing.is_dir() and os.access(existing, os.W_OK):
        return None
    return undelivered_message(job, directory, f"you cannot write in {existing}")


def undelivered_message(job: Launch, directory: Path, cause: str) -> str:
    fallback = " (to your usual directory, if this one still fails)" if job.chosen_root else ""
    return (
        f"the recording cannot be delivered to {directory}: {cause}. It waits on {job.node} for "
        f"up to {SPOOL_KEEPS_DAYS} days. Your next monitored job there delivers it{fallback}: "
        f"srun -w {job.node} --gpu-monitor true"
    )


def _make_job_directory(directory: Path, job: Launch, config: Config) -> None:
    shared = access.make_cluster_directory(directory.parent, config)
    _move_earlier_job_aside(directory, job)
    access.make_directories(directory, config)
    if shared:
        access.require_own(directory)


def _write_pointer(directory: Path, job: Launch, config: Config) -> None:
    root = config.root
    usual = layout.job_directory(root, job.cluster, job.job_id)
    pointer = layout.pointer_file(root, job.cluster, job.job_id)
    mounts.locate(usual)
    if os.path.realpath(usual) == os.path.realpath(directory):
        if job.attempt == 0:
            pointer.unlink()  # An earlier job of this id may have left one.
        return
    access.make_cluster_directory(usual.parent, config)
    _move_earlier_job_aside(usual, job)
    files.write_atomically(pointer, os.fsencode(os.path.realpath(directory)))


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
    beginnings = _numbers([node for node in here if node.get("launch") != "run"], "began_ms")
    if job.began_ms in beginnings:
        return None
    markers = layout.numbered_files(directory / layout.ENDED).values()
    ends = _numbers([files.read_json_or_empty(marker) for marker in markers], "end_ms")
    # A job whose nodes all died has no end marker, but cannot long outlive its time limit.
    limits_s = _numbers([files.read_json_or_empty(layout.job_file(directory, 0))], "time_limit_s")
    latest_ends = [max(starts) + s * 1000 + _LONGEST_OVERRUN_MS for s in limits_s if starts]
    over = any(times and max(times) < job.began_ms for times in (ends, beginnings, latest_ends))
    return min(starts or ends) if over else None


def _numbers(contents: list[dict[str, Any]], key: str) -> list[int]:
    return [content[key] for content in contents if isinstance(content.get(key), int)]
