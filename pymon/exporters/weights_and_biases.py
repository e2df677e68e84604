"""A run as a W&B run whose id is the job's."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from pymon import layout
from pymon.analysis.arrays import Floats
from pymon.analysis.model import Summary
from pymon.analysis.training import read_logged
from pymon.errors import PymonError
from pymon.run import Run
from pymon.views.document import to_document
from pymon.views.report import panels
from pymon.views.report.reduction import means_between

_STILL_ARRIVING_S = 30.0
_AXIS = "elapsed_s"


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        wandb = import_module("wandb")
    except ImportError:
        wandb = None
    # Without the package, its own output folder in the working directory is imported instead.
    if not hasattr(wandb, "init"):
        raise PymonError(
            "wandb is not installed. In a Python environment of your own, run: "
            "pip install 'slurm-pymon[wandb]'"
        )
    return wandb


def export(run: Run, summary: Summary, project: str | None, offline: bool) -> str:
    """Returns where the run is.

    W&B's step is the number of the interval since the job first started. So exporting again,
    later or after a requeue, goes on where the last export stopped.
    """
    wandb = import_wandb()
    interval_s = summary.quality.interval_s
    if summary.span is None or interval_s is None:
        raise PymonError("The samples have no times, which W&B needs. Give --interval.")
    document = to_document(summary)
    offline |= os.environ.get("WANDB_MODE") in ("offline", "dryrun")
    try:
        target = wandb.init(
            id=layout.safe_name(summary.label)[:64],
            name=" ".join(filter(None, [summary.label, summary.job.name if summary.job else None])),
            project=project or os.environ.get("WANDB_PROJECT") or "pymon",
            config={"slurm": document["job"]} if document["job"] else None,
            **({"mode": "offline"} if offline else {"resume": "allow"}),
            # This machine is not the job's, so nothing of it belongs in the run.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                disable_git=True,
                x_disable_stats=True,
                x_disable_meta=True,
                x_save_requirements=False,
                save_code=False,
            ),
        )
        target.define_metric("*", step_metric=_AXIS)
        resumed_at = target.step
        for tick, row in _history(run, summary, interval_s):
            if tick >= resumed_at:
                target.log(row, step=tick, commit=True)
        target.summary["pymon"] = {
            "verdict": summary.verdict,
            "gpu_hours": document["gpu_hours"],
            "energy_wh": document["energy_wh"],
            "findings": {it.code: it.evidence for it in summary.findings},
        }
        place = (
            f"Upload it with: wandb sync {os.path.dirname(target.dir)}" if offline else target.url
        )
        target.finish()
    except wandb.Error as error:
        hint = "" if offline else " Run `wandb login`, or add --offline."
        raise PymonError(f"W&B refused the export: {error}{hint}") from None
    return str(place)


def _history(
    run: Run, summary: Summary, interval_s: float
) -> Iterator[tuple[int, dict[str, float]]]:
    assert summary.span
    origin, seconds = summary.span.start, summary.span.seconds
    count = math.ceil((seconds if summary.ended else seconds - _STILL_ARRIVING_S) / interval_s)
    starts = np.concatenate(
        [
            np.arange((it.span.start - origin) // interval_s, (it.span.end - origin) / interval_s)
            for it in summary.attempts
        ]
    )
    ticks = np.unique(starts[starts < count]).astype(int)
    edges = origin + interval_s * np.column_stack([ticks, ticks + 1]).ravel()
    columns: dict[str, Floats] = {}
    for group, sources, kinds in (
        ("gpu", panels.gpus_of(run), panels.GPU_KINDS),
        ("host", panels.hosts_of(run), panels.HOST_KINDS),
    ):
        for label, series in sources:
            for name in (name for kind in kinds for name in kind.columns):
                if (values := series[name]) is not None and len(edges):
                    key = f"{group}/{label.removeprefix('GPU ')}/{name}"
                    columns[key] = means_between(series, values, edges)[::2].round(3)
    logged: dict[int, dict[str, float]] = defaultdict(dict)
    curves, steps = read_logged(run)
    named = {f"train/{name}": curve for name, curve in curves.items()}
    for key, (times, values) in named.items():
        for time, value in zip(times.tolist(), values.tolist(), strict=True):
            logged[int((time - origin) // interval_s)][key] = value
    if steps:
        for time, done in zip(steps.end.tolist(), np.cumsum(steps.taken).tolist(), strict=True):
            logged[int((time - origin) // interval_s)]["train/steps_done"] = done
    cells = np.array(list(columns.values())).reshape(len(columns), len(ticks))
    for place, tick in enumerate(ticks.tolist()):
        readings = zip(columns, cells[:, place].tolist(), strict=True)
        if row := {key: it for key, it in readings if not math.isnan(it)} | logged.get(tick, {}):
            yield tick, {_AXIS: round((tick + 1) * interval_s, 3), **row}
