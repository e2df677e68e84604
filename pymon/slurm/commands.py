"""Finds and runs Slurm's commands, and parses the notations that they and slurm.conf share."""

import os
import re
import shutil
import subprocess
import time

from pymon.config import expand, load_config
from pymon.text.number_text import whole_number

TIMEOUT_S = 10.0
# A user's own defaults would filter the rows, or add headings to them.
_USERS_DEFAULTS = ("SQUEUE_", "SACCT_", "SCONTROL_", "SLURM_CLUSTERS")


class NoAnswerError(Exception):
    """A command gave no answer. If `absent`, this machine or site does not have it at all."""

    def __init__(self, reason: str, absent: bool = False) -> None:
        super().__init__(reason)
        self.absent = absent


def find(command: str) -> str | None:
    """Return the command's path: under `slurm_bin` if it is there, else on PATH."""
    directory = load_config(with_users_file=False).slurm_bin
    return (directory and shutil.which(command, path=expand(directory))) or shutil.which(command)


def run(command: str, *arguments: str, timeout_s: float | None = None) -> str:
    """Run a command and return its output, in which times are Unix seconds."""
    if not (program := find(command)):
        raise NoAnswerError(f"there is no {command}", absent=True)
    timeout_s = timeout_s or TIMEOUT_S
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_USERS_DEFAULTS)}
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**kept, "SLURM_TIME_FORMAT": "%s"},
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{command} did not answer in {timeout_s:g} s") from None
    except OSError as error:
        raise NoAnswerError(f"{command} could not be run: {error.strerror}") from None
    errors = done.stderr.decode(errors="replace").strip()
    # sacct can exit with 0 after losing its database.
    if done.returncode or (not done.stdout and "error:" in errors):
        last_line = errors.rpartition("\n")[2] or f"{command} failed"
        raise NoAnswerError(last_line, absent="accounting storage is disabled" in errors)
    return done.stdout.decode(errors="backslashreplace")


def has_plugin() -> bool:
    """Tell whether sbatch takes the plugin's flag here. The controller is not asked."""
    try:
        return "--gpu-monitor" in run("sbatch", "--help")
    except NoAnswerError:
        return False


def release() -> tuple[int, int]:
    """Return Slurm's release, such as (24, 11). The controller is not asked."""
    if not (found := re.search(r"([0-9]+)\.([0-9]+)", run("scontrol", "--version"))):
        raise NoAnswerError("scontrol gave no version")
    return int(found[1]), int(found[2])


_MOST_NODES = 100_000
_MIB_PER = {"K": 1 / 1024, "": 1, "M": 1, "G": 1 << 10, "T": 1 << 20, "P": 1 << 30}


def text_or_none(text: str | None) -> str | None:
    return None if text in ("", "(null)", "N/A", "None") else text


def time_ms(text: str | None) -> int | None:
    """Parse a time. pymon asks for Unix seconds, but a site's wrapper script may ignore that."""
    seconds = whole_number(text)
    if text and re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", text):
        seconds = int(time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S")))
    return seconds * 1000 if seconds and seconds < 10**11 else None


def duration_s(text: str | None) -> int | None:
    """Parse `[days-][hours:]minutes:seconds`."""
    if not (parts := re.fullmatch(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)", text or "")):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def size_mib(text: str | None) -> int | None:
    """Parse a size such as `512M` or `1.5G`."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text or "")
    return round(float(size[1]) * _MIB_PER[size[2]]) or None if size else None


def tres_value(tres: str, name: str) -> str | None:
    """Find one value in a list such as `cpu=4,mem=8G,gres/gpu=2`."""
    found = re.search(rf"(?:^|,){name}=([^,]*)", tres)
    return found[1] if found else None


def expand_counts(text: str) -> list[int]:
    """Expand `4(x2),3` to 4, 4 and 3. Any other text gives an empty list."""
    groups = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,5})\))?", part) for part in text.split(",")]
    if not all(groups):
        return []
    return [int(group[1]) for group in groups if group for _ in range(int(group[2] or 1))]


def expand_numbers(text: str) -> list[str]:
    """Expand `08-10,12` to 08, 09, 10 and 12. Any other text gives an empty list."""
    numbers: list[str] = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        low, high = whole_number(first), whole_number(last or first)
        if low is None or high is None or len(numbers) + high - low > _MOST_NODES:
            return []
        numbers += (str(number).zfill(len(first)) for number in range(low, high + 1))
    return numbers


def expand_hostlist(text: str) -> list[str]:
    """Expand `c[1-2],g7` to c1, c2 and g7."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        names = [""]
        for position, piece in enumerate(re.split(r"[\[\]]", pattern)):
            choices = expand_numbers(piece) if position % 2 else [piece]
            if len(hosts) + len(names) * len(choices) > _MOST_NODES:
                return []
            names = [name + choice for name in names for choice in choices]
        hosts += names
    return hosts
