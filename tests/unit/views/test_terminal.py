"""Text and tables fit the terminal, and what users wrote stays text."""

import pytest
from rich.cells import cell_len

from pymon.views.terminal import Page, Terminal
from pymon.words import printable


def test_markup_and_emoji_codes_stay_text():
    page, text = Page(Terminal()), "[bold]x[/] :smile: [/oops] \\[a]"
    page.field("Name", text)
    page.table([["A", "B"], [text, text]], "<<")
    assert str(page).count(text) == 3


def test_wide_characters_wrap_by_terminal_cells():
    page = Page(Terminal(60))
    page.field("Name", "学" * 60)
    assert [cell_len(line) for line in str(page).splitlines()] == [60, 60, 30]


def test_a_wide_table_shortens_its_labels_and_keeps_its_figures():
    page = Page(Terminal(20))
    page.table([["GPU", "Util"], ["a-very-long-node-name:7", "100%"]], "<>")
    assert str(page).splitlines() == ["GPU             Util", "a-very..name:7  100%"]


@pytest.mark.parametrize(("color", "shown"), [(True, "\x1b[1mx\x1b[0m"), (False, "x")])
def test_only_the_terminal_decides_on_colour_and_width(monkeypatch, color, shown):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "5", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    page = Page(Terminal(100, color))
    page.paragraph("x", "bold")
    page.paragraph("y" * 100)
    assert str(page).splitlines() == [shown, "y" * 100]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("train [bold]résumé[/] 学習 a\\b", "train [bold]résumé[/] 学習 a\\b"),
        ("a\nb\r\tc", "a\\nb\\r\\tc"),
        ("\x1b[2J\x07\x7f\x9b", "\\x1b[2J\\x07\\x7f\\x9b"),
        ("\u202egpj.exe\u2066\u2028", "\\u202egpj.exe\\u2066\\u2028"),
        ("\U000e0041", "\\U000e0041"),
        (b"caf\xe9".decode(errors="surrogateescape"), "caf\\xe9"),
    ],
)
def test_only_what_could_steer_a_terminal_is_escaped(text, shown):
    assert printable(text) == shown
