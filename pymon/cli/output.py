"""Writing a command's result to the file that the user named."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import click

from pymon.cli.options import not_empty
from pymon.errors import PymonError, UsageError
from pymon.views.safe_text import printable

STDOUT = "-"


def output_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    kind = click.Path(readable=False)
    return click.option("-o", "--output", metavar="FILE", type=kind, callback=not_empty, help=help)


def kind_of(output: str, kinds: tuple[str, ...]) -> str:
    """By the name's ending. Standard output gets the first kind."""
    kind = kinds[0] if output == STDOUT else Path(output).suffix.lower().removeprefix(".")
    if kind not in kinds:
        endings = ", ".join(f".{it}" for it in kinds)
        raise UsageError(f"The name {output} does not say which format. End it with: {endings}")
    return kind


@contextmanager
def writing(output: str, inputs: Iterable[Path | None] = ()) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, and never in place of one that is being read."""
    if output == STDOUT:
        yield sys.stdout.buffer
        return
    path = Path(output).expanduser()
    is_stream = path.exists() and not path.is_file() and not path.is_dir()
    path = path if is_stream else path.resolve()
    for read in (it.resolve() for it in inputs if it):
        if path == read or (path.parent.parent == read and path.suffix == ".parquet"):
            raise UsageError(f"{output} would overwrite or join what is being read. Change -o.")
    draft = path if is_stream else path.with_name(f".pymon-{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            yield file
        if not is_stream:
            draft.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise PymonError(f"{output} cannot be written: {reason}. Change -o.") from None
    finally:
        if not is_stream:
            with suppress(OSError):
                draft.unlink()
    click.echo(f"Wrote {printable(output)}", err=True)
