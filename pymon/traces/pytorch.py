"""Reads the events of a trace that torch.profiler wrote, a block at a time to bound memory."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from pymon.errors import TraceError
from pymon.traces.events import NONE, Events, Kind, Row

Event = TypeVar("Event")

_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_LAST_BOUNDARY = re.compile(rb".*(\})\s*,\s*(\{)", re.DOTALL)
_SEPARATOR = re.compile(r"[\s,]*")
_LONGEST_VALUE_BYTES = 64 << 20  # For one event, and for all that is before or after the events
_LONGEST_TOKEN = 16  # An error this near the end of the text may be a word or number that is cut.
# PyTorch can write control characters and bytes that are not UTF-8 into names.
_LENIENT = json.JSONDecoder(strict=False)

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


class ChromeTrace(Generic[Event]):
    """`header` holds the keys beside "traceEvents", and is whole once `batches` has ended."""

    def __init__(self, blocks: Iterator[bytes], event_type: type[Event]) -> None:
        self.header: dict[str, Any] = {}
        self._blocks = blocks
        self._buffer = b""
        self._bytes_read = 0
        self._type = list[event_type]  # type: ignore[valid-type]
        self._decoder = msgspec.json.Decoder(self._type, strict=False)

    def batches(self) -> Iterator[list[Event]]:
        self._read_more()
        is_bare_list = self._buffer.lstrip().startswith(b"[")
        if is_bare_list:
            self._buffer = self._buffer.lstrip()[1:]
        else:
            self._read_header()
        while not self._buffer.startswith(b"]"):
            has_more = self._read_more()
            events = self._parse_quickly() or self._parse_one_by_one()
            yield events
            if not (events or has_more or self._buffer.startswith(b"]")):
                raise TraceError.cut_short()
        while self._read_more():
            pass
        if not is_bare_list:
            self._read_footer()

    def _read_more(self) -> bool:
        if len(self._buffer) > _LONGEST_VALUE_BYTES:
            raise TraceError.foreign()
        block = next(self._blocks, b"")
        self._buffer += block
        self._bytes_read += len(block)
        return bool(block)

    def _read_header(self) -> None:
        if not self._buffer.lstrip().startswith(b"{"):
            raise TraceError.foreign()
        while not (start := _EVENTS_START.search(self._buffer)):
            if not self._read_more():
                is_cut = b'"schemaVersion"' in self._buffer and _is_cut(_text(self._buffer))
                raise TraceError.cut_short() if is_cut else TraceError.foreign()
        try:
            self.header = _LENIENT.decode(_text(self._buffer[: start.end()]) + "]}")
        except (ValueError, RecursionError):
            raise TraceError.damaged("what comes before its events is not JSON") from None
        self._buffer = self._buffer[start.end() :]

    def _read_footer(self) -> None:
        text = '{"traceEvents": [' + _text(self._buffer)
        try:
            self.header |= _LENIENT.decode(text)
        except (ValueError, RecursionError):
            if _is_cut(text):
                raise TraceError.cut_short() from None
            raise TraceError.damaged("what comes after its events is not JSON") from None

    def _parse_quickly(self) -> list[Event]:
        """Parse up to the last `}, {`, or nothing. It parses only if that is between two events."""
        if not (boundary := _LAST_BOUNDARY.match(self._buffer)):
            return []
        try:
            whole = memoryview(self._buffer)[: boundary.end(1)]
            events = self._decoder.decode(b"".join([b"[", whole, b"]"]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return []
        self._buffer = self._buffer[boundary.start(2) :]
        return events

    def _parse_one_by_one(self) -> list[Event]:
        """Parse up to the end of the list, or of the last whole event."""
        text, values, position = _text(self._buffer), [], 0
        try:
            while separator := _SEPARATOR.match(text, position):
                position = separator.end()
                if text.startswith("]", position):
                    break
                value, position = _LENIENT.raw_decode(text, position)
                values.append(value)
        except json.JSONDecodeError as error:
            if not _ran_out(error):
                byte = self._bytes_read - len(_bytes(text[error.pos :]))
                raise TraceError.damaged(f"it stops being JSON at byte {byte:,}") from None
        except (ValueError, RecursionError):
            raise TraceError.foreign() from None
        self._buffer = _bytes(text[position:])
        try:
            return msgspec.convert(values, self._type, strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError):
            raise TraceError.foreign() from None


def _is_cut(text: str) -> bool:
    try:
        _LENIENT.decode(text)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and _ran_out(error)
    return False


def _ran_out(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - _LONGEST_TOKEN


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
