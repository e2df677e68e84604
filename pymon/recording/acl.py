"""Reads and writes what groups may do with a file, by its mode and its POSIX access control list.

The list is an extended attribute, laid out as in Linux's posix_acl_xattr.h.
"""

import os
import stat
import struct
from pathlib import Path

ACCESS = "system.posix_acl_access"
DEFAULT = "system.posix_acl_default"  # What a directory hands down to whatever is made in it

_HEADER = struct.pack("<I", 2)
_ENTRY = struct.Struct("<HHI")  # Tag, permissions and id
_OWNER, _OWNING_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20
_NO_ID = 0xFFFFFFFF
_OWNING = (_OWNING_GROUP, _NO_ID)

_Entries = dict[tuple[int, int], int]  # The permissions, by tag and id


def read(file: Path | int, kind: str = ACCESS) -> bytes:
    """Return the list as stored. It is empty if the file or its file system has none."""
    try:
        return os.getxattr(file, kind)
    except OSError:
        return b""


def group_permissions(file: Path | int) -> dict[int, int]:
    """Map the owning group, and each group in the list, to the rwx bits that are in effect."""
    status = os.stat(file)
    mask = (status.st_mode & stat.S_IRWXG) >> 3
    permissions: dict[int, int] = {}
    for (tag, named), bits in _entries(file).items() if mask else ():
        if tag in (_OWNING_GROUP, _NAMED_GROUP):
            group = named if tag == _NAMED_GROUP else status.st_gid
            permissions[group] = permissions.get(group, 0) | bits & mask
    return permissions or {status.st_gid: mask}


def allows(file: Path | int, group: int, bits: int) -> bool:
    """Tell whether someone who has only this group, and does not own the file, has these bits."""
    return group_permissions(file).get(group, os.stat(file).st_mode) & bits == bits


def replace(descriptor: int, owner_bits: int, groups: list[int], group_bits: int) -> None:
    """Give access to the owner and these groups, and to nobody else. Raises OSError."""
    entries = {(_NAMED_GROUP, group): group_bits for group in groups}
    _write(descriptor, _of_mode(owner_bits << 6 | group_bits << 3) | entries | {_OWNING: 0})


def copy(source: Path, descriptor: int) -> None:
    """Give everyone the access that they have to `source`, whose owning group may be another."""
    status = source.stat()
    entries = _of_mode(status.st_mode) | _entries(source)
    if (group := os.fstat(descriptor).st_gid) != status.st_gid:
        entries[_NAMED_GROUP, status.st_gid] = group_permissions(source)[status.st_gid]
        entries[_OWNING] = entries.get((_NAMED_GROUP, group), status.st_mode & stat.S_IRWXO)
        entries[_MASK, _NO_ID] |= entries[_OWNING]
    _write(descriptor, entries)


def _of_mode(mode: int) -> _Entries:
    shifts = {_OWNER: 6, _OWNING_GROUP: 3, _MASK: 3, _OTHERS: 0}
    return {(tag, _NO_ID): mode >> shift & 0o7 for tag, shift in shifts.items()}


def _entries(file: Path | int) -> _Entries:
    stored = _ENTRY.iter_unpack(read(file)[len(_HEADER) :])
    return {(tag, named): bits for tag, bits, named in stored}


def _write(descriptor: int, entries: _Entries) -> None:
    packed = (_ENTRY.pack(tag, bits, named) for (tag, named), bits in sorted(entries.items()))
    os.setxattr(descriptor, ACCESS, _HEADER + b"".join(packed))
