"""Does all file work in one thread, so that a full or stalled file system stops no tick."""

import contextlib
import threading
import time
from collections import deque
from pathlib import Path

from pymon.config import Config
from pymon.recording import access, destination, files, journal, layout, mounts
from pymon.recording.journal import EventLog, Journal, Row, escape, lines
from pymon.recording.launch import Launch
from pymon.sampler import keeper_link
from pymon.sampler.clock import Clock
from pymon.sampler.job_description import describe_job, is_first_node
from pymon.slurm import environment

# The buffer counts toward the job's --mem. Eight GPUs at 5 s fill it in about three hours.
BUFFER_BYTES = 4 << 20
_SYNC_EVERY_S = 15.0
_MOST_UNSYNCED_BYTES = 128 << 10  # They are held in memory until then.
_RETRY_EVERY_S = 1.0
_STALLED_AFTER_S = 10.0
_SCONTROL_RETRY_PAUSES_S = (0.5, 1, 2, 5, 20, 60, 300)


class Storage:
    def __init__(self, launch: Launch, site: Config, clock: Clock, log: EventLog) -> None:
        self.job_description: Row = {}  # Empty until Slurm has answered
        self.node_description: Row | None = None  # Written with the next rows, if it has changed
        self._launch, self._config, self._clock, self._log = launch, site, clock, log
        self._spooled = destination.spool_directory(launch, site) is not None
        self.directory: Path | None = None  # None until it has been made
        self._directory_mount: mounts.Mount | None = None
        self._output_mount: mounts.Mount | None = None
        self._journal: Journal | None = None
        self._start_ms = clock.start_ms
        self._node_written: Row | None = None
        self._lock = threading.Lock()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped_rows = 0
        self._synced_at = 0.0
        self._awaiting_sync: list[threading.Event] = []
        self._busy_since: float | None = None
        self._trouble: str | None = None
        self._closing = False
        self._work, self._closed = threading.Event(), threading.Event()
        self._described: threading.Event | None = None
        keeper_link.start_thread(self._run)

    def gpus_are_shared(self) -> bool:
        return bool(self.job_description.get("gpus_shared"))

    def append(self, text: str) -> None:
        """Queue rows. A full buffer drops the oldest, since a job's end matters most."""
        data = text.encode(errors="replace")
        with self._lock:
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            while self._waiting_bytes > BUFFER_BYTES:
                dropped = self._waiting.popleft()
                self._waiting_bytes -= len(dropped)
                self._dropped_rows += dropped.count(b"\n")
        self._work.set()
        self._report_stall(_STALLED_AFTER_S)

    def sync(self, timeout_s: float) -> bool:
        """Wait until the rows queued so far are on disk, and return whether they are."""
        synced = threading.Event()
        with self._lock:
            self._awaiting_sync.append(synced)
        self._work.set()
        return synced.wait(timeout_s)

    def close(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._closing = True
        self._work.set()
        if not self._closed.wait(timeout_s):
            # A slow sync loses nothing: the kernel has the rows, and finishes by itself.
            if self._waiting:
                self._report_stall(0)
        elif self._described:
            self._described.wait(deadline - time.monotonic())

    def _report_stall(self, after_s: float) -> None:
        since = self._busy_since
        if since is not None and time.monotonic() - since >= after_s:
            self._report_trouble("the file system does not answer", self._output_is_elsewhere())

    def _output_is_elsewhere(self) -> bool:
        """Tell whether Slurm can write to the job's output while the recording's server is down.

        If not, telling the user would leave slurmstepd unkillable, and Slurm would drain the node.
        """
        directory, output = self._directory_mount, self._output_mount
        if self._launch.launcher == "run" and not environment.job_id():
            return True
        return bool(
            directory and (not directory.server or (output and output.server != directory.server))
        )

    def _run(self) -> None:
        self._busy_since = time.monotonic()
        if not self._spooled:
            self._config = destination.load_users_config()
        self._report_settings()
        while True:
            closing = self._closing
            self._busy_since = time.monotonic()
            succeeded = self._try_to_store(closing)
            self._busy_since = None
            if closing:
                self._closed.set()
                return
            self._work.wait(None if succeeded else _RETRY_EVERY_S)
            self._work.clear()

    def _try_to_store(self, closing: bool) -> bool:
        try:
            try:
                self._store(closing)
            except FileNotFoundError:
                self._start_new_journal()
                self._store(closing)
        except OSError as error:
            self._report_trouble(error.strerror or str(error))
            return False
        return True

    def _store(self, closing: bool) -> None:
        journal = self._journal or self._open_journal()
        if self.node_description is None:
            return
        self._write_node_file(self.node_description)
        if self._trouble:
            journal.write(sync=True)  # Nothing leaves the bounded buffer until writing works.
        with self._lock:
            journal.add(b"".join(self._waiting))
            self._waiting.clear()
            self._waiting_bytes = 0
            awaiting, self._awaiting_sync = self._awaiting_sync, []
        sync = (
            closing
            or bool(awaiting)
            or self._trouble is not None
            or journal.unsynced_bytes > _MOST_UNSYNCED_BYTES
            or self._clock.now() - self._synced_at >= _SYNC_EVERY_S
        )
        journal.write(sync)
        if sync:
            self._synced_at = self._clock.now()
        for synced in awaiting:
            synced.set()
        if self._trouble or self._dropped_rows:
            self._report_recovery(journal)

    def _open_journal(self) -> Journal:
        self.directory = destination.prepare_directory(self._launch, self._config)
        self._directory_mount = mounts.locate(self.directory)
        self._stream = layout.Stream(
            self.directory,
            layout.safe_name(self._launch.node),
            self._launch.attempt,
            self._start_ms,
        )
        header = journal.header(self._launch.node, self._launch.attempt)
        self._journal = Journal(self._stream.journal, header.encode(errors="replace"))
        if self._described is None and not self._launch.run_directory:
            self._described = described = threading.Event()
            keeper_link.start_thread(lambda: self._describe_job(described))
        return self._journal

    def _start_new_journal(self) -> None:
        """Replace a journal that was removed. Its old name would hide a Parquet file made of it."""
        if self._journal:
            with self._lock:
                self._waiting.appendleft(self._journal.never_written())
                self._waiting_bytes += len(self._waiting[0])
            self._start_ms = self._clock.unix_ms(self._clock.now())
            self._journal = self._node_written = None

    def _write_node_file(self, node: Row) -> None:
        if node != self._node_written:
            access.make_subdirectory(self._stream.node_file.parent)
            content = {**node, "start_ms": self._start_ms}
            files.write_json(self._stream.node_file, content)
            self._node_written = node

    def _describe_job(self, described: threading.Event) -> None:
        if self._spooled and not is_first_node(self._launch):
            described.set()
            return
        for pause_s in _SCONTROL_RETRY_PAUSES_S:
            with contextlib.suppress(OSError):
                self.job_description = describe_job(self._launch, self._stream.directory) or {}
            described.set()
            if self.job_description.get("nodes"):
                break
            time.sleep(pause_s)
        error_file = self.job_description.get("error_file")
        with contextlib.suppress(OSError):
            if self._spooled and not error_file:
                self._check_delivery()
            elif not self._spooled and isinstance(error_file, str):
                self._output_mount = mounts.locate(error_file)

    def _check_delivery(self) -> None:
        """Warn now if the spool cannot be delivered, since the sealer can only tell a batch job."""
        if obstacle := destination.obstacle_to_delivery(self._launch):
            keeper_link.send("trouble", obstacle)

    def _report_trouble(self, cause: str, to_user: bool = True) -> None:
        with self._lock:
            if self._trouble:
                return
            self._trouble = cause
        if self._spooled:
            directory = destination.spool_directory(self._launch, self._config)
            fix = "Tell your admins"
        else:
            directory = destination.final_directory(self._launch, self._config)
            option = "--dir" if self._launch.run_directory else "--gpu-monitor-dir"
            fix = f"Fix that, or choose another directory with {option}"
        message = f"nothing can be recorded in {directory}: {cause}. {fix}."
        keeper_link.send("trouble" if to_user else "warning", message)

    def _report_recovery(self, journal: Journal) -> None:
        with self._lock:
            trouble, self._trouble = self._trouble, None
            dropped, self._dropped_rows = self._dropped_rows, 0
            self._busy_since = time.monotonic()
        cause = trouble or "the file system is too slow"
        message = f"The journal could not be written for a while ({cause}); {dropped} rows are lost"
        event = {"kind": "storage_trouble", "code": dropped, "message": escape(message)}
        journal.add(lines("events", self._clock.unix_ms(self._clock.now()), [event]).encode())
        keeper_link.send("recovered")
        journal.write(sync=False)

    def _report_settings(self) -> None:
        problems = list(self._config.problems)
        directory = destination.final_directory(self._launch, self._config)
        if reason := access.why_staff_cannot_read(directory, self._config):
            problems.append(reason)
        for problem in problems:
            self._log.add("config_ignored", problem)
            keeper_link.send("warning", problem)
