"""Reads /proc and /sys. A file that has vanished or is forbidden reads as empty."""

import contextlib
import os
import signal

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_CHUNK = 16384
_EXIT_SIGNAL_FIELD, _ARG_START_FIELD = 35, 45  # In /proc/PID/stat, counting from after the name
_PR_SET_NAME = 15

# pymon's own processes, which the sampler must not count as the job's
SAMPLER_NAME, KEEPER_NAME, COURIER_NAME = b"pymon-sampler", b"pymon-keeper", b"pymon-courier"
AGENT_NAME, PORTS_NAME = b"pymon-agent", b"pymon-ports"
MONITOR_NAMES = (SAMPLER_NAME, KEEPER_NAME, COURIER_NAME, AGENT_NAME, PORTS_NAME)
# `pymon run`'s signal probe is this program, with only this variable in its environment. A job
# can run through an upgrade, so a new sampler must still recognise an older release's probe.
SIGNAL_PROBE_PROGRAM, SIGNAL_PROBE_VARIABLE = "cat", "PYMON_WITNESS"


def read(path: str) -> bytes:
    """Read a small file that the kernel gives in one piece."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, _CHUNK)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def read_list(path: str) -> bytes:
    """Read a file that the kernel may give a page at a time."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def own_pid() -> int | None:
    """Return this process's pid in /proc, which may be another PID namespace's than `getpid`'s."""
    number = link("/proc/self")
    return int(number) if number else None


def number_after(text: bytes, label: bytes) -> int | None:
    """Parse a line like `VmHWM:  12 kB` or `anon 4096`. The label includes its colon or space."""
    start = 0 if text.startswith(label) else text.find(b"\n" + label) + 1 or None
    if start is None:
        return None
    start += len(label)
    return int(text[start : start + 40].split(None, 1)[0])


def number_in(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


class Stat:
    """Parses /proc/PID/stat. CPU times are in ticks."""

    def __init__(self, text: bytes) -> None:
        head, _, tail = text.rpartition(b") ")  # The name may hold anything.
        fields = tail.split(None, 20)
        self.text = text
        self.name = head.partition(b"(")[2]
        # A leader whose other threads go on shows as a zombie too.
        self.running = fields[0] not in b"ZX" or fields[17] not in b"01"
        self.stopped = fields[0] in b"Tt"  # By a signal or a debugger
        self.parent = int(fields[1])
        self.forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        self.cpu = int(fields[11]) + int(fields[12])
        self.children_cpu = int(fields[13]) + int(fields[14])
        self.start_s = int(fields[19]) / TICKS_PER_S

    @property
    def is_thread(self) -> bool:
        """/proc does not list threads, but opens them by id. Only they have no exit signal."""
        return self.text.rpartition(b") ")[2].split()[_EXIT_SIGNAL_FIELD] == b"-1"


def read_stat(pid: int, previous: Stat | None = None) -> Stat | None:
    """Read a process's stat. Return `previous` itself if nothing has changed."""
    text = read(f"/proc/{pid}/stat")
    if previous and previous.text == text:
        return previous
    return Stat(text) if text else None


def read_io(path: str) -> tuple[int, int] | None:
    """Return the bytes that system calls read and wrote, so network file systems count too."""
    fields = read(path).split(None, 4)
    return (int(fields[1]), int(fields[3])) if fields else None


def is_signal_probe(pid: int, stat: Stat) -> bool:
    if stat.name != SIGNAL_PROBE_PROGRAM.encode():
        return False
    return read(f"/proc/{pid}/environ") == f"{SIGNAL_PROBE_VARIABLE}=1\0".encode()


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def is_supervisor(pid: int, stat: Stat) -> bool:
    """Recognise the process of a `pymon run` that waits for its command."""
    return stat.name == b"pymon" and read_list(f"/proc/{pid}/cmdline").endswith(b"\0pymon\0run\0")


def offer_to_oom_killer() -> None:
    """Have the kernel kill this process or its children, rather than the job's, for lack of RAM."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def detach_from_jobs_signals(name: bytes, command_line: bytes) -> None:
    """Ignore signals, and take a name that a job script's `pkill -f python` does not match.

    Call this before any thread starts, since each inherits the name.
    """
    try:
        with open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(name)
    except OSError:  # /proc may be read-only, or belong to another PID namespace.
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_NAME, name)
    # Overwrite the arguments that the kernel shows. Python has already made its own copy.
    with contextlib.suppress(OSError, ValueError):
        fields = read("/proc/self/stat").rpartition(b") ")[2].split()
        start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
        if start and end - start > len(command_line):
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), command_line.ljust(end - start, b"\0"), start)
    # A real segmentation fault still kills the process.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)
