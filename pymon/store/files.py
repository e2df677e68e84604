"""Small things that the store's readers and writers share. Access follows the sampler's rules."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pymon.errors import PymonError
from pymon.sampler.files import create_file
from pymon.schema import FORMAT_VERSION


class NewerFormatError(PymonError):
    """A later pymon wrote the file, in a format that this one would misread."""


def check_version(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this pymon reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade slurm-pymon"
        )


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def is_own(folder: Path) -> bool:
    """Only its owner writes to a recording: root's files would be closed to the owner."""
    try:
        return folder.stat().st_uid == os.geteuid()
    except OSError:
        return False


def create(path: Path) -> BinaryIO:
    return open(create_file(str(path)), "wb")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems do not offer it.
        os.fsync(descriptor)
    os.close(descriptor)
