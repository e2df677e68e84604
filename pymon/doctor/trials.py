"""Tries as an ordinary user what a job does: run the sampler, store data and read stacks."""

import json
import os
import pwd
import sys
from collections.abc import Iterator

from pymon import __version__
from pymon.config import load_config, site_file, user_name
from pymon.doctor.check import Diagnostic, run_as
from pymon.doctor.slurm import Plugin
from pymon.errors import UsageError
from pymon.recording.launch import ALLOW_STACKS_DIRECTORY

User = pwd.struct_passwd | None

_IMPORTS = "import pymon, pymon.sampler, pynvml, pyarrow.parquet; print(pymon.__version__)"
_OPEN_UP = "Reinstall pymon, with a Python that every user can run."


def choose_user(name: str | None) -> User:
    """Choose the user to try things as. Return None for root, whose success proves nothing."""
    try:
        user = pwd.getpwuid(os.getuid()) if name is None else pwd.getpwnam(name)
    except KeyError:
        if name is None:
            return None
        raise UsageError(f"There is no user {name!r} here. Give --user a login name.") from None
    if os.getuid() not in (0, user.pw_uid):
        raise UsageError("Only root can check as another user. Leave out --user, or use sudo.")
    return user if user.pw_uid else None


def unprivileged(user: User) -> User:
    """Return a user without privileges, for checks that need no home."""
    try:
        return user or pwd.getpwnam("nobody") if os.getuid() == 0 else user
    except KeyError:
        return None


def name_of(user: User) -> str:
    """Name whom a trial runs as, given what `unprivileged` returned."""
    return user.pw_name if user else user_name()


def _programs(plugin: Plugin | None) -> tuple[str, str] | None:
    """Return the plugin's Python and keeper, or None if it does not load."""
    try:
        return plugin.programs() if plugin else None
    except (OSError, AttributeError):
        return None


def check_programs(plugin: Plugin | None, user: User) -> Iterator[Diagnostic]:
    if (programs := _programs(plugin)) is None:
        yield Diagnostic(
            "sampler", "skipped", "The sampler was not checked, because the plugin did not load."
        )
        return
    python, keeper = programs
    user = unprivileged(user)
    who = name_of(user)
    # With no arguments the keeper says that it was misused.
    if (reply := run_as([keeper], user, {})).code != 2:
        detail = f"{who} cannot run {keeper}: {reply.last_error}."
        yield Diagnostic("sampler", "fault", detail, "Reinstall, or set keeper= in plugstack.conf.")
    reply = run_as([python, "-I", "-c", _IMPORTS], user, {})
    if reply.code != 0:
        detail = f"{who} cannot run the sampler with {python}: {reply.last_error}."
        yield Diagnostic("sampler", "fault", detail, f"Check python= in plugstack.conf. {_OPEN_UP}")
    elif (version := reply.output.strip()) != __version__:
        detail = f"The sampler is pymon {version}, and this command is {__version__}."
        yield Diagnostic("sampler", "warning", detail, "Install one release on every node.")
    else:
        yield Diagnostic("sampler", "ok", f"{who} can run the sampler with {python}.")


def check_storage(user: User) -> Iterator[Diagnostic]:
    problems = load_config().problems
    for problem in problems:
        yield Diagnostic("config", "fault", problem, "Correct that file; no restart is needed.")
    if not problems:
        exists = os.path.exists(site_file())
        detail = f"{site_file()} is valid." if exists else "There is no config.toml: defaults hold."
        yield Diagnostic("config", "ok", detail)
    if user is None:
        detail = "Storage was not checked, because root can write where users cannot."
        yield Diagnostic("storage", "skipped", detail, "Name one: pymon doctor --user NAME")
        return
    reply = run_as([sys.executable, "-I", "-m", "pymon.doctor.storage"], user)
    if reply.code != 0:
        detail = f"{user.pw_name} cannot run {sys.executable}: {reply.last_error}."
        yield Diagnostic("storage", "fault", detail, _OPEN_UP)
        return
    for fields in json.loads(reply.output):
        if (check := Diagnostic(*fields)).detail not in problems:
            yield check


def check_stacks(plugin: Plugin | None, user: User) -> Diagnostic:
    directory, default = ALLOW_STACKS_DIRECTORY, "on"
    if plugin and (programs := _programs(plugin)):
        directory = os.path.join(os.path.dirname(programs[1]), os.path.basename(directory))
        for argument in plugin.arguments:
            if argument in ("stacks=on", "stacks=off", "stacks=allow"):
                default = argument.removeprefix("stacks=")
    trial = [sys.executable, "-I", "-m", "pymon.doctor.stacks", directory, default]
    reply = run_as(trial, user := unprivileged(user))
    detail = f"Python stacks were not checked, because the trial failed: {reply.last_error}."
    check = Diagnostic("stacks", "warning", detail, _OPEN_UP)
    if reply.code == 0:
        check = Diagnostic(*json.loads(reply.output))
    return check._replace(detail=f"As {name_of(user)}: {check.detail}")
