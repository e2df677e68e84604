"""Summarises the recordings that a user has named or listed. Any error in one is raised."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from pymon.analysis.model import Summary
from pymon.analysis.rules import Rules
from pymon.analysis.summarize import summarize
from pymon.errors import PymonError
from pymon.run import Progress, Run
from pymon.slurm.queries import FINAL_STATES
from pymon.store.description import Recording
from pymon.store.directories import fingerprint_of
from pymon.store.lookup import sampled_recordings
from pymon.store.reading import open_run, read_as_it_is
from pymon.summaries.cache import Analysed, Cache
from pymon.summaries.workers import in_workers

_FEWEST_FOR_WORKERS = 20


def summarize_tasks(
    paths: Sequence[Path], rules: Rules, rate: str | None, workers: int, progress: Progress
) -> list[Summary]:
    """Summarise an array's tasks. With more than one of `workers`, this process forks."""
    found: dict[Path, Summary] = {}
    with closing(Cache(rules)) as cache:
        unsure: dict[Path, Summary] = {}
        for path in paths:
            kept = cache.get(str(path), fingerprint_of(path))
            if kept and kept.summary.job and _has_rate(kept.summary, rate):
                is_final = kept.summary.job.state in FINAL_STATES
                (found if is_final else unsure)[path] = kept.summary
        waiting = []
        others = [path for path in paths if path not in found]
        for recording in sampled_recordings(others, required=not found):
            if _is_current(unsure.get(recording.path), recording):
                found[recording.path] = unsure[recording.path]
            else:
                waiting.append(recording)
        analyse = partial(_analyse, rules=rules, rate=rate, opened=open_run)
        for done, (recording, analysed) in enumerate(_each(waiting, analyse, workers), 1):
            cache.put(str(recording.path), analysed)
            found[recording.path] = analysed.summary
            progress(done, len(waiting))
    return [found[path] for path in paths if path in found]


def summarize_listed(recordings: Sequence[Recording], rules: Rules) -> Iterator[Summary | None]:
    """Summarise each without sealing it. Yield None for one that cannot be read."""
    with closing(Cache(rules)) as cache:
        for recording in recordings:
            path = str(recording.path)
            kept = cache.get(path, fingerprint_of(recording.path))
            if not (kept and _is_current(kept.summary, recording)):
                try:
                    cache.put(path, kept := _analyse(recording, rules, None, read_as_it_is))
                except (PymonError, OSError):
                    kept = None
            yield kept.summary if kept else None


def _has_rate(summary: Summary, rate: str | None) -> bool:
    logged = summary.training.metrics if summary.training else ()
    return rate in summary.rates or all(metric.name != rate for metric in logged)


def _is_current(summary: Summary | None, recording: Recording) -> bool:
    """Tell whether Slurm has said nothing new of the job since it was summarised."""
    return summary is not None and recording.ended and summary.job == recording.job


def _analyse(
    recording: Recording, rules: Rules, rate: str | None, opened: Callable[[Recording], Run]
) -> Analysed:
    run = opened(recording)
    # Opening may have sealed it. The note on awaited rows changes with time, so is not cached.
    fingerprint = "" if recording.awaited else fingerprint_of(recording.path)
    return Analysed.of(
        summarize(run, rules, rate), fingerprint, recording.job.state in FINAL_STATES
    )


def _each(
    recordings: list[Recording], analyse: Callable[[Recording], Analysed], workers: int
) -> Iterator[tuple[Recording, Analysed]]:
    """Use workers where they pay. What fails in one is done again here, to raise its error."""

    def work(batch: list[Recording]) -> Iterator[tuple[int, Analysed | None]]:
        for index, recording in enumerate(batch):
            yield index, None
            yield index, analyse(recording)

    left = {recording.path: recording for recording in recordings}
    if workers > 1 and len(recordings) >= _FEWEST_FOR_WORKERS:
        with suppress(OSError):  # The ulimits allow no worker.
            for recording, result in in_workers(recordings, work, workers):
                if isinstance(result, Analysed):
                    yield left.pop(recording.path), result
    yield from ((recording, analyse(recording)) for recording in left.values())
