"""The sealer, which the plugin runs as the job's user after the job's last step on a node.

It has a few seconds and may be killed at any point, so it does what matters most first, and every
step leaves a recording that can be read. Its last line on stderr goes to slurmd's log.
"""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from pymon import limits
from pymon.config import Config, load_config
from pymon.errors import PymonError
from pymon.recording import access, destination, files, layout, mounts
from pymon.recording.journal import escape
from pymon.recording.launch import Launch
from pymon.store.sealing import seal_journals

# The plugin may kill the sealer after 4 s, and the user must be told before that.
_STALLED_AFTER_S = 2.5


def finish(job: Launch) -> bool:
    """Mark the job's end on this node, and seal its journals. Return False if they stay spooled."""
    end_ms = time.time_ns() // 1_000_000
    site = load_config(with_users_file=False)
    if not job.job_id:
        raise PymonError("The plugin runs this module when a job ends. Use `pymon path` instead.")
    if destination.spool_directory(job, site):
        return _finish_spooled(job, site, end_ms)
    directory = destination.prepare_directory(job, destination.load_users_config())
    files.write_end_marker(directory, job.node, job.attempt, {"end_ms": end_ms})
    _seal(directory, job)
    return True


def _finish_spooled(job: Launch, config: Config, end_ms: int) -> bool:
    """Do all that is local first, since the shared file system may never answer."""
    from pymon.store import spool

    spooled = destination.prepare_directory(job, config)
    error_file = files.read_json_or_empty(layout.job_file(spooled, job.attempt)).get("error_file")
    # A full spool has no room for the marker, and must still be emptied.
    with suppress(OSError):
        files.write_end_marker(spooled, job.node, job.attempt, {"end_ms": end_ms})
    spool.write_address(spooled, job)
    if removed := spool.prune(spooled):
        _log(f"the undelivered recordings of jobs {', '.join(removed)} were removed from the spool")

    def report(cause: str) -> None:
        target = destination.final_directory(job, config)
        message = destination.undelivered_message(job, target, cause)
        _log(message)
        if isinstance(error_file, str) and not job.unasked:
            _append_line(error_file, f"gpu-monitor: job {job.job_id}: {escape(message)}")
        with suppress(OSError):
            note = layout.undelivered_file(config.root, job.cluster, job.job_id)
            mounts.locate(note)
            access.make_cluster_directory(note.parent, config)
            files.write_json(note, {"end_ms": end_ms, "message": message})

    watchdog = threading.Timer(_STALLED_AFTER_S, report, ["the file system does not answer"])
    watchdog.start()
    try:
        config = destination.load_users_config()
        directory = destination.prepare_final_directory(job, config)
        watchdog.cancel()
        spool.deliver(spooled, job, config)
    except OSError as error:
        watchdog.cancel()
        report(error.strerror or str(error))
        return False
    else:
        _seal(directory, job)
        return True
    finally:
        spool.deliver_stranded(spooled, job, config)


def _seal(directory: Path, job: Launch) -> None:
    node = layout.safe_name(job.node)
    seal_journals(directory, lambda stream: stream.node == node and stream.attempt <= job.attempt)


def _append_line(path: str, line: str) -> None:
    """Add to the job's output as Slurm would: other jobs may be appending to the same file."""
    with suppress(OSError):
        mounts.locate(path)
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
            file.write(f"{line}\n".encode(errors="replace"))


def _log(text: str) -> None:
    print(" ".join(text.split()), file=sys.stderr, flush=True)


def main() -> int:
    limits.bound_libraries()
    gc.disable()  # It lives for seconds, and would spend a tenth of them collecting nothing.
    # Slurm's last SIGTERM is meant for the job. The plugin ends the sealer with SIGKILL.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        return 0 if finish(Launch.from_environ()) else 1
    except (OSError, PymonError) as error:
        _log(str(error))
        return 1


if __name__ == "__main__":
    # Unloading pyarrow would only keep the node waiting.
    os._exit(main())
