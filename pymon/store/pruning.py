"""Finds and removes old recordings: the caller's, or for root each user's, as that user."""

import errno
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pymon.config import load_config
from pymon.errors import PymonError
from pymon.recording import access, files, layout
from pymon.recording.files import NewerFormatError
from pymon.slurm import queries as slurm
from pymon.store.accounts import Account, results_as
from pymon.store.catalog import check_readable
from pymon.store.description import Description, describe
from pymon.store.directories import UnsafeError, open_directory, owner_name
from pymon.store.outcome import settle

_BEING_REMOVED = ".pruned"
_BATCH = 2000
_PATIENCE_S = 1800  # One user's file system may hang, and must not hold up the others for good.


class Pruned(NamedTuple):
    """What became of one recording. A failure's text is a message, and any other's is a path."""

    result: Literal["removed", "not_ended", "elsewhere", "owned_by_root", "failed"]
    text: str
    size: int = 0


def prune_own(
    roots: Iterable[str], cluster: str | None, before_s: float, dry_run: bool
) -> Iterator[Pruned]:
    """Remove the caller's jobs that ended, and last wrote data, before `before_s`."""
    for root in {os.path.realpath(root): Path(root) for root in roots}.values():
        try:
            check_readable(root)
        except PymonError as error:
            yield Pruned("failed", str(error))
            continue
        for found in _survey(root, cluster, before_s):
            try:
                if found.result == "removed" and not dry_run:
                    _remove(Path(found.text))
            except OSError as error:
                found = Pruned("failed", f"{found.text} could not be removed: {error.strerror}.")
            yield found
        if not dry_run:
            _finish_interrupted(root, cluster)


def prune_everyone(
    roots: Iterable[str], cluster: str | None, before_s: float, dry_run: bool
) -> Iterator[Pruned]:
    """Run `prune_own` as each user who has something under these roots. The caller is root."""
    roots_by_owner: dict[Account, list[str]] = defaultdict(list)
    for root in dict.fromkeys(roots):
        statuses, errors = _find_owned(root, cluster)
        yield from (Pruned("failed", error) for error in errors)
        owned = {status.st_uid: status for status in statuses}
        if owned.pop(0, None):
            yield Pruned("owned_by_root", root)
        for status in owned.values():
            roots_by_owner[Account.of_owner(status)].append(root)
    for account, own_roots in sorted(roots_by_owner.items()):
        work = partial(prune_own, own_roots, cluster, before_s, dry_run)
        try:
            yield from (Pruned(*fields) for fields in results_as(account, work, _PATIENCE_S))
        except (PymonError, OSError) as error:
            yield Pruned("failed", f"Pruning as {owner_name(account.uid)} failed: {error}.")


def _find_owned(root: str, cluster: str | None) -> tuple[list[os.stat_result], list[str]]:
    """Return the status of each recording under a root, and what could not be searched.

    Where a user's symlink is in the way, or a private directory under root_squash, its status
    stands for what lies beyond, since its owner can look further.
    """
    found: list[os.stat_result] = []
    errors = []

    def look_into(directory: Path) -> dict[str, os.stat_result]:
        try:
            return _statuses(directory)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (PermissionError, UnsafeError) as error:
            obstacle = _last_reachable(directory)
            # A sticky directory holds other users' recordings too.
            if obstacle.st_uid and not obstacle.st_mode & stat.S_ISVTX:
                found.append(obstacle)
            else:
                fix = "Run this on a machine where root can read it."
                errors.append(f"{directory} cannot be searched: {error.strerror}. {fix}")
        except OSError as error:
            errors.append(f"{directory} cannot be searched: {error.strerror}.")
        return {}

    for name in look_into(Path(root)):
        if layout.is_cluster(name, cluster):
            entries = look_into(Path(root, name)).items()
            found += (status for job, status in entries if access.is_named_after_recording(job))
    return found, errors


def _last_reachable(directory: Path) -> os.stat_result:
    """Return the status of the last name on the way to a directory that root can safely see."""
    for path in (directory, *directory.parents):
        with suppress(OSError), open_directory(str(path.parent), os.O_PATH) as parent:
            return os.lstat(path.name, dir_fd=parent)
    return os.stat("/")


def _statuses(directory: Path) -> dict[str, os.stat_result]:
    statuses = {}
    with open_directory(str(directory)) as descriptor:
        for name in os.listdir(descriptor):
            with suppress(FileNotFoundError):
                statuses[name] = os.lstat(name, dir_fd=descriptor)
    return statuses


def _survey(root: Path, cluster: str | None, before_s: float) -> Iterator[Pruned]:
    """Say what is to become of each old recording."""
    sizes: dict[Path, int] = {}
    described: list[Description] = []
    for path in _entries(root, cluster):
        if os.path.islink(path) or not files.is_own(path):
            continue
        if path.suffix == layout.POINTER_SUFFIX:
            yield Pruned("elsewhere", str(path))
        elif layout.parse_id(path.name):
            sizes[path], sampled_s = _measure(path)
            if sampled_s < before_s and layout.is_recording(path):
                with suppress(NewerFormatError):
                    described.append(describe(path))
    for start in range(0, len(described), _BATCH):
        batch = described[start : start + _BATCH]
        # A finished job can be requeued, and then its directory's outcome is out of date.
        queue = slurm.queue({job.slurm_id for job in batch if job.slurm_id})
        again = {row.raw_id for row in queue.rows if not row.final}
        for about, recording in zip(batch, settle(batch), strict=True):
            end = recording.job.end_time
            if not recording.ended or (about.slurm_id in again and not about.moved_aside):
                yield Pruned("not_ended", str(recording.path))
            elif end is None or end.timestamp() < before_s:
                yield Pruned("removed", str(recording.path), sizes[recording.path])


def _remove(directory: Path) -> None:
    """Hide a recording and then delete it, so that no reader sees half of it. Raises OSError."""
    pointer = layout.pointer_file(load_config().root, directory.parent.name, directory.name)
    real = os.path.realpath(directory)
    # Under a shared root, the parent's owner could have swapped it for a link since the survey.
    parent = os.open(directory.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        pinned = Path(f"/proc/self/fd/{parent}", directory.name)
        if not layout.is_recording(pinned):
            raise FileNotFoundError(errno.ENOENT, "It is no longer a recording")
        hidden = pinned.with_name(f".{directory.name}.{os.urandom(4).hex()}{_BEING_REMOVED}")
        shutil.rmtree(pinned.rename(hidden))
    finally:
        os.close(parent)
    with suppress(OSError):
        if layout.read_pointer(pointer) == Path(real):
            pointer.unlink()


def _finish_interrupted(root: Path, cluster: str | None) -> None:
    for path in _entries(root, cluster):
        if path.name[0] == "." and path.suffix == _BEING_REMOVED and files.is_own(path):
            shutil.rmtree(path, ignore_errors=True)


def _entries(root: Path, cluster: str | None) -> Iterator[Path]:
    for name in layout.names_in(root):
        if layout.is_cluster(name, cluster):
            yield from (root / name / entry for entry in layout.names_in(root / name))


def _measure(directory: Path) -> tuple[int, float]:
    """Return a recording's size, and when a sampler last wrote to it. Readers do not count."""
    size, sampled_s = 0, 0.0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                size += status.st_size
                if os.path.basename(parent) in (layout.JOURNALS, layout.NODES, layout.ENDED):
                    sampled_s = max(sampled_s, status.st_mtime)
    return size, sampled_s
