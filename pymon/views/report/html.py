"""Self-contained pages. Every text goes through `element`, which escapes it."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from pymon.views.report.chart import chart_data
from pymon.views.report.model import Figure
from pymon.views.safe_text import printable

# The browser itself then refuses any request.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


class Html(str):
    """Text that is already markup."""


def element(tag: str, *content: str, **attributes: str) -> Html:
    """`class_` is `class`."""
    named = "".join(f' {name.rstrip("_")}="{escape(it)}"' for name, it in attributes.items())
    inner = "".join(it if isinstance(it, Html) else escape(printable(it)) for it in content)
    return Html(f"<{tag}{named}>{inner}</{tag}>")


def table(rows: Sequence[Sequence[str]]) -> Html:
    """The first row is the heading."""
    lines = (
        element("tr", *(element("td" if number else "th", cell) for cell in row))
        for number, row in enumerate(rows)
    )
    return element("div", element("table", *lines), class_="wide")


def chart(figure: Figure) -> Html:
    if not figure.panels:
        return element("p", "There are no readings to plot.")
    # In a script, only "<" can end the element or open a comment.
    data = json.dumps(chart_data(figure), separators=(",", ":")).replace("<", "\\u003c")
    plotly = files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    hint = (
        f"{figure.axis[0]}. Drag to zoom all panels. A line is a mean, and its band spans the "
        "lowest and highest reading. A break, or grey in a map, was not observed. "
    )
    return Html(
        element("p", hint, element("button", "Show all", id="whole"), class_="quiet")
        + element("div", id="chart")
        + element("script", Html(data), id="figure", type="application/json")
        + element("script", Html(plotly))
        + element("script", Html(_resource("chart.js")))
    )


def page(title: str, parts: Iterable[str]) -> str:
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<link rel="icon" href="data:,">'
    )
    style = element("style", Html(_resource("page.css")))
    whole = element("head", head, element("title", title), style), element("body", *parts)
    return f"<!doctype html>{element('html', *whole, lang='en')}\n"


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
