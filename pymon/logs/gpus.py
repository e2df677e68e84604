"""Assigns each of a log's rows to a GPU: by its identifier, or else by the order of the rows."""

import itertools
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymon.arrays import Flags, Floats, Indices
from pymon.errors import LogError
from pymon.job import Gpu
from pymon.logs.names import BUS, JOB, NAME, SLOT, TIME
from pymon.logs.rows import ERROR, LINE, Columns
from pymon.logs.text import groups

TASK = "task "  # Starts the name of a node that is known only by the label that srun gave it
AT_ONCE_S = 0.25  # Rows that are closer than this were read together.
_IDENTIFIERS = ("gpu_uuid", "gpu_index", BUS)
_INDEX = re.compile(r"(?i)(?:gpu|cuda|card)?[ :_]?([0-9]{1,6})(?:\.0)?")
_MAX_GPUS = 20_000
_MOST_IN_A_ROUND = 16
_MOST_UNDER_A_HEADER = 8  # Without times, more rows between two headers may be one GPU's samples.
_ROWS_TO_COMPARE = 20_000
# These change slowly on one GPU, so they tell GPUs apart better than the volatile readings.
_STEADY = (NAME, "memory_total_mib", "memory_used_mib", "temperature_c", "power_limit_w")
_VOLATILE = ("util_pct", "power_w", "sm_clock_mhz", "memory_util_pct")
_UNSURE, _NO_TURNS = -1, -2  # In place of a row's turn


class GpuRows(NamedTuple):
    node: str | None
    gpu: Gpu
    rows: Indices


def find_gpus(
    columns: Columns, texts: list[str], given: int | None, notes: list[str]
) -> list[GpuRows]:
    """Return the GPUs in order of first appearance. Rows that belong to none are left out."""
    identifiers = [name for name in _IDENTIFIERS if _identifies_gpus(columns, name)]
    if ERROR in columns:
        _restore_identifiers(columns, identifiers)
    keys = _keys(columns, identifiers)
    turns = np.full(len(keys), _NO_TURNS, np.int8)
    if not identifiers:
        for rows in _rows_by_key(keys) if keys.any() else [slice(None)]:  # A slice copies nothing.
            of_node = {name: values[rows] for name, values in columns.items()}
            turns[rows] = _assign_turns(of_node, given, notes)
        keys *= 100
        keys += np.maximum(turns, 0)
        keys[turns == _UNSURE] = -1
    by_gpu = _rows_by_key(keys)
    if max(map(len, by_gpu), default=0) >= 20:
        # A line that two writers have spliced can name a GPU that never existed.
        by_gpu = [rows for rows in by_gpu if len(rows) > 1]

    def commonest(name: str, rows: Indices) -> str | None:
        codes = columns[name][rows[:99]] if name in columns else np.zeros(0)
        codes = codes[~np.isnan(codes)].astype(int)
        return texts[int(np.bincount(codes).argmax())] if len(codes) else None

    found = []
    for rows in sorted(by_gpu, key=lambda rows: rows[0]):
        label = commonest("gpu_index", rows) if "gpu_index" in identifiers else None
        uuid = commonest("gpu_uuid", rows) if "gpu_uuid" in identifiers else None
        index = int(turns[rows[0]]) if turns[rows[0]] >= 0 else None
        if number := _INDEX.fullmatch(label or ""):
            index, label = int(number[1]), None
        name, bus = commonest(NAME, rows), commonest(BUS, rows) or commonest(SLOT, rows)
        gpu = Gpu(index=index, uuid=uuid or label, name=name, pci_bus_id=bus)
        found.append(GpuRows(commonest("node", rows), gpu, rows))
    found = _merge_tasks(found)
    # The analysis tells GPUs apart by UUID, else by index. Shared logs often have UUIDs masked.
    if _has_duplicates(found):
        found = [own._replace(gpu=replace(own.gpu, uuid=None)) for own in found]
    if _has_duplicates(found):
        found = [own._replace(gpu=replace(own.gpu, index=n)) for n, own in enumerate(found)]
    if identifiers and given and given != len(found):
        notes.append("--gpus is ignored: the log names its GPUs.")
    return found


def split_by_job(columns: Columns, found: GpuRows, texts: list[str]) -> list[GpuRows]:
    """Split a GPU's rows by the column that names their job, if jobs ran at the same time."""
    if not {JOB, TIME} <= columns.keys() or found.gpu.uuid:
        return [found]
    if np.isnan(jobs := columns[JOB][found.rows]).any():
        return [found]
    parts = {texts[code]: found.rows[group] for code, group in groups(jobs.astype(np.intp))}
    spans = sorted((columns[TIME][own].min(), columns[TIME][own].max()) for own in parts.values())
    if not any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
        return [found]
    return [
        GpuRows(f"{found.node or ''} job {job}".lstrip(), found.gpu, own)
        for job, own in parts.items()
    ]


