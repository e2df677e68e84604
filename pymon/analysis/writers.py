"""Chooses whose logged rows to analyse, and reads only those.

Every rank of a long job may log the same metrics, which can be more than a login node has memory
for. So one pass counts each writer's rows, and a second keeps those of the few that logged most.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pymon.arrays import Floats, Indices, floats
from pymon.run import Run

_COLUMNS = ("time", "attempt", "rank", "step", "name", "value")
_MOST_METRICS, _MOST_RANKS = 200, 16  # Per node. These bound the work on a job that logs a lot.
_MOST_ROWS_KEPT = 500_000  # A smaller table is not read twice.

_Writer = tuple[str | None, int, int]  # Its node, attempt and rank
_Part = tuple[str | None, pa.Table]


class Rows(NamedTuple):
    time: Floats  # In milliseconds
    step: Floats
    value: Floats
    codes: Floats  # A number for each name, and NaN for a row that only has a step


@dataclass
class _Tally:
    by_code: Counter[int] = field(default_factory=Counter)
    changes: Counter[int] = field(default_factory=Counter)  # Of the step, in each metric's rows
    last_steps: dict[int, float] = field(default_factory=dict)


def telling_writers(run: Run) -> Iterator[tuple[int, dict[int, str], Rows]]:
    """Yield each writer that logged a metric most often, or the most steps, in its attempt.

    Each comes as its attempt, the names that it is best for by their codes, and its rows.
    """
    codes: dict[str | None, dict[str, int]] = defaultdict(dict)  # By node and name
    tallies: dict[_Writer, _Tally] = defaultdict(_Tally)
    kept: list[_Part] = []
    count = 0
    for part in run.scan_parts("metrics", _COLUMNS):
        count += len(part[1])
        kept = [*kept, part] if count <= _MOST_ROWS_KEPT else []
        for writer, rows in _split([part], codes):
            _count(tallies[writer], rows)
    chosen = _choose(tallies, codes)
    pieces: dict[_Writer, list[Rows]] = {writer: [] for writer in chosen}
    again = kept if count <= _MOST_ROWS_KEPT else run.scan_parts("metrics", _COLUMNS)
    for writer, rows in _split(again, codes):
        if writer in chosen:
            pieces[writer].append(rows)
    for writer, names in chosen.items():
        if own := pieces.pop(writer):
            rows = Rows(*map(np.concatenate, zip(*own, strict=True)))
            del own
            yield writer[1], names, rows


def _split(
    parts: Iterable[_Part], codes: dict[str | None, dict[str, int]]
) -> Iterator[tuple[_Writer, Rows]]:
    """Split each part by writer, and number the names that are new on its node."""
    for node, rows in parts:
        encoded, known = rows["name"].combine_chunks().dictionary_encode(), codes[node]
        numbers = [known.setdefault(name, len(known)) for name in encoded.dictionary.to_pylist()]
        indices = np.nan_to_num(floats(pa.chunked_array([encoded.indices])), nan=-1)
        named = np.array([*numbers, np.nan])[indices.astype(int)]
        whole = Rows(floats(rows["time"]), floats(rows["step"]), floats(rows["value"]), named)
        attempts = np.nan_to_num(floats(rows["attempt"]))
        ranks = np.nan_to_num(floats(rows["rank"]), nan=-1)
        for during in _groups(attempts):
            for own in _groups(ranks[during]):
                places = during[own]
                writer = node, int(attempts[places[0]]), int(ranks[places[0]])
                yield writer, Rows(*(column[places] for column in whole))


def _groups(keys: Floats) -> list[Indices]:
    """List the positions of each distinct key, in their order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def _count(tally: _Tally, rows: Rows) -> None:
    codes = np.nan_to_num(rows.codes, nan=-1)
    for places in _groups(codes):
        code, steps = int(codes[places[0]]), rows.step[places]
        tally.by_code[code] += len(places)
        if len(steps := steps[~np.isnan(steps)]):
            before = tally.last_steps.get(code, np.nan)
            tally.changes[code] += int(np.count_nonzero(np.diff(steps, prepend=before)))
            tally.last_steps[code] = steps[-1]


def _choose(
    tallies: dict[_Writer, _Tally], codes: dict[str | None, dict[str, int]]
) -> dict[_Writer, dict[int, str]]:
    """Find the best writer for each attempt's steps and each of its names. Of equals, the first."""
    best: dict[tuple[int, str | None], tuple[int, _Writer]] = {}
    ranks: Counter[tuple[str | None, int]] = Counter()
    nodes = {node: place for place, node in enumerate(codes)}
    writers = sorted(tallies, key=lambda writer: (nodes[writer[0]], *writer[1:]))
    for writer in writers:
        (node, attempt, _), tally = writer, tallies[writer]
        ranks[node, attempt] += 1
        if ranks[node, attempt] > _MOST_RANKS:
            continue
        counts: dict[str | None, int] = {None: max(tally.changes.values(), default=0)}
        named = list(codes[node].items())[:_MOST_METRICS]
        counts |= {name: tally.by_code[code] for name, code in named}
        for name, count in counts.items():
            if count > best.get((attempt, name), (0, writer))[0]:
                best[attempt, name] = count, writer
    winners = {writer for _, writer in best.values()}
    chosen: dict[_Writer, dict[int, str]] = {writer: {} for writer in writers if writer in winners}
    for (_, name), (_, writer) in best.items():
        if name is not None:
            chosen[writer][codes[writer[0]][name]] = name
    return chosen
