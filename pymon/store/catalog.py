"""Lists the recordings under a root, and those that it points to. Slurm is not asked."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pymon.errors import PymonError
from pymon.recording import layout
from pymon.recording.files import read_json_or_empty
from pymon.recording.layout import list_streams, names_in
from pymon.store.description import to_ms, to_time
from pymon.text.words import natural_order


@dataclass(frozen=True)
class Entry:
    """A recording's directory. Its job file is read when first needed, and then only once."""

    cluster: str
    name: str
    path: Path

    @cached_property
    def first_job_file(self) -> dict[str, object]:
        return read_json_or_empty(layout.job_file(self.path, 0))

    @cached_property
    def job_file(self) -> dict[str, object]:
        """Give the first sound job file. One job in a later format must not hide the others."""
        if self.first_job_file:
            return self.first_job_file
        return next(filter(None, map(read_json_or_empty, layout.job_files(self.path).values())), {})

    @property
    def shown_id(self) -> str:
        return shown if isinstance(shown := self.job_file.get("id"), str) else self.name

    @property
    def started_ms(self) -> int:
        """Say when the latest attempt began, from file names alone where that is possible."""
        if streams := layout.described_streams(self.path) or list_streams(self.path):
            return max(streams, key=lambda stream: (stream.attempt, -stream.start_ms)).start_ms
        if start := to_time(self.job_file.get("start_ms")):
            return to_ms(start) or 0
        with suppress(OSError):
            return round(self.path.stat().st_mtime * 1000)
        return 0


def check_readable(directory: Path) -> None:
    try:
        os.scandir(directory).close()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError as error:
        raise PymonError(
            f"You may not read {directory}. Recordings are private to their owner, unless the site "
            "opens them to a group."
        ) from error
    except OSError as error:
        raise PymonError(f"{directory} cannot be read: {error.strerror}.") from error


class Catalog:
    def __init__(self, root: Path, cluster: str | None) -> None:
        self.root = root
        check_readable(root)
        self.all_clusters = [name for name in names_in(root) if (root / name).is_dir()]
        self.wanted_cluster = layout.safe_name(cluster).lower() if cluster else None
        self.clusters = [name for name in self.all_clusters if layout.is_cluster(name, cluster)]
        self.dangling: list[Path] = []  # The targets of pointers that lead nowhere

    def named(self, name: str) -> list[Entry]:
        """Find the newest recording of that name on each cluster."""
        parsed, found = layout.parse_id(name), []
        # A job's first command lies under the job's id.
        places = {name, (parsed and parsed.is_run and parsed.slurm_id) or name}
        file_names = [place + suffix for place in places for suffix in ("", layout.POINTER_SUFFIX)]
        for cluster in self.clusters:
            entries = [*map(_under_own_id, self._entries(cluster, file_names))]
            if entries := [entry for entry in entries if entry.name == name]:
                newest = (
                    max(entries, key=lambda entry: entry.started_ms) if entries[1:] else entries[0]
                )
                check_readable(newest.path)
                found.append(newest)
        return found

    @cached_property
    def everything(self) -> list[Entry]:
        entries = (
            entry
            for cluster in self.clusters
            for entry in self._entries(cluster, names_in(self.root / cluster))
        )
        return list({entry.path: entry for entry in entries}.values())

    def newest_first(self) -> list[Entry]:
        return sorted(
            self.everything, key=lambda entry: (entry.started_ms, natural_order(entry.name))
        )[::-1]

    def called(self, name: str) -> list[Entry]:
        """Find the newest job with this name. For an array, find all of its tasks."""
        for entry in self.newest_first():
            if entry.job_file.get("name") == name:
                leader, is_part, _ = entry.shown_id.replace("+", "_").partition("_")
                family = self.family(leader) if is_part and leader.isdecimal() else ()
                found = sorted(family, key=lambda pair: natural_order(pair[0]))
                return [task for _, task in found if task.cluster == entry.cluster] or [entry]
        return []

    def runs_in(self, raw_id: str) -> list[Entry]:
        entries = (_under_own_id(e) if e.name == raw_id else e for e in self.everything)
        runs = (entry for entry in entries if layout.is_run_in(entry.name, raw_id))
        return sorted(runs, key=_order_of_runs)

    def family(self, leader: str) -> Iterator[tuple[str, Entry]]:
        """Yield an array's tasks or a heterogeneous job's parts, with the ids that Slurm shows.

        One that has no recording of its own gives those of its commands.
        """
        by_job: dict[tuple[int, str], list[Entry]] = {}
        for entry in self.everything:
            if (
                (parsed := layout.parse_id(entry.name))
                and parsed.slurm_id
                and not parsed.moved_aside
            ):
                by_job.setdefault((int(parsed.slurm_id), entry.cluster), []).append(entry)
        # They are numbered on from the leader, unless the ids wrapped around.
        for key in sorted(by_job, key=lambda key: (key[0] < int(leader), key)):
            about = by_job[key][0].job_file
            shown = about.get("in_job") or about.get("id")
            if isinstance(shown, str) and shown.startswith((f"{leader}_", f"{leader}+")):
                entries = [*map(_under_own_id, by_job[key])] if by_job[key][1:] else by_job[key]
                own = [entry for entry in entries if entry.name.isdecimal()]
                yield from ((shown, entry) for entry in own or sorted(entries, key=_order_of_runs))

    def _entries(self, cluster: str, file_names: Iterable[str]) -> Iterator[Entry]:
        for file_name in file_names:
            name = file_name.removesuffix(layout.POINTER_SUFFIX)
            if not layout.parse_id(name):
                continue
            path = self.root / cluster / file_name
            if name != file_name:
                if not (target := layout.read_pointer(path)):
                    continue
                if not os.path.isdir(path := target):
                    self.dangling.append(path)
            if os.path.isdir(path):
                yield Entry(cluster, name, path)


def _under_own_id(entry: Entry) -> Entry:
    """Rename the entry of a job's first command, once the job has had a second."""
    is_command = entry.name.isdecimal() and layout.is_run_in(shown := entry.shown_id, entry.name)
    return replace(entry, name=shown) if is_command else entry


def _order_of_runs(entry: Entry) -> list[str | int]:
    """Sort by start. Of runs that began in one second, `…-1` is first, then `…`, then `…-2`."""
    return natural_order(entry.name.removesuffix("-1") + ("" if entry.name.endswith("-1") else "-"))
