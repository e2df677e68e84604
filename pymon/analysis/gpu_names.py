"""Names one GPU or several, briefly and without ambiguity."""

from collections.abc import Sequence

from pymon.analysis.model import GpuSummary
from pymon.text.words import count, listing, ranges


def gpu_label(gpu: GpuSummary) -> str:
    """Label a GPU as `node1:0`, or by its UUID if it is a MIG slice or has no index."""
    if gpu.index is not None and not (gpu.mig_parent_uuid and gpu.uuid):
        which = str(gpu.index)
    elif gpu.uuid:
        which = gpu.uuid[:12] + "".join(gpu.uuid.partition("/")[1:])  # Old drivers: MIG-GPU-.../1/0
    else:
        return gpu.node or "GPU"
    return (f"{gpu.node}:{which}" if gpu.node else which) + _attempt_mark(gpu)


def _attempt_mark(gpu: GpuSummary) -> str:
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
            numbered.setdefault((gpu.node, _attempt_mark(gpu)), []).append(gpu.index)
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
