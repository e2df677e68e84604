"""Recognises trace files, finds them in a directory, and opens them."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from itertools import chain
from pathlib import Path

from pymon.errors import TraceError
from pymon.run import Progress
from pymon.traces.model import Trace

_BLOCK_BYTES = 1 << 20
_FIRST_BYTES = 1 << 16
_XPLANE_NAMES = (".xplane.pb", ".xplane.pb.gz")
_PYTORCH_NAMES = (".pt.trace.json", ".pt.trace.json.gz")
# The first plane's tag and length, perhaps its id, and its name
_XPLANE_START = re.compile(rb"\n.{1,16}\x12.(/host:|/device:|Task Environment)", re.DOTALL)
_JSON_START = re.compile(rb'\s*\{.*?"(traceEvents|deviceProperties)"\s*:', re.DOTALL)


def is_trace(path: str | os.PathLike[str]) -> bool:
    """Tell by its name or first bytes whether a file is a trace. It may still be damaged."""
    path = Path(path)
    if not os.path.isfile(path):
        return False
    if path.name.endswith(_XPLANE_NAMES + _PYTORCH_NAMES):
        return True
    try:
        with path.open("rb") as file, _unpacked(file) as stream:
            start = stream.read(_FIRST_BYTES)
    except (OSError, TraceError):
        return False
    return bool(_XPLANE_START.match(start) or _JSON_START.match(start))


def find(directory: str | os.PathLike[str]) -> list[Path]:
    """List the traces in a directory and below it, without hidden directories or second copies."""
    found = []
    for parent, directories, names in os.walk(directory):
        directories[:] = [name for name in directories if not name.startswith(".")]
        planes = [name.partition(".xplane.pb")[0] for name in names if name.endswith(_XPLANE_NAMES)]
        copies = {f"{name}.gz" for name in names}
        if planes:  # JAX writes each trace again as JSON, for viewers.
            copies |= {"perfetto_trace.json.gz", *(f"{host}.trace.json.gz" for host in planes)}
        for name in set(names) - copies:
            if name.endswith((".json", ".json.gz", *_XPLANE_NAMES)):
                found.append(Path(parent, name))
    return sorted(filter(is_trace, found))


def read(path: str | os.PathLike[str], progress: Progress | None = None) -> Trace:
    """Read a trace, or raise TraceError. `progress` gets the bytes read and the file's size."""
    from pymon.traces import pytorch, xplane  # They load numpy, which `is_trace` does not need.
    from pymon.traces.measuring import measure

    path = Path(path)
    try:
        with path.open("rb") as file, _unpacked(file) as stream:
            if not (start := stream.read(_FIRST_BYTES)):
                raise TraceError("is empty. The profiler writes its trace only when it stops.")
            blocks = chain([start], _blocks(stream, file, progress))
            is_xplane = path.name.endswith(_XPLANE_NAMES) or _XPLANE_START.match(start)
            events = (xplane if is_xplane else pytorch).read_events(blocks)
        return measure(path, events)
    except OSError as error:
        raise TraceError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except TraceError as error:  # The readers do not know the file's name.
        raise TraceError(f"{path} {error}") from None


def _blocks(
    stream: BufferedIOBase, file: BufferedReader, progress: Progress | None
) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    while True:
        if progress and file.seekable():
            progress(file.tell(), size)
        if not (block := stream.read(_BLOCK_BYTES)):
            return
        yield block


@contextmanager
def _unpacked(file: BufferedReader) -> Iterator[BufferedIOBase]:
    try:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except EOFError:
        raise TraceError.cut_short() from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError.damaged(f"gzip says: {error}") from None
