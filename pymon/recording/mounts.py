"""Finds the file system that holds a path, without touching one that may hang."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from pymon.system import procfs

_SHARED = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|afs|pvfs2|ocfs2|gfs2|dvs|9p|virtiofs"
    # Containers' own FUSE layers are local.
    r"|autofs|fuse(?!blk|ctl|.*(?:overlay|squash|fuse2fs)).*"
)
_MOST_LINKS = 40


class Mount(NamedTuple):
    kind: str
    source: str
    options: str
    point: str = "/"

    @property
    def is_shared(self) -> bool:
        return bool(_SHARED.fullmatch(self.kind))

    @property
    def is_ram(self) -> bool:
        return self.kind in ("tmpfs", "ramfs", "rootfs")


def locate(path: str | os.PathLike[str]) -> Mount:
    """Return the mount that holds `path`, which need not exist. Only local links are followed."""
    mounts = _mounts()
    # In a chroot, no mount is listed for the root.
    walked = [("/", mounts.get("/", Mount("", "", "")))]
    names, links = os.path.abspath(path).split("/")[::-1], 0
    while names:
        name, (parent, mount) = names.pop(), walked[-1]
        if name == "..":
            walked = walked[:-1] or walked
        if name in ("", ".", ".."):
            continue
        here = os.path.join(parent, name)
        if here in mounts:
            mount = mounts[here]
        elif not mount.is_shared and links < _MOST_LINKS and os.path.islink(here):
            target, links = os.readlink(here), links + 1
            names += target.split("/")[::-1]
            walked = walked[:1] if target.startswith("/") else walked
            continue
        walked.append((here, mount))
    return walked[-1][1]


def await_servers(*paths: str) -> None:
    """Wait until the file systems that hold these paths answer, in a call that SIGKILL ends.

    A lookup that queues in the kernel behind another process's cannot be killed. So a process
    inside a job calls this before any other work on a shared path.
    """
    for mount in set(map(locate, paths)):
        if mount.is_shared:
            with suppress(OSError):
                os.statvfs(mount.point)


def _mounts() -> dict[str, Mount]:
    """Return the mounts by mount point. A later one hides an earlier one."""
    mounts = {}
    for line in os.fsdecode(procfs.read_list("/proc/self/mountinfo")).split("\n"):
        place, _, what = line.partition(" - ")
        if len(fields := what.split(" ")) == 3:
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place.split(" ")[4])
            mounts[point] = Mount(fields[0], fields[1], fields[2], point)
    return mounts
