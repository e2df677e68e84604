"""Reads a run's metrics for each GPU and node, and averages them over intervals.

Plots and exporters share this, so that they agree on names and numbers.
"""

from collections.abc import Iterator

import numpy as np

from pymon import schema
from pymon.analysis.allocation import tell_apart
from pymon.analysis.gpu_names import gpu_label
from pymon.analysis.model import GpuSummary
from pymon.analysis.series import AXIS_COLUMNS, Series, gpu_series, whole_series
from pymon.arrays import Floats, running_total
from pymon.run import Run


def labelled_series(run: Run, table: str, *extra_columns: str) -> Iterator[tuple[str, Series]]:
    """Yield the label and metrics of each GPU or node, for the table "gpu" or "host"."""
    columns = [*AXIS_COLUMNS, *(column.name for column in schema.metrics(table)), *extra_columns]
    interval_s = max((node.interval_s for node in run.nodes if node.interval_s), default=None)
    if table == "host":
        for node, rows in run.scan(table, columns):
            if len(rows):
                yield node or "host", whole_series(rows, interval_s)
        return
    others = run.other_gpus
    parents = {gpu.uuid: gpu.mig_parent_uuid for node in run.nodes for gpu in node.gpus}
    for node, rows in run.scan(table, ["gpu_index", "gpu_uuid", *columns]):
        own = (gpu for gpu in gpu_series(rows, interval_s) if gpu[0] not in others)
        found = sorted(own, key=lambda gpu: gpu[1] or 0)
        gpus = [
            GpuSummary(
                node=node,
                index=index,
                uuid=uuid,
                mig_parent_uuid=parents.get(uuid),
                attempts=tuple(series.attempts),
            )
            for uuid, index, series in found
        ]
        for gpu, (_, _, series) in zip(tell_apart(gpus), found, strict=True):
            yield gpu_label(gpu), series


def means_between(series: Series, values: Floats, edges: Floats) -> Floats:
    """Average `values` between each pair of times. Under a tenth observed gives NaN."""
    weights = np.where(np.isnan(values), 0.0, series.cover)
    times = np.column_stack([series.start, series.end]).ravel()

    def between(amounts: Floats) -> Floats:
        return np.diff(np.interp(edges, times, np.repeat(running_total(amounts), 2)[1:-1]))

    known = between(weights)
    observed = known > 0.1 * np.diff(edges)
    return between(np.nan_to_num(values) * weights) / np.where(observed, known, np.nan)
