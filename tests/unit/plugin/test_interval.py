"""The plugin and the command line must read an interval the same way."""

import subprocess
from pathlib import Path

import cffi
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from pymon.errors import UsageError
from pymon.interval import parse_idle_rule, parse_interval

SOURCE = Path(__file__).parents[3] / "spank" / "interval.c"

ffi = cffi.FFI()
ffi.cdef("int64_t interval_parse(const char *); const char *interval_format(int64_t, char *);")
ffi.cdef("bool idle_rule_is_valid(const char *);")

NEAR_INTERVALS = st.one_of(
    st.from_regex(r"[0-9]{0,11}(\.[0-9]{0,8})?(ms|s|m|h|)", fullmatch=True),
    st.text("0123456789.,msh SMe+-\n\N{ARABIC-INDIC DIGIT FIVE}", max_size=8),
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8),
)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    library = tmp_path_factory.mktemp("plugin") / "interval.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SOURCE], check=True)
    return ffi.dlopen(str(library))


def in_python(text):
    try:
        return parse_interval(text)
    except UsageError:
        return 0


@pytest.mark.parametrize(
    ("text", "ms"),
    [("5s", 5000), ("5", 5000), ("1.5s", 1500), ("500ms", 500), ("2m", 120_000), ("0.1", 100)],
)
def test_the_documented_forms_are_read(plugin, text, ms):
    assert plugin.interval_parse(text.encode()) == parse_interval(text) == ms


@pytest.mark.parametrize(
    "text", ["", "0", "-5s", "5 s", "5x", "1e3", "inf", "1,5s", "5s\n", ".5", "0.1ms", "9" * 30]
)
def test_anything_else_is_refused_with_an_example(plugin, text):
    assert plugin.interval_parse(text.encode()) == 0
    with pytest.raises(UsageError, match="like 5s"):
        parse_interval(text)


@seed(1)
@settings(max_examples=1500, deadline=None, database=None)
@given(text=NEAR_INTERVALS)
def test_both_parsers_agree_on_any_text(plugin, text):
    assert plugin.interval_parse(text.encode()) == in_python(text)


@seed(1)
@settings(deadline=None, database=None)
@given(ms=st.integers(1, 3_600_000))
def test_an_interval_in_a_message_can_be_typed_back(plugin, ms):
    buffer = ffi.new("char[24]")
    assert parse_interval(ffi.string(plugin.interval_format(ms, buffer)).decode()) == ms


def is_idle_rule(text):
    try:
        parse_idle_rule(text)
    except UsageError:
        return False
    return True


def test_a_limit_on_idle_time_needs_a_minute_and_a_unit(plugin):
    good = {"1m": (60, False), "60s": (60, False), "1.5h,cancel": (5400, True), "off": None}
    for text, rule in good.items():
        assert plugin.idle_rule_is_valid(text.encode()) and parse_idle_rule(text) == rule
    for text in ("", "59s", "120", "120,cancel", "cancel", "off,cancel", "15m,", "15m,kill", "1d"):
        assert not plugin.idle_rule_is_valid(text.encode()) and not is_idle_rule(text)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(time=NEAR_INTERVALS, rest=st.sampled_from(["", ",cancel", ",cancel,cancel", ",", "cancel"]))
def test_both_parsers_agree_on_any_limit(plugin, time, rest):
    assert plugin.idle_rule_is_valid((time + rest).encode()) == is_idle_rule(time + rest)
