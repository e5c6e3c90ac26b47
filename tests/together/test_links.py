"""Every link between the pages leads somewhere."""

import re
import runpy

import pytest

from tests.harness.processes import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readmes_figures_follow_from_the_page_on_performance():
    script = runpy.run_path(str(REPOSITORY / "benchmarks" / "headlines.py"))
    assert script["headlines"]() in (REPOSITORY / "README.md").read_text()
