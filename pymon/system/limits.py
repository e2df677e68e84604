"""Keeps pymon within a login node's limits on threads and memory, and explains a shortage."""

import ctypes
import errno
import mmap
import os
import resource

_MAX_ARROW_THREADS = 4
_M_ARENA_MAX = -8
_LIBRARY_BYTES = 320 << 20
_SHORTAGE_ERRNOS = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
# Python, Arrow and the dynamic loader give these failures no type or errno of their own.
_SHORTAGE_WORDS = (
    "can't start new thread",
    "can't allocate lock",
    "Failed to launch worker thread",
    "Resource temporarily unavailable",
    "Cannot allocate memory",
    "Too many open files",
    "failed to map segment",
    "cannot map zero-fill pages",
    "bad_alloc",
    "not enough memory",
    "Out of memory",
)
_LIMITS = (
    (resource.RLIMIT_AS, "-v", 1024),
    (resource.RLIMIT_DATA, "-d", 1024),
    (resource.RLIMIT_NPROC, "-u", 1),
    (resource.RLIMIT_NOFILE, "-n", 1),
)


def bound_libraries() -> None:
    """Bound the threads and address space that numpy and Arrow take. Call it before they load.

    Left alone, each starts a thread for every core, and each thread reserves memory. This changes
    the environment, so it is only for a process of pymon's own that starts nothing of the user's.
    """
    os.environ.update(
        OPENBLAS_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        OMP_NUM_THREADS=str(affordable_workers(_MAX_ARROW_THREADS)),  # Arrow reads this one.
        ARROW_IO_THREADS="1",
        # mimalloc reserves a gibibyte at once, and jemalloc starts threads even when it is unused.
        ARROW_DEFAULT_MEMORY_POOL="system",
        JE_ARROW_MALLOC_CONF="background_thread:false,narenas:1",
    )
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # glibc reserves 64 MiB for each further arena.


def require_address_space() -> None:
    """Raise OSError if numpy and Arrow have no room to load. OpenBLAS would exit or hang."""
    mmap.mmap(-1, _LIBRARY_BYTES, mmap.MAP_PRIVATE, prot=0).close()


def affordable_workers(most: int | None = None) -> int:
    """Return how many workers to start: one for each core, within an eighth of `ulimit -u`."""
    cores = len(os.sched_getaffinity(0))
    processes, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    share = cores if processes == resource.RLIM_INFINITY else processes // 8
    return max(1, min(cores, share, most or cores))


def is_shortage(error: BaseException) -> bool:
    """Tell whether this error, or its cause, is a lack of memory, threads or descriptors."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno:
        return error.errno in _SHORTAGE_ERRNOS
    if any(words in str(error) for words in _SHORTAGE_WORDS):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_shortage(cause)


def raise_if_transient(error: BaseException) -> None:
    """Raise a failure that may pass, so that nobody takes it for a missing or damaged file."""
    if is_shortage(error) or (isinstance(error, OSError) and error.errno == errno.EIO):
        raise error


def shortage_advice() -> str:
    """Name the limits in force, and say what to do about them."""
    limits = [
        f"ulimit {flag} {value // unit}"
        for kind, flag, unit in _LIMITS
        if (value := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return (
        f"The limits here are: {', '.join(limits)}. "
        "Raise them, end some of your other programs, or run pymon inside a job."
    )
