"""The manual keeps up with the product."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import pymon
from pymon.analysis.findings import CHECKS
from pymon.analysis.thresholds import Thresholds
from pymon.schema import EVENT_KINDS, TABLES

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("table", TABLES)
def test_every_column_is_described_as_in_the_schema(table):
    rows = [f"| `{c.name}` | {c.type} | {c.unit} | {c.meaning} |" for c in TABLES[table]]
    assert "|---|\n" + "\n".join(rows) + "\n" in section("data.md", table)


def test_every_kind_of_event_is_described():
    for kind, meaning in EVENT_KINDS.items():
        assert f"| `{kind}` | {meaning} |" in section("data.md", "events")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_finding_and_threshold_is_explained():
    page = (ROOT / "docs/findings.md").read_text()
    assert [code for code in CHECKS if f"`{code}`" not in page] == []
    for row in fields(Thresholds):
        meaning, source = row.metadata["meaning"], row.metadata["source"]
        assert f"| `{row.name}` | {row.default:g} | {meaning} | {source} |" in page


def test_the_readmes_summary_is_what_pymon_prints():
    printed = (ROOT / "tests/unit/golden/expected/stalls.txt").read_text()
    assert f"```\n{printed}```" in (ROOT / "README.md").read_text()


def test_the_architecture_names_every_package_and_module():
    page = section("architecture.md", "The Python package")
    parts = [path for path in (ROOT / "pymon").iterdir() if not path.name.startswith(("_", "py."))]
    names = {path.name + "/" * path.is_dir() for path in parts}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_the_readme_leads_to_every_page_and_the_changelog_has_this_version():
    readme = (ROOT / "README.md").read_text()
    names = [str(page.relative_to(ROOT)) for page in PAGES]
    assert [name for name in names if f"({name})" not in readme] == ["README.md"]
    assert f"\n## {pymon.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
