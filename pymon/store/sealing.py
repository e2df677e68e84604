"""Turns journals into Parquet.

There is no lock, since shared file systems cannot be trusted with one. Every sealer makes the same
files from the same journal, renames them into place, and only then removes the journal.
A journal that may still grow is sealed *early*: it stays, and readers go on preferring it.
"""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pymon.errors import PymonError
from pymon.recording import access, files, layout
from pymon.recording.layout import KEPT_SUFFIX, Stream, list_streams, streams_named_in
from pymon.schema import TABLES

if TYPE_CHECKING:  # The sealer has no use for it, and each import keeps the node waiting.
    from pymon.store.description import Recording

_DRAFT, _EARLY_DRAFT = ".tmp", ".early.tmp"


def seal_recording(recording: "Recording") -> None:
    """Make an ended job's Parquet whole. A job that has not ended is left alone."""
    if not recording.ended:
        return
    if recording.obstacle:
        raise PymonError(recording.notes[-1])
    # A requeue since the job was looked at has a live journal, with a later attempt.
    seal_journals(
        recording.path, lambda stream: stream.attempt < recording.job.attempts, recording.awaited
    )


def seal_journals(
    directory: Path,
    chosen: Callable[[Stream], bool] = lambda stream: True,
    awaited: Collection[tuple[str, int]] = (),
) -> None:
    """Seal what can be, then raise for the first journal that could not."""
    failure = None
    if streams_named_in(directory, layout.JOURNALS, layout.JOURNAL_SUFFIX):
        sizes = {
            stream: _size(stream.journal) for stream in list_streams(directory) if chosen(stream)
        }
        waiting = {stream: size for stream, size in sizes.items() if size is not None}
        for stream in sorted(waiting, key=waiting.__getitem__):
            try:
                _seal_or_explain(stream, early=(stream.node, stream.attempt) in awaited)
            except PymonError as error:
                failure = failure or error
    _remove_leftovers(directory)
    if failure:
        raise failure


def _seal_or_explain(stream: Stream, early: bool) -> None:
    if early and _is_sealed_early(stream):
        return
    if not files.is_own(stream.directory):
        raise PymonError(
            f"{stream.directory} is not all Parquet yet, and only its owner can finish that, by "
            "running `pymon path` on it. `pymon summary` and pymon.load() read it as it is."
        )
    try:
        _seal(stream, early)
    except OSError as error:
        # Without its journal, another sealer has finished and cleared our files away.
        if _size(stream.journal) is not None:
            raise PymonError(
                f"{stream.journal} could not be turned into Parquet: {error.strerror or error}. "
                "Nothing is lost, and `pymon summary` and pymon.load() read it as it is. "
                "Run `pymon path` again once the directory can be written."
            ) from error


def _is_sealed_early(stream: Stream) -> bool:
    with suppress(OSError):
        made = [path for path in map(stream.parquet, TABLES) if path.exists()]
        written_ns = stream.journal.stat().st_mtime_ns
        is_whole = bool(made) and not _drafts(stream.directory, _EARLY_DRAFT)
        return is_whole and all(path.stat().st_mtime_ns > written_ns for path in made)
    return False


def _seal(stream: Stream, early: bool) -> None:
    # Drafts lie beside the journal, so that readers of a table's directory do not see them.
    prefix, suffix = f".{stream.journal.name}.", _EARLY_DRAFT if early else _DRAFT
    name = f"{prefix}{os.urandom(6).hex()}"
    drafts = {table: stream.journal.with_name(f"{name}.{table}{suffix}") for table in TABLES}
    # An early sealer must not rename what it made of a shorter journal over the final files.
    for stale in () if early else _drafts(stream.directory, _EARLY_DRAFT):
        if stale.name.startswith(prefix):
            stale.unlink(missing_ok=True)
    try:
        size, complete, written = _write_drafts(stream, drafts)
        if stream.journal.stat().st_size != size:
            raise PymonError(f"{stream.journal} is still being written. Try again in a moment.")
        for table in written:
            access.make_subdirectory(stream.directory / table)
            drafts[table].replace(stream.parquet(table))
            files.sync_directory(stream.directory / table)
        files.sync_directory(stream.directory)
        if early:
            return
        if complete:
            stream.journal.unlink()
        else:
            stream.journal.replace(stream.journal.with_name(stream.name + KEPT_SUFFIX))
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def _write_drafts(stream: Stream, drafts: dict[str, Path]) -> tuple[int, bool, list[str]]:
    """Write drafts. Return the journal's size, whether they hold it all, and their tables."""
    from pymon.store.journal import NO_TABLE, JournalParser
    from pymon.store.parquet import TableWriter

    with ExitStack() as stack:
        outputs: dict[str, BinaryIO] = {}
        writers: dict[str, TableWriter] = {}

        def writer_of(table: str) -> TableWriter:
            if table not in writers:
                outputs[table] = stack.enter_context(files.open_output(drafts[table]))
                writers[table] = stack.enter_context(closing(TableWriter(outputs[table], table)))
            return writers[table]

        journal = JournalParser(stream)
        # Readers count on these two. Any other table has a file only if there is something in it.
        for table in () if stream.is_shared else ("gpu", "host"):
            writer_of(table)
        for table, rows in journal.rows(stack.enter_context(stream.journal.open("rb")), TABLES):
            writer_of(table).add(rows)
        journal.skipped["gpu"] += journal.skipped[NO_TABLE] + journal.cut_short
        for table in TABLES:
            if table in writers or journal.skipped[table]:
                writer_of(table).finish(journal.node, journal.skipped[table])
                files.sync(outputs[table])
    return journal.bytes_read, not journal.unknown and not journal.lacks_headers, list(writers)


def _drafts(directory: Path, suffix: str) -> list[Path]:
    journals = directory / layout.JOURNALS
    return [journals / name for name in layout.names_in(journals) if name.endswith(suffix)]


def _remove_leftovers(directory: Path) -> None:
    """Remove a killed sealer's drafts once their journal is gone, and a live job's files."""
    journals = directory / layout.JOURNALS
    if not journals.exists() or not files.is_own(directory):
        return
    for draft in _drafts(directory, _DRAFT):
        stem, is_draft, _ = draft.name[1:].rpartition(layout.JOURNAL_SUFFIX + ".")
        if is_draft and not os.path.lexists(journals / (stem + layout.JOURNAL_SUFFIX)):
            with suppress(OSError):
                draft.unlink()
    mark = layout.watch_mark(directory)
    if set(layout.names_in(journals)) <= {mark.name}:
        shutil.rmtree(directory / layout.GUARD, ignore_errors=True)
        with suppress(OSError):
            mark.unlink(missing_ok=True)
            journals.rmdir()


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
