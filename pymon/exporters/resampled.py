"""Resamples a run into the one table that every tracker gets: a row for each interval."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymon import schema
from pymon.analysis.model import Summary
from pymon.analysis.resampling import labelled_series, means_between
from pymon.analysis.training import read_logged
from pymon.arrays import Floats
from pymon.errors import PymonError
from pymon.run import Run
from pymon.text.words import printable

_STILL_ARRIVING_S = 30.0  # A running job's latest intervals may lack some nodes' rows.


class Key(NamedTuple):
    group: str  # "gpu", "host" or "train"
    source: str  # The GPU or node, and empty for "train"
    name: str

    def __str__(self) -> str:
        return printable("/".join(filter(None, self)))


class Interval(NamedTuple):
    number: int  # Counted from the job's first start, so that every export agrees on it
    elapsed_s: float  # At its end
    values: dict[Key, float]


def resample(
    run: Run, summary: Summary, whole_seconds: bool = False, most: float = math.inf
) -> Iterator[Interval]:
    """Return the intervals that have data, each with the schema's metrics and the logged ones.

    An interval is the run's own, or a multiple of it if there would be more than `most`.
    """
    interval_s = summary.quality.interval_s
    if summary.span is None or interval_s is None:
        if run.job:  # It has no samples, which must not stop the export of its array.
            return iter(())
        raise PymonError("The samples have no times, which a tracker needs. Give --interval.")
    if whole_seconds:
        interval_s = max(round(interval_s), 1)
    interval_s *= max(math.ceil((summary.run_time_s or 0) / interval_s / most), 1)
    origin = summary.span.start
    seconds = summary.span.seconds - (0 if summary.ended else _STILL_ARRIVING_S)
    spans = (np.array(attempt.span) - origin for attempt in summary.attempts)
    held = [np.arange(start // interval_s, end / interval_s) for start, end in spans]
    numbers = np.unique(np.concatenate(held)).astype(int)
    numbers = numbers[numbers < math.ceil(seconds / interval_s)]
    columns = dict(_sampled(run, origin + interval_s * numbers, interval_s))
    cells = np.array(list(columns.values())).reshape(len(columns), len(numbers))
    logged = _logged(run, origin, interval_s)

    def intervals() -> Iterator[Interval]:
        for number, row in zip(numbers.tolist(), cells.T, strict=True):
            readings = zip(columns, row.tolist(), strict=True)
            values = {key: value for key, value in readings if not math.isnan(value)}
            if values := values | logged.get(number, {}):
                yield Interval(number, round((number + 1) * interval_s, 3), values)

    return intervals()


def _sampled(run: Run, starts: Floats, interval_s: float) -> Iterator[tuple[Key, Floats]]:
    """Yield each metric's mean in each interval, or its total if the schema says SUM."""
    edges = np.column_stack([starts, starts + interval_s]).ravel()
    for table in ("gpu", "host"):
        for label, series in labelled_series(run, table):
            for column in schema.metrics(table):
                if (values := series[column.name]) is None or not len(edges):
                    continue
                if column.aggregate == schema.SUM:
                    values = values * interval_s / np.maximum(series.cover, 1e-9)
                means = means_between(series, values, edges)[::2]
                yield Key(table, label, column.name), means.round(3)


def _logged(run: Run, origin: float, interval_s: float) -> dict[int, dict[Key, float]]:
    """Map each interval's number to the last value of each training metric in it."""
    curves, steps = read_logged(run)
    named = [(name, curve.time, curve.values) for name, curve in curves.items()]
    if steps:
        named.append(("steps_done", steps.end, steps.done))
    logged: dict[int, dict[Key, float]] = defaultdict(dict)
    for name, times, values in named:
        key = Key("train", "", name)
        for time, value in zip(times.tolist(), values.tolist(), strict=True):
            logged[int((time - origin) // interval_s)][key] = value
    return logged
