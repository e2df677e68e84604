"""Writes to the spool in one thread, so that a full or slow disk stops no tick."""

import threading
from collections import deque
from pathlib import Path

from pymon.config import Config
from pymon.recording import access, files, journal, layout, spool
from pymon.recording.journal import EventLog, Journal, Row, escape, lines
from pymon.recording.launch import Launch
from pymon.sampler import keeper_link
from pymon.sampler.clock import Clock

# For when the spool is full. Eight GPUs at 5 s fill it in about three hours.
BUFFER_BYTES = 4 << 20
_SYNC_EVERY_S = 15.0
_MOST_UNSYNCED_BYTES = 128 << 10  # They are held in memory until then.
_RETRY_EVERY_S = 1.0


class Storage:
    def __init__(self, launch: Launch, site: Config, clock: Clock, log: EventLog) -> None:
        self.job_description: Row = {}  # Empty until the courier has put it in the spool
        self.node_description: Row | None = None  # Written with the next rows, if it has changed
        self._launch, self._config, self._clock, self._log = launch, site, clock, log
        self.directory: Path | None = None  # The spool. None until it has been made.
        self._journal: Journal | None = None
        self._start_ms = clock.start_ms
        self._node_written: Row | None = None
        self._lock = threading.Lock()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped_rows = 0
        self._synced_at = 0.0
        self._awaiting_sync: list[threading.Event] = []
        self._trouble: str | None = None
        self._closing = False
        self._work, self._closed = threading.Event(), threading.Event()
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

    def sync(self, timeout_s: float) -> bool:
        """Wait until the rows queued so far are on disk, and return whether they are."""
        synced = threading.Event()
        with self._lock:
            self._awaiting_sync.append(synced)
        self._work.set()
        return synced.wait(timeout_s)

    def close(self, timeout_s: float) -> None:
        self._closing = True
        self._work.set()
        # A slow sync loses nothing: the kernel has the rows, and finishes by itself.
        if not self._closed.wait(timeout_s) and self._waiting:
            self._report_trouble("the file system does not answer")

    def _run(self) -> None:
        for problem in self._config.problems:
            self._log.add("config_ignored", problem)
            keeper_link.send("warning", problem)
        while True:
            closing = self._closing
            succeeded = self._try_to_store(closing)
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
        if not self.job_description.get("nodes"):
            job_file = layout.job_file(self._stream.directory, self._launch.attempt)
            self.job_description = files.read_json_or_empty(job_file)
        if self.node_description is None:
            return
        self._write_node_file(self.node_description)
        # Nothing leaves the bounded buffer until writing works. The job's end always gets room.
        if not closing and (self._trouble or not journal.unsynced_bytes):
            spool.require_room(self._stream.directory, self._most_bytes)
        if self._trouble:
            journal.write(sync=True)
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
        self.directory = spool.prepare(self._launch, self._config)
        self._most_bytes = spool.most_bytes(self.directory)
        self._stream = layout.Stream(
            self.directory,
            layout.safe_name(self._launch.node),
            self._launch.attempt,
            self._start_ms,
        )
        header = journal.header(self._launch.node, self._launch.attempt)
        self._journal = Journal(self._stream.journal, header.encode(errors="replace"))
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
            content = {**node, "start_ms": self._start_ms, "spool": str(self._stream.directory)}
            files.write_json(self._stream.node_file, content)
            self._node_written = node

    def _report_trouble(self, cause: str) -> None:
        with self._lock:
            if self._trouble:
                return
            self._trouble = cause
        place = self.directory or "this node's spool"
        keeper_link.send(
            "trouble", f"nothing can be recorded in {place}: {cause}. Tell your admins."
        )

    def _report_recovery(self, journal: Journal) -> None:
        with self._lock:
            trouble, self._trouble = self._trouble, None
            dropped, self._dropped_rows = self._dropped_rows, 0
        cause = trouble or "the file system is too slow"
        message = f"The journal could not be written for a while ({cause}); {dropped} rows are lost"
        event = {"kind": "storage_trouble", "code": dropped, "message": escape(message)}
        journal.add(lines("events", self._clock.unix_ms(self._clock.now()), [event]).encode())
        keeper_link.send("recovered")
        journal.write(sync=False)
