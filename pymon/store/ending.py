"""Finds the recordings of a job that is ending now, and waits briefly for all of its parts."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pymon.config import Config
from pymon.recording import destination, files, layout
from pymon.recording.launch import Launch
from pymon.slurm import environment, queries
from pymon.store.catalog import Catalog
from pymon.store.description import Description, Recording, describe
from pymon.store.lookup import locate
from pymon.store.outcome import SLACK_MS, settle

_WAIT_FOR_NODES_S = 5.0  # A node that has died never marks its end.
_POLL_EVERY_S = 0.1
_ASK_SLURM_AFTER_S = (0.0, 0.5, 1.5)  # Accounting hears of a job's end a moment after it.


def ending_job(launch: Launch, config: Config) -> list[Recording]:
    """Return nothing if the job was not recorded, still runs, or will run again."""
    found = _when_all_nodes_have_ended(launch, config)
    if found and (leader := found[0].job.het_job_id):
        root = found[0].path.parents[1] if launch.chosen_root else None
        found = locate(leader, launch.cluster, root)
    recordings: list[Recording] = []
    for pause_s in _ASK_SLURM_AFTER_S:
        time.sleep(pause_s)
        recordings = settle([describe(about.path) for about in found])
        if all(each.job.state != "COMPLETING" for each in recordings):
            break
    if not recordings or _goes_on(recordings[0]):
        return []
    return [replace(each, ended=True) for each in recordings]


def _goes_on(recording: Recording) -> bool:
    job = recording.job
    is_requeued = any(past.attempt == job.attempts - 1 for past in job.past_attempts)
    return job.state in ("RUNNING", "SUSPENDED", "PENDING") or (is_requeued and not recording.ended)


def _when_all_nodes_have_ended(launch: Launch, config: Config) -> list[Description]:
    deadline = time.monotonic() + _WAIT_FOR_NODES_S
    while True:
        about = _describe(launch, config)
        marked = {node.node for node in about.nodes if node.end_time} if about else set()
        # Without a spool, a node that has no files here was not recorded, so it is not waited for.
        if about and about.all_marked and (marked >= {*about.job.nodes} or not config.spool_dir):
            return [about]
        if time.monotonic() > deadline or not (about or _may_arrive(launch, config)):
            return [about] if about else []
        time.sleep(_POLL_EVERY_S if about else 5 * _POLL_EVERY_S)


def _describe(launch: Launch, config: Config) -> Description | None:
    pointer = layout.pointer_file(config.root, launch.cluster, launch.job_id)
    elsewhere = None if launch.chosen_root else layout.read_pointer(pointer)
    about = describe(elsewhere or destination.final_directory(launch, config))
    # Anything older is an earlier job's that had the same id.
    is_this_job = (about.last_start_ms or 0) >= launch.began_ms - SLACK_MS
    return about if is_this_job and (about.has_streams or about.all_marked) else None


def _may_arrive(launch: Launch, config: Config) -> bool:
    """Tell whether a sealer may still be about to write the job's first files here."""
    if launch.unasked and not config.spool_dir:
        return False
    return any(row.state == "COMPLETING" for row in queries.queue([launch.job_id]).rows)


def ending_run(launch: Launch, config: Config) -> list[Recording]:
    """Return a `pymon run`'s recording. Of a step's tasks, only the last to end gets them all."""
    directory = Path(launch.run_directory or "")
    paths = [directory]
    if (tasks := environment.tasks_in_step()) > 1:
        step = environment.variable("SLURM_STEP_ID")
        runs = Catalog(directory.parents[1], launch.cluster).runs_in(environment.job_id() or "")
        paths = [run.path for run in runs if _has_ended_in(run.path, step)][-tasks:]
        if len(paths) < tasks or not _claim(paths[0]):
            return []
    return settle([describe(path) for path in paths])


def _has_ended_in(directory: Path, step: str | None) -> bool:
    is_in_step = files.read_json_or_empty(layout.job_file(directory, 0)).get("step") == step
    return is_in_step and bool(layout.numbered_files(directory / layout.ENDED))


def _claim(directory: Path) -> bool:
    """Choose one of the tasks that end at the same moment. Only mkdir is atomic everywhere."""
    with suppress(FileExistsError):
        os.mkdir(directory / ".reported")
        return True
    return False
