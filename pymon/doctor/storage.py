"""Tries the configured directories as whoever runs this module, and prints the checks as JSON."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator

from pymon.analysis.rules import Rules
from pymon.config import USER_FILE, Config, expand, load_config, site_file, user_name
from pymon.doctor.check import Check
from pymon.recording import mounts


def _check_directory(name: str, directory: str, fix: str) -> Check:
    existing = directory
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"pymon")
            os.fsync(file.fileno())
    except OSError as error:
        detail = f"{user_name()} cannot write in {directory} ({existing}: {error.strerror})."
        return Check(name, "fault", detail, fix)
    return Check(name, "ok", f"{user_name()} can write in {directory}.")


def check_outages(config: Config) -> Iterator[Check]:
    """Check what an outage of each file system that a running sampler uses would do to a node."""
    use_spool = f'Set spool_dir in {site_file()} to a disk of the node, such as "/var/tmp".'
    used = [(config.root, use_spool), (expand(USER_FILE), use_spool)]
    if config.spool_dir:
        used = [(expand(config.spool_dir), use_spool)]
    seen = set()
    for path, fix in used:
        if (mount := mounts.locate(path)) in seen:
            continue
        seen.add(mount)
        if mount.may_hang_unkillably:
            detail = (
                f"{path} is on {mount.kind}. If that hangs, the sampler may become unkillable, "
                "and Slurm then drains the node."
            )
            yield Check("outage", "warning", detail, fix)
        elif mount.is_nfs:
            detail = f"{path} is on NFS, where an outage leaves the sampler killable."
            yield Check("outage", "ok", detail)
    if (mount := mounts.locate(sys.prefix)).server:
        detail = (
            f"pymon itself is installed on {mount.kind} ({sys.prefix}). An outage of that can "
            "leave the sampler unkillable, and Slurm then drains the node."
        )
        yield Check("outage", "warning", detail, "Install it on each node's own disk.")
    if "sec=krb5" in mounts.locate(config.root).options:
        detail = (
            f"{config.root} needs a Kerberos ticket, which the sampler and sealer may not have."
        )
        yield Check("kerberos", "warning", detail, f"Set dir in {site_file()} to a place without.")


def _checks() -> Iterator[Check]:
    config = load_config()
    for problem in Rules.of_site(config).problems:
        yield Check("config", "fault", problem, "Correct that file, and let every user read it.")
    fix = f'Set dir in {site_file()} to a shared directory of theirs, such as "/scratch/%u/pymon".'
    yield _check_directory("storage", config.root, fix)
    if config.spool_dir:
        directory = expand(config.spool_dir)
        yield _check_directory(
            "spool", directory, f"On each compute node: install -d -m 1777 {directory}"
        )
    yield from check_outages(config)


if __name__ == "__main__":
    print(json.dumps(list(_checks())))
