"""Other tools' logs → Run. docs/logs.md lists the forms.

text → lines → (delimited | box) → cells → Rows → clock, gpus → Run

This module and `options` are light to import; `reading` has the entry point.
"""

import os
import sys

STDIN = "-"


def is_log(job: object) -> bool:
    """Whether a job argument names a log. A file called 4711 must be given as ./4711."""
    if isinstance(job, str) and (job == STDIN or job.isdecimal()):
        return job == STDIN
    if not isinstance(job, str | os.PathLike) or "\0" in str(job):
        return False
    path = os.path.expanduser(job)
    return os.path.exists(path) and not os.path.isdir(path)


def stdin_holds_a_log() -> bool:
    """Without taking a byte of it: it may be the rest of the script that is running us."""
    if sys.stdin is None or sys.stdin.isatty() or not (start := _peek_at_stdin()):
        return False
    from pymon.logs.reading import looks_like_a_log

    return looks_like_a_log(start)


def _peek_at_stdin(size: int = 1 << 15) -> bytes:
    try:
        return os.pread(0, size, os.lseek(0, 0, os.SEEK_CUR))
    except OSError:
        pass
    import ctypes

    copy, into = os.pipe()
    with open(copy, "rb") as file:
        if sys.platform == "linux":
            ctypes.CDLL(None).tee(0, into, ctypes.c_size_t(size), os.SPLICE_F_NONBLOCK)
        os.close(into)
        return file.read()
