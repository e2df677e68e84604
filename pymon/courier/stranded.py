"""Delivers the spools that the user's ended jobs have left on this node, and bounds what waits."""

import shutil
import syslog
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pymon.config import Config, expand, user_name
from pymon.courier.delivery import ADDRESS_FILE, TURN_TIMEOUT_S, Delivery
from pymon.errors import PymonError
from pymon.recording import files, layout, spool
from pymon.recording.launch import Launch
from pymon.system import procfs

_SHORTEST_PAUSE_S = 1.0
_STARTING_S = 60.0  # A spool is made a moment before its own courier locks it.


def deliver_all(site: Config, may_take: Callable[[Launch], bool], root: Path) -> None:
    """Keep trying until nothing waits, unless another of the user's couriers does that already.

    So an outage leaves one process for each user on a node, however many of their jobs end in it.
    """
    began = time.monotonic()
    while deliver_once(site, may_take):
        pause_s = max((time.monotonic() - began) / 10, _SHORTEST_PAUSE_S)
        try:
            # The lock is held only while sleeping, so its holder is sure to look again.
            with spool.turn(root, "retrying"):
                time.sleep(min(pause_s, spool.DELIVERED_EVERY_S))
        except BlockingIOError:
            return


def deliver_once(site: Config, may_take: Callable[[Launch], bool] = lambda job: True) -> bool:
    """Try each stranded spool. Return whether any is worth trying again."""
    waits = False
    for root in spool.own_roots(site):
        held_bytes, most_bytes = 0, spool.most_bytes(root)
        for directory in sorted(_spools_in(root), key=_last_written_s, reverse=True):
            with suppress(OSError, PymonError), spool.locked(directory):
                address = files.read_json_or_empty(directory / ADDRESS_FILE)
                job = _job_of(directory, address)
                is_expired = time.time() - _last_written_s(directory) > spool.KEEPS_DAYS * 86_400
                if job and _has_ended(directory, job):
                    # Another home means other settings, which would lead to another place.
                    if address.get("HOME", expand("~")) == expand("~") and may_take(job):
                        waits |= _must_wait(directory, job, 0 if waits else TURN_TIMEOUT_S)
                    is_expired |= held_bytes >= most_bytes
                    held_bytes += 0 if is_expired else spool.held_bytes(directory)
                if is_expired and directory.exists():
                    _give_up(directory)
    return waits


def _spools_in(root: Path) -> list[Path]:
    clusters = [root / name for name in layout.names_in(root) if not name.startswith(".")]
    return [cluster / name for cluster in clusters for name in layout.names_in(cluster)]


def _must_wait(directory: Path, job: Launch, turn_timeout_s: float) -> bool:
    delivery = Delivery(directory, job, turn_timeout_s)
    try:
        delivery.deliver(round(_last_written_s(directory) * 1000))
        delivery.finish()
    except OSError as error:
        return not delivery.is_hopeless(error)
    return False


def _job_of(directory: Path, address: dict[str, object]) -> Launch | None:
    """Identify a spool by its address or, where a full disk left it none, by its names."""
    if variables := {name: value for name, value in address.items() if isinstance(value, str)}:
        job = Launch.from_environ(variables)
        # Whoever finds an agent's spool may be inside a job, which has no RAM for a report.
        return job._replace(report_file=None) if job.has_agent else job
    streams = layout.described_streams(directory)
    if not streams or time.time() < _last_written_s(directory) + _STARTING_S:
        return None
    last = max(streams, key=lambda stream: stream.attempt)
    job_id, cluster = directory.name.partition("@")[0], directory.parent.name
    return Launch(job_id, cluster, last.node, last.attempt, last.start_ms // 1000)


def _has_ended(directory: Path, job: Launch) -> bool:
    """Tell whether anything can still write to a spool that has no courier."""
    if layout.end_marker(directory, job.node, job.attempt).exists():
        return True
    if not job.has_plugin:
        is_alive = job.root_pid and procfs.read_stat(job.root_pid)
        return not is_alive
    first_process = procfs.read_stat(1)
    up_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (first_process.start_s if first_process else 0)
    return _last_written_s(directory) < time.time() - up_s


def _last_written_s(directory: Path) -> float:
    times = []
    for part in (directory / name for name in (layout.JOURNALS, layout.NODES, layout.ENDED)):
        for name in layout.names_in(part):
            with suppress(OSError):
                times.append((part / name).stat().st_mtime)
    with suppress(OSError):
        return max(times or [directory.stat().st_mtime])
    return time.time()


def _give_up(directory: Path) -> None:
    if spool.held_bytes(directory):
        message = f"{user_name()}'s rows in {directory} could not be delivered, and were removed"
        syslog.syslog(syslog.LOG_WARNING, f"gpu-monitor: {message}")
    shutil.rmtree(directory, ignore_errors=True)
