"""Says why a job has no recording, and what to do."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pymon.config import load_config, user_name
from pymon.errors import JobNotFoundError, JobNotReadyError
from pymon.recording import files, layout, spool
from pymon.slurm import commands, conf
from pymon.slurm import queries as slurm
from pymon.store.catalog import Catalog
from pymon.store.description import Recording
from pymon.store.undelivered import why_not_writable

JUST_STARTED_S = JUST_ENDED_S = 30

_BRIEF_S = 600
_RECORD_AFTER = " A site that records every job may leave out young ones (record_after=)."
_WHERE_FAULTS_GO = "the job's output or slurmd's log says why"


def _not_ready(status: str, advice: str) -> JobNotReadyError:
    return JobNotReadyError(f"{status} {advice}", status)


def how_to_record() -> str:
    if commands.has_plugin():
        return (
            "Submit with `sbatch --gpu-monitor job.sh`, or put `pymon run --` before the command."
        )
    if commands.find("squeue"):
        return "Put the line `pymon attach` near the top of the job's script."
    return "Put `pymon run --` before the command."


def ask(job_id: str) -> slurm.QueryResult:
    """Ask Slurm for this cluster's latest job of that id: a row for each task or part."""
    leader = re.split("[_+]", job_id)[0]
    queued = slurm.queue([leader])
    if rows := [row for row in queued.rows if _is_meant(row, job_id)]:
        return slurm.QueryResult(tuple(rows))
    accounted = slurm.accounting([leader])
    rows = [row for row in accounted.rows if _is_meant(row, job_id)]
    if rows and (local := conf.local_cluster()):
        rows = [row for row in rows if (row.cluster or local).lower() == local.lower()]
    latest = {row.raw_id: row for row in sorted(rows, key=lambda row: row.submit_ms or 0)}
    return replace(queued, rows=tuple(latest.values()), failure=queued.failure or accounted.failure)


def is_mine(row: slurm.Row) -> bool:
    return row.user in (None, user_name())


def explain(
    job_id: str, answer: slurm.QueryResult, catalog: Catalog, other_clusters: Sequence[str] = ()
) -> JobNotFoundError:
    """Make the error for a job that has no recording, from what Slurm says of it."""
    wanted = catalog.wanted_cluster
    rows = [row for row in answer.rows if not wanted or (row.cluster or wanted).lower() == wanted]
    if dangling := [path for path in catalog.dangling if path.name == job_id]:
        return JobNotFoundError(
            f"Job {job_id} was recorded in {dangling[0]}, which is gone or cannot be reached from "
            "this machine. If you moved it, give its new path in place of the id."
        )
    if not rows:
        return JobNotFoundError(unknown(job_id, catalog, answer))
    # Of an array's tasks, the one that has come furthest says most.
    row = min(rows, key=lambda row: (not row.start_ms, row.start_ms))
    error = _still_to_come(job_id, row) or JobNotFoundError(_why_none(job_id, row, catalog))
    error = _held_up(job_id, row, catalog) or error
    for name in other_clusters[:1]:
        error.args = (f"{error} For the job of the same id on {name}, add --cluster {name}.",)
    return error


def _held_up(job_id: str, row: slurm.Row, catalog: Catalog) -> JobNotFoundError | None:
    """Make the error for a job whose directory cannot be made."""
    is_old = row.final and time.time() - (row.end_ms or 0) / 1000 > spool.KEEPS_DAYS * 86_400
    is_usual = catalog.root == Path(os.path.abspath(load_config().root))
    if not (is_usual and is_mine(row) and row.start_ms) or is_old:
        return None
    place = (catalog.root, row.cluster or layout.NO_CLUSTER, row.raw_id)
    chosen = layout.read_pointer(layout.pending_pointer_file(*place))
    directory = chosen or layout.job_directory(*place).parent
    if obstacle := why_not_writable(directory):
        status = f"Job {job_id} has no recording yet, as {directory} cannot be written: {obstacle}."
    elif chosen:
        status = f"Job {job_id} has no recording yet, as its nodes cannot write in {directory}."
    else:
        return None
    advice = f"If it is being recorded, {_where_rows_wait()}"
    return JobNotFoundError(f"{status} {advice}") if row.final else _not_ready(status, advice)


def _where_rows_wait() -> str:
    directory = load_config().spool_dir or spool.USUAL_DIRECTORY
    return f"its rows wait on its nodes, under {directory}, and follow once that is fixed."


def unknown(job_id: str, catalog: Catalog, answer: slurm.QueryResult | None = None) -> str:
    slurm_says = ""
    if answer and answer.failure:
        slurm_says = f", and Slurm gave no answer ({answer.failure})"
    elif answer and answer.given and not answer.rows:
        slurm_says = ", and Slurm knows no such job"
        if conf.may_hide_jobs():
            slurm_says += " of yours"
    return (
        f"There is no recording of job {job_id} {_place(catalog)}{slurm_says}. "
        "`pymon list` shows your recorded jobs, and --dir PATH looks elsewhere."
    )


def none_yet(catalog: Catalog) -> str:
    return f"You have no recordings {_place(catalog)}. {how_to_record()}"


