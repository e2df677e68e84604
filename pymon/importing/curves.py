"""Compares a file's curves with those of a recording, to name them and to find what is new."""

import math
import re
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pymon.run import Run
from pymon.training.lines import metric_name

# Two loggers get one value at nearly one time. Beyond this, a step's number has come round again.
_SAME_VALUE_WITHIN_MS = 60_000
# The share by which one value differs when it is stored in single precision, and when it is printed
_STORED, _PRINTED = 1e-6, 0.01
# Directories that hold a part of one run, as Keras's do
SPLIT = re.compile(r"(train|training|val|valid|validation|eval|evaluation|test)")


class Point(NamedTuple):
    time_ms: int
    step: int | None
    value: float | None


class Scalars(NamedTuple):
    """The curves of one file by their tags, and what its reader has to say of it."""

    curves: dict[str, list[Point]]
    notes: list[str]


def point(time_s: float, step: float | None, value: float | None) -> Point:
    """Make a point that holds what `pymon.log` would have recorded."""
    return Point(
        round(time_s * 1000),
        int(step) if step is not None and 0 <= step < 1e18 else None,
        value if value is not None and abs(value) < 1e99 else None,
    )


@dataclass
class RecordedCurve:
    """One metric in one attempt, from the process that logged it most: the one that is shown."""

    node: str | None = None
    rank: int | None = None
    points: list[Point] = field(default_factory=list)

    def lacks(self, points: Sequence[Point]) -> list[Point]:
        """Return the points that it does not have. Each of its own stands for at most one."""
        return self._match(points)[1]

    def agrees_with(self, points: Sequence[Point], tolerance: float) -> bool | None:
        """Tell whether most values at the same steps are equal. None: it has no such steps."""
        pairs = self._match(points)[0]
        equal = sum(
            own.value == other.value
            or math.isclose(own.value or math.inf, other.value or 0, rel_tol=tolerance)
            for own, other in pairs
        )
        return 2 * equal > len(pairs) if pairs else None

    def _match(self, points: Sequence[Point]) -> tuple[list[tuple[Point, Point]], list[Point]]:
        if not self.points:
            return [], list(points)
        own, new = sorted(self.points, key=_time), sorted(points, key=_time)
        keys: list[Callable[[Point], Hashable]] = [
            lambda each: each,
            lambda each: (each.time_ms, each.step),
        ]
        if all(any(each.step is not None for each in side) for side in (own, new)):
            keys.append(lambda each: each.step)
        else:
            keys.append(_in_single_precision)
        pairs: list[tuple[Point, Point]] = []
        for key in keys:
            if own and new:
                own, new = _pair_off(own, new, key, pairs)
        return pairs, new


def _time(each: Point) -> int:
    return each.time_ms


def _in_single_precision(each: Point) -> Hashable:
    """Round a value as TensorBoard's writers do."""
    value = each.value
    return struct.pack("f", value) if value is not None and abs(value) < 1e38 else value


def _pair_off(
    own: list[Point],
    new: list[Point],
    key: Callable[[Point], Hashable],
    pairs: list[tuple[Point, Point]],
) -> tuple[list[Point], list[Point]]:
    """Add to `pairs` the points with one key at nearly one time. Return the rest of each side."""
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for place, each in enumerate(own):
        waiting[key(each)].append(place)
    paired, unpaired = set(), []
    for each in new:
        places = waiting.get(key(each))
        while places and own[places[0]].time_ms < each.time_ms - _SAME_VALUE_WITHIN_MS:
            places.popleft()
        if places and own[places[0]].time_ms <= each.time_ms + _SAME_VALUE_WITHIN_MS:
            paired.add(places[0])
            pairs.append((own[places.popleft()], each))
        else:
            unpaired.append(each)
    return [each for place, each in enumerate(own) if place not in paired], unpaired


class Recorded:
    """A recording's metrics, each read when it is first asked for."""

    def __init__(self, run: Run) -> None:
        self._rows = run.metrics
        self._names = set(self._rows["name"].unique().to_pylist())
        self._curves: dict[tuple[str, int], RecordedCurve] = {}

    def curve(self, name: str, attempt: int) -> RecordedCurve:
        if (name, attempt) not in self._curves:
            by_writer = self._by_writer(name, attempt) if name in self._names else ()
            most = max(by_writer, key=lambda curve: len(curve.points), default=RecordedCurve())
            self._curves[name, attempt] = most
        return self._curves[name, attempt]

    def _by_writer(self, name: str, attempt: int) -> Iterator[RecordedCurve]:
        rows = self._rows.filter((pc.field("name") == name) & (pc.field("attempt") == attempt))
        rows = rows.drop_columns("time").append_column("time", rows["time"].cast(pa.int64()))
        lists = [(column, "list") for column in ("time", "step", "value")]
        for row in rows.group_by(["node", "rank"], use_threads=False).aggregate(lists).to_pylist():
            points = map(Point, row["time_list"], row["step_list"], row["value_list"])
            yield RecordedCurve(row["node"], row["rank"], [each for each in points if each.time_ms])


class Namer:
    """Names each curve by its tag, with as many directories in front as keep it apart.

    Directories of different attempts need not be kept apart: one continues the other.
    """

    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._directories: dict[tuple[str, int], set[Path]] = defaultdict(set)
        self._chosen: dict[tuple[Path, str], str] = {}
        self._taken: set[tuple[str, int]] = set()

    def expect(self, directory: Path, tags: Iterable[str], attempt: int) -> None:
        for tag in tags:
            self._directories[tag, attempt].add(directory)

    def name(self, directory: Path, tag: str, by_attempt: dict[int, list[Point]]) -> str:
        """Name a curve. One that is recorded keeps its name, whichever path leads to it now."""

        def agreement(name: str, tolerance: float) -> set[bool | None]:
            return {
                self._recorded.curve(name, attempt).agrees_with(points, tolerance)
                for attempt, points in by_attempt.items()
            }

        if (directory, tag) not in self._chosen:
            names = self._possible_names(directory, tag, by_attempt)
            left = [name for name in names if all((name, n) not in self._taken for n in by_attempt)]
            same = (name for name in left if True in agreement(name, _STORED))
            free = (name for name in left if False not in agreement(name, _PRINTED))
            self._chosen[directory, tag] = next(same, None) or next(free, names[0])
        self._taken.update((self._chosen[directory, tag], attempt) for attempt in by_attempt)
        return self._chosen[directory, tag]

    def _possible_names(self, directory: Path, tag: str, attempts: Iterable[int]) -> list[str]:
        """List the tag with each number of directories in front, the best first."""
        parts = directory.parts[1:]
        names = ["/".join([*parts[len(parts) - depth :], tag]) for depth in range(len(parts) + 1)]
        depth = int(bool(SPLIT.fullmatch(directory.name)) and tag.split("/")[0] != directory.name)
        for attempt in attempts:
            for other in self._directories[tag, attempt] - {directory}:
                while not depth or directory.parts[-depth:] == other.parts[-depth:]:
                    depth += 1
        return [metric_name(name) for name in (*names[depth:], *names[:depth])]
