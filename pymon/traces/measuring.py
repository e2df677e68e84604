"""Turns a trace's events into its figures, and splits the GPUs' time by what filled it."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymon.errors import TraceError
from pymon.traces.events import NONE, Events, Kind, Rows
from pymon.traces.model import Split, Trace
from pymon.traces.operators import HostCalls, totals
from pymon.traces.spans import Intervals

# Python takes some tens of microseconds to launch a kernel. A gap of this length is something else.
LONGEST_LAUNCH_GAP_US = 1000.0
_COLLECTIVE = re.compile(r"^(void )?([nr]ccl|msccl)", re.IGNORECASE)
_HOST_COLLECTIVE = re.compile(r"^gloo:")
_PAGEABLE = re.compile(r"Pageable")
_WITH_WORKERS, _WITHOUT_WORKERS = re.compile("MultiProcessing"), re.compile("SingleProcess")
_UNIX_TIMES_S = (1e9, 4e9)  # Other clocks count from the boot, or from the profiler's start.


def measure(path: Path, events: Events) -> Trace:
    rows = events.take_rows()
    if not rows["length"].any():
        raise TraceError(
            "has no operators or kernels. Run the work while the profiler is on, "
            "and with a schedule, call step() until it has reached an active step."
        )
    first = float(rows["start"][0])
    rows["start"] -= first
    window = Intervals.between(0.0, float((rows["start"] + rows["length"]).max()))
    names = [name.encode(errors="backslashreplace").decode() for name in events.names]
    kernels, copies, loads, steps = (
        rows[rows["kind"] == kind] for kind in (Kind.KERNEL, Kind.COPY, Kind.LOADER, Kind.STEP)
    )
    host = HostCalls(rows, names)
    del rows
    launches = host.launches(kernels)
    launchers = host.rows["lane"][launches[launches != NONE]]
    threads = np.union1d(launchers, np.append(steps["lane"], np.array(events.python_threads, int)))
    # Nothing shows that a GPU waits for a thread that only prefetches.
    loading = Intervals.of(loads[np.isin(loads["lane"], threads)] if len(launchers) else loads)

    is_collective = _named(_COLLECTIVE, kernels, names)
    labels, splits, pauses = list(events.lanes), {}, []
    for gpu in np.unique((kernels if len(kernels) else copies)["lane"]):
        is_here = kernels["lane"] == gpu
        work = kernels[is_here & ~is_collective], kernels[is_here], copies[copies["lane"] == gpu]
        compute, busy, copying = map(Intervals.of, work)
        split, paused = _split(window, compute, busy, copying, loading, has_steps=len(steps) > 0)
        splits[str(labels[gpu])] = split
        pauses.append(paused)

    start_s = (events.origin_s or 0.0) + first / 1e6
    in_gloo = host.rows[_named(_HOST_COLLECTIVE, host.rows, names)]
    return Trace(
        path=path,
        profiler=events.profiler,
        rank=events.rank,
        world_size=events.world_size,
        start_s=start_s if _UNIX_TIMES_S[0] < start_s < _UNIX_TIMES_S[1] else None,
        duration_s=window.total / 1e6,
        gpu_name=events.gpu_name,
        gpu_busy_s={gpu: split.compute + split.communication for gpu, split in splits.items()},
        steps=len(steps),
        step_s=float(np.median(steps["length"])) / 1e6 if len(steps) else None,
        split=Split(*map(sum, zip(*splits.values(), strict=True))) if splits else None,
        loader_wait_s=Intervals.of(loads).total / 1e6 if len(loads) else None,
        loader_has_workers=_has_workers(loads, names),
        host_communication_s=Intervals.of(in_gloo).total / 1e6,
        pageable_copies_s=float(copies["length"][_named(_PAGEABLE, copies, names)].sum()) / 1e6,
        has_python_calls=events.has_python_calls,
        kernels=totals(kernels["name"], kernels["length"], names),
        operators=host.operators(kernels, launches),
        paused_in=host.during(pauses, np.union1d(threads, in_gloo["lane"])),
    )


def _split(
    window: Intervals,
    compute: Intervals,
    busy: Intervals,
    copying: Intervals,
    loading: Intervals,
    has_steps: bool,
) -> tuple[Split, Intervals]:
    """Split one GPU's time, and give its long pauses. Each part takes from what is left."""
    active = busy | copying
    is_starting = len(busy.starts) and not has_steps
    startup = Intervals.between(0.0, busy.starts[0] if is_starting else 0.0)
    gaps = (window - active).shorter_than(LONGEST_LAUNCH_GAP_US)
    left, parts = window, []
    for spans in (compute, busy, copying, loading, startup, gaps):
        before, left = left.total, left - spans
        parts.append(max(before - left.total, 0.0))
    return Split(*(round(part, 3) / 1e6 for part in [*parts, left.total])), left


def _has_workers(loads: Rows, names: list[str]) -> bool | None:
    """Tell whether the loader that took most of the time has worker processes."""
    with_workers, without = (
        loads["length"][_named(pattern, loads, names)].sum()
        for pattern in (_WITH_WORKERS, _WITHOUT_WORKERS)
    )
    return bool(with_workers > without) if with_workers or without else None


def _named(pattern: re.Pattern[str], rows: Rows, names: list[str]) -> NDArray[np.bool_]:
    return np.isin(rows["name"], [n for n, name in enumerate(names) if pattern.search(name)])
