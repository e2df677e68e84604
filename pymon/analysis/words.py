"""Formats figures and GPU names for people to read, in ASCII."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from pymon.analysis.model import GpuSummary, Place
from pymon.frames import Frame


def duration(seconds: float) -> str:
    """Format as `250ms`, `4.5s`, `4m 10s`, `2h 5m` or `3d 4h`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.0005 else "0s"
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return _two_units(whole, 60, "m", "s")
    minutes = round(seconds / 60)
    if minutes < 48 * 60:
        return _two_units(minutes, 60, "h", "m")
    return _two_units(round(seconds / 3600), 24, "d", "h")


def spelled_duration(seconds: float) -> str:
    """Format in one rounded unit, for a sentence: `45 seconds`, `30 minutes` or `2.5 hours`."""
    if seconds >= 3 * 86400:
        return f"{seconds / 86400:.0f} days"
    if seconds >= 2 * 3600:
        return f"{round(seconds / 3600, 1):g} hours"
    if seconds >= 2 * 60:
        return f"{round(seconds / 60, 1 if seconds < 600 else 0):g} minutes"
    return count(max(round(seconds), 1), "second")


def _two_units(count: int, per_large: int, large: str, small: str) -> str:
    whole, rest = divmod(count, per_large)
    return f"{whole}{large} {rest}{small}" if rest else f"{whole}{large}"


def amount(value: float) -> str:
    """Format with two or three significant digits, without an exponent."""
    if value == 0 or value >= 99.95:
        return f"{value:,.0f}"
    if value >= 0.995:
        return f"{value:.1f}"
    return f"{value:.2f}" if value >= 0.095 else f"{value:.3f}" if value >= 0.0005 else "<0.001"


def gpu_time(hours: float) -> str:
    """Format as `3.1 GPU-hours`, or under an hour as `25 GPU-minutes`."""
    if hours >= 0.995:
        return f"{amount(hours)} GPU-hours"
    if 0 < (minutes := hours * 60) < 0.095:
        return "under 0.1 GPU-minutes"
    return f"{minutes:.{0 if minutes >= 9.95 or not minutes else 1}f} GPU-minutes"


def size(mib: float) -> str:
    if mib < 1024:
        return f"{mib:.0f} MiB"
    return f"{amount(mib / 1024).removesuffix('.0')} GiB"


def energy(wh: float) -> str:
    return f"{amount(wh)} Wh" if wh < 1000 else f"{amount(wh / 1000)} kWh"


def joules(amount_j: float) -> str:
    for unit, size_j in (("MJ", 1e6), ("kJ", 1e3)):
        if amount_j >= size_j:
            return f"{amount(amount_j / size_j)} {unit}"
    return f"{amount(amount_j)} J"


def small_joules(amount_j: float) -> str:
    """Format with three digits down to millijoules, which a token or an image may take."""
    return f"{figure(amount_j * 1000)} mJ" if amount_j < 0.9995 else joules(amount_j)


def figure(value: float) -> str:
    """Format with at least three significant digits, for figures that are ranked."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def step_time(seconds: float) -> str:
    """Format with one more digit than `duration`, because a few percent matter here."""
    if seconds >= 99.95:
        return duration(seconds)
    return f"{seconds:.3g}s" if seconds >= 0.9995 else f"{seconds * 1000:.3g}ms"


def percent(pct: float) -> str:
    return "<1%" if 0 < pct <= 0.5 else f"{pct:.0f}%"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listing(items: Sequence[str], most: int = 4) -> str:
    """Join as `a, b and c`, or as `a, b, c and 5 more`."""
    if len(items) > most:
        return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Format numbers as Slurm does: `0-3,6`."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts if len(parts) <= most else [*parts[: most - 1], "..."])


def place(found: Place) -> str:
    """Format as `train.py:212 in save_checkpoint, inside torch.save`."""
    frame = Frame(found.file, found.function, found.line)
    return f"{frame}, inside {found.inside}" if found.inside else str(frame)


def natural(name: str | None) -> list[str | int]:
    """Give a sort key that puts node2 before node10."""
    parts = re.split(r"([0-9]{1,18})", name or "")
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def gpu_label(gpu: GpuSummary) -> str:
    """Label a GPU as `node1:0`, or by its UUID if it is a MIG slice or has no index."""
    if gpu.index is not None and not (gpu.mig_parent_uuid and gpu.uuid):
        which = str(gpu.index)
    elif gpu.uuid:
        which = gpu.uuid[:12] + "".join(gpu.uuid.partition("/")[1:])  # Old drivers: MIG-GPU-.../1/0
    else:
        return gpu.node or "GPU"
    return (f"{gpu.node}:{which}" if gpu.node else which) + attempt_mark(gpu)


def attempt_mark(gpu: GpuSummary) -> str:
    """Give `#2` for a GPU of the second attempt, if its label is otherwise ambiguous."""
    return f"#{ranges((number + 1 for number in gpu.attempts), 3)}" if gpu.index_reused else ""


def gpu_ranges(gpus: Sequence[GpuSummary]) -> list[str]:
    """Label GPUs briefly, with a range of indices for each node, as in `c1:0-3`."""
    numbered: dict[tuple[str | None, str], list[int]] = {}
    labels = []
    for gpu in gpus:
        if gpu.index is None or gpu.mig_parent_uuid:
            labels.append(gpu_label(gpu))
        else:
            numbered.setdefault((gpu.node, attempt_mark(gpu)), []).append(gpu.index)
    for (node, mark), indices in numbered.items():
        labels.append(f"{f'{node}:' if node else ''}{ranges(indices)}{mark}")
    return labels


def gpu_names(gpus: Sequence[GpuSummary]) -> str:
    """Name GPUs as `GPU 3` or `GPUs c1:0-3 and c2:1`, or count them if that would be long."""
    if len(labels := gpu_ranges(gpus)) > 3:
        nodes = {gpu.node for gpu in gpus}
        return count(len(gpus), "GPU") + (f" on {len(nodes)} nodes" if len(nodes) > 1 else "")
    if all(label.startswith(("GPU", "MIG-")) for label in labels):
        return listing(labels)
    return f"{'GPUs' if len(gpus) > 1 else 'GPU'} {listing(labels)}"
