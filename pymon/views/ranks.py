"""Shows where a running job's ranks are. Those at one place are named together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pymon.classifiers.frames import ACTIVITIES
from pymon.live.whereabouts import Sighting
from pymon.text import words
from pymon.views.page import Block, LabelledText, Text
from pymon.views.terminal import LABEL_WIDTH, Terminal

_MOST_PLACES = 8
_STATES = {"io": "waiting for I/O", "waiting": ACTIVITIES["waiting"]}


class Rank(NamedTuple):
    node: str
    seen: Sighting


def places(
    ranks: Sequence[Rank], now: float, terminal: Terminal, most_lines: int
) -> Iterator[Block]:
    """Give the commonest place and then the rarest ones, so that the odd rank is never cut off."""
    by_place: dict[object, list[Rank]] = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: (rank.seen.rank or 0, rank.seen.gpus or "")):
        reading = rank.seen.reading
        by_place[(reading.frame[:3], *reading[1:3]) if reading else rank.seen.state].append(rank)
    if not by_place:
        return
    commonest = max(by_place.values(), key=len)
    groups = [commonest, *sorted((g for g in by_place.values() if g is not commonest), key=len)]
    fitting = most_lines // 2 if 2 * len(groups) <= most_lines else (most_lines - 1) // 2
    shown = groups[: min(fitting, _MOST_PLACES)]
    # Processes that mp.spawn starts, and an array's tasks, have the same rank or none.
    numbers = {rank.seen.rank for rank in ranks}
    numbered = None not in numbers and len(numbers) == len(ranks)
    width = terminal.width - LABEL_WIDTH
    for group in shown:
        seen = group[0].seen
        doing = ACTIVITIES[seen.reading.activity] if seen.reading else _state(seen.state)
        ending = f": {doing}, {_age(group, now)} ago"
        who = terminal.shortened(_who(group, numbered), max(width - len(ending), 12))
        is_odd = len(group) == 1 and len(commonest) > max(len(ranks) / 2, 1)
        label = "Now" if group is commonest else ""
        yield LabelledText(
            label, terminal.shortened(who + ending, width), "doubt" if is_odd else ""
        )
        if seen.reading:
            frame, inside = seen.reading[:2]
            place = f"{frame}, inside {inside}" if inside else str(frame)
            place = place if len(place) <= width - 2 else str(frame)  # Rather than cut it
            yield Text(terminal.shortened(place, width - 2), lead=" " * (LABEL_WIDTH + 2))
    if rest := groups[len(shown) :]:
        elsewhere = words.count(len(rest), "other place")
        yield LabelledText("", f"{sum(map(len, rest))} more at {elsewhere}", "quiet")


def _state(state: str | None) -> str:
    return _STATES.get(state or "", state or "state unknown")


def _age(group: Sequence[Rank], now: float) -> str:
    ages = [max(round(now - rank.seen.time), 0) for rank in group]
    return " to ".join(dict.fromkeys(words.duration(pick(ages)) for pick in (min, max)))


def _who(group: Sequence[Rank], numbered: bool) -> str:
    if len(group) == 1:
        node, seen = group[0]
        process = f"{seen.program or 'pid'} {seen.pid}"
        if numbered:
            return f"Rank {seen.rank} ({node}, {process})"
        return f"GPU {node}:{seen.gpus} ({process})" if seen.gpus else f"{process} on {node}"
    if numbered:
        listed = words.ranges(rank.seen.rank or 0 for rank in group)
        return f"{len(group)} ranks ({listed})" if "..." in listed else f"Ranks {listed}"
    nodes = list(dict.fromkeys(rank.node for rank in group))
    if len(nodes) == 1 and all(rank.seen.gpus for rank in group):
        indices = (index for _, seen in group for index in (seen.gpus or "").split(","))
        return f"GPUs {nodes[0]}:{words.ranges(int(i) for i in indices if i.isdecimal())}"
    where = nodes[0] if len(nodes) == 1 else words.count(len(nodes), "node")
    return f"{len(group)} processes on {where}"
