"""Finds the recordings that a user means by a job argument: an id, a directory or nothing."""

import os
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from pymon.config import expand, load_config
from pymon.errors import JobNotFoundError, PymonError, UsageError
from pymon.job import Folder, Job, JobArgument
from pymon.recording import files, layout
from pymon.recording.files import NewerFormatError
from pymon.recording.launch import RUN_DIRECTORY_VARIABLE
from pymon.recording.layout import is_recording, parse_id
from pymon.slurm import environment
from pymon.slurm import queries as slurm
from pymon.slurm.conf import local_cluster
from pymon.store import missing, task_ranges
from pymon.store.catalog import Catalog, Entry, check_readable
from pymon.store.description import Recording, describe, to_time
from pymon.store.outcome import settle
from pymon.text.words import natural_order

# srun and `sbatch --wait` return while Slurm still cleans up, and the next command reads the job.
COMPLETING_WAITS_S = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0)

_SLURM_ID = re.compile(r"0*([0-9]{1,10})(?:([_+])0*([0-9]{1,10}))?")


def find_one(job: JobArgument, cluster: str | None, root: Folder | None) -> Recording:
    recordings = find_all(job, cluster, root)
    if len(recordings) > 1:
        raise UsageError(
            f"Job {job if job is not None else environment.job_id()} has "
            f"{len(recordings)} recordings. Name one, such as {recordings[0].job.id!r}, or load "
            "them all with pymon.load_all()."
        )
    return recordings[0]


def find_all(job: JobArgument, cluster: str | None, root: Folder | None) -> list[Recording]:
    return sampled_recordings(locate(job, cluster, root))


def sampled_recordings(paths: Sequence[Path], required: bool = True) -> list[Recording]:
    """Say how these jobs stand, without those that have no samples. One is `required` to have."""
    found = [*map(describe, paths)]
    recordings = settle(found)
    for wait_s in COMPLETING_WAITS_S:
        if not _is_about_to_end(recordings):
            break
        time.sleep(wait_s)
        found = [describe(about.path) for about in found]
        recordings = settle(found)
    sampled = [each for each, about in zip(recordings, found, strict=True) if about.has_streams]
    if required and not sampled:
        raise missing.without_samples(recordings[0])
    return sampled


def list_recordings(cluster: str | None, root: Folder | None, limit: int | None) -> list[Recording]:
    if limit is not None and limit < 0:
        raise UsageError(f"The limit must be 0 or more, not {limit}.")
    entries = _catalog(cluster, root).newest_first()[:limit]
    readable, unreadable = [], {}
    for entry in entries:
        try:
            readable.append(describe(entry.path))
        except NewerFormatError as error:
            job = Job(id=entry.name, cluster=entry.cluster)
            unreadable[entry.path] = Recording(entry.path, job, (), False, notes=(str(error),))
    by_path = {recording.path: recording for recording in settle(readable)} | unreadable
    return [by_path[entry.path] for entry in entries]


def list_unsealed(cluster: str | None, root: Folder | None) -> list[Recording]:
    """List the user's own recordings that still have a journal, running ones too."""
    paths = [
        entry.path
        for entry in _catalog(cluster, root).everything
        if layout.streams_named_in(entry.path, layout.JOURNALS, layout.JOURNAL_SUFFIX)
    ]
    return settle([describe(path) for path in paths if files.is_own(path)])


def _is_about_to_end(recordings: list[Recording]) -> bool:
    unfinished = [
        each.job
        for each in recordings
        if not each.ended or each.job.state == "COMPLETING" or _is_being_delivered(each)
    ]
    # A job that asks about itself must not wait: Slurm is waiting for it.
    return bool(unfinished) and all(
        job.raw_id != environment.job_id()
        and (job.state == "COMPLETING" or job.state in slurm.FINAL_STATES)
        for job in unfinished
    )


