"""Tries the configured directories as whoever runs this module, and prints the checks as JSON."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator

from pymon.analysis.rules import Rules
from pymon.config import Config, expand, load_config, site_file, user_name
from pymon.doctor.check import Diagnostic
from pymon.recording import mounts, spool


def _check_directory(name: str, directory: str, fix: str) -> Diagnostic:
    existing = directory
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"pymon")
            os.fsync(file.fileno())
    except OSError as error:
        detail = f"{user_name()} cannot write in {directory} ({existing}: {error.strerror})."
        return Diagnostic(name, "fault", detail, fix)
    return Diagnostic(name, "ok", f"{user_name()} can write in {directory}.")


def check_spool(config: Config) -> Diagnostic:
    """Check the first place that a job's rows would be written to, or that the plugin makes."""
    directory = expand(config.spool_dir or spool.USUAL_DIRECTORY)
    mount = mounts.locate(directory)
    if mount.is_shared and config.spool_dir:
        detail = (
            f"spool_dir is on {mount.kind}. If that hangs, the sampler may become unkillable, and "
            "Slurm then drains the node."
        )
        return Diagnostic("spool", "fault", detail, f"Remove spool_dir from {site_file()}.")
    if config.spool_dir:
        fix = f"On each compute node: install -d -m 1777 {directory}"
        return _check_directory("spool", directory, fix)
    if mount.is_shared:
        directory = str(next(iter(spool.roots(config)), "memory"))
    kind = "RAM" if mounts.locate(directory).is_ram else "own disk"
    return Diagnostic(
        "spool", "ok", f"Rows are first written to {directory}, on this node's {kind}."
    )


def check_outages(config: Config) -> Iterator[Diagnostic]:
    """Check for file systems that could trap the sampler, or shut the courier out."""
    if (mount := mounts.locate(sys.prefix)).is_shared:
        detail = (
            f"pymon itself is installed on {mount.kind} ({sys.prefix}). An outage of that can "
            "leave the sampler unkillable, and Slurm then drains the node."
        )
        yield Diagnostic("outage", "warning", detail, "Install it on each node's own disk.")
    if "sec=krb5" in mounts.locate(os.path.realpath(config.root)).options:
        detail = f"{config.root} needs a Kerberos ticket, which the courier does not have."
        yield Diagnostic(
            "kerberos", "warning", detail, f"Set dir in {site_file()} to a place without."
        )


def _checks() -> Iterator[Diagnostic]:
    config = load_config()
    for problem in Rules.of_site(config).problems:
        yield Diagnostic(
            "config", "fault", problem, "Correct that file, and let every user read it."
        )
    fix = f'Set dir in {site_file()} to a shared directory of theirs, such as "/scratch/%u/pymon".'
    yield _check_directory("storage", config.root, fix)
    yield check_spool(config)
    yield from check_outages(config)


if __name__ == "__main__":
    print(json.dumps(list(_checks())))
