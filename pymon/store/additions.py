"""Adds rows to a recording that has been made, in Parquet files beside the sampler's."""

import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from pymon.arrays import arrow_schema
from pymon.errors import PymonError, UsageError
from pymon.recording import access, files, layout
from pymon.recording.journal import Row
from pymon.store.description import Recording
from pymon.store.parquet import TableWriter, read_sealed


def check_open_to_additions(recording: Recording) -> None:
    if not files.is_own(recording.path):
        raise PymonError(f"{recording.path} is not yours, and only its owner can add to it.")
    if (recording.path / layout.IMPORTED).exists() or not layout.described_streams(recording.path):
        raise UsageError(
            f"{recording.path} does not say when a job ran, as one that was made from GPU logs "
            "does not. --into needs a job that pymon recorded."
        )


def add_rows(directory: Path, table: str, source: Path, rows: Sequence[Row]) -> None:
    """Add rows that came from the file `source`. Each file that changes does so in one step.

    Where a sampler's files have its start in their names, these have a checksum of the source's
    name. So imports that run at once, as under srun, replace one another's file and double nothing.
    """
    number = 1 + zlib.crc32(os.fsencode(Path(*source.resolve().parts[-2:])))
    by_place: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in rows:
        by_place[row["node"], row["attempt"]].append(row)
    for (node, attempt), own in by_place.items():
        path = layout.Stream(directory, layout.safe_name(node), attempt, number).parquet(table)
        try:
            _extend(path, table, node, own)
        except OSError as error:
            raise PymonError(
                f"{path} cannot be written: {error.strerror or error}. The recording is whole, "
                "and importing again adds what is missing."
            ) from None


def _extend(path: Path, table: str, node: str, rows: list[Row]) -> None:
    schema = arrow_schema(table)
    added = pa.Table.from_pylist(rows, schema)
    parts = read_sealed(path, table, schema.names).parts if path.exists() else []
    if parts:
        # Another import may have added the same rows since this one looked.
        known = set(_tuples(pa.concat_tables(parts)))
        added = added.filter([row not in known for row in _tuples(added)])
    # The draft lies outside the table's directory, where readers would stumble on it.
    draft = path.parent.with_name(f".import.{os.urandom(6).hex()}.tmp")
    try:
        with files.open_output(draft) as file:
            writer = TableWriter(file, table)
            for part in (*parts, added):
                writer.add(part)
            writer.finish(node, 0)
            files.sync(file)
        access.make_subdirectory(path.parent)
        draft.replace(path)
        files.sync_directory(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _tuples(rows: pa.Table) -> list[tuple[object, ...]]:
    columns = [rows["time"].cast(pa.int64()), *rows.drop_columns("time").columns]
    return list(zip(*(column.to_pylist() for column in columns), strict=True))
