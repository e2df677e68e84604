"""Describes a figure apart from how it is drawn, and reduces many rows to a few points.

The x axis is seconds since the run began.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pymon.analysis.series import Series
from pymon.arrays import Floats, Indices
from pymon.errors import UsageError

# Okabe and Ito's palette for colour-blind readers, with brown in place of yellow
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6d31")
GREY = "#555555"
HEAT = ("#fff7ec", "#9ecae1", "#3182bd", "#08306b")
UNOBSERVED = "#d9d9d9"
SHADES = {
    "problem": "#d62728",
    "note": "#e69f00",
    "attempt": "#555555",
    "mark": "#333333",
    "trace": "#6a3d9a",
}


@dataclass(frozen=True, eq=False)
class Line:
    """Holds a line's points, where NaN is a gap. `low` and `high` bound each point's rows."""

    label: str
    colour: str
    x: Floats
    mean: Floats
    low: Floats | None = None
    high: Floats | None = None


@dataclass(frozen=True, eq=False)
class Heat:
    """Holds a heat map: a row for each label, and equal columns across the x axis."""

    labels: list[str]
    cells: Floats


@dataclass(frozen=True, eq=False)
class Layer:
    """Holds one layer of stacked bars, in equal columns across the x axis."""

    label: str
    colour: str
    heights: Floats


@dataclass(eq=False)
class FigurePanel:
    title: str
    unit: str = ""
    lines: list[Line] = field(default_factory=list)
    heat: Heat | None = None
    layers: list[Layer] = field(default_factory=list)
    limit: tuple[str, float] | None = None
    top: float | None = None  # If given, the scale runs from 0 to this whatever the data.
    from_zero: bool = True
    by_step: list[Line] = field(default_factory=list)  # A metric's lines again, with steps for x


@dataclass(frozen=True)
class Shade:
    """Highlights a period across all panels. One with no length is drawn as a line."""

    label: str
    kind: str
    start: float
    end: float


@dataclass(eq=False)
class Figure:
    seconds: float
    panels: list[FigurePanel]
    shades: list[Shade] = field(default_factory=list)
    timed: bool = True
    start: float = 0.0  # The x axis runs from here to `seconds`.
    left_out: list[str] = field(default_factory=list)  # Sentences on what there was no room for

    def crop(self) -> None:
        """Drop what lies outside the x axis, so that it does not set the panels' scales."""
        kept: dict[int, tuple[slice, Floats]] = {}  # Lines that share their x go on sharing it.

        def cropped(line: Line) -> Line:
            first, stop = np.searchsorted(line.x, [self.start, self.seconds])
            rows = slice(max(first - 1, 0), stop + 1)
            rows, x = kept.setdefault(id(line.x), (rows, line.x[rows]))
            low, high = (None if part is None else part[rows] for part in (line.low, line.high))
            return replace(line, x=x, mean=line.mean[rows], low=low, high=high)

        whole = [panel.lines for panel in self.panels]  # Held, so that no id is reused
        for panel, lines in zip(self.panels, whole, strict=True):
            panel.lines = [cropped(line) for line in lines]
        self.shades = [s for s in self.shades if s.end >= self.start and s.start <= self.seconds]

    def keep_panels(self, words: Sequence[str]) -> None:
        """Drop the panels that have none of these words in their title."""
        titles, kept = [panel.title for panel in self.panels], set()
        for word in (word.strip().lower().replace("utiliz", "utilis") for word in words):
            holding = [title for title in titles if word and word in title.lower()]
            if not holding:
                raise UsageError(
                    f"No panel has {word!r} in its title. There are: {'; '.join(titles)}"
                )
            # Prefer the start of a word, so that "ram" means RAM and not DRAM.
            start = re.compile(f"(?<![a-z]){re.escape(word)}", re.IGNORECASE)
            kept.update([title for title in holding if start.search(title)] or holding)
        self.panels = [panel for panel in self.panels if panel.title in kept]

    @property
    def axis(self) -> tuple[str, float]:
        """Give the x axis's title, and the seconds in its unit."""
        if not self.timed:
            return "Sample", 1.0
        for name, unit_s, up_to_s in (("Seconds", 1, 300), ("Minutes", 60, 14_400)):
            if self.seconds <= up_to_s:
                return f"{name} from the start", unit_s
        return "Hours from the start", 3600.0


class Window(NamedTuple):
    """Holds the part of a run to draw, in seconds from its start. No end means the run's end."""

    start: float = 0.0
    end: float | None = None


WHOLE_RUN = Window()


class Buckets:
    """Splits rows into about `points` buckets, so that a line keeps every dip, peak and gap.

    The line breaks before each row in `gaps`, and no bucket spans a break.
    """

    def __init__(
        self, start: Floats, end: Floats, weights: Floats, gaps: Indices, points: int
    ) -> None:
        count = len(weights)
        self._weights, self._reduced = weights, count > points
        self._firsts = np.union1d(np.arange(0, count, max(-(-count // points), 1)), gaps)
        self._breaks = np.searchsorted(self._firsts, np.sort(gaps))
        middles = (start[self._firsts] + end[np.append(self._firsts[1:], count) - 1]) / 2
        self._x = np.insert(middles, self._breaks, middles[self._breaks - 1])

    @classmethod
    def of_series(cls, series: Series, origin: float, points: int) -> "Buckets":
        """Bucket a sampler's rows. The line breaks at the longest gaps."""
        gaps = series.after_gaps
        gaps = gaps[np.argsort(series.end[gaps - 1] - series.start[gaps])[: points // 4]]
        return cls(series.start - origin, series.end - origin, series.cover + 1e-9, gaps, points)

    @classmethod
    def of_moments(cls, x: Floats, restarts: Sequence[float], points: int) -> "Buckets":
        """Bucket logged values. The line breaks at each restart."""
        gaps = np.unique(np.searchsorted(x, restarts))
        return cls(x, x, np.ones(len(x)), gaps[(gaps > 0) & (gaps < len(x))], points)

    @classmethod
    def of_steps(cls, steps: Floats, points: int) -> "Buckets":
        """Bucket logged values by step. The line breaks where the count falls back."""
        gaps = np.flatnonzero(np.diff(steps) < 0) + 1
        return cls(steps, steps, np.ones(len(steps)), gaps, points)

    def line(self, label: str, colour: str, values: Floats) -> Line:
        parts = [values]
        if self._reduced:
            mean = bucket_means(values, self._firsts, self._weights)
            parts = [mean, *(pick.reduceat(values, self._firsts) for pick in (np.fmin, np.fmax))]
        broken = (np.insert(part, self._breaks, np.nan) for part in parts)
        return Line(label, colour, self._x, *broken)


def bucket_means(values: Floats, firsts: Indices, weights: Floats | float = 1.0) -> Floats:
    """Average the known values in the buckets of rows that start at `firsts`."""
    weights = np.where(np.isnan(values), 0.0, weights)
    known = np.add.reduceat(weights, firsts)
    sums = np.add.reduceat(np.nan_to_num(values) * weights, firsts)
    return sums / np.where(known > 0, known, np.nan)
