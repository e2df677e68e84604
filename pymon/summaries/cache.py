"""Keeps each ended job's Summary until its files, the site's rules or pymon's code change.

Jobs whose ids are close share a file, the *bucket*, so a command reads only the part that it needs.
A bucket is replaced whole. If two commands race, some jobs are merely analysed again.
"""

import hashlib
import os
import pickle
import pwd
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pymon
from pymon.analysis.model import Summary
from pymon.analysis.rules import Rules
from pymon.recording import files, layout

_JOBS_PER_BUCKET = 1024
_MOST_UNWRITTEN = 500  # A command that is killed loses no more than these.

_Bucket = dict[str, tuple[str, bool, bytes]]  # By path: an `Analysed`, with the summary pickled


class Analysed(NamedTuple):
    fingerprint: str  # Of the files that were read. Without one, it is not cached.
    is_settled: bool  # Slurm will say no more of how the job ended.
    summary: Summary

    @classmethod
    def of(cls, summary: Summary, fingerprint: str, is_settled: bool) -> "Analysed":
        """Drop what only a plot needs. An array's task keeps enough for a terminal's timeline."""
        is_task = summary.job is not None and summary.job.array_job_id is not None
        gpus = tuple(
            replace(
                gpu, trace=gpu.trace.coarse() if gpu.trace and is_task else None, power_trace=None
            )
            for gpu in summary.gpus
        )
        slim = replace(summary, gpus=gpus, idle_stacks=None)
        # A failure to read can pass without any change to the files.
        is_final = summary.ended and not summary.quality.damaged_files
        return cls(fingerprint if is_final else "", is_settled, slim)


def bucket_of(path: str) -> str:
    """Name a recording's bucket after its cluster and its id, or a command's after its month."""
    parent, name = os.path.split(path)
    slurm_id = (parsed := layout.parse_id(name)) and parsed.slurm_id
    part = str(int(slurm_id) // _JOBS_PER_BUCKET) if slurm_id else name[: len("run-202601")]
    return layout.safe_name(f"{os.path.basename(parent)[:80]}.{part}")


class Cache:
    """Look recordings up in the order of their buckets, and close the cache to keep new ones."""

    def __init__(self, rules: Rules) -> None:
        self.directory = _cache_home() / "pymon" / "summaries"
        self.problem: str | None = None
        self._digest = _digest_of(rules)
        self._open: tuple[str, _Bucket] = ("", {})
        self._unwritten: dict[str, Analysed] = {}

    def get(self, path: str, fingerprint: str) -> Analysed | None:
        if (name := bucket_of(path)) != self._open[0]:
            self._open = name, self._read(name)
        kept_fingerprint, is_settled, summary = self._open[1].get(path, (None, False, b""))
        if kept_fingerprint != fingerprint:
            return None
        return Analysed(fingerprint, is_settled, pickle.loads(summary))

    def put(self, path: str, analysed: Analysed) -> None:
        if analysed.fingerprint:
            self._unwritten[path] = analysed
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            self.close()

    def close(self) -> None:
        added: dict[str, _Bucket] = defaultdict(dict)
        for path, (fingerprint, is_settled, summary) in self._unwritten.items():
            added[bucket_of(path)][path] = fingerprint, is_settled, pickle.dumps(summary)
        self._unwritten.clear()
        for name, entries in added.items():
            self._write(name, self._read(name) | entries)

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        """Remove the entries of recordings that are gone, and buckets that are out of date."""
        for name in layout.names_in(self.directory):
            if not name.startswith("."):  # That is another command's draft.
                bucket = self._read(name)
                kept = {path: entry for path, entry in bucket.items() if not is_gone(path)}
                if not kept or len(kept) < len(bucket):
                    self._write(name, kept)

    def _read(self, name: str) -> _Bucket:
        """Read a bucket. Unpickling can run code, so it must be a file that only we can write."""
        with suppress(OSError, zlib.error):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self.directory / name, flags), "rb") as file:
                status = os.fstat(file.fileno())
                is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
                if is_private and file.read(len(self._digest)) == self._digest:
                    return dict(pickle.loads(zlib.decompress(file.read())))
        return {}

    def _write(self, name: str, bucket: _Bucket) -> None:
        try:
            if not bucket:
                (self.directory / name).unlink(missing_ok=True)
                return
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            content = self._digest + zlib.compress(pickle.dumps(bucket), 1)
            files.write_atomically(self.directory / name, content)
        except OSError as error:
            self.problem = f"Results cannot be cached in {self.directory}: {error.strerror}."


def _cache_home() -> Path:
    """Return the cache directory. Root avoids a user's, which sudo may leave in the environment."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    existing = next(filter(os.path.lexists, (chosen, *chosen.parents)))
    if os.geteuid() == 0 and existing.lstat().st_uid != 0:
        return Path(pwd.getpwuid(0).pw_dir, ".cache")
    return chosen


def _digest_of(rules: Rules) -> bytes:
    """Hash the rules, what decides a pickle's form, and the source, which any edit changes."""
    digest = hashlib.blake2b(repr((rules, sys.version_info[:2], np.__version__)).encode())
    for path in sorted(Path(pymon.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
