"""Reads the scalars of a TensorBoard event file, without TensorBoard.

A file is a series of records: a length, its checksum, an `Event` message, and its checksum.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from pymon import protobuf
from pymon.errors import PymonError
from pymon.importing.curves import Point, Scalars, point

# The fields that matter here, from TensorFlow's event.proto, summary.proto and tensor.proto
_MESSAGES = {
    "Event": {"wall_time": (1, "double"), "step": (2, "int64"), "summary": (5, "Summary")},
    "Summary": {"value": (1, "*Value")},
    "Value": {
        "tag": (1, "bytes"),
        "simple_value": (2, "float"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    "Metadata": {"plugin_data": (1, "Plugin")},
    "Plugin": {"plugin_name": (1, "bytes")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "*float"),
        "double_val": (6, "*double"),
        "int_val": (7, "*int32"),
        "int64_val": (10, "*int64"),
        "half_val": (13, "*int32"),
    },
}
_EVENT = protobuf.declare("pymon_scalars", _MESSAGES)["Event"]
# For each TensorFlow data type: its format for `struct`, and the field that lists such values
_TYPES = {
    1: ("<f", "float_val"),
    2: ("<d", "double_val"),
    3: ("<i", "int_val"),
    9: ("<q", "int64_val"),
    19: ("<e", "half_val"),
}
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_LARGEST_SCALAR_RECORD = 1 << 20  # A larger one holds images or a graph, and is not read.


class _DamageError(Exception):
    """No record can be found from this one on."""


def is_event_file(path: Path) -> bool:
    """Tell by its name, as TensorBoard does."""
    return "tfevents" in path.name and not path.name.endswith(
        (".profile-empty", ".sagemaker-uploaded")
    )


def is_exported(path: Path) -> bool:
    """Tell whether `pymon export` wrote it, in which case a recording has its values already."""
    return is_event_file(path) and path.suffix.startswith(".pymon-")


def read_scalars(path: Path) -> Scalars:
    """Read what is whole of a file, which may be cut or still growing."""
    curves: dict[str, list[Point]] = defaultdict(list)
    plugins: dict[bytes, bytes] = {}  # Only a tag's first value need name its plugin.
    others, notes, damaged, large = set(), [], 0, 0
    with path.open("rb") as file:
        try:
            for record, checksum in _records(file):
                if record is None:
                    large += 1
                    continue
                try:
                    event = _EVENT.FromString(record)
                except DecodeError:
                    damaged += 1
                    continue
                numbers = {}
                for value in event.summary.value:
                    plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
                    if plugin in (b"", b"scalars") and (number := _number(value)) is not None:
                        numbers[value.tag.decode(errors="replace")] = number
                    else:
                        others.add(value.tag)
                if numbers and (_checksum(record) != checksum or not 0 < event.wall_time < 1e11):
                    damaged += 1
                    continue
                for tag, number in numbers.items():
                    curves[tag].append(point(event.wall_time, event.step, number))
        except EOFError:
            notes.append("Its last record is cut short, or still being written.")
        except _DamageError:
            if not (start := file.tell() - _HEADER.size):
                raise PymonError("It is not a TensorBoard event file.") from None
            notes.append(f"It is damaged at byte {start:,}, and the rest cannot be read.")
    if damaged:
        notes.append(f"Damaged records are left out: {damaged:,}.")
    if large:
        notes.append(f"Records of over 1 MiB, such as images or a graph, are left out: {large:,}.")
    if others:
        notes.append(f"Tags that are not scalars, such as images, are left out: {len(others):,}.")
    return Scalars(dict(curves), notes)


def _records(file: BinaryIO) -> Iterator[tuple[bytes | None, int]]:
    """Yield each record with its checksum, and None for one that is too large to read."""
    while header := file.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise EOFError
        if (length := _checked_length(header)) is None:
            raise _DamageError
        if is_large := length > _LARGEST_SCALAR_RECORD:
            file.seek(length, 1)
            length = 0
        record, footer = file.read(length), file.read(_CHECKSUM.size)
        if len(footer) < _CHECKSUM.size:
            raise EOFError
        yield None if is_large else record, _CHECKSUM.unpack(footer)[0]


@lru_cache(4096)
def _checked_length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return int(length) if _checksum(header[:8]) == checksum and length < 1 << 40 else None


def _number(value: Any) -> float | None:
    """Return a summary's value if it is one number."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in _TYPES:
        return None
    form, field = _TYPES[tensor.dtype]
    content, listed = tensor.tensor_content, getattr(tensor, field)
    if len(listed) == 1:
        if field != "half_val":
            return float(listed[0])
        content = struct.pack("<H", listed[0] & 0xFFFF)  # It lists the number's bits.
    return float(struct.unpack(form, content)[0]) if len(content) == struct.calcsize(form) else None


def _checksum(data: bytes) -> int:
    """Compute TensorFlow's masked CRC-32C."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
