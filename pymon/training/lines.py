"""Turns the arguments of `pymon.log`, `mark` and `log_params` into lines of a journal."""

import math
from collections.abc import Mapping
from typing import Any

from pymon.recording.journal import escape, lines, table_header
from pymon.slurm.environment import rank
from pymon.training import settings
from pymon.training.interruptions import raised_by_signal_handler
from pymon.training.shortening import shortened

_LONGEST_NAME = 200
_LONGEST_MARK = 1000


def of_call(table: str, arguments: tuple[Any, ...]) -> str:
    """Return the lines for one call of `pymon.log`, `mark` or `log_params`."""
    if table == "marks":
        return mark(*arguments)
    if table == "params":
        return params(*arguments)
    when_s, step, mapping, named = arguments
    return metrics(when_s, step, {**(mapping or {}), **named})


def metrics(when_s: float, step: object, values: Mapping[Any, object]) -> str:
    values = dict(values)
    number = _number(values.pop("step", None) if step is None else step)
    whole = int(number) if number is not None and 0 <= number < 1e18 else None
    about = {"rank": rank(), "step": whole}
    found = [
        {**about, "name": metric_name(name), "value": value if abs(value) < 1e99 else None}
        for name, given in values.items()
        if (value := _number(given)) is not None
    ]
    if not found and whole is not None:
        found = [{**about}]  # A step alone still counts.
    return lines("metrics", round(when_s * 1000), found)


def mark(when_s: float, text: object) -> str:
    text = str(text)
    text = text if len(text) <= _LONGEST_MARK else f"{text[: _LONGEST_MARK - 3]}..."
    row = {"rank": rank(), "text": escape(text)}
    return lines("marks", round(when_s * 1000), [row])


def params(when_s: float, *given: object) -> str:
    """Return the settings' lines under their own header, which an older sampler does not write."""
    rows = [
        {"rank": rank(), "name": metric_name(name), "value": value}
        for name, value in settings.as_json(*given).items()
    ]
    return table_header("params") + lines("params", round(when_s * 1000), rows) if rows else ""


def _number(value: Any) -> float | None:
    try:
        # PyTorch warns when `float` is given a tensor that has a gradient.
        number = float(value.item() if hasattr(value, "item") else value)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return None
    return 0.0 if math.isfinite(number) and abs(number) < 1e-99 else number


def metric_name(name: object) -> str:
    """Give the name under which a metric or a setting is stored."""
    return escape(shortened(str(name), _LONGEST_NAME))
