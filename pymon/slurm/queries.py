"""Asks squeue and sacct about jobs. A Slurm that is absent, down or slow is not an error."""

import os
import pwd
import signal
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pymon.slurm import commands
from pymon.slurm.commands import duration_s, text_or_none, time_ms, tres_value
from pymon.text.number_text import whole_number

_LONG_TIMEOUT_S = 300.0  # For a month of a whole cluster's jobs
# A longer list of ids nears the kernel's limit for one argument, so the user's jobs are asked for.
MOST_IDS = 5000
FINAL_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)

# Our name for a field, then squeue's and sacct's. The job's name may hold anything, so it is last.
_FIELDS = (
    ("raw_id", "JobID", "JobIDRaw"),
    ("id", "JobArrayID", "JobID"),
    ("cluster", "Cluster", "Cluster"),
    ("user", "UserName", "User"),
    ("account", "Account", "Account"),
    ("partition", "Partition", "Partition"),
    ("state", "State", "State"),
    ("exit", "exit_code", "ExitCode"),
    ("submit", "SubmitTime", "Submit"),
    ("start", "StartTime", "Start"),
    ("end", "EndTime", "End"),
    ("elapsed", "TimeUsed", "Elapsed"),
    ("limit", "TimeLimit", "Timelimit"),
    ("restarts", "RestartCnt", None),
    ("reason", "Reason", None),
    ("name", "Name", "JobName"),
)


@dataclass(frozen=True, kw_only=True)
class Row:
    """A job as squeue shows it, or one attempt as sacct does. Times are Unix milliseconds."""

    raw_id: str
    id: str
    state: str
    cluster: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    exit_code: int | None = None
    exit_signal: int | None = None
    submit_ms: int | None = None
    start_ms: int | None = None
    end_ms: int | None = None
    elapsed_s: int | None = None
    time_limit_s: int | None = None
    restarts: int | None = None
    reason: str | None = None

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True)
class QueryResult:
    """A query's rows. `absent`: this machine lacks the command. `failure`: why it gave none."""

    rows: tuple[Row, ...] = ()
    absent: bool = False
    failure: str | None = None

    @property
    def given(self) -> bool:
        return not self.absent and self.failure is None


class GpuUse(NamedTuple):
    raw_id: str
    cluster: str
    user: str | None
    account: str | None
    partition: str | None
    gpu_hours: float


def queue(ids: Collection[str], users: Collection[str] = ()) -> QueryResult:
    """Ask the controller about jobs of `users`, by default the caller. Other jobs may come too.

    No id gives all of them. One id of an array or heterogeneous job gives all its parts. The
    controller forgets a job minutes after its end.
    """
    separator = _separator()
    columns = ",".join(f"{name}:{separator}" for _, name, _ in _FIELDS)
    which = _narrowest_filter(ids, users)
    try:
        text = commands.run(
            "squeue", "--noheader", "--all", "--states=all", *which, f"--Format={columns}"
        )
    except commands.NoAnswerError as error:
        if "Invalid job id" in str(error):
            return QueryResult()
        return _no_answer(error)
    return QueryResult(_rows(text, separator, [name for name, _, _ in _FIELDS]))


def accounting(ids: Collection[str]) -> QueryResult:
    """Ask sacct for every attempt of every job that has had one of the ids, on any cluster."""
    separator = _separator()
    fields = {ours: theirs for ours, _, theirs in _FIELDS if theirs}
    which = [f"--jobs={','.join(ids)}"]
    if len(ids) > MOST_IDS:
        which = [f"--user={os.getuid()}", "--starttime=now-52weeks"]
    options = ["--noheader", "--parsable", "--allocations", "--duplicates", "--allclusters", *which]
    try:
        text = commands.run(
            "sacct", *options, f"--delimiter={separator}", f"--format={','.join(fields.values())}"
        )
    except commands.NoAnswerError as error:
        return _no_answer(error)
    return QueryResult(_rows(text, separator, list(fields)))


