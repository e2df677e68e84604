"""Reads the events of a trace that torch.profiler wrote."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from pymon.errors import TraceError
from pymon.traces.chrome_json import ChromeTrace
from pymon.traces.events import NONE, Events, Kind, Row

# Each category, by its present name and its earlier ones
_CATEGORIES = {
    Kind.KERNEL: ("kernel", "Kernel"),
    Kind.COPY: ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"),
    Kind.OPERATOR: ("cpu_op", "user_annotation", "Operator"),
    Kind.CALL: ("cuda_runtime", "cuda_driver", "Runtime"),
}
_KINDS = {name: int(kind) for kind, names in _CATEGORIES.items() for name in names}
_LOADER, _STEP = "enumerate(DataLoader)#", "ProfilerStep#"


class _Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = NONE


class _TraceEvent(msgspec.Struct, gc=False):
    """The fields that pymon uses. The parser skips the others, which are most of the file."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None  # For what ran on a GPU, the GPU's number
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = -1.0
    args: _Arguments | None = None


class _Group(msgspec.Struct, frozen=True):
    rank: int | None = None
    world_size: int | None = None


class _DeviceProperties(msgspec.Struct):
    id: int | None = None
    name: str | None = None


class _TraceHeader(msgspec.Struct, rename="camel"):
    base_time_nanoseconds: int = 0  # Older traces have none, and their times are absolute.
    distributed_info: _Group | None = None
    device_properties: list[_DeviceProperties] | None = None


def read_events(blocks: Iterator[bytes]) -> Events:
    events, file = Events("pytorch"), ChromeTrace(blocks, _TraceEvent)
    for batch in file.batches():
        events.add(_rows(batch, events))
    if not events.names and "schemaVersion" not in file.header:
        raise TraceError.foreign()
    _describe(events, file.header)
    return events


def _rows(batch: list[_TraceEvent], events: Events) -> list[Row]:
    rows: list[Row] = []
    names, lanes, operator = events.names, events.lanes, int(Kind.OPERATOR)
    for event in batch:
        if event.ph != "X":
            continue
        if (kind := _KINDS.get(event.cat or "")) is None:
            events.has_python_calls |= event.cat == "python_function"
            continue
        name = event.name
        lane = lanes[event.pid if kind < operator else (event.pid, event.tid)]
        if kind == operator and name.startswith((_LOADER, _STEP)):
            kind = Kind.LOADER if name.startswith(_LOADER) else Kind.STEP
        launch = event.args.correlation if event.args else NONE
        rows.append((kind, names[name], lane, event.ts, event.dur, launch, NONE))
    return rows


def _describe(events: Events, keys: dict[str, Any]) -> None:
    try:
        header = msgspec.convert(keys, _TraceHeader, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError.damaged(str(error)) from None
    group = header.distributed_info or _Group()
    events.origin_s = header.base_time_nanoseconds / 1e9
    events.rank, events.world_size = group.rank, group.world_size
    models = {gpu.name for gpu in header.device_properties or () if gpu.id in events.lanes}
    events.gpu_name = models.pop() if len(models) == 1 else None