def _merge_tasks(found: list[GpuRows]) -> list[GpuRows]:
    """Keep one task's rows of a GPU that several of srun's tasks have logged, by its UUID."""
    kept: dict[object, GpuRows] = {}
    for place, own in enumerate(found):
        real = re.fullmatch(r"GPU-(?!0{8})[-0-9a-f]{36}", own.gpu.uuid or "")
        kept.setdefault(own.gpu.uuid if real and (own.node or "").startswith(TASK) else place, own)
    return list(kept.values())


def _has_duplicates(found: list[GpuRows]) -> bool:
    return len({(node, gpu.uuid or gpu.index) for node, gpu, _ in found}) < len(found)


def _identifies_gpus(columns: Columns, name: str) -> bool:
    """Reject a column that is mostly unknown, or that numbers the rows, as pandas' `index` does."""
    codes = columns.get(name)
    if codes is None or np.isnan(codes).mean() > 0.5:
        return False
    if name != "gpu_index" or len(codes) <= 64 or len(set(codes[:65].tolist())) < 65:
        return True
    count = len(np.unique(codes[: 3 * _MAX_GPUS]))
    if TIME not in columns:
        return 2 * count <= min(len(codes), 3 * _MAX_GPUS)
    # Many GPUs are read at nearly one time, whereas numbered rows follow at the log's interval.
    step = np.median(np.abs(np.diff(columns[TIME][:count])))
    return bool(step < AT_ONCE_S if 2 * count <= len(codes) else np.ptp(columns[TIME][:65]) == 0)


def _restore_identifiers(columns: Columns, identifiers: list[str]) -> None:
    """Fill in a lost GPU's UUID from its earlier rows, since nvidia-smi prints only its index."""
    for missing, known in itertools.permutations(identifiers, 2):
        codes = columns[missing]
        for rows in _rows_by_key(_keys(columns, [known])):
            unknown = np.isnan(codes[rows])
            if len(own := np.unique(codes[rows[~unknown]])) == 1:
                codes[rows[unknown]] = own[0]


def _keys(columns: Columns, identifiers: list[str]) -> Indices:
    """Number each combination of node and identifiers. A row that lacks all identifiers gets -1."""
    keys = np.zeros(len(columns[LINE]), np.intp)
    for name in ("node", *identifiers):
        if name in columns:
            codes = np.fmax(columns[name] + 1, 0).astype(np.intp)
            if keys.max() > 1 << 30:  # Renumber, or the product could overflow.
                keys = np.unique(keys, return_inverse=True)[1]
            keys = keys * (int(codes.max()) + 1) + codes
    if identifiers:
        keys[np.all([np.isnan(columns[name]) for name in identifiers], axis=0)] = -1
    return keys


def _rows_by_key(keys: Indices) -> list[Indices]:
    if keys.min() == keys.max() >= 0:
        return [np.arange(len(keys))]
    if len(np.unique(keys)) > _MAX_GPUS:
        raise LogError(
            f"It seems to name more than {_MAX_GPUS:,} GPUs, so a column is not what its name "
            "says. Name all columns with --columns, and write _ for one to ignore."
        )
    return [rows for key, rows in groups(keys) if key >= 0]


def _assign_turns(columns: Columns, given: int | None, notes: list[str]) -> Indices | int:
    """Number unnamed GPUs by their turn: nvidia-smi prints a round with one row for each."""
    time = columns.get(TIME)
    round_starts = (
        np.append(True, np.diff(columns[LINE]) > 1) if time is None else _after_pauses(time)
    )
    round_size = _usual_round_size(round_starts)
    if (count := given or _count_gpus(columns, round_size)) == 1:
        return _NO_TURNS
    if not given:
        notes.append(
            f"The log names no GPU, but its rows come {count} at a time, so they are numbered in "
            "that order. If that is wrong, give the number with --gpus."
        )
    if round_size == count:
        return _turns_by_round(round_starts, count)
    return _turns_by_similarity(columns, count)


def _count_gpus(columns: Columns, round_size: int) -> int:
    """Count the GPUs by the rows in a round. Refuse a log in which only readings suggest turns."""
    time = columns.get(TIME)
    if round_size > 1 and time is not None:
        if _fills_every_tick(time, round_size):
            raise _ambiguous(f"It has {round_size} rows for each tick of its clock", round_size)
        return round_size
    if 1 < round_size <= _MOST_UNDER_A_HEADER:
        return round_size
    if time is not None and len(np.unique(time[:1000])) > 0.9 * len(time[:1000]):
        steps = np.diff(time[:1000])
        if (
            not len(steps) or np.median(np.abs(steps)) > AT_ONCE_S
        ):  # Each row is a sample of its own.
            return 1
    for count in range(2, _MOST_IN_A_ROUND + 1):
        if readings_repeat(columns, count):
            raise _ambiguous(f"Its readings repeat every {count} rows", count)
    return 1


def _ambiguous(sign: str, count: int) -> LogError:
    return LogError(
        f"{sign}, and it names no GPU. Add --gpus {count} if that many GPUs take turns, or "
        "--gpus 1 if all rows are one GPU's. Next time, log `index` too."
    )


