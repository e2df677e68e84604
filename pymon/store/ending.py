"""Finds the recordings of a job that is ending now, and waits for all of its parts."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pymon.config import Config
from pymon.errors import PymonError
from pymon.recording import destination, files, layout
from pymon.recording.launch import Launch
from pymon.slurm import environment, queries
from pymon.store.catalog import Catalog
from pymon.store.description import Description, Recording, describe
from pymon.store.lookup import locate
from pymon.store.outcome import SLACK_MS, settle

# A node that has died never marks its end. Somebody may be waiting for srun or salloc to return.
_WAIT_FOR_NODES_S, _WAIT_AT_A_TERMINAL_S = 120.0, 30.0
_WAIT_INSIDE_JOB_S = 5.0  # There the wait holds up the job.
# Without an extern step, a node that has no files yet may never have been recorded.
_WAIT_FOR_UNSEEN_NODES_S = 3.0
_ASK_SLURM_AFTER_S = (0.0, 0.3, 0.7, 2.0, 5.0)  # Accounting hears of a job's end a moment after it.


def ending_job(launch: Launch, config: Config) -> list[Recording]:
    """Return nothing if the job was not recorded, still runs, or will run again."""
    found = _when_all_nodes_have_ended(launch, config)
    paths = [about.path for about in found]
    if found and (leader := found[0].job.het_job_id):
        root = found[0].path.parents[1] if launch.chosen_root else None
        paths = locate(leader, launch.cluster, root)
    recordings: list[Recording] = []
    for pause_s in _ASK_SLURM_AFTER_S:
        time.sleep(pause_s)
        recordings = settle([*map(describe, paths)])
        if all(each.job.state != "COMPLETING" for each in recordings):
            break
    if not recordings or _goes_on(recordings[0]):
        return []
    if launch.report_file and recordings[0].job.attempts - 1 > launch.attempt:
        return []  # The last attempt's courier writes the report.
    return [replace(each, ended=True) for each in recordings]


def _goes_on(recording: Recording) -> bool:
    job = recording.job
    is_requeued = any(past.attempt == job.attempts - 1 for past in job.past_attempts)
    return job.state in ("RUNNING", "SUSPENDED", "PENDING") or (is_requeued and not recording.ended)


def _when_all_nodes_have_ended(launch: Launch, config: Config) -> list[Description]:
    began = time.monotonic()
    longest_s = _WAIT_FOR_NODES_S if launch.report_file else _WAIT_AT_A_TERMINAL_S
    if launch.has_agent:
        longest_s = _WAIT_INSIDE_JOB_S
    is_over = bool(launch.report_file)
    while True:
        about, waited_s = _describe(launch, config), time.monotonic() - began
        if about and about.all_marked:
            expects_all = any(node.launch in ("extern", "attach") for node in about.nodes)
            unseen = {*about.job.nodes} - {node.node for node in about.nodes}
            if not unseen or (not expects_all and waited_s > _WAIT_FOR_UNSEEN_NODES_S):
                return [about]
        if not is_over and (waited_s > _WAIT_FOR_UNSEEN_NODES_S or (launch.unasked and not about)):
            states = {row.state for row in queries.queue([launch.job_id]).rows}
            if states & {"RUNNING", "SUSPENDED"} and waited_s > _WAIT_FOR_UNSEEN_NODES_S:
                return []  # This is an `srun --jobid` from outside the job.
            is_over = not states & {"RUNNING", "COMPLETING"}
            if is_over and launch.unasked and not _describe(launch, config):
                return []  # A site's default also asks for reports of unrecorded jobs.
        if waited_s > longest_s:
            if about or launch.unasked:
                return [about] if about else []
            raise PymonError("its recording has not arrived")
        time.sleep(min(max(waited_s / 5, 0.1), 5.0))


def _describe(launch: Launch, config: Config) -> Description | None:
    if launch.chosen_root:
        about = describe(destination.final_directory(launch, config))
    else:
        about = describe(destination.find_directory(config, launch.cluster, launch.job_id))
    # Anything older is an earlier job's that had the same id.
    is_this_job = (about.last_start_ms or 0) >= launch.began_ms - SLACK_MS
    return about if is_this_job and (about.has_streams or about.all_marked) else None


def ending_run(launch: Launch, config: Config) -> list[Recording]:
    """Return a `pymon run`'s recording. Of a step's tasks, only the last to end gets them all."""
    directory = Path(launch.run_directory or "")
    if not directory.is_dir():  # The courier has diverted it.
        directory = layout.job_directory(config.root, launch.cluster, launch.job_id)
    paths = [directory]
    if launch.has_agent:
        return _once_all_have_ended(directory)
    if (tasks := environment.tasks_in_step()) > 1:
        step = environment.variable("SLURM_STEP_ID")
        runs = Catalog(directory.parents[1], launch.cluster).runs_in(environment.job_id() or "")
        paths = [run.path for run in runs if _has_ended_in(run.path, step)][-tasks:]
        if len(paths) < tasks or not _claim(paths[0]):
            return []
    return settle([describe(path) for path in paths])


def _once_all_have_ended(directory: Path) -> list[Recording]:
    """Wait briefly for the command's other nodes. If they run on, the last of them reports."""
    deadline = time.monotonic() + _WAIT_INSIDE_JOB_S
    while not (about := describe(directory, as_command=True)).all_marked or about.lacks_nodes:
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if not (about.all_marked and _claim(directory)):
        return []
    return [replace(each, job=replace(each.job, id=directory.name)) for each in settle([about])]


def _has_ended_in(directory: Path, step: str | None) -> bool:
    is_in_step = files.read_json_or_empty(layout.job_file(directory, 0)).get("step") == step
    return is_in_step and bool(layout.numbered_files(directory / layout.ENDED))


def _claim(directory: Path) -> bool:
    """Choose one of the tasks that end at the same moment. Only mkdir is atomic everywhere."""
    with suppress(FileExistsError):
        os.mkdir(directory / ".reported")
        return True
    return False
