"""Finds out whether the job's processes use a GPU that is not recorded.

A command can set CUDA_VISIBLE_DEVICES for itself. Wherever no device cgroup stops it, the recorded
GPUs then idle while it works on another.
"""

import os
import re
from collections.abc import Collection, Sequence

from pymon.recording.journal import Row
from pymon.system import procfs

_DEVICE_FILE = re.compile(r"/nvidia(\d+)$")
_SLICE_NAME = re.compile(rb"(?:^|\0)CUDA_VISIBLE_DEVICES=(MIG-[0-9a-f-]+)")


def uses_other_gpus(pids: Collection[int], recorded: Sequence[Row]) -> bool:
    """`recorded` describes the GPUs as the node's file does. This can block in the driver."""
    minors = {gpu["minor"] for gpu in recorded}
    opened = {minor for pid in pids for minor in _open_minors(pid)} - minors
    # CUDA may also open the files of GPUs that it does not use, so the driver has the last word.
    if opened and _computes_on(opened, pids):
        return True
    slices = [gpu["uuid"] or "" for gpu in recorded if gpu["mig_parent_uuid"]]
    return bool(slices) and any(_names_other_slice(pid, slices) for pid in pids)


def _open_minors(pid: int) -> set[int]:
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return set()
    paths = (procfs.link(f"/proc/{pid}/fd/{descriptor}") for descriptor in descriptors)
    return {int(found[1]) for path in paths if (found := _DEVICE_FILE.search(path))}


def _computes_on(minors: Collection[int], pids: Collection[int]) -> bool:
    """Say whether the driver lists one of `pids` on these GPUs, or cannot rule that out."""
    import pynvml  # A job without GPUs never loads it.

    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        listed = [
            process.pid
            for handle in handles
            if pynvml.nvmlDeviceGetMinorNumber(handle) in minors
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ]
    except pynvml.NVMLError:
        return True
    return any(pid in pids or not _is_known_here(pid) for pid in listed)


def _is_known_here(pid: int) -> bool:
    """An older driver gives the host's pids, which may stand for any process in a container."""
    try:
        os.getpgid(pid)
    except (OSError, OverflowError):
        return False
    return pid > 0


def _names_other_slice(pid: int, slices: Sequence[str]) -> bool:
    """The slices of one GPU share its device file, so only the environment tells them apart."""
    found = _SLICE_NAME.search(procfs.read_list(f"/proc/{pid}/environ"))
    return found is not None and not any(uuid.startswith(found[1].decode()) for uuid in slices)
