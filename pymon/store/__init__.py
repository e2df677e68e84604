"""Finds jobs, seals their journals and loads them.

Each function imports what it needs when it is called, so that `pymon list` can finish
without waiting for pyarrow.

`pymon.api` describes the arguments `job`, `cluster` and `root`.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pymon.job import Folder, JobArgument
    from pymon.store.description import Recording


def find(
    job: JobArgument = None, *, cluster: str | None = None, root: Folder | None = None
) -> list[Recording]:
    """Find a job's recordings, without reading data: `.path`, `.job`, `.ended`, `.notes`."""
    from pymon.store.lookup import find_all

    return find_all(job, cluster, root)


def list_jobs(
    *, cluster: str | None = None, root: Folder | None = None, limit: int | None = None
) -> list[Recording]:
    """List the user's recordings, newest first, with at most one squeue and one sacct call."""
    from pymon.store.lookup import list_recordings

    return list_recordings(cluster, root, limit)


def sealed_paths(
    job: JobArgument = None, *, cluster: str | None = None, root: Folder | None = None
) -> list[Recording]:
    """Do as `find`, and seal each ended job. Raise if its Parquet cannot be made whole."""
    from pymon.store.sealing import seal_recording

    recordings = find(job, cluster=cluster, root=root)
    for recording in recordings:
        seal_recording(recording)
    return recordings


def seal_folder(folder: Folder) -> None:
    """Turn every journal of a recording into Parquet. No sampler may still be writing to it."""
    from pymon.store.sealing import seal_journals

    seal_journals(Path(folder))
