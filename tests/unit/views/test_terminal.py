"""Text and tables fit the terminal, and what users wrote stays text."""

import pytest
from rich.cells import cell_len

from pymon.text.words import printable
from pymon.views.page import LabelledText, Table, TableColumn, Text
from pymon.views.terminal import Terminal

KEY = "Findings: [1] gpu_unused (1)."


def test_markup_and_emoji_codes_stay_text():
    text = "[bold]x[/] :smile: [/oops] \\[a]"
    page = [LabelledText("Name", text), Table.of_rows([{"A": text, "B": text}])]
    assert Terminal().render(page).count(text) == 3


def test_wide_characters_wrap_by_terminal_cells():
    lines = Terminal(60).lines([LabelledText("Name", "学" * 60)])
    assert [cell_len(line) for line in lines] == [60, 60, 30]


@pytest.mark.parametrize(
    ("width", "lines"),
    [
        (37, ["GPU       Util  Temp  lr   Finding", "a-v..e:7  100%   60C  0.1  gpu_unused"]),
        (32, ["GPU        Util  lr   Finding", "a-ve..e:7  100%  0.1  gpu_unused"]),
        (29, ["GPU        Util  lr   Finding", "a-ve..e:7  100%  0.1  [1]", "", KEY]),
        (26, ["GPU       Util  Finding", "a-v..e:7  100%  gpu_unused", "  lr=0.1"]),
    ],
)
def test_columns_give_way_in_turn_and_figures_stay_whole(width, lines):
    columns = [
        TableColumn("GPU", ["a-very-long-node-name:7"], is_text=True, narrowest=8),
        TableColumn("Util", ["100%"]),
        TableColumn("Temp", ["60C"], priority=0),
        TableColumn("lr", ["0.1"], is_text=True, priority=2, gives_way="fold"),
        TableColumn("Finding", ["gpu_unused"], is_text=True, priority=1, gives_way="number"),
    ]
    assert Terminal(width).lines([Table(columns)]) == lines


@pytest.mark.parametrize(("color", "shown"), [(True, "\x1b[1mx\x1b[0m"), (False, "x")])
def test_only_the_terminal_decides_on_colour_and_width(monkeypatch, color, shown):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "5", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    assert Terminal(100, color).lines([Text("x", "strong"), Text("y" * 100)]) == [shown, "y" * 100]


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
