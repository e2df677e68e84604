"""A summary as one screen of text."""

from pymon.analysis.model import Summary
from pymon.views.gpu_table import write_gpus
from pymon.views.identity import write_identity
from pymon.views.page import Page, Terminal
from pymon.views.resources import write_resources
from pymon.views.trust import write_trust


def to_text(summary: Summary, terminal: Terminal | None = None) -> str:
    page = Page(terminal or Terminal())
    write_identity(page, summary)
    page.blank()
    write_gpus(page, summary)
    page.blank()
    write_resources(page, summary)
    write_trust(page, summary)
    return str(page)
