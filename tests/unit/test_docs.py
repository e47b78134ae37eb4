"""Links in the docs, and the docs' pages that other files name, lead somewhere."""

import ast
import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = [
    path
    for folder in ("rollout_service", "configs", "deploy", "docker")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".py", ".js", ".html", ".yaml", ".yml", ".sh", ".Dockerfile")
]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@functools.cache
def anchors_of(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The targets of a page's relative links."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_and_anchor_resolves(page):
    assert [link for link in links_of(page) if not resolves(link, page)] == []


def test_each_page_that_the_code_names_exists():
    named = [
        (str(path.relative_to(ROOT)), link)
        for path in [ROOT / "pyproject.toml", ROOT / "Makefile", *SOURCES]
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())
    ]
    assert named
    assert [(where, link) for where, link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in links_of(index)}
    assert set(index.parent.rglob("*.md")) - listed == {index}


def test_the_architecture_page_names_files_and_methods_that_exist():
    text = " ".join((ROOT / "docs/architecture.md").read_text().split())
    package = ROOT / "rollout_service"
    paths = re.findall(r"`([\w/]+(?:\.py|\.js|\.sh|/))`", text)
    assert [path for path in paths if not (package / path).exists() and not (ROOT / path).exists()] == []

    def defines(path, owner, method):
        classes = [node for node in ast.parse((package / path).read_text()).body if getattr(node, "name", "") == owner]
        return any(getattr(member, "name", "") == method for node in classes for member in node.body)

    methods = re.findall(r"`(\w+)\.(\w+)` in `([\w/]+\.py)`", text)
    assert ("Api", "request", "engines/api.py") in methods
    assert [(owner, method) for owner, method, path in methods if not defines(path, owner, method)] == []


def test_a_missing_page_or_anchor_is_caught():
    index = ROOT / "docs/README.md"
    assert resolves("tutorial.md#5-train", index)
    assert not resolves("tutorial.md#no-such-heading", index)
    assert not resolves("no-such-page.md", index)
