"""Turns the arguments of `pymon.log`, `mark` and `log_params` into lines of a journal."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pymon.errors import UsageError
from pymon.recording.journal import escape, lines, table_header
from pymon.slurm.environment import rank
from pymon.training.interruptions import raised_by_signal_handler
from pymon.training.shortening import shortened

# These bound a call's work, and keep each line within one message to the sampler.
_MOST_SETTINGS, _MOST_ITEMS, _DEEPEST, _LONGEST_TEXT = 1000, 100, 6, 1000
_LEFT_OUT = "pymon.settings_left_out"
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# A leading zero, as in 007, marks a name.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,29})")
_REAL = re.compile(r"-?((0|[1-9][0-9]{0,29})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")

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
        for name, value in as_json(*given).items()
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


def as_json(*groups: object) -> dict[str, str]:
    """Give each setting's value as JSON. One that cannot be read costs only itself."""
    found = {}
    for group in groups:
        for count, (name, value) in enumerate(_flattened(_fields(group) or {})):
            if count == _MOST_SETTINGS:
                found[_LEFT_OUT] = json.dumps(f"all after the first {count:,} of a call")
                break
            try:
                plain = _plain(value)
                text = json.dumps(plain)
                if len(text) > _LONGEST_TEXT and not isinstance(plain, str):
                    text = json.dumps(shortened(text, _LONGEST_TEXT))
                found[name] = text
            except Exception as error:
                if raised_by_signal_handler(error):
                    raise
    return found


def parse_word(word: str) -> tuple[str, object]:
    """Split `batch_size=64` into its name and its value, which is text unless it is a literal."""
    name, equals, text = word.partition("=")
    if not name or not equals:
        raise UsageError(
            f"{word!r} is not NAME=VALUE, so nothing is recorded. "
            "Write: pymon params batch_size=64 optimizer=adamw"
        )
    if _INTEGER.fullmatch(text):
        return name, int(text)
    if _REAL.fullmatch(text):
        return name, float(text)
    if len(text) > 1 and text[0] == text[-1] == '"':
        return name, text[1:-1]
    return name, _WORDS.get(text, text)


def _fields(group: Any) -> Mapping[Any, object] | None:
    """View a mapping, a named tuple, a dataclass or any object's attributes as a mapping."""
    if isinstance(group, Mapping):
        return group
    if names := getattr(group, "_fields", None) or getattr(group, "__dataclass_fields__", None):
        return {name: getattr(group, name, None) for name in names}
    return getattr(group, "__dict__", None)


def _flattened(
    group: Mapping[Any, object], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, object]]:
    for key in group:
        try:
            value = group[key]  # A Hydra config raises here for a value that is not set yet.
            is_group = isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__")
            if is_group and depth < _DEEPEST:
                yield from _flattened(_fields(value) or {}, f"{prefix}{key}.", depth + 1)
            else:
                yield f"{prefix}{key}", value
        except Exception as error:
            if raised_by_signal_handler(error):
                raise


def _plain(value: Any, depth: int = 0) -> object:
    """Reduce a value to JSON's types. Any other, such as a path or NaN, becomes its text."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) <= _MOST_ITEMS and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS and depth < 2:
        return [_plain(item, depth + 1) for item in value]
    return shortened(str(value), _LONGEST_TEXT).encode(errors="backslashreplace").decode()
