"""Training metrics and marks, on the job's own timeline.

Both calls do nothing outside a monitored job, never raise, and wait only briefly for storage.
Importing this loads next to nothing; the first call inside a job loads the rest.
"""

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


def log(
    metrics: "Mapping[str, object] | None" = None, /, *, step: object = None, **named: object
) -> None:
    """Record numbers, as in `log(step=10, loss=0.9)` or `log({"val/loss": 1.1}, step=10)`.

    A value is anything that `float` takes, such as a tensor of one element. Others are left out.
    """
    if _may_be_in_a_job():
        try:
            from pymon.training import lines, outbox

            outbox.send(lines.metrics(time.time(), step, {**(metrics or {}), **named}))
        except Exception:
            return


def mark(text: object) -> None:
    """Label this moment, as in `mark("eval")`."""
    if _may_be_in_a_job():
        try:
            from pymon.training import lines, outbox

            outbox.send(lines.mark(time.time(), text))
        except Exception:
            return


def _may_be_in_a_job() -> bool:
    return "PYMON_JOB_DIR" in os.environ or "SLURM_JOB_ID" in os.environ
