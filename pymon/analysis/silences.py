"""Tells a driver that blocked for a while from a GPU that failed, by the rows that came later."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pymon.analysis.model import Event, GpuSummary
from pymon.text import words

# When each GPU's last row was taken, by node and index. A GPU's MIG slices share its index.
LastRows = Mapping[tuple[str | None, int | None], float]


def with_outcome(event: Event, gpus: Sequence[GpuSummary], last_rows: LastRows) -> Event:
    """Say of a block or a skipped GPU what answered after its latest occurrence."""
    if event.kind not in ("driver_blocked", "gpu_skipped") or event.span is None:
        return event
    on_node = [gpu for gpu in gpus if gpu.node == event.node]
    later = {
        gpu.index for gpu in on_node if last_rows.get((gpu.node, gpu.index), 0) >= event.span.end
    }
    if event.gpu_index in later or (later and event.gpu_index is None):
        return replace(event, outcome="answered")
    attempts = {n for gpu in on_node if gpu.index == event.gpu_index for n in gpu.attempts}
    peers = {gpu.index for gpu in on_node if attempts & {*gpu.attempts}} - {event.gpu_index}
    return replace(event, outcome="all_silent" if peers and not peers & later else "silent")


def blames_gpu(event: Event) -> bool:
    return event.kind == "gpu_skipped" and event.outcome not in ("answered", "all_silent")


def is_in_notes(event: Event) -> bool:
    """Say whether `notes` tells of an event, so that it needs no remark of its own."""
    blocked = event.kind in ("driver_blocked", "readings_resumed")
    return blocked or (event.kind == "gpu_skipped" and event.outcome == "answered")


def notes(events: Sequence[Event]) -> Iterator[str]:
    """Say for how long the driver blocked, and where it never answered again."""
    if ended := [event for event in events if event.kind == "readings_resumed"]:
        longest = max(ended, key=lambda event: event.code or 0)
        how_long = words.duration(longest.code or 0)
        if longest.count > 1:
            how_long += f" in all, in {longest.count:,} spells"
        # A block is timed from the first call that meets it.
        how_long = f"{'up to' if len({event.node for event in ended}) > 1 else 'about'} {how_long}"
        yield (
            f"The NVIDIA driver did not answer{_where(ended)} for {how_long}, so no readings could "
            "be taken. It then answered again, so this is not counted as a GPU fault."
        )
    blocks = [event for event in events if event.kind == "driver_blocked"]
    if endless := [event for event in blocks if event.outcome != "answered"]:
        again = " again" if ended else ""
        yield f"The NVIDIA driver stopped answering{_where(endless)}{again}; no readings followed."


def _where(events: Sequence[Event]) -> str:
    """Name the places, as in ` on node1 (GPUs 0-3)`."""
    indices: dict[str, set[int]] = defaultdict(set)
    for event in events:
        if event.node:
            indices[event.node].update(() if event.gpu_index is None else [event.gpu_index])
    places = [
        f"{node} (GPU{'s' if len(own) > 1 else ''} {words.ranges(own)})" if own else node
        for node, own in indices.items()
    ]
    return f" on {words.listing(places, 3)}" if places else ""
