import pytest

from pymon.views.safe_text import printable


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
