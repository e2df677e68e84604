"""The sealer, which the plugin runs as the job's user after the job's last step on a node.

It has a few seconds and may be killed at any point, so it does what matters most first, and every
step leaves a recording that can be read. Its last line on stderr goes to slurmd's log.
"""

import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from pymon import layout
from pymon.config import load_config
from pymon.errors import PymonError
from pymon.sampler import destination
from pymon.sampler.files import make_subfolder, write_json
from pymon.sampler.identity import Identity
from pymon.store import spool
from pymon.store.sealing import seal_journals


def finish(environ: Mapping[str, str]) -> None:
    end_ms = time.time_ns() // 1_000_000
    config, job = load_config(), Identity(environ)
    if not job.job_id:
        raise PymonError("PYMON_JOB_ID is not set. The plugin runs this module; use `pymon path`.")
    written_in = Path(destination.prepare_folder(environ, config))
    spooled = destination.spool_folder(environ, config) is not None
    try:
        marker = layout.end_marker(str(written_in), job.node, job.attempt)
        make_subfolder(os.path.dirname(marker))
        write_json(marker, {"end_ms": end_ms})
    finally:
        # A full spool has no room for the marker, and is all the more in need of emptying.
        folder = spool.deliver(written_in, environ, config) if spooled else written_in
    node = layout.safe_name(job.node)
    seal_journals(folder, lambda stream: stream.node == node and stream.attempt <= job.attempt)
    if spooled:
        spool.deliver_stranded(written_in.parent, environ, config)


def main() -> int:
    # Slurm's last TERM is meant for the job. The plugin ends us with KILL.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        finish(os.environ)
    except (OSError, PymonError) as error:
        print(" ".join(str(error).split()), file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    # Unloading pyarrow would only keep the node waiting.
    os._exit(main())
