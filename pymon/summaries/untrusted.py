"""Summarises recordings that may be other users'. One that cannot be read is skipped."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from pymon.analysis.rules import Rules
from pymon.analysis.summarize import summarize
from pymon.slurm import queries as slurm
from pymon.store.description import Description, Recording, describe
from pymon.store.directories import Directory, mirror, skip_reason
from pymon.store.outcome import settle
from pymon.store.reading import read_as_it_is
from pymon.summaries.cache import Analysed
from pymon.summaries.workers import Result, in_workers


def analyse(
    directories: Sequence[Directory], rules: Rules, workers: int
) -> Iterator[tuple[Directory, Result]]:
    """Yield each result. Workers share the ulimits, so a job that hits one is retried alone."""
    with tempfile.TemporaryDirectory(prefix="pymon-") as scratch:
        work, files = partial(_results, rules=rules, scratch=scratch), attrgetter("files")
        retries = []
        for directory, result in in_workers(directories, work, workers, files):
            if result == "limited" and workers > 1:
                retries.append(directory)
            else:
                yield directory, result
        yield from in_workers(retries, work, 1, files)


def _results(
    batch: list[Directory], rules: Rules, scratch: str
) -> Iterator[tuple[int, Result | None]]:
    """Analyse private mirrors of the directories, with one query of Slurm for them all."""
    with ExitStack() as stack:
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        described = {}
        for index, directory in enumerate(batch):
            yield index, None
            try:
                described[index] = describe(mirror(directory, own / str(index), stack))
            except Exception as error:
                yield index, skip_reason(error)
        recordings = settle(list(described.values()))
        unsettled = _unsettled_ids(list(described.values()), recordings)
        for (index, about), recording in zip(described.items(), recordings, strict=True):
            yield index, None
            result: Result = "running"
            try:
                if recording.ended:
                    summary = summarize(read_as_it_is(recording), rules)
                    if summary.quality.damaged_files and not summary.quality.samples:
                        result = "damaged"
                    else:
                        result = Analysed.of(
                            replace(summary, path=Path(batch[index].path)),
                            "" if recording.awaited else batch[index].fingerprint,
                            is_settled=about.is_run or about.slurm_id not in unsettled,
                        )
                elif not about.has_streams or about.damaged_files:
                    result = "damaged"
            except Exception as error:
                result = skip_reason(error)
            yield index, result


def _unsettled_ids(descriptions: list[Description], recordings: list[Recording]) -> set[str]:
    """Return the ended jobs whose final state is unknown now, but may be known to sacct later."""
    ids = {
        about.slurm_id
        for about, recording in zip(descriptions, recordings, strict=True)
        if about.slurm_id and recording.ended and recording.job.state not in slurm.FINAL_STATES
    }
    answer = slurm.accounting(ids) if ids else slurm.QueryResult()
    return ids if answer.failure else ids & {row.raw_id for row in answer.rows}
