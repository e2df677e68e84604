"""Defines `JobSpec`, through which the commands and the API load and summarise a JOB argument."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pymon import logs
from pymon.config import load_config

if TYPE_CHECKING:  # The rest is imported when it is needed, which keeps --help quick.
    from pymon.analysis.model import Summary
    from pymon.analysis.rules import Rules
    from pymon.job import Folder, JobArgument
    from pymon.logs.options import LogOptions
    from pymon.run import Progress, Run

_FEWEST_CACHED = 100  # Tasks


def site_rules() -> Rules:
    """Return the configured thresholds and advice, with any problems found in the settings."""
    from pymon.analysis.rules import Rules

    return Rules.of_site(load_config())


def _silent(done: int, total: int | None) -> None:
    pass


@dataclass
class JobSpec:
    """A job or a log as the user named it, with where to look for it and how to read it."""

    job: JobArgument = None
    cluster: str | None = None
    root: Folder | None = None
    log: LogOptions | None = None
    _runs: list[Run] = field(default_factory=list, init=False)

    @property
    def is_log(self) -> bool:
        return logs.is_log(self.job)

    def load(self, progress: Progress = _silent) -> list[Run]:
        """Load the log, or a run for each of the job's tasks, parts or commands. Only once."""
        if self._runs:
            return self._runs
        if isinstance(self.job, str | os.PathLike) and self.is_log:
            from pymon.logs.reading import read_log

            self._runs = [read_log(self.job, self.log, progress)]
        else:
            from pymon.store.lookup import sampled_recordings
            from pymon.store.reading import open_runs

            self._runs = open_runs(sampled_recordings(self._directories))
        return self._runs

    def summarize(
        self, rate: str | None = None, workers: int = 1, progress: Progress = _silent
    ) -> Summary:
        """Summarise the job. A large array's tasks are cached, unless they have been loaded."""
        from pymon.analysis.summarize import combine, summarize_all

        rules = site_rules()
        tasks = [] if self._runs or self.is_log else self._directories
        # Commands are judged together, since they may have recorded the same GPU.
        if len(tasks) < _FEWEST_CACHED or not all(path.name.isdecimal() for path in tasks):
            return summarize_all(self.load(progress), rules, rate)
        from pymon.summaries.own import summarize_tasks

        return combine(summarize_tasks(tasks, rules, rate, workers, progress), rules)

    @cached_property
    def _directories(self) -> list[Path]:
        from pymon.store.lookup import locate

        return locate(self.job, self.cluster, self.root)
