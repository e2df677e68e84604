"""Slurm's job ids wrap around, and start again when its state is lost."""

import errno
import os
from typing import Any

from pymon import layout
from pymon.sampler.files import read_json
from pymon.sampler.identity import Identity

# Well beyond what OverTimeLimit, a suspension or a raised limit adds to most jobs.
_LONG_OVER_MS = 30 * 86_400_000


def move_earlier_job_aside(folder: str, job: Identity) -> None:
    """Rename an earlier job's folder to `<id>.<its first start ms>`.

    All nodes derive the same name, and a rename onto a folder with files fails. So a node that is
    late cannot carry off the new folder that a quicker one has made.
    """
    if job.attempt:
        return
    try:
        # One descriptor for all reading: the path may change its meaning at any moment.
        held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    try:
        first_start_ms = _start_of_earlier_job(held, job)
    finally:
        os.close(held)
    if first_start_ms is not None:
        try:
            os.rename(folder, f"{folder}.{first_start_ms}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE):
                raise


def _start_of_earlier_job(folder: int, job: Identity) -> int | None:
    """None if the folder is, or may be, this job's own."""
    streams = {
        name: parts
        for name in _json_files(folder, layout.NODES)
        if (parts := layout.parse_stream_name(name.removesuffix(".json")))
    }
    starts = [start_ms for _, _, start_ms in streams.values()]
    here = [
        read_json(f"{layout.NODES}/{name}", folder)
        for name, (node, attempt, _) in streams.items()
        if node == layout.safe_name(job.node) and attempt == 0
    ]
    # A job gets one record per node and attempt, so another beginning here is another job's.
    beginnings = _numbers([node for node in here if node.get("launch") != "run"], "began_ms")
    if job.began_ms in beginnings:
        return None
    markers = [f"{layout.ENDED}/{name}" for name in _json_files(folder, layout.ENDED)]
    ends = _numbers([read_json(marker, folder) for marker in markers], "end_ms")
    over = (
        (ends and max(ends) < job.began_ms)
        or (beginnings and max(beginnings) < job.began_ms)
        or (starts and max(starts) + _longest_life_ms(folder) < job.began_ms)
    )
    return min(starts or ends) if over else None


def _longest_life_ms(folder: int) -> float:
    """For a job whose nodes died without leaving an end marker."""
    limit_s = _numbers([read_json(layout.job_file("", 0), folder)], "time_limit_s")
    return limit_s[0] * 1000 + _LONG_OVER_MS if limit_s else float("inf")


def _numbers(contents: list[dict[str, Any]], key: str) -> list[int]:
    return [content[key] for content in contents if isinstance(content.get(key), int)]


def _json_files(folder: int, subfolder: str) -> list[str]:
    try:
        held = os.open(subfolder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    except OSError:
        return []
    try:
        return [name for name in os.listdir(held) if name.endswith(".json") and name[0] != "."]
    finally:
        os.close(held)
