"""Finds metrics in the output that `pymon tee` passes on, and records them."""

import os
import re
import signal
from collections.abc import Callable, Sequence

from pymon.errors import UsageError
from pymon.text.number_text import COMMA, POINT, readings
from pymon.training import lines, outbox

Warn = Callable[[str], None]

_MAX_LINE = 10_000
_LINE_END = re.compile(rb"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_EXAMPLE = r"'step (?P<step>\d+).*loss (?P<loss>\S+)'"
_LINES_PER_WRITE = 20
_MATCH_TIMEOUT_S = 0.5
_MAX_TIMEOUTS = 3
# A program's buffer holds at least 4 kB, and is flushed before the line that would overflow it.
_SMALLEST_BUFFER = 3000
_PAUSE_S = 0.25


class LineRecorder:
    """Records each line with the time at which it arrived, so lines of one read share a time."""

    def __init__(self, patterns: Sequence[str], decimal_mark: str | None, warn: Warn) -> None:
        self._matcher = Matcher(patterns, warn)
        self._numbers = CaptureParser(decimal_mark, warn)
        self._buffering = _BufferingDetector(warn)
        self._unfinished = b""

    def feed(self, data: bytes, arrived_s: float) -> None:
        """Record the lines that this data completes. Empty data is the end of the input."""
        *complete, unfinished = _LINE_END.split(self._unfinished + (data or b"\n"))
        self._unfinished = unfinished[: _MAX_LINE + 1]
        rows = [
            self._numbers.read(found) for line in complete if (found := self._matcher.find(line))
        ]
        self._buffering.check(rows, len(data), arrived_s)
        if "PYMON_JOB_DIR" in os.environ or "SLURM_JOB_ID" in os.environ:
            texts = [lines.metrics(arrived_s, None, row) for row in rows]
            for first in range(0, len(texts), _LINES_PER_WRITE):
                outbox.send("".join(texts[first : first + _LINES_PER_WRITE]))


class Matcher:
    """Applies the patterns with a timeout, because one that backtracks would block the pipe."""

    def __init__(self, patterns: Sequence[str], warn: Warn, command: str = "tee") -> None:
        if not patterns:
            raise UsageError(f"There is no --pattern. Give one such as {_EXAMPLE}.")
        self._patterns = [compile_pattern(pattern) for pattern in patterns]
        self._warn, self._command = warn, command
        self._timeouts = 0
        self._matching = self._told_of_long_line = False
        signal.signal(signal.SIGVTALRM, self._on_timer)

    @staticmethod
    def plain(line: bytes) -> str:
        """Decode a line's start, without its colours."""
        return _COLOUR.sub("", line[:_MAX_LINE].decode(errors="replace"))

    def find(self, line: bytes) -> dict[str, str]:
        if not line or self._timeouts >= _MAX_TIMEOUTS:
            return {}
        text = self.plain(line)
        if len(line) > _MAX_LINE:
            text = text.rpartition(" ")[0]  # The cut may have fallen inside a number.
            if not self._told_of_long_line:
                self._told_of_long_line = True
                self._warn(
                    f"{self._command} searches only the first {_MAX_LINE:,} bytes of a line, and "
                    "one is longer. Print metrics on shorter lines, or use pymon.log."
                )
        signal.setitimer(signal.ITIMER_VIRTUAL, _MATCH_TIMEOUT_S)
        try:
            self._matching = True
            matches = [pattern.search(text) for pattern in self._patterns]
        except TimeoutError:
            self._timeouts += 1
            self._warn(
                f"{self._command} skipped a line on which --pattern took over {_MATCH_TIMEOUT_S} "
                f"s, and stops recording after {_MAX_TIMEOUTS} such lines. Use fewer .* in the "
                "pattern."
            )
            return {}
        finally:
            self._matching = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        groups = (group for match in matches if match for group in match.groupdict().items())
        return {name: value for name, value in groups if value}

    def _on_timer(self, number: int, frame: object) -> None:
        # If the timer is still running, this signal was sent to the job, and is ignored.
        if self._matching and not signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
            raise TimeoutError


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(re.sub(r"\(\?<(?=[A-Za-z_])", "(?P<", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{pattern!r} is not a valid regular expression: {error}.") from None
    if not compiled.groupindex:
        raise UsageError(f"{pattern!r} has no named group. Write one like {_EXAMPLE}.")
    return compiled


class CaptureParser:
    """Turns captured text into numbers, and reports each guess and omission once for a metric."""

    def __init__(self, decimal_mark: str | None, warn: Warn, command: str = "tee") -> None:
        self._warn, self._command = warn, command
        self._chosen_mark = decimal_mark
        self._seen_marks: dict[str, str] = {}
        self._reported: set[tuple[str, str]] = set()

    def read(self, found: dict[str, str]) -> dict[str, float]:
        texts = {name: text.strip().rstrip(",;.") for name, text in found.items()}
        possible = {name: readings(text) for name, text in texts.items()}
        for name, values in possible.items():
            if len(values) == 1:
                [self._seen_marks[name]] = values
        chosen = {name: self._choose(name, texts[name], possible[name]) for name in texts}
        return {name: value for name, value in chosen.items() if value is not None}

    def _choose(self, name: str, text: str, values: dict[str, float]) -> float | None:
        if _NOT_FINITE.fullmatch(text):
            return float(text)
        if not values or (self._chosen_mark == POINT and POINT not in values):
            self._report(name, text, "is left out", "It is not one number. Narrow its group.")
            return None
        if self._chosen_mark:
            return values.get(self._chosen_mark, values.get(POINT))
        if (mark := self._likely_mark(name, text, values)) is None:
            choices = f"point for {values[POINT]:.15g}, or comma for {values[COMMA]:.15g}"
            self._report(name, text, "is left out", f"Add --decimal-mark {choices}.")
            return None
        is_ambiguous = len(set(values.values())) > 1
        if mark == COMMA or (is_ambiguous and COMMA in text and name != "step"):
            self._report(
                name,
                text,
                "is a guess",
                f"It is read as {values[mark]:.15g}. Add --decimal-mark to be sure.",
            )
        return values[mark]

    def _likely_mark(self, name: str, text: str, values: dict[str, float]) -> str | None:
        """Choose the decimal mark by this metric's earlier values, else by the other metrics'."""
        if len(set(values.values())) == 1:
            return next(iter(values))
        marks = set(self._seen_marks.values())
        if name == "step":  # A step has no fraction.
            return COMMA if POINT in text and marks == {COMMA} else POINT
        if name in self._seen_marks:
            return self._seen_marks[name]
        if POINT in text:
            return POINT
        return marks.pop() if len(marks) == 1 else None

    def _report(self, name: str, text: str, outcome: str, detail: str) -> None:
        if (name, outcome) not in self._reported:
            self._reported.add((name, outcome))
            self._warn(f"{self._command}: {name} {text[:40]!r} {outcome}: {detail}")


class _BufferingDetector:
    """Warns when most steps arrive together with others, as they do from a buffered program."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._reads = self._steps = 0
        self._last_step: float | None = None
        self._last_read_s = 0.0

    def check(self, rows: list[dict[str, float]], size: int, arrived_s: float) -> None:
        steps = [row["step"] for row in rows if "step" in row]
        names = [name for row in rows for name in row]
        # Without step numbers, each repeat of a metric counts as a step.
        count = (
            len({*steps} - {self._last_step})
            if steps
            else max(map(names.count, {*names}), default=0)
        )
        self._steps += count
        self._reads += bool(count)
        self._last_step = steps[-1] if steps else self._last_step
        # Lines also queue up while tee starts or is busy, but then no pause comes before them.
        after_pause = 0 < self._last_read_s < arrived_s - _PAUSE_S
        self._last_read_s = arrived_s
        is_buffer = size >= _SMALLEST_BUFFER and count > 1 and after_pause
        if (is_buffer or not size) and self._steps > 1.5 * self._reads:
            self._warn(
                "tee gets lines in bursts, too late to give a time for each step. Turn off the "
                "program's buffering, with python -u, PYTHONUNBUFFERED=1 or stdbuf -oL."
            )
