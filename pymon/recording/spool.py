"""Finds a job's spool: the directory on the node where its rows wait for the courier.

A spool is laid out as a recording is, and holds one attempt of one job on one node.
"""

import binascii
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pymon.config import Config, expand
from pymon.recording import access, layout, mounts
from pymon.recording.launch import Launch

USUAL_DIRECTORY = "/var/spool/pymon"
KEEPS_DAYS = 30
DELIVERED_EVERY_S = 15.0
_MOST_ON_DISK, _MOST_IN_RAM = 1 << 30, 64 << 20
_MOST_OF_FILE_SYSTEM = 0.1
_RETRY_LOCK_EVERY_S = 0.02


def roots(site: Config) -> list[Path]:
    """List the places for this user's spools, the best first. The plugin makes the usual one."""
    user = str(os.getuid())
    usual = [Path(USUAL_DIRECTORY, user)]
    usual += [Path(place, f"pymon-{user}") for place in ("/var/tmp", "/tmp", "/dev/shm")]
    chosen = [Path(expand(site.spool_dir), user)] if site.spool_dir else []
    return chosen + [root for root in usual if not mounts.locate(root).is_shared]


def own_roots(site: Config) -> Iterator[Path]:
    """Yield the roots that exist, but none that another user has made under this user's name."""
    for root in roots(site):
        try:
            access.require_own(root)
        except OSError:
            continue
        yield root


def prepare(job: Launch, site: Config) -> Path:
    """Return the job's spool, making it in the first place that has room. Raises OSError."""
    if found := find(job, site):
        return found
    failures = []
    for root in roots(site):
        try:
            if site.spool_dir and root.parent == Path(expand(site.spool_dir)):
                root.parent.mkdir(parents=True, exist_ok=True)
            root.mkdir(0o700, exist_ok=True)
            access.require_own(root)
            if not os.statvfs(root).f_bavail:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(root))
            (directory := root / _name(job)).parent.mkdir(0o700, exist_ok=True)
            directory.mkdir(0o700, exist_ok=True)
            return directory
        except OSError as error:
            failures.append(error)
    raise failures[-1] if failures else OSError(errno.ENOENT, "The node has no storage of its own")


def find(job: Launch, site: Config) -> Path | None:
    return next(filter(os.path.isdir, (root / _name(job) for root in own_roots(site))), None)


def find_live(job: Launch, site: Config) -> tuple[Path, int] | None:
    """Find the spool of a running job, and its attempt, knowing neither that nor its start."""
    wanted, found = _name(job), []
    for root in own_roots(site):
        for name in layout.names_in(root / wanted.parent):
            stem, *numbers = name.rsplit(".", 2)
            is_job = name == wanted.name if job.run_directory else stem == _stem(job)
            if is_job and not (root / wanted.parent / name / layout.ENDED).exists():
                found.append((int(numbers[1]), root / wanted.parent / name, int(numbers[0])))
    return max(found)[1:] if found else None


def _stem(job: Launch) -> str:
    return f"{layout.safe_name(job.job_id)}@{layout.safe_name(job.node)}"


def _name(job: Launch) -> Path:
    """Name it apart from a job that had the same id, or a run under another root."""
    serial = binascii.crc32(os.fsencode(job.run_directory)) if job.run_directory else job.began_s
    return Path(layout.safe_name(job.cluster), f"{_stem(job)}.{job.attempt}.{serial}")


def most_bytes(directory: Path) -> int:
    """Say how much may wait here: for each running job, and for all of a user's ended ones."""
    storage = os.statvfs(directory)
    most = _MOST_IN_RAM if mounts.locate(directory).is_ram else _MOST_ON_DISK
    return min(most, int(storage.f_blocks * storage.f_frsize * _MOST_OF_FILE_SYSTEM) or most)


def held_bytes(directory: Path) -> int:
    """Measure the journals by their blocks, since the courier frees what it has delivered."""
    total = 0
    for name in layout.names_in(directory / layout.JOURNALS):
        with suppress(OSError):
            total += (directory / layout.JOURNALS / name).stat().st_blocks * 512
    return total


def require_room(directory: Path, most: int) -> None:
    if held_bytes(directory) >= most:
        raise OSError(errno.EDQUOT, f"{most >> 20} MiB already wait there to be delivered")


@contextmanager
def locked(directory: Path, timeout_s: float = 0) -> Iterator[None]:
    """Hold a lock on a directory of the spool. Raises BlockingIOError if another process has it."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + timeout_s
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_LOCK_EVERY_S)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def turn(root: Path, purpose: str, timeout_s: float = 0) -> Iterator[None]:
    """Be the only one of this user's processes on the node to do something."""
    directory = root / ".locks" / purpose
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        yield  # A full spool must still be emptied.
        return
    with locked(directory, timeout_s):
        yield
