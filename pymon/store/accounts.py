"""Lets root do work as another user, in a child process that has given up root for good."""

import json
import os
import pwd
import select
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from pymon.config import site_file
from pymon.errors import PymonError

NO_GROUP = 65534
# The user can read the environment of whatever the child starts, so the rest of root's is dropped.
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "TZ", "LANG", "LC_", "SLURM_CONF", "PYMON_CONFIG")


class Account(NamedTuple):
    uid: int
    groups: tuple[int, ...]  # The primary group comes first.
    home: str = "/nonexistent"

    @classmethod
    def of(cls, user: pwd.struct_passwd) -> "Account":
        groups = (user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid))
        return cls(user.pw_uid, tuple(dict.fromkeys(groups)), user.pw_dir)

    @classmethod
    def of_owner(cls, status: os.stat_result) -> "Account":
        """Look up a file's owner. One whose account has been removed gets the file's group."""
        try:
            return cls.of(pwd.getpwuid(status.st_uid))
        except KeyError:
            return cls(status.st_uid, (status.st_gid or NO_GROUP,))


def results_as(
    account: Account, work: Callable[[], Iterable[Any]], patience_s: float
) -> Iterator[Any]:
    """Run `work` as the account, and yield what it yields, as JSON gives it back.

    Raises PymonError if the work raises, is killed, or yields nothing for `patience_s`.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.close(reader)
        _work_and_exit(account, work, writer)
    os.close(writer)
    pending, ended = b"", False
    try:
        while select.select([reader], [], [], patience_s)[0]:
            if ended := not (received := os.read(reader, 1 << 16)):
                raise PymonError("its process was killed")
            *lines, pending = (pending + received).split(b"\n")
            for kind, value in map(json.loads, lines):
                ended = kind != "result"
                if kind == "error":
                    raise PymonError(value)
                if ended:
                    return
                yield value
        raise PymonError(f"there was no answer in {patience_s:g} s")
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        # A child that is stuck in a file system may never die.
        os.waitpid(child, 0 if ended else os.WNOHANG)


def _work_and_exit(account: Account, work: Callable[[], Iterable[Any]], pipe: int) -> NoReturn:
    try:
        with open(pipe, "w", buffering=1) as results:
            try:
                _become(account)
                for value in work():
                    print(json.dumps(["result", value]), file=results)
                print(json.dumps(["end", None]), file=results)
            except Exception as error:
                print(json.dumps(["error", str(error) or type(error).__name__]), file=results)
    finally:
        os._exit(0)


def _become(account: Account) -> None:
    for name in [name for name in os.environ if not name.startswith(_KEPT_VARIABLES)]:
        del os.environ[name]
    os.environ["HOME"] = account.home
    os.environ["PYMON_CONFIG"] = site_file() and os.path.abspath(site_file())
    os.chdir("/")
    os.setgroups(account.groups)
    os.setresgid(*[account.groups[0]] * 3)
    os.setresuid(*[account.uid] * 3)
