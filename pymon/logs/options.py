"""The options with which a user supplies what a log does not say."""

from collections.abc import Sequence
from dataclasses import dataclass

from pymon.errors import UsageError

STDIN = "-"  # In place of a log's path
DATE_ORDERS = ("dmy", "mdy")
MAX_GPUS = 64


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Holds the command line's --columns, --interval, --gpus and --date-order."""

    columns: str | Sequence[str] | None = None
    interval_s: float | None = None
    gpus: int | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.interval_s is not None and not 0 < self.interval_s < 1e7:
            raise UsageError(f"The interval must be above 0 seconds, not {self.interval_s}.")
        if self.gpus is not None and not 1 <= self.gpus <= MAX_GPUS:
            raise UsageError(f"The number of GPUs must be 1 to {MAX_GPUS}, not {self.gpus}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise UsageError(f"The date order must be dmy or mdy, not {self.date_order!r}.")
