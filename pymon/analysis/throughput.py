"""Turns a rate that a run logged, such as samples per second, into the whole job's throughput."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pymon.analysis.model import Summary
from pymon.analysis.spans import Span
from pymon.analysis.training import Curve, mean_power_w
from pymon.arrays import floats, repeated
from pymon.run import Run

_WORK = "sample|token|tok|image|img|example|frame|sequence|seq"
_RATE = re.compile(rf"({_WORK})s?[_/ ](per[_ ])?s(ec(ond)?)?$|throughput$", re.IGNORECASE)
_WARM = 0.9  # Warm-up ends with the first value that reaches this share of the later median.


class Rate(NamedTuple):
    per_s: float
    energy_j: float | None  # For each sample, token or whatever the rate counts
    ranks_added: int  # How many ranks' rates were added up


def likely_rate(names: Iterable[str]) -> str | None:
    """Find the metric whose name says that it is a rate of work. Evaluation's does not count."""
    rates = (name for name in names if _RATE.search(name))
    return next((name for name in rates if not re.search("val|test", name, re.IGNORECASE)), None)


def unit_of(metric: str) -> str:
    """Say what a rate counts: `token` for `train/tokens_per_s`, and by default `sample`."""
    found = re.search(f"{_WORK}|step", metric, re.IGNORECASE)
    return found[0].lower() if found else "sample"


def rate_of(run: Run, summary: Summary, metric: str, per: str = "rank") -> Rate | None:
    """Average a logged rate after its warm-up. `per` says whose it is: a rank's, GPU's or job's."""
    attempts = _curves(run, metric)
    if not attempts:
        return None
    attempt = max(attempts, key=lambda n: (max(len(curve.time) for curve in attempts[n]), n))
    curves, gpus = attempts[attempt], summary.gpus_in(attempt)
    rates, spans = zip(*map(_steady, curves), strict=True)
    added = len(rates) if per == "rank" and not _are_copies(curves) else 1
    count = ((run.job and run.job.gpus) or len(gpus)) if per == "gpu" else added
    if (per_s := float(np.mean(rates)) * count) <= 0:
        return None
    span = max(spans, key=lambda span: span.seconds)
    watts = mean_power_w(run, gpus, *span)
    return Rate(per_s, None if watts is None else watts / per_s, added)


def _curves(run: Run, metric: str) -> dict[int, list[Curve]]:
    """Read the metric's curve from each rank, by attempt."""
    found = defaultdict(list)
    wanted = repeated(metric.encode(errors="replace").decode(), 1)
    numeric = ("time", "attempt", "rank", "value", "step")
    by_node: dict[str | None, list[pa.Table]] = defaultdict(list)
    for node, rows in run.scan_parts("metrics", ["name", *numeric]):
        by_node[node].append(rows.filter(pc.is_in(rows["name"], value_set=wanted)))
    for own in map(pa.concat_tables, by_node.values()):
        time, attempt, rank, value, step = (floats(own[c]) for c in numeric)
        known = np.flatnonzero(~np.isnan(time + value))
        known = known[np.argsort(time[known], kind="stable")]
        attempt, rank = np.nan_to_num(attempt[known]), np.nan_to_num(rank[known], nan=-1)
        for number in np.unique(attempt):
            for each in np.unique(rank[attempt == number]):
                places = known[(attempt == number) & (rank == each)]
                found[int(number)].append(Curve(time[places] / 1000, value[places], step[places]))
    return found


def _steady(curve: Curve) -> tuple[float, Span]:
    """Give the mean after warm-up, and its span. Weighting by time makes it work over time."""
    time, values, _ = curve
    if len(values) == 1:
        return float(values[0]), Span(time[0], time[0])
    half = len(values) // 2
    is_warm = values[1 : half + 1] >= _WARM * np.median(values[half:])
    first = 1 + int(is_warm.argmax()) if is_warm.any() else half
    seconds = np.diff(time[first - 1 :])
    # Lines that arrived in bursts have no times of their own.
    weights = seconds if np.count_nonzero(seconds) > len(seconds) / 1.5 else None
    return float(np.average(values[first:], weights=weights)), Span(time[first - 1], time[-1])


def _are_copies(curves: list[Curve]) -> bool:
    """Tell whether all ranks logged the same changing values, as they do after an all-reduce."""
    count = min(len(curve.values) for curve in curves)
    first = curves[0].values[:count]
    changes = len(np.unique(first)) > max(count / 2, 2)
    return changes and all(np.array_equal(curve.values[:count], first) for curve in curves)
