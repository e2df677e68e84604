"""The sealer, which the courier runs once a node's last rows are in the recording."""

import gc
import os
import sys
from pathlib import Path
from typing import NoReturn

from pymon.errors import PymonError
from pymon.recording import layout
from pymon.store.sealing import seal_journals
from pymon.system import limits


def main() -> NoReturn:
    """Seal the ended attempts of one node, given the recording's directory and the node's name."""
    limits.bound_libraries()
    gc.disable()  # It lives for seconds, and would spend a tenth of them collecting nothing.
    directory, node = Path(sys.argv[1]), sys.argv[2]

    def has_ended(stream: layout.Stream) -> bool:
        is_own = stream.node == layout.safe_name(node)
        return is_own and layout.end_marker(directory, node, stream.attempt).exists()

    try:
        seal_journals(directory, has_ended)
    except (OSError, PymonError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        print(getattr(cause, "strerror", None) or error, file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL if isinstance(cause, OSError) else 1)
    os._exit(0)  # Unloading pyarrow would only keep the node waiting.
