"""The journal that a job's own processes share on one node. Any call here can block."""

import contextlib
import os

from pymon import layout
from pymon.config import load_config
from pymon.sampler import destination, files, rows

_TABLES = ("metrics", "marks")


def open_journal() -> int | None:
    """A descriptor for appending, or None while this job has no live recording.

    An append is one write. The kernel keeps those whole among a node's processes, also on NFS.
    """
    node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
    for folder in _candidates():
        if (attempt := _live_attempt(folder, node)) is None:
            continue
        name = layout.stream_name(node, attempt, layout.SHARED_STREAM) + layout.JOURNAL_SUFFIX
        path = os.path.join(folder, layout.JOURNALS, name)
        files.make_subfolder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.close(files.create_file(path))
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            # Each writer says its own columns, on a new line in case the last one was cut.
            os.write(
                descriptor, b"\n" + rows.header(node, attempt, _TABLES).encode(errors="replace")
            )
        except OSError:
            os.close(descriptor)
            raise
        return descriptor
    return None


def _candidates() -> list[str]:
    job_id, own = os.environ.get("SLURM_JOB_ID"), os.environ.get("PYMON_JOB_DIR")
    # A job that was submitted from inside `pymon run` inherits its variable.
    if own and (not job_id or os.path.basename(own).startswith(f"{job_id}-run-")):
        return [own]
    if not job_id:
        return []
    config, cluster = load_config(), os.environ.get("SLURM_CLUSTER_NAME") or layout.NO_CLUSTER
    if spool := destination.spool_folder(
        {"PYMON_JOB_ID": job_id, "PYMON_CLUSTER": cluster}, config
    ):
        return [spool]
    folders = [layout.job_folder(config.root, cluster, job_id)]
    with contextlib.suppress(OSError), open(folders[0] + layout.POINTER_SUFFIX, "rb") as pointer:
        folders.append(os.fsdecode(pointer.read(8192)))
    return folders


def _live_attempt(folder: str, node: str) -> int | None:
    """Never an ended one: a new journal would hide the Parquet that was made of its namesake."""
    try:
        if os.stat(folder).st_uid != os.geteuid():
            return None
    except FileNotFoundError:
        return None
    names = (name.removesuffix(".json") for name in _names_in(folder, layout.NODES))
    streams = [parts for name in names if (parts := layout.parse_stream_name(name))]
    # `pymon run` makes its folder before its command starts, and its sampler a moment after.
    attempt = max((it[1] for it in streams), default=0)
    markers = [
        name for name in _names_in(folder, layout.ENDED) if name.endswith(f".{attempt}.json")
    ]
    sampled_here = any(it[0] == layout.safe_name(node) for it in streams)
    ended = os.path.basename(layout.end_marker(folder, node, attempt)) in markers
    return None if ended or (markers and not sampled_here) else attempt


def _names_in(folder: str, subfolder: str) -> list[str]:
    try:
        return os.listdir(os.path.join(folder, subfolder))
    except FileNotFoundError:
        return []
