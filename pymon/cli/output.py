"""Shows a command's progress, and writes its output file."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from pymon.errors import PymonError, UsageError
from pymon.text.words import printable

if TYPE_CHECKING:
    from pymon.run import Progress

STDOUT = "-"
_BAR_AFTER_S = 0.5


@contextmanager
def progress_bar(title: str, in_bytes: bool = False) -> Iterator["Progress"]:
    """Yield a function that reports progress. A bar appears on a terminal if the work is slow."""
    show_at = time.monotonic() + _BAR_AFTER_S
    bar = None

    def update(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() > show_at and sys.stderr and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            count = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
            columns = (title, progress.BarColumn(), count, progress.TimeRemainingColumn())
            bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
            stack.enter_context(bar).add_task(title, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    with ExitStack() as stack:
        yield update


def kind_of(output: str, kinds: tuple[str, ...]) -> str:
    """Choose a format by the file's extension. Standard output gets the first of `kinds`."""
    kind = kinds[0] if output == STDOUT else Path(output).suffix.lower().removeprefix(".")
    if kind not in kinds:
        endings = ", ".join(f".{known}" for known in kinds)
        raise UsageError(f"Cannot tell the format of {output}. End its name with one of: {endings}")
    return kind


@contextmanager
def writing(
    output: str, inputs: Iterable[Path | None] = (), option: str = "-o"
) -> Iterator[BinaryIO]:
    """Open the output. A file is written atomically, and never over or among the `inputs`."""
    if output == STDOUT:
        yield sys.stdout.buffer
        return
    path = Path(output).expanduser()
    is_stream = path.exists() and not path.is_file() and not path.is_dir()
    path = path if is_stream else path.resolve()
    for read in map(Path.resolve, filter(None, inputs)):
        if path == read or (path.parent.parent == read and path.suffix == ".parquet"):
            raise UsageError(f"{output} would overwrite or add to the data being read. Change -o.")
    temporary = path if is_stream else path.with_name(f".pymon-{os.urandom(4).hex()}")
    try:
        with temporary.open("wb") as file:
            yield file
        if not is_stream:
            temporary.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise PymonError(f"{output} cannot be written: {reason}. Change {option}.") from None
    finally:
        if not is_stream:
            with suppress(OSError):
                temporary.unlink()
    click.echo(f"Wrote {printable(output)}", err=True)
