"""Finds jobs, seals their journals and loads them.

Each function imports what it needs when it is called, so that the sealer can write its end marker
and `pymon list` can finish without waiting for pyarrow.

A `job` is an id (123, "123", "123_4", "123+1", "run-…"), a recording's folder, or None for the job
that this process runs in, else the user's latest. `root` replaces the configured root, and
`cluster` chooses among clusters that share it. A miss raises `JobNotFoundError`, which says why.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from pymon import logs

if TYPE_CHECKING:
    from pymon.logs.options import LogOptions
    from pymon.run import Run
    from pymon.store.state import Recording

JobArgument = int | str | os.PathLike[str] | None
Folder = str | os.PathLike[str]


def load(
    job: JobArgument = None,
    *,
    cluster: str | None = None,
    root: Folder | None = None,
    log: LogOptions | None = None,
) -> Run:
    """One job's recording, running or ended, or a log file. For a whole array, use `load_all`."""
    if logs.is_log(job):
        return load_all(job, log=log)[0]
    from pymon.store.finding import find_one
    from pymon.store.reading import open_run

    return open_run(find_one(job, cluster, root))


def load_all(
    job: JobArgument = None,
    *,
    cluster: str | None = None,
    root: Folder | None = None,
    log: LogOptions | None = None,
) -> list[Run]:
    """A run for each task of an array or part of a heterogeneous job; else the job's one run."""
    if isinstance(job, str | os.PathLike) and logs.is_log(job):
        from pymon.logs.reading import read_log

        return [read_log(job, log)]
    from pymon.store.reading import open_run

    return [open_run(recording) for recording in find(job, cluster=cluster, root=root)]


def find(
    job: JobArgument = None, *, cluster: str | None = None, root: Folder | None = None
) -> list[Recording]:
    """What `load_all` would load, without reading data: `.path`, `.job`, `.ended`, `.notes`."""
    from pymon.store.finding import find_all

    return find_all(job, cluster, root)


def list_jobs(
    *, cluster: str | None = None, root: Folder | None = None, limit: int | None = None
) -> list[Recording]:
    """The user's recordings, newest first, from at most one squeue and one sacct call."""
    from pymon.store.finding import list_recordings

    return list_recordings(cluster, root, limit)


def sealed_paths(
    job: JobArgument = None, *, cluster: str | None = None, root: Folder | None = None
) -> list[Recording]:
    """`find`, returning once each ended job's Parquet is whole. It raises where that cannot be."""
    from pymon.store.sealing import seal_recording

    recordings = find(job, cluster=cluster, root=root)
    for recording in recordings:
        seal_recording(recording)
    return recordings


def seal_folder(folder: Folder) -> None:
    """Turn every journal in the folder into Parquet. The caller knows that no sampler is left."""
    from pymon.store.sealing import seal_journals

    seal_journals(Path(folder))
