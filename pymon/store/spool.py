"""Moves recordings from a node's spool to the shared file system.

Nothing leaves the spool before its copy is synced. What one sealer could not deliver, or a crash
left behind, goes with the same user's next job on the node.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pymon.config import Config
from pymon.errors import PymonError
from pymon.recording import access, files, layout
from pymon.recording.destination import SPOOL_KEEPS_DAYS, prepare_final_directory
from pymon.recording.launch import Launch
from pymon.recording.layout import Stream

# Holds the variables that say where an ended attempt goes, for whoever finishes the move
_ADDRESS_FILE = "address.json"
# Marks a recording that went to the usual root, because --gpu-monitor-dir could not be used
_DIVERTED_FILE = "diverted.json"
_MOST_SPOOLED_BYTES = 1 << 30  # For each user, of jobs that have ended


def write_address(spooled: Path, job: Launch) -> None:
    """Note where the ended attempt goes. From now on any of the user's sealers may move it."""
    with suppress(OSError):
        files.write_json(spooled / _ADDRESS_FILE, job.to_environ())


def deliver(spooled: Path, job: Launch, config: Config) -> None:
    """Move this attempt and any earlier one, unless another sealer has done that."""
    try:
        with _locked(spooled, wait=True):
            _move(spooled, job, config)
    except FileNotFoundError:
        if spooled.exists():
            raise


def deliver_stranded(own: Path, own_job: Launch, config: Config) -> None:
    """Move what the user's other jobs have left beside `own`."""
    for spooled in (own.with_name(name) for name in layout.names_in(own.parent)):
        with suppress(OSError, PymonError), _locked(spooled, wait=False):
            saved = files.read_json_or_empty(spooled / _ADDRESS_FILE).items()
            address = {name: value for name, value in saved if isinstance(value, str)}
            job = (
                Launch.from_environ(address) if address else _crashed_job(spooled, own_job, config)
            )
            if job and spooled != own:
                _move_or_divert(spooled, job, config)


def prune(own: Path) -> list[str]:
    """Remove what has waited too long beside `own`, or is too much. Return those jobs' ids."""
    waiting = []
    for spooled in (own.with_name(name) for name in layout.names_in(own.parent)):
        with suppress(OSError, ValueError):
            found = [path.stat() for path in spooled.rglob("*") if path.is_file()]
            written_s = max(file.st_mtime for file in found)
            waiting.append((written_s, sum(file.st_size for file in found), spooled))
    removed, total_bytes = [], 0
    for written_s, size, spooled in sorted(waiting, reverse=True):
        # Only the address tells that a job has ended. After a crash, only its age does.
        has_ended = (spooled / _ADDRESS_FILE).exists()
        total_bytes += size if has_ended else 0
        too_old = time.time() - written_s > SPOOL_KEEPS_DAYS * 86_400
        if spooled != own and (too_old or (has_ended and total_bytes > _MOST_SPOOLED_BYTES)):
            with suppress(OSError), _locked(spooled, wait=False):
                shutil.rmtree(spooled)
                removed.append(spooled.name)
    return removed


def _crashed_job(spooled: Path, own_job: Launch, config: Config) -> Launch | None:
    """Identify a job that has no address, if the node has rebooted since its last write."""
    streams = layout.streams_named_in(spooled, layout.JOURNALS, layout.JOURNAL_SUFFIX)
    boot_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    if not streams or max(stream.journal.stat().st_mtime for stream in streams) >= boot_s:
        return None
    last = max(streams, key=lambda stream: stream.attempt)
    job = Launch(spooled.name, own_job.cluster, last.node, last.attempt, last.start_ms // 1000)
    # Only the job's other nodes can tell where --gpu-monitor-dir led.
    elsewhere = layout.read_pointer(layout.pointer_file(config.root, job.cluster, job.job_id))
    return job._replace(run_directory=str(elsewhere)) if elsewhere and elsewhere.is_dir() else job


def _move_or_divert(spooled: Path, job: Launch, config: Config) -> None:
    """Deliver a stranded job. If its chosen root fails again, use the usual one."""
    usual = (config.root, job.cluster, job.job_id)
    # All of a job's nodes must end up in one place.
    if not (layout.job_directory(*usual) / _DIVERTED_FILE).exists():
        try:
            _move(spooled, job, config)
            return
        except OSError:
            if not job.chosen_root or layout.pointer_file(*usual).exists():
                raise
    diverted = job._replace(chosen_root=None)
    marker = prepare_final_directory(diverted, config) / _DIVERTED_FILE
    files.write_json(marker, {"from": job.chosen_root})
    _move(spooled, diverted, config)


def _move(spooled: Path, job: Launch, config: Config) -> None:
    final = prepare_final_directory(job, config)
    if final.samefile(spooled):
        return
    job_files = _up_to_attempt(spooled, job.attempt)
    # A node that got no answer from Slurm must not overwrite another's.
    missing = [
        path for path in job_files if not files.read_json_or_empty(final / path.name).get("nodes")
    ]
    _copy_into(final, missing)
    streams = [
        stream for stream in layout.described_streams(spooled) if stream.attempt <= job.attempt
    ]
    node_files = [stream.node_file for stream in streams]
    _copy_into(final / layout.NODES, node_files)
    for stream in layout.streams_named_in(spooled, layout.JOURNALS, layout.JOURNAL_SUFFIX):
        if stream.attempt <= job.attempt:
            _move_journal(stream, stream._replace(directory=final))
    # The end markers go last: they tell readers that nothing more will come from this node.
    markers = _up_to_attempt(spooled / layout.ENDED, job.attempt)
    _copy_into(final / layout.ENDED, markers)

    for path in (*job_files, *node_files, *markers, spooled / _ADDRESS_FILE):
        path.unlink(missing_ok=True)
    if not layout.names_in(spooled / layout.NODES) + layout.names_in(spooled / layout.JOURNALS):
        shutil.rmtree(spooled, ignore_errors=True)
    with suppress(OSError):
        layout.undelivered_file(config.root, job.cluster, job.job_id).unlink()


def _move_journal(source: Stream, target: Stream) -> None:
    """Copy a journal, resuming an interrupted copy, and then remove the original."""
    access.make_subdirectory(target.journal.parent)
    with suppress(FileExistsError):
        files.Output(target.arriving).close()
    with (
        source.journal.open("rb") as original,
        files.open_output(target.arriving, create=False) as copy,
    ):
        original.seek(copy.tell())
        shutil.copyfileobj(original, copy)
        files.sync(copy)
    target.arriving.replace(target.journal)
    files.sync_directory(target.journal.parent)
    source.journal.unlink()


def _up_to_attempt(directory: Path, last: int) -> list[Path]:
    return [
        path for (_, attempt), path in layout.numbered_files(directory).items() if attempt <= last
    ]


def _copy_into(directory: Path, paths: list[Path]) -> None:
    for path in paths:
        access.make_subdirectory(directory)
        files.write_atomically(directory / path.name, path.read_bytes())


@contextmanager
def _locked(directory: Path, wait: bool) -> Iterator[None]:
    """Lock a spooled job. An array's tasks end together, and their sealers look at each other's."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
