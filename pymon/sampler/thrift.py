"""The sampler's memory counts toward the job's, so it does without modules that it never calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_UNUSED = "ctypes.util"


@contextmanager
def without_library_search() -> Iterator[None]:
    """pynvml imports `find_library`, which brings in compressors and `tempfile`: over 1 MiB.

    It loads the driver by name instead. Should a release call the function, it gets the real one.
    """

    def find_library(name: str) -> str | None:
        from ctypes.util import find_library as real

        return real(name)

    stand_in = ModuleType(_UNUSED)
    vars(stand_in).update(find_library=find_library)
    sys.modules.setdefault(_UNUSED, stand_in)
    try:
        yield
    finally:
        if sys.modules[_UNUSED] is stand_in:
            del sys.modules[_UNUSED]
