"""Follows each counter in a job's output, and decides which one counts the whole run."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pymon.output.counters import EPOCHS, Counter
from pymon.output.formats import Printed
from pymon.output.model import RunProgress, Value

_TRAINING = re.compile(r"train|epoch|step|iter|tun|progress|global|update|^$")
_PLACEHOLDER = re.compile(r"10{7,}|9{6,}|2147483647")
_MOST_COUNTERS, _MOST_NAMES = 200, 40
_SHORTEST_RUN_S = 60  # A bar that shows nothing else, and ends sooner, was a side job.


class _Event(NamedTuple):
    """A line that advanced a counter, or had new values, before it has been given a time."""

    counter: Counter | None
    has_advanced: bool
    done: int
    clock_s: float | None
    step: int | None  # Of training
    metrics: Sequence[tuple[str, float]]


class ProgressFinder:
    def __init__(self, first_epoch: int | None = None) -> None:
        """`first_epoch` says whether an earlier attempt counted its epochs from 0 or from 1."""
        self.steps_taken = 0  # By any counter but those of side jobs
        self._first_epoch = first_epoch
        self._counters: dict[tuple[str, int | None], Counter] = {}
        self._epoch: int | None = None
        self._epochs: int | None = None
        self._declared_total: int | None = None
        self._latest: Counter | None = None
        self._training: Counter | None = None  # The busiest of those that a loss went with
        self._recorded: dict[str, tuple[int | None, float]] = {}  # Each metric's last
        self._events: list[_Event] = []
        self._arrived_s: float | None = None

    def add(self, line: Printed) -> None:
        if line.step is None and line.total:
            self._declared_total = line.total
            return
        advanced = None if line.is_aside else self._advance(line)
        if (latest := self._latest) and not line.is_aside:
            latest.has_loss |= any("loss" in name for name, _ in line.metrics)
            if latest.has_loss or "train" in latest.line.label:
                self._training = max(self._training or latest, latest, key=_fineness)
        step = self._step_of(self._training) if self._training else None
        new = [(name, value) for name, value in line.metrics if self._is_new(name, step, value)]
        if advanced or new:
            counter = advanced or self._training
            done, clock_s = (counter.done, counter.clock_s) if counter else (0, None)
            step = step if new or counter is self._training else None
            self._events.append(_Event(counter, bool(advanced), done, clock_s, step, new))

    def _advance(self, line: Printed) -> Counter | None:
        if line.epoch is not None:
            self._note_epoch(line.epoch, line.epochs)
            if line.step is None:
                line = line._replace(label=EPOCHS, step=line.epoch, total=line.epochs, epoch=None)
        if line.step is None or line.step > (line.total or line.step):
            return None
        if not (line.is_bar or line.metrics or line.total):
            return None
        # A bar's description often changes as it goes.
        key = ("" if line.is_bar else line.label, line.total)
        if not (counter := self._counters.get(key)):
            if len(self._counters) >= _MOST_COUNTERS:
                del self._counters[next(iter(self._counters))]
            counter = self._counters[key] = Counter(line, self._epoch, self._latest)
        elif not counter.update(line, self._epoch):
            return None
        self.steps_taken += 1
        self._latest = counter
        return counter

    def _note_epoch(self, epoch: int, epochs: int | None) -> None:
        if self._first_epoch is None:
            self._first_epoch = min(epoch, 1)
        if epoch < (self._epoch or 0) - 1:  # Another run has begun.
            self._counters.clear()
            self._latest = self._training = None
        self._epoch, self._epochs = epoch, epochs or self._epochs

    def _is_new(self, name: str, step: int | None, value: float) -> bool:
        """Keep one value of a metric for each step, however many ranks or redraws print it."""
        if (last := self._recorded.get(name)) is None and len(self._recorded) >= _MOST_NAMES:
            return False
        self._recorded[name] = step, value
        return last is None or (
            last[0] != step if step is not None else repr(last[1]) != repr(value)
        )

    def take_values(self, arrived_s: float | None, since_s: float | None = None) -> list[Value]:
        """Give what the lines since the last call held. In a growing file, they had arrived then.

        Such lines are timed back from their arrival by their own clock. Or else they are spread
        evenly from `since_s`, or from the last arrival if a buffer may have held them back.
        Training's first lines are not spread: it may have begun at any time before they arrived.
        """
        if self._training and not self._training.marks:
            since_s = arrived_s
        events, self._events = self._events, []
        last_clocks = {event.counter: event.clock_s for event in events}
        values: list[Value] = []
        for number, event in enumerate(events, 1):
            time_s, last_s = event.clock_s, last_clocks[event.counter]
            if arrived_s is not None and time_s is not None and last_s is not None:
                time_s = max(arrived_s - max(last_s - time_s, 0), self._arrived_s or 0)
            elif arrived_s is not None:
                first_s = min(since_s or self._arrived_s or arrived_s, arrived_s)
                time_s = first_s + (arrived_s - first_s) * number / len(events)
            if event.counter and event.has_advanced and time_s is not None:
                event.counter.mark(time_s, event.done)
            when_s = None if arrived_s is None else time_s
            values += [Value(when_s, event.step, *metric) for metric in event.metrics]
            if not event.metrics and event.step is not None:
                values.append(Value(when_s, event.step, None, None))
        if events:
            self._arrived_s = arrived_s
        # Of steps that share a time, only the last was reached then.
        reached = {it.time_s: it.step for it in values}
        return [it for it in values if it.name or not it.time_s or it.step == reached[it.time_s]]

    def progress(self) -> RunProgress | None:
        """Describe the whole run's counter, or else only the step that training has reached."""
        whole = [c for c in self._counters.values() if self._may_be_the_run(c) and self._total(c)]
        counter = max(whole, key=self._weight, default=self._training)
        if counter is None or not (counter.advances or counter.line.is_bar):
            return None
        step, total, line = self._step_of(counter), self._total(counter), counter.line
        # An epoch's loss is printed at its end, and its title at its start.
        if line.label == EPOCHS:
            step = max(step - (self._first_epoch or 0) + counter.has_loss, 0)
        step = min(step, total or step)
        pace_s, is_steady = counter.pace()
        left = total - step if total else (_real_total(line) or 0) - (line.step or 0)
        holds_others = any(
            other.outer is counter and other.passes for other in self._counters.values()
        )
        return RunProgress(
            done_share=step / total if total else None,
            step=step,
            total_steps=total,
            time_per_step_s=pace_s,
            remaining_s=left * pace_s if total and pace_s else None,
            least_remaining_s=left * pace_s if left >= 0 and pace_s else None,
            time_s=counter.marks[-1][0] if counter.marks and self._arrived_s else None,
            is_steady=is_steady,
            counts_epochs=line.label == EPOCHS or (holds_others and not counter.has_loss),
            first_epoch=self._first_epoch,
        )

    def _repeats(self, counter: Counter) -> bool:
        """Say whether it counts one of several passes, such as an epoch."""
        line = counter.line
        if line.label == EPOCHS or (line.total and line.total == self._declared_total):
            return False
        if counter.spans_epochs and not counter.passes:
            return False
        return counter.passes > 0 or counter.epoch is not None or counter.outer is not None

    def _step_of(self, counter: Counter) -> int:
        """Number a step within the whole run, which may have been resumed."""
        line = counter.line
        if not self._repeats(counter):
            return line.step or 0
        if counter.epoch is None or not (total := _real_total(line)):
            return counter.done
        return max(counter.epoch - (self._first_epoch or 0), 0) * total + (line.step or 0)

    def _total(self, counter: Counter) -> int | None:
        if not (total := _real_total(counter.line)) or not self._repeats(counter):
            return total
        return total * self._epochs if self._epochs and counter.epoch is not None else None

    def _may_be_the_run(self, counter: Counter) -> bool:
        line, training = counter.line, self._training
        if counter.has_loss or line.label == EPOCHS:
            return True
        if not line.is_bar or not _TRAINING.search(line.label):
            return False
        is_outer = bool(self._latest and self._latest.outer is counter)
        if training and training is not counter:
            # An outer bar that is still redrawn, or has as many steps as there were epochs
            return training.outer is counter or abs((self._epoch or -9) - (line.step or 0)) <= 1
        if line.label or is_outer:
            return True
        has_ended_soon = line.step == line.total and (line.clock_s or 0) < _SHORTEST_RUN_S
        return counter is self._latest and not has_ended_soon

    def _weight(self, counter: Counter) -> tuple[bool, bool, bool]:
        is_epochs = counter.line.label == EPOCHS
        return counter is self._training and not is_epochs, not is_epochs, counter is self._latest


def _fineness(counter: Counter) -> tuple[bool, int]:
    return counter.line.label != EPOCHS, counter.advances


def _real_total(line: Printed) -> int | None:
    return None if _PLACEHOLDER.fullmatch(str(line.total)) else line.total
