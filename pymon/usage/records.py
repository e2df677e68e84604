"""Reduces a job's summary to a record of plain JSON values, and caches those records."""

import hashlib
import json
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import pymon
from pymon.analysis.model import GpuHours, Summary
from pymon.analysis.rules import Rules
from pymon.arrays import known_sum
from pymon.store.directories import Directory, owner_name
from pymon.training.shortening import shortened

Record = dict[str, Any]

PARTS = tuple(asdict(GpuHours()))
LOST_PARTS = ("startup", "stalled", "idle_tail", "unused")
_MAX_TEXT = 200
_OPEN, _CLOSED = ".open", ".jsonl"
_ABANDONED_S = 7 * 86400  # After this, an open cache file is taken to have no writer.


def record_of(summary: Summary, owner: int) -> Record:
    """Keep the job's identity, its GPU-hours and energy by GPU model, and each finding's cost."""
    job = summary.job
    assert job
    # Each MIG slice reports its whole board's energy, which the job's total counts only once.
    share = (summary.energy_wh or 0.0) / (known_sum(gpu.energy_wh for gpu in summary.gpus) or 1.0)
    # The commands of one job may repeat a GPU, so theirs are kept apart until that is known.
    groups = defaultdict(list)
    for gpu in summary.gpus:
        place = (gpu.node, gpu.uuid, bool(gpu.shared)) if job.in_job else None
        groups[_text(gpu.name), place].append(gpu)
    models = {key: GpuHours.sum(gpu.gpu_hours for gpu in own) for key, own in groups.items()}
    energy = {key: known_sum(gpu.energy_wh for gpu in own) for key, own in groups.items()}
    seen = GpuHours.sum(models.values()) or GpuHours()
    if (unseen := (summary.gpu_hours or seen).total - seen.total) > 1e-9:
        models[None, None] = GpuHours.sum([models.get((None, None)), GpuHours(unobserved=unseen)])
    return {
        "job": _text(job.id),
        "name": _text(job.name),
        # Use the directory's owner, because users can edit the name in their recordings.
        "user": owner_name(owner),
        "account": _text(job.account),
        "partition": _text(job.partition),
        "state": _text(job.state),
        "end_s": job.end_time.timestamp() if job.end_time else summary.span and summary.span.end,
        "start_s": summary.span and summary.span.start,
        "verdict": summary.verdict,
        "partly_damaged": bool(summary.quality.damaged_files),
        "models": [
            {"model": key[0], "gpu": key[1], "energy_wh": (wh := energy.get(key)) and wh * share}
            | asdict(hours)
            for key, hours in models.items()
            if hours
        ],
        "findings": {finding.code: finding.lost_gpu_hours for finding in summary.findings},
        "found_on": {
            finding.code: [summary.gpus[place].uuid for place in finding.gpus]
            for finding in summary.findings
            if job.in_job
        },
    }


def _text(text: str | None) -> str | None:
    return text and shortened(text, _MAX_TEXT).encode(errors="backslashreplace").decode()


class Cache:
    """Keeps each ended job's record until its files, the thresholds or pymon's code change.

    Each process appends to a file of its own. So the tasks of an array need no lock, and an
    interrupted run keeps its results.
    """

    def __init__(self, rules: Rules, name: str = "usage") -> None:
        self.directory = cache_home() / "pymon" / name
        self.problem: str | None = None
        self._digest = digest_of(rules)
        self._entries: dict[str, tuple[str, Record]] = {}
        self._lines = 0
        self._output: TextIO | None = None
        self._files: list[Path] = []
        with suppress(OSError):
            self._files = sorted(self.directory.iterdir())
        for path in self._files:
            with suppress(OSError), path.open(errors="replace") as file:
                for line in file:
                    self._lines += 1
                    with suppress(ValueError, TypeError):
                        digest, directory, fingerprint, record = json.loads(line)
                        if digest == self._digest:
                            self._entries[directory] = (fingerprint, record)

    def get(self, directory: Directory) -> Record | None:
        fingerprint, record = self._entries.get(directory.path, (None, None))
        return record if fingerprint == directory.fingerprint else None

    def put(self, directory: Directory, record: Record) -> None:
        self._entries[directory.path] = (directory.fingerprint, record)
        self._lines += 1
        self._write(directory.path)

    def close(self) -> None:
        with suppress(OSError):
            if output := self._output:
                self._output = None
                output.close()
                self._files.append(Path(output.name).rename(Path(output.name).with_suffix(_CLOSED)))

    def compact(self, is_gone: Callable[[str], bool]) -> None:
        """Rewrite the cache as one file, without outdated records or those of removed jobs."""
        self.close()
        kept = [path for path in self._entries if not is_gone(path)]
        if len(self._files) <= 1 and len(kept) == self._lines:
            return
        old, self._files = self._files, []
        for path in kept:
            self._write(path)
        self.close()
        if self.problem:
            return
        for file in old:
            with suppress(OSError):
                if file.suffix == _CLOSED or file.stat().st_mtime < time.time() - _ABANDONED_S:
                    file.unlink()

    def _write(self, path: str) -> None:
        if self.problem:
            return
        try:
            if self._output is None:
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                name = f"{time.time_ns()}-{os.urandom(4).hex()}{_OPEN}"
                self._output = (self.directory / name).open("x", buffering=1)
            self._output.write(json.dumps([self._digest, path, *self._entries[path]]) + "\n")
        except OSError as error:
            self.problem = f"Results cannot be cached in {self.directory}: {error.strerror}."


def cache_home() -> Path:
    """Return the cache directory. Root avoids a user's, which sudo may leave in the environment."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    existing = next(filter(os.path.lexists, (chosen, *chosen.parents)))
    if os.geteuid() == 0 and existing.lstat().st_uid != 0:
        return Path(pwd.getpwuid(0).pw_dir, ".cache")
    return chosen


def digest_of(rules: Rules) -> str:
    """Hash the thresholds and the source code, which can change without a new version number."""
    digest = hashlib.blake2b(repr(rules.limits).encode(), digest_size=8)
    for path in sorted(Path(pymon.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