def readings_repeat(columns: Columns, count: int) -> bool:
    """Tell whether rows `count` apart are far more alike than adjacent ones."""
    if _lag_difference(columns, _STEADY, count) < 0.35:
        return True
    if columns.keys() & {"memory_used_mib", "temperature_c"}:
        return False
    # A workload can be periodic too, but it does not keep step with the log for long.
    lags = (count, count * max(1, min(25, len(columns[LINE]) // (3 * count))))
    return max(_lag_difference(columns, _VOLATILE, lag) for lag in lags) < 0.2


def _after_pauses(time: Floats) -> Flags:
    """Flag the rows that begin a round. Within one, nvidia-smi's times are milliseconds apart."""
    steps = np.abs(np.diff(time))
    pause = float(np.quantile(steps, 0.96, method="higher")) if len(steps) else 0.0
    if len(time) <= _MOST_IN_A_ROUND and pause < 0.05:  # The log is a single round.
        steps = np.zeros(len(steps))
    return np.append(True, steps > min(0.4 * pause, 0.5))


def _usual_round_size(round_starts: Flags) -> int:
    """Return the size of the rounds that hold most of the rows, or 1 if sizes are irregular."""
    sizes = np.diff(np.flatnonzero(round_starts), append=len(round_starts))
    size = int(np.bincount(np.minimum(sizes, 99)).argmax())
    regular = (sizes == size).sum() * size >= 0.6 * len(round_starts)
    return size if regular and size <= _MOST_IN_A_ROUND else 1


def clock_tick(time: Floats) -> float:
    """Return the coarsest usual unit of which the times are whole multiples."""
    since = time[:1000] - time[0]
    ticks = (60, 1, 0.1, 0.01)
    return next((t for t in ticks if np.abs(since / t - (since / t).round()).max() < 1e-3), 0.001)


def _fills_every_tick(time: Floats, round_size: int) -> bool:
    """Tell whether the rounds may be no more than the rows that fall in one tick of the clock."""
    times, sizes = np.unique(time[:_ROWS_TO_COMPARE], return_counts=True)
    ticks = (np.diff(times) / clock_tick(time)).round()
    # A loop that sleeps for a tick skips one now and then, and its rounds stay whole.
    skips = (ticks == 2).any() and (sizes[1:-1] == round_size).mean() > 0.95
    return bool(len(ticks) and np.quantile(ticks, 0.4) == 1 and not skips)


def _lag_difference(columns: Columns, names: tuple[str, ...], lag: int) -> float:
    """Compare rows `lag` apart with adjacent rows. Far below 1, the former are of the same GPU."""
    ratios = []
    for name in names:
        values = np.nan_to_num(columns.get(name, np.zeros(0))[:_ROWS_TO_COMPARE])
        adjacent = np.abs(np.diff(values))
        # A column that rarely changes says nothing about turns.
        if len(values) >= max(3 * lag, 8) and (adjacent > 0).mean() > 0.05:
            ratios.append(float(np.abs(values[lag:] - values[:-lag]).mean() / adjacent.mean()))
    return min(ratios, default=1.0)


def _turns_by_round(round_starts: Flags, count: int) -> Indices:
    """Number the rows of complete rounds, and of stretches between them that divide into rounds."""
    starts = np.flatnonzero(round_starts)
    complete = starts[np.diff(starts, append=len(round_starts)) == count]
    edges = np.unique(np.concatenate([[0, len(round_starts)], complete, complete + count]))
    sizes = np.diff(edges)
    sure = sizes % count == 0
    sure[-1] |= sizes[-1] < count and len(sizes) > 1  # The log may end in the middle of a round.
    turns = (np.arange(len(round_starts)) - np.repeat(edges[:-1], sizes)) % count
    return np.where(np.repeat(sure, sizes), turns, _UNSURE)


def _turns_by_similarity(columns: Columns, count: int) -> Indices:
    """Number the rows in turn, resuming after a skipped line with the most similar GPU."""
    turns = np.arange(len(columns[LINE])) % count
    breaks = (np.flatnonzero(np.diff(columns[LINE]) > 1) + 1).tolist()
    compared = [columns[name] for name in (*_STEADY, *_VOLATILE) if name in columns]
    if not breaks or not compared:
        return turns
    values = np.nan_to_num(np.stack(compared, axis=1))
    values /= values.std(axis=0) + 1e-9
    latest = np.full((count, len(compared)), np.nan)  # Each GPU's last row
    first = 0
    for start, end in itertools.pairwise([0, *breaks, len(turns)]):
        if not np.isnan(latest).any():
            head = values[start : min(end, start + count)]
            choices = (first + np.arange(count)[:, None] + np.arange(len(head))) % count
            first += int(np.abs(latest[choices] - head).sum(axis=(1, 2)).argmin())
        turns[start:end] = (first + np.arange(end - start)) % count
        tail = slice(max(start, end - count), end)
        latest[turns[tail]] = values[tail]
        first = int(turns[end - 1]) + 1
    return turns
