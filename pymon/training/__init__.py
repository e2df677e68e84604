"""Records training metrics, marks and settings on the job's own timeline.

The calls do nothing outside a monitored job, never raise, and wait only briefly for storage. They
are safe in signal handlers and threads. The first call inside a job loads the rest of the package.
"""

import os
import time

from pymon.training.interruptions import raised_by_signal_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

# Calls that a signal handler or another thread made while the first call was loading the package
_calls: "list[tuple[str, tuple[object, ...]]]" = []
_loading = False
_send: "Callable[[str, tuple[object, ...]], None] | None" = None


def log(
    metrics: "Mapping[str, object] | None" = None, /, *, step: object = None, **named: object
) -> None:
    """Record numbers, as in `log(step=10, loss=0.9)` or `log({"val/loss": 1.1}, step=10)`.

    A value is anything that `float` takes, such as a tensor of one element. Others are left out.
    """
    _record("metrics", time.time(), step, metrics, named)


def mark(text: object) -> None:
    """Label this moment, as in `mark("eval")`."""
    _record("marks", time.time(), text)


def log_params(params: object = None, /, **named: object) -> None:
    """Record settings, as in `log_params(batch_size=64, optimizer="adamw")`, for `pymon compare`.

    `params` is a mapping, or an object with attributes, such as argparse's result or a dataclass.
    Numbers, text, booleans, None and lists keep their types. A nested mapping gives dotted names.
    """
    _record("params", time.time(), params, named)


def _record(table: str, *arguments: object) -> None:
    if "PYMON_JOB_DIR" not in os.environ and "SLURM_JOB_ID" not in os.environ:
        return
    try:
        if _send is not None:
            _send(table, arguments)
        else:
            _calls.append((table, arguments))
            _load()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise


def _load() -> None:
    """Import the rest, unless that is under way: an import that is re-entered can deadlock."""
    global _loading, _send
    if _loading:
        return
    try:
        _loading = True
        from pymon.training import lines, outbox

        def send(table: str, arguments: "tuple[object, ...]") -> None:
            outbox.send(lines.of_call(table, arguments))

        _send = send
        while _calls:
            send(*_calls.pop(0))
    finally:
        _loading = False
