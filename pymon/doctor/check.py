"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warning", "fault", "skipped"]
    detail: str
    fix: str | None = None
