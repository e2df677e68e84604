"""Runs the sampler: `python -I -m pymon.sampler`. docs/architecture.md has the keeper protocol."""

import contextlib
import gc
import os
import signal
import sys

from pymon import procfs

_COMMAND_LINE = b"pymon.sampler"
_PR_SET_NAME = 15
_ARG_START_FIELD = 45  # In /proc/PID/stat, counting from the field after the name


def _rename_process() -> None:
    """Hide the sampler from a job script's `pgrep python` or `pkill -f python`.

    Call this before any thread starts, since each inherits the name.
    """
    try:
        with open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(procfs.SAMPLER_NAME)
    except OSError:  # /proc may be read-only, or belong to another PID namespace.
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_NAME, procfs.SAMPLER_NAME)
    # Overwrite the arguments that the kernel shows. Python has already made its own copy.
    with contextlib.suppress(OSError, ValueError):
        fields = procfs.read("/proc/self/stat").rpartition(b") ")[2].split()
        start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
        if start and end - start > len(_COMMAND_LINE):
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), _COMMAND_LINE.ljust(end - start, b"\0"), start)


def main() -> None:
    _rename_process()
    # Signals are meant for the job. A real segmentation fault still kills the sampler.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)

    # These imports take most of the start-up time, so the name and the signals come first.
    gc.disable()  # Modules make many objects, and no garbage.
    from pymon.recording.launch import Launch
    from pymon.sampler.loop import Loop

    gc.freeze()
    gc.enable()
    launch = Launch.from_environ()
    if not launch.job_id and not launch.run_directory:
        sys.exit("pymon's sampler is started by Slurm's gpu_monitor plugin. Try `pymon run`.")
    Loop(launch).run()
    # Skip nvmlShutdown and exit handlers: they hang on a faulty GPU, and the kernel cleans up.
    os._exit(0)


if __name__ == "__main__":
    main()