def gpu_use(
    since_s: float, until_s: float, everyone: bool, cluster: str | None
) -> tuple[list[GpuUse] | None, str | None]:
    """List the attempts with GPUs that ended in that time. Else return None, and sacct's error."""
    separator = _separator()
    options = ["--noheader", "--parsable2", "--allocations", "--duplicates"]
    options += ["--allusers" if everyone else f"--user={os.getuid()}"]
    options += [f"--clusters={cluster}"] if cluster else []
    options += [f"--starttime={time.strftime('%FT%T', time.localtime(since_s))}", "--endtime=now"]
    options += [f"--delimiter={separator}"]
    options += ["--format=JobIDRaw,Cluster,User,Account,Partition,End,ElapsedRaw,AllocTRES"]
    try:
        text = commands.run("sacct", *options, timeout_s=_LONG_TIMEOUT_S)
    except commands.NoAnswerError as error:
        return None, _no_answer(error).failure
    uses = []
    for cells in (line.split(separator) for line in text.splitlines()):
        gpus = whole_number(tres_value(cells[-1], "gres/gpu"))
        if len(cells) == 8 and gpus and cells[5].isdecimal() and cells[6].isdecimal():
            raw_id, row_cluster, *names, end_s, elapsed_s, _ = cells
            user, account, partition = (name or None for name in names)
            hours = gpus * int(elapsed_s) / 3600
            if since_s <= int(end_s) <= until_s and hours:
                uses.append(GpuUse(raw_id, row_cluster, user, account, partition, hours))
    return uses, None


def real_signal(number: int | None) -> int | None:
    """Drop a number that is no signal: Slurm reports an out-of-memory kill as 125."""
    return number if number and 0 < number < signal.NSIG else None


def _narrowest_filter(ids: Collection[str], users: Collection[str]) -> list[str]:
    """Choose squeue's filter. It fetches the whole queue unless given one job or one user."""
    if len(ids) != 1 and len(users) <= 1:
        with suppress(KeyError, ValueError):
            uids = [pwd.getpwnam(name).pw_uid for name in users] or [os.getuid()]
            return [f"--user={uids[0]}"]
    return [f"--jobs={','.join(ids)}"] if len(ids) <= MOST_IDS else []


def _no_answer(error: commands.NoAnswerError) -> QueryResult:
    return QueryResult(absent=True) if error.absent else QueryResult(failure=str(error))


def _separator() -> str:
    """Make a separator that no job's name holds, so that a name cannot pose as a row."""
    return f"|{os.urandom(4).hex()}|"


def _rows(text: str, separator: str, names: Sequence[str]) -> tuple[Row, ...]:
    cells = text.split(separator)
    rows = []
    for first in range(0, len(cells) - len(names), len(names)):
        row = dict(zip(names, cells[first : first + len(names)], strict=True))
        row["raw_id"] = row["raw_id"].rpartition("\n")[2]
        rows.append(
            _row({key: cell if key == "name" else cell.strip() for key, cell in row.items()})
        )
    return tuple(rows)


def _row(cells: dict[str, str]) -> Row:
    state = cells["state"].partition(" ")[0]  # sacct says "CANCELLED by 1000"
    # Until they happen, squeue gives the start and the end that it expects.
    started, over = state != "PENDING", state in FINAL_STATES or state in ("REQUEUED", "RESIZING")
    exit_code, exit_signal = _exit(cells["exit"]) if state in FINAL_STATES else (None, None)
    return Row(
        raw_id=cells["raw_id"],
        id=cells["id"],
        state=state,
        cluster=text_or_none(cells["cluster"]),
        name=cells["name"] or None,
        user=text_or_none(cells["user"]),
        account=text_or_none(cells["account"]),
        partition=text_or_none(cells["partition"]),
        exit_code=exit_code,
        exit_signal=exit_signal,
        submit_ms=time_ms(cells["submit"]),
        start_ms=time_ms(cells["start"]) if started else None,
        end_ms=time_ms(cells["end"]) if over else None,
        elapsed_s=duration_s(cells["elapsed"]) if started else None,
        time_limit_s=duration_s(cells["limit"]),
        restarts=whole_number(cells.get("restarts", "")),
        reason=text_or_none(cells.get("reason", "")),
    )


def _exit(cell: str) -> tuple[int | None, int | None]:
    """Parse sacct's code:signal, or what squeue gives: a wait status, or 2**32 - 2 for none."""
    if ":" in cell:
        code, _, number = cell.partition(":")
        return whole_number(code), real_signal(whole_number(number))
    status = whole_number(cell)
    if status is None or status > 0xFFFF:
        return None, None
    return (0, real_signal(status & 0x7F)) if status & 0x7F else (status >> 8, None)