def without_samples(recording: Recording) -> JobNotFoundError:
    job = f"Job {recording.job.id}"
    is_marked = bool(layout.numbered_files(recording.path / layout.ENDED))
    if not is_marked and files.is_own(recording.path) and (why := why_not_writable(recording.path)):
        status = f"{job} has no samples yet, as {recording.path} cannot be written: {why}."
        advice = f"Nothing is lost: {_where_rows_wait()}"
        if recording.ended:
            return JobNotFoundError(f"{status} {advice}")
        return _not_ready(status, advice)
    if recording.ended:
        return JobNotFoundError(
            f"{job} was monitored, but ended before its first sample. If it ran for more than a "
            f"few seconds, {_WHERE_FAULTS_GO}."
        )
    return _not_ready(
        f"{job} has only just started, and has no samples yet.", "Try again in a moment."
    )


def not_a_job(job: object) -> str:
    hint = " That is a step: leave out the dot and what follows." if _is_step(job) else ""
    return (
        f"{job!r} is not a job.{hint} Give an id such as 4711, 4711_3 or 4711+1, a job's name, "
        "a recording's directory or a log file. `pymon list` shows your recorded jobs."
    )


def not_a_recording(directory: Path) -> str:
    if not directory.exists():
        return f"There is no file or directory {directory}. `pymon list` shows your recorded jobs."
    if not directory.is_dir():
        return f"{directory} is a file. To make a job's directory of a log: pymon import LOG -o DIR"
    if layout.is_recording(directory.parent):
        return f"{directory} is a part of a recording. Give the whole directory: {directory.parent}"
    return (
        f"{directory} is not a job's directory, such as `pymon path` prints. If you stored "
        "recordings under it, give it to --dir."
    )


def _still_to_come(job_id: str, row: slurm.Row) -> JobNotReadyError | None:
    """Make the error for a job whose recording may yet appear."""
    if row.final or not is_mine(row):
        return None
    if row.state == "PENDING":
        reason = f" ({row.reason})" if row.reason else ""
        return _not_ready(
            f"Job {job_id} is pending{reason}.", "Nothing is recorded yet. Try again once it runs."
        )
    if row.state == "CONFIGURING" or time.time() - (row.start_ms or 0) / 1000 < JUST_STARTED_S:
        flag = " or --gpu-monitor" if commands.has_plugin() else ""
        return _not_ready(
            f"Job {job_id} has only just started, and has no recording yet. If it does not "
            f"record itself, run `pymon attach {row.id}`.",
            f"If its script has `pymon attach`{flag}, try again in a few seconds.",
        )
    return None


def _why_none(job_id: str, row: slurm.Row, catalog: Catalog) -> str:
    job = f"Job {job_id}"
    if not is_mine(row):
        return (
            f"{job} belongs to {row.user}, and you can read no recording of it. Recordings are "
            f"private unless the site opens them to a group. Ask {row.user} to run "
            f"`pymon summary {job_id}`, or for a copy of the job's directory."
        )
    if row.final and not row.start_ms:
        return f"{job} ended as {row.state} before it started, so there was nothing to record."
    none = f"{job} ({row.state}) has no recording {_place(catalog)}"
    if row.final and not commands.has_plugin():
        return f"{none}. {how_to_record()} If it had that line, its output says what went wrong."
    too_young = _RECORD_AFTER if (row.elapsed_s or 0) < _BRIEF_S else ""
    if not row.final:
        flag = f" If it had --gpu-monitor, {_WHERE_FAULTS_GO}.{too_young}" * commands.has_plugin()
        return f"{none}.{flag} To record it from now on: pymon attach {row.id}"
    if time.time() - (row.end_ms or 0) / 1000 < JUST_ENDED_S:
        too_young += " The rows of a busy node can take a little longer to arrive."
    return (
        f"{none}: most likely it was submitted without --gpu-monitor. {how_to_record()} "
        f"If it had the flag, {_WHERE_FAULTS_GO}.{too_young}"
    )


def _place(catalog: Catalog) -> str:
    if not catalog.wanted_cluster:
        return f"in {catalog.root}"
    others = catalog.all_clusters and not catalog.clusters
    known = f" (it has {', '.join(catalog.all_clusters)})" if others else ""
    return f"for cluster {catalog.wanted_cluster} in {catalog.root}{known}"


def _is_step(job: object) -> bool:
    return isinstance(job, str) and bool(re.fullmatch(r"[0-9_+]+\.([0-9]+|batch|extern)", job))


def _is_meant(row: slurm.Row, job_id: str) -> bool:
    if job_id in (row.id, row.raw_id) or row.id.startswith((f"{job_id}_", f"{job_id}+")):
        return True
    # Tasks that have not started share one row, such as 123_[4-9:2,12%3].
    leader, _, task = job_id.partition("_")
    if not task or not row.id.startswith(f"{leader}_["):
        return False
    ranges = re.findall(r"[\[,]([0-9]+)(?:-([0-9]+))?(?::([1-9][0-9]*))?", row.id)
    return "..." in row.id or any(
        int(task) in range(int(first), int(last or first) + 1, int(step or 1))
        for first, last, step in ranges
    )
