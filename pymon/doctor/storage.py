"""Tries the configured folders as whoever runs this module, and prints the checks as JSON."""

import grp
import json
import os
import tempfile
from collections.abc import Iterator

from pymon.analysis.rules import Rules
from pymon.config import expand, load_config, site_file, user_name
from pymon.doctor.check import Check


def _check_folder(name: str, folder: str, fix: str) -> Check:
    existing = folder
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"pymon")
            os.fsync(file.fileno())
    except OSError as error:
        detail = f"{user_name()} cannot write in {folder} ({existing}: {error.strerror})."
        return Check(name, "fault", detail, fix)
    return Check(name, "ok", f"{user_name()} can write in {folder}.")


def _check_group(name: str) -> Check:
    try:
        member = grp.getgrnam(name).gr_gid in {os.getgid(), *os.getgroups()}
    except KeyError:
        detail = f"There is no group {name}, so recordings stay private."
        return Check("group", "fault", detail, f"Correct group in {site_file()}.")
    if member:
        return Check("group", "ok", f"The group {name} can read {user_name()}'s recordings.")
    detail = f"{user_name()} is not in the group {name}, so their recordings stay private."
    return Check("group", "warning", detail, "Choose a group that all users belong to.")


def _checks() -> Iterator[Check]:
    config = load_config()
    for problem in (*config.problems, *Rules.of_site(config).problems):
        yield Check("config", "fault", problem, "Correct that file, and let every user read it.")
    fix = f'Set dir in {site_file()} to a shared folder of theirs, such as "/scratch/%u/pymon".'
    yield _check_folder("storage", config.root, fix)
    if config.spool_dir:
        folder = expand(config.spool_dir)
        yield _check_folder("spool", folder, f"On each compute node: install -d -m 1777 {folder}")
    if config.group:
        yield _check_group(config.group)


if __name__ == "__main__":
    print(json.dumps(list(_checks())))
