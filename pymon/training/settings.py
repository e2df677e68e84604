"""Converts a run's settings to JSON, from Python values and from a shell's words."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pymon.errors import UsageError
from pymon.training.interruptions import raised_by_signal_handler
from pymon.training.shortening import shortened

# These bound a call's work, and keep each line within one message to the sampler.
_MOST_SETTINGS, _MOST_ITEMS, _DEEPEST, _LONGEST_TEXT = 1000, 100, 6, 1000
_LEFT_OUT = "pymon.settings_left_out"
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# A leading zero, as in 007, marks a name.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,29})")
_REAL = re.compile(r"-?((0|[1-9][0-9]{0,29})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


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
