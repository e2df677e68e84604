"""What the checks share: a line of the report, and a way to try a program as another user."""

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple


class Diagnostic(NamedTuple):
    name: str
    status: Literal["ok", "warning", "fault", "skipped"]
    detail: str
    fix: str | None = None


TIMEOUT_S = 60


class Reply(NamedTuple):
    code: int | None  # None: it did not start, or did not end
    output: str
    last_error: str  # The last line of stderr


def run_as(
    words: Sequence[str],
    user: pwd.struct_passwd | None = None,
    environment: Mapping[str, str] | None = None,
) -> Reply:
    identity: dict[str, Any] = {}
    if user and user.pw_uid != os.getuid():
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
        environment = {**(os.environ if environment is None else environment), "HOME": user.pw_dir}
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            cwd="/",
            env=environment,
            **identity,
        )
    except OSError as error:
        return Reply(None, "", error.strerror or str(error))
    except subprocess.TimeoutExpired:
        return Reply(None, "", f"no answer in {TIMEOUT_S} s")
    return Reply(done.returncode, done.stdout, done.stderr.strip().rpartition("\n")[2])
