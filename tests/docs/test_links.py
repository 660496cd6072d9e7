import collections
import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose
from vtgfast.training import recipe_names

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them from the headings."""
    seen = collections.Counter()
    for heading in re.findall(r"(?m)^#+ +(.*)", prose(page)):
        anchor = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def broken_links(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# `nn.Two` words\n```sh\n# comment\n```\n[a](#nntwo-words) [b](a.md#comment) [`c`](b.md)"
    )
    assert list(broken_links(page)) == ["a.md#comment", "b.md"]


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(PAGES[0])) == set()


@every_page
def test_named_recipes_and_source_files_exist(page):
    text = prose(page)
    assert set(re.findall(r"`((?:mq|span|shuffle)-[a-z0-9-]+)`", text)) - set(recipe_names()) == set()
    paths = re.findall(r"`((?:vtgfast|csrc|kernels|tests|benchmarks|scripts)/[\w./]*)`", text)
    toy = page.name == "adding-an-op.md"
    assert [path for path in paths if not (ROOT / path).exists() and not (toy and "swish" in path)] == []
