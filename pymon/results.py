"""What `pymon.summary`, `plot`, `compare` and `jobs` return. Each shows itself in Jupyter."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pymon.errors import UsageError
from pymon.views.page import Block, Text

if TYPE_CHECKING:
    from pymon.job import Job

_TABLE_WIDTH = 120
_MOST_JOBS_SHOWN = 50


class Document(dict[str, Any]):
    """A command's JSON, which prints as that command's text."""

    def __init__(self, content: dict[str, Any], text: str, html: str) -> None:
        super().__init__(content)
        self._text, self._html = text, html

    def to_dict(self) -> dict[str, Any]:
        """Return a plain copy, equal to what the command prints with `--json`."""
        return copy.deepcopy(dict(self))

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


class Plot:
    """A job's report. Jupyter shows it as a figure."""

    def __init__(self, kinds: tuple[str, ...], draw: Callable[[str], bytes]) -> None:
        self._kinds, self._draw = kinds, draw

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as .html, which is interactive, or as .png, .svg or .pdf."""
        if (kind := Path(path).suffix.lower().removeprefix(".")) not in self._kinds:
            raise UsageError(f"{path} must end in one of: .{', .'.join(self._kinds)}")
        Path(path).expanduser().write_bytes(self._draw(kind))

    def __repr__(self) -> str:
        return "<A pymon plot. Write it with .save('job.html').>"

    def _repr_png_(self) -> bytes:
        return self._draw("png")


class Jobs(list["Job"]):
    """A list of jobs, which prints as the table of `pymon list`."""

    def __repr__(self) -> str:
        from pymon.views.terminal import Terminal

        return Terminal(_TABLE_WIDTH).render(self._page())

    def _repr_html_(self) -> str:
        from pymon.views import html

        return html.notebook_cell(self._page())

    def _page(self) -> Iterator[Block]:
        from pymon.views import job_table

        yield job_table.table(self[:_MOST_JOBS_SHOWN]) if self else Text("There are no recordings.")
        if (more := len(self) - _MOST_JOBS_SHOWN) > 0:
            yield Text(f"And {more:,} older ones.")
