"""Holds what the experiment trackers share: what they are given, and how a run is named."""

import hashlib
import io
import json
import os
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from pymon.analysis.model import Summary
from pymon.analysis.settings import read_settings
from pymon.errors import PymonError, UsageError
from pymon.exporters.tables import write_csv
from pymon.recording import layout
from pymon.run import Run
from pymon.text.words import printable

_YEAR_S = 365 * 86400
_ROWS_IN_UNDATED_DIGEST = 10_000
_OWN_PACKAGES = "$HOME/.local/lib/pymon-extras"


@dataclass(frozen=True)
class Export:
    """One run, with the views of it that a tracker gets."""

    run: Run
    summary: Summary
    document: dict[str, Any]  # As from `pymon summary --json`
    text: str  # As from `pymon summary --all`
    one_of_many: bool = False  # It is a task of an array that is exported whole.

    @property
    def name(self) -> str:
        job = self.run.job
        return printable(" ".join(filter(None, [self.summary.label, job.name if job else None])))

    @property
    def file_name(self) -> str:
        """Give the run's name as one harmless path component."""
        return layout.safe_name(f"pymon-{self.name}")

    @property
    def start(self) -> float:
        """Give the Unix time from which elapsed seconds count."""
        return self.summary.span.start if self.summary.span else 0.0

    @property
    def end(self) -> float:
        return self.summary.span.end if self.summary.span else 0.0

    def digest(self) -> str:
        """Hash what tells this run from others of its name, and stays the same while it grows."""
        run, identity = self.run, io.BytesIO()
        if run.job:
            identity.write(ascii((run.job.cluster, run.job.id)).encode())
        else:
            identity.write(os.fsencode(run.path.resolve()) if run.path else b"")
            _, rows = next(run.scan("gpu"))
            write_csv([rows[: 1 if self.start > _YEAR_S else _ROWS_IN_UNDATED_DIGEST]], identity)
        return hashlib.blake2b(identity.getvalue(), digest_size=5).hexdigest()

    def settings(self) -> dict[str, bool | int | float | str]:
        """Give what `pymon.log_params` recorded. A value that is not a scalar becomes JSON."""
        return {
            printable(name): printable_values(value)
            if isinstance(value, int | float | str)
            else json.dumps(value)
            for name, value in read_settings(self.run).items()
        }

    def marks(self) -> str:
        """List the job's marks, a line each. Ranks that set one in the same second share a line."""
        rows = self.run.marks.select(["time", "text"]).drop_null().sort_by("time").to_pylist()
        lines = (
            f"{row['time'].timestamp() - self.start:7.0f}s  {printable(row['text'])}"
            for row in rows
        )
        return "\n".join(dict.fromkeys(lines))


def printable_values(value: Any) -> Any:
    """Escape all the text in a JSON value."""
    if isinstance(value, dict):
        return {printable(key): printable_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(printable_values, value))
    return printable(value) if isinstance(value, str) else value


def import_extra(module: str) -> Any:
    """Import a module of an optional package, or say how to install the package.

    Name a submodule: a directory such as ./wandb imports as an empty package.
    """
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise PymonError(
            f"This export needs {package}, which cannot be imported: {error}.\n"
            + _how_to_install(package)
        ) from None


def _how_to_install(package: str) -> str:
    """Give commands for this very Python, which is often not the one on the user's PATH."""
    python = shlex.quote(sys.executable)
    if find_spec("pip"):
        install = f"{python} -m pip install --upgrade {package}"
    else:
        install = f"uv pip install --python {python} --upgrade {package}"
    if os.access(sysconfig.get_path("purelib"), os.W_OK):
        return f"Install it with:\n  {install}"
    # A site's `pymon` ignores PYTHONPATH and the user's own packages.
    again = shlex.join(sys.argv[1:])
    return (
        "You cannot add to this install of pymon. Ask the admins, or use a copy of your own:\n"
        f'  {install} --target "{_OWN_PACKAGES}"\n'
        f'  PYTHONPATH="{_OWN_PACKAGES}" {python} -m pymon {again}'
    )


def output_directory(text: str, run: Run) -> Path:
    """Check the directory that -o names."""
    directory = Path(text).expanduser()
    if text == "-" or "://" in text:
        raise UsageError(f"-o must name a local directory, and {text} does not.")
    if run.job and run.path and directory.resolve().is_relative_to(run.path.resolve()):
        raise UsageError(f"{text} is inside the recording that is being read. Change -o.")
    return directory


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all, and make its directory."""
    temporary = path.with_name(f".pymon-{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield file
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise PymonError(f"{path.parent} cannot be written: {reason}. Change -o.") from None
