"""Writes runs that were read from logs as one job's directory."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa

from pymon.arrays import repeated
from pymon.config import load_config
from pymon.errors import PymonError, UsageError
from pymon.recording import files, layout
from pymon.recording.access import make_directories, make_subdirectory
from pymon.recording.files import write_json
from pymon.run import Run
from pymon.schema import TABLES
from pymon.store.parquet import ROW_GROUP_ROWS, TableWriter


@dataclass
class Imported:
    logs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped_lines: int = 0
    samples: int = 0
    gpus: int = 0


def check_target(directory: Path) -> None:
    if os.path.lexists(directory) and (not directory.is_dir() or layout.names_in(directory)):
        raise UsageError(
            f"{directory} exists, and is not an empty directory. Choose another with -o."
        )


def write_imported(runs: Iterable[Run], directory: Path, several: bool) -> Imported:
    """Write the runs, one at a time, into a directory that appears whole or not at all."""
    directory = directory.resolve()
    draft = directory.with_name(f".{directory.name}.{os.urandom(4).hex()}")
    try:
        make_directories(draft, load_config())
        writer = _LogWriter(draft, several)
        for run in runs:
            writer.add(run)
        write_json(draft / layout.IMPORTED, asdict(writer.result))
        if directory.exists():  # It may be somebody's working directory, or a mount point.
            for part in draft.iterdir():
                shutil.move(part, directory)
        else:
            draft.rename(directory)
    except OSError as error:
        raise PymonError(f"{directory} cannot be written: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return writer.result


class _LogWriter:
    def __init__(self, directory: Path, several: bool) -> None:
        self._directory, self._several = directory, several
        self._node_of_uuid: dict[str, str] = {}
        self._streams: Counter[str] = Counter()
        self._gpus: set[tuple[str, object]] = set()
        self.result = Imported()
        make_subdirectory(directory / layout.NODES)

    def add(self, run: Run) -> None:
        name = run.path.name if run.path else "stdin"
        for about in run.nodes:
            node = about.node or self._name_for(run, name)
            self._node_of_uuid.update({gpu.uuid: node for gpu in about.gpus if gpu.uuid})
            self._gpus.update((node, gpu.uuid or gpu.index) for gpu in about.gpus)
            # Streams are told apart by the name's last number, which here is no time.
            label = layout.safe_name(node or "log")
            stream = layout.Stream(self._directory, label, 0, self._streams[label])
            self._streams[label] += 1
            content = {"node": node, "launch": "log", "gpus": [asdict(gpu) for gpu in about.gpus]}
            write_json(stream.node_file, content)
            for table in TABLES:
                parts = [rows for name, rows in run.scan(table) if (name or "") == about.node]
                if parts:
                    self._write(table, stream, node, parts)
        result, quality = self.result, run.quality
        result.logs.append(name)
        result.gpus = len(self._gpus)
        result.skipped_lines += quality.skipped_lines
        result.notes += [f"{name}: {note}" if self._several else note for note in quality.notes]

    def _name_for(self, run: Run, file_name: str) -> str:
        if not self._several:
            return ""
        for uuid in (gpu.uuid for about in run.nodes for gpu in about.gpus):
            if uuid in self._node_of_uuid and uuid.startswith(("GPU-", "MIG-")) and " " not in uuid:
                return self._node_of_uuid[uuid]
        for suffix in (".gz", ".bz2", ".xz", ".csv", ".tsv", ".txt", ".log", ".out"):
            file_name = file_name.removesuffix(suffix)
        stem = os.fsencode(file_name).decode(errors="replace") or "log"
        taken = {node for node, _ in self._gpus}
        numbered = (f"{stem}-{number}" for number in range(2, len(taken) + 3))
        return next(name for name in (stem, *numbered) if name not in taken)

    def _write(self, table: str, stream: layout.Stream, node: str, parts: list[pa.Table]) -> None:
        make_subdirectory(self._directory / table)
        with files.open_output(stream.parquet(table)) as file:
            writer = TableWriter(file, table)
            for rows in parts:
                self.result.samples += len(rows) * (table == "gpu")
                if node:
                    place = rows.column_names.index("node")
                    rows = rows.set_column(place, "node", repeated(node, len(rows)))
                for start in range(0, len(rows), ROW_GROUP_ROWS):
                    writer.add(rows.slice(start, ROW_GROUP_ROWS))
            writer.finish(node, 0)