def _is_being_delivered(recording: Recording) -> bool:
    """Tell whether a busy node's last rows are likely to arrive in a moment."""
    job = recording.job
    is_recent = job.end_time and time.time() - job.end_time.timestamp() < missing.JUST_ENDED_S
    is_awaited = any(attempt == job.attempts - 1 for _, attempt in recording.awaited)
    return bool(is_recent and is_awaited and not recording.obstacle and job.state != "NODE_FAIL")


def _catalog(cluster: str | None, root: Folder | None) -> Catalog:
    if root is not None and not os.fspath(root):
        raise UsageError("The directory to look under is empty. Give a path, or leave it out.")
    directory = load_config().root if root is None else expand(os.fspath(root))
    return Catalog(Path(os.path.abspath(directory)), cluster)


def locate(job: JobArgument, cluster: str | None, root: Folder | None) -> list[Path]:
    """Find the directories that the argument means."""
    if job is None:
        return _current_or_latest(cluster, root)
    if isinstance(job, Job):  # As `pymon.jobs` lists them
        return locate(job.id, cluster or job.cluster, root)
    if isinstance(job, os.PathLike):
        return [_in_directory(os.fspath(job))]
    if isinstance(job, bool) or not (isinstance(job, str) or hasattr(job, "__index__")):
        raise UsageError(missing.not_a_job(job))
    text = str(job).strip()
    if parts := _SLURM_ID.fullmatch(text):
        return _by_slurm_id("".join(filter(None, parts.groups())), _catalog(cluster, root), root)
    if tasks := task_ranges.parse(text):
        return _some_tasks(tasks, _catalog(cluster, root), root)
    if parse_id(text):
        catalog = _catalog(cluster, root)
        if entries := catalog.named(text):
            return [_on_one_cluster(text, entries)[0].path]
        if not os.path.isdir(text):
            raise JobNotFoundError(missing.unknown(text, catalog))
    is_path = "/" in text or os.path.lexists(str(job))
    if "/" not in text and "\0" not in text and not (is_path and is_recording(Path(str(job)))):
        if entries := _catalog(cluster, root).called(str(job)):
            return _paths_of_latest(entries)
        if not is_path:
            raise UsageError(missing.not_a_job(job))
    return [_in_directory(str(job))]


def is_job_name(text: str) -> bool:
    try:
        return bool(_catalog(None, None).called(text))
    except PymonError:
        return False


def _in_directory(text: str) -> Path:
    if "\0" in text:
        raise UsageError(missing.not_a_job(text))
    directory = Path(os.path.abspath(os.path.expanduser(text)))
    check_readable(directory)
    if not is_recording(directory):
        raise JobNotFoundError(missing.not_a_recording(directory))
    return directory


def _current_or_latest(cluster: str | None, root: Folder | None) -> list[Path]:
    if (directory := os.environ.get(RUN_DIRECTORY_VARIABLE)) and cluster is None and root is None:
        return [_in_directory(directory)]
    own_id, own_cluster = environment.job_id(), environment.variable("SLURM_CLUSTER_NAME")
    if own_id and cluster in (None, own_cluster):
        catalog = _catalog(own_cluster, root)
        # An array's last task has the array's id, and here that means the task.
        if entries := catalog.named(own_id) or catalog.runs_in(own_id):
            return _paths_of_latest(_on_one_cluster(own_id, entries))
        if root is None:
            raise missing.explain(own_id, missing.ask(own_id), catalog)
    catalog = _catalog(cluster, root)
    for entry in catalog.newest_first():
        if describe(entry.path).has_streams:
            return [entry.path]
    raise JobNotFoundError(missing.none_yet(catalog))


