"""Charges time to operators: their own on the CPU, and that of the kernels that they launch."""

import numpy as np
from numpy.typing import NDArray

from pymon.traces.events import NONE, Kind, Rows
from pymon.traces.model import Operator, Total
from pymon.traces.spans import Intervals, Times

Indices = NDArray[np.intp]

_NOISE_US = 0.001  # What subtracting rounded times can leave


class HostCalls:
    """The operators and runtime calls of every thread, each with the one that it ran inside."""

    def __init__(self, rows: Rows, names: list[str]) -> None:
        rows = rows[np.isin(rows["kind"], [Kind.OPERATOR, Kind.LOADER, Kind.CALL])]
        self.rows = rows[np.argsort(rows["lane"], kind="stable")]
        self._names = names
        self._is_operator = self.rows["kind"] != Kind.CALL
        self._ends = self.rows["start"] + self.rows["length"]
        self._parents = _parents(self.rows["lane"], self.rows["start"], self._ends)
        # The nearest operator around each, which may be beyond other calls
        self._callers = self._parents.copy()
        while (in_call := (self._callers != NONE) & ~self._is_operator[self._callers]).any():
            self._callers[in_call] = self._callers[self._callers[in_call]]

    def launches(self, kernels: Rows) -> Indices:
        """Find the call that launched each kernel, or NONE."""
        calls = np.flatnonzero(~self._is_operator & (self.rows["launch"] != NONE))
        if not len(calls):
            return np.full(len(kernels), NONE)
        calls = calls[np.argsort(self.rows["launch"][calls], kind="stable")]
        ids = self.rows["launch"][calls]
        places = np.searchsorted(ids, kernels["launch"]).clip(max=len(ids) - 1)
        return np.where(ids[places] == kernels["launch"], calls[places], NONE)

    def operators(self, kernels: Rows, launches: Indices) -> tuple[Operator, ...]:
        owners = kernels["operator"].copy()
        callers = np.append(self._callers, NONE)[launches]
        owners[callers != NONE] = self.rows["name"][callers[callers != NONE]]
        kernel_counts, gpu_s = _by_name(owners, kernels["length"], self._names)
        own = _without_children(self.rows["length"] * self._is_operator, self._callers)
        counts, cpu_s = _by_name(
            np.where(self._is_operator, self.rows["name"], NONE), own, self._names
        )
        counts = np.where(counts, counts, kernel_counts)  # XLA's operators are seen only on GPUs.
        total_s = gpu_s if len(kernels) else cpu_s
        return tuple(
            Operator(self._names[n], int(counts[n]), *map(float, (total_s[n], gpu_s[n], cpu_s[n])))
            for n in np.lexsort((-cpu_s, -total_s))
            if counts[n]
        )

    def during(self, pauses: list[Intervals], threads: Indices) -> tuple[Total, ...]:
        """Say which calls these threads were in during the pauses of the average GPU.

        Threads can be in the same call at once, so each name has the time of its busiest thread.
        """
        overlap = np.zeros(len(self.rows))
        for spans in pauses:
            overlap += spans.within(self.rows["start"], self._ends) / len(pauses)
        own = _without_children(overlap, self._parents) * np.isin(self.rows["lane"], threads)
        busiest: dict[str, Total] = {}
        cuts = np.flatnonzero(np.diff(self.rows["lane"])) + 1
        for ids, times in zip(np.split(self.rows["name"], cuts), np.split(own, cuts), strict=True):
            for total in totals(ids[times > _NOISE_US], times[times > _NOISE_US], self._names):
                if total.total_s > busiest.setdefault(total.name, total).total_s:
                    busiest[total.name] = total
        return tuple(sorted(busiest.values(), key=lambda total: -total.total_s))


def totals(name_ids: Indices, lengths: Times, names: list[str]) -> tuple[Total, ...]:
    """Add up events by name, with the most time first."""
    counts, seconds = _by_name(name_ids, lengths, names)
    order = np.argsort(-seconds, kind="stable")
    return tuple(
        Total(names[n], int(counts[n]), float(seconds[n])) for n in order[counts[order] > 0]
    )


def _by_name(name_ids: Indices, lengths: Times, names: list[str]) -> tuple[Indices, Times]:
    known = name_ids != NONE
    counts = np.bincount(name_ids[known], minlength=len(names))
    return counts, np.bincount(name_ids[known], lengths[known], len(names)) / 1e6


def _without_children(times: Times, parents: Indices) -> Times:
    is_child = parents != NONE
    return np.maximum(times - np.bincount(parents[is_child], times[is_child], len(times)), 0.0)


def _parents(lanes: Indices, starts: Times, ends: Times) -> Indices:
    """Find the event around each. The events are in order of thread, and then of start."""
    parents = np.full(len(lanes), NONE)
    # Times are rounded, so an event can stick out of its parent. Its middle does not.
    middles, ends_view = ((starts + ends) / 2).data, ends.data
    parents_view, first = parents.data, 0
    for stop in [*np.flatnonzero(np.diff(lanes)) + 1, len(lanes)]:
        for index in range(first + 1, stop):
            around, middle = index - 1, middles[index]
            while around != NONE and ends_view[around] < middle:
                around = parents_view[around]
            parents_view[index] = around
        first = stop
    return parents