def _by_slurm_id(job_id: str, catalog: Catalog, root: Folder | None) -> list[Path]:
    entries = _recorded_as(job_id, catalog)
    clusters = {entry.cluster for entry in entries}
    # The same number on this cluster is another job, and more likely the one that is meant.
    if entries and (catalog.wanted_cluster or _may_be_here(clusters)):
        return _paths_of_latest(_on_one_cluster(job_id, entries))
    slurm_says = missing.ask(job_id)
    if entries and not any(missing.is_mine(row) for row in slurm_says.rows):
        return _paths_of_latest(_on_one_cluster(job_id, entries))
    if found := _recorded_under_raw_ids(slurm_says.rows, catalog, shared=root is None):
        return _paths_of_latest(found)
    raise missing.explain(job_id, slurm_says, catalog, sorted(clusters))


def _some_tasks(tasks: task_ranges.Tasks, catalog: Catalog, root: Folder | None) -> list[Path]:
    found = _by_slurm_id(tasks.array, catalog, root)
    chosen = [path for path in found if tasks.hold(Entry("", "", path).shown_id)]
    # With none, say why the first has no recording.
    return chosen or _by_slurm_id(tasks.first, catalog, root)


def _may_be_here(clusters: set[str]) -> bool:
    local = local_cluster()
    return not local or local.lower() in {name.lower() for name in clusters}


def _recorded_as(job_id: str, catalog: Catalog) -> list[Entry]:
    leader = re.split("[_+]", job_id)[0]
    if leader != job_id:
        tasks = []
        for shown, entry in catalog.family(leader):
            if shown == job_id:
                tasks.append(entry)
            if tasks and len(catalog.clusters) == 1 and tasks[-1].name.isdecimal():
                break
        return tasks
    own = catalog.named(job_id)
    plain = [entry for entry in own if not entry.shown_id.startswith((f"{job_id}_", f"{job_id}+"))]
    if plain and len(plain) == len(catalog.clusters):
        return plain
    taken = {entry.cluster for entry in plain}
    family = sorted(catalog.family(job_id), key=lambda pair: natural_order(pair[0]))
    found = plain + [entry for _, entry in family if entry.cluster not in taken]
    taken = {entry.cluster for entry in found}
    return found + [entry for entry in catalog.runs_in(job_id) if entry.cluster not in taken]


def _recorded_under_raw_ids(
    rows: tuple[slurm.Row, ...], catalog: Catalog, shared: bool
) -> list[Entry]:
    """Find what only Slurm links to the id: tasks with no job file, and other users' jobs."""
    if rows and shared and not missing.is_mine(rows[0]) and rows[0].user:
        pattern = load_config().dir.replace("%u", rows[0].user)
        try:
            catalog = Catalog(
                Path(os.path.expanduser(re.sub("^~", f"~{rows[0].user}", pattern))), None
            )
        except PymonError:
            return []
    return [
        entry
        for row in sorted(rows, key=lambda row: natural_order(row.id))
        for entry in catalog.named(row.raw_id) or catalog.runs_in(row.raw_id)
        if (row.cluster or entry.cluster).lower() == entry.cluster.lower()
        and (entry.shown_id in (row.id, entry.name))
    ]


def _on_one_cluster(job_id: str, entries: list[Entry]) -> list[Entry]:
    clusters = sorted({entry.cluster for entry in entries})
    if len(clusters) == 1:
        return entries
    local = (local_cluster() or "").lower()
    if here := [entry for entry in entries if entry.cluster.lower() == local]:
        return here
    raise UsageError(
        f"Job {job_id} was recorded on more than one cluster: {', '.join(clusters)}. "
        f"Choose one, such as --cluster {clusters[0]}."
    )


def _paths_of_latest(entries: list[Entry]) -> list[Path]:
    """Give the entries' paths, but not those of an earlier array that had the same id."""
    submitted = [to_time(entry.first_job_file.get("submit_ms")) for entry in entries]
    pairs = list(zip(entries, submitted, strict=True))
    times = [when for entry, when in pairs if when and "run-" not in entry.shown_id]
    earliest = max(times) - timedelta(minutes=1) if times else None
    return [entry.path for entry, when in pairs if not (when and earliest and when < earliest)]
