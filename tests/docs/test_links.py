"""Every relative link of the README, the manual and the model cards leads to a file, and to a heading in it."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.docs.pages import PAGES, name_of


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them from headings, with a number on each repeat."""
    seen = Counter()
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    for part in (part for token in tokens_of(page) for part in token.children or ()):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            file = page.parent / unquote(url.path) if url.path else page
            if not file.exists() or (url.fragment and unquote(url.fragment) not in anchors_of(file)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("card", [page for page in PAGES if "pretrained" in page.parts], ids=name_of)
def test_a_card_leaves_what_has_never_run_to_the_limits(card):
    link = "[what has never run](../../../docs/limits.md#what-has-never-run)"
    text = card.read_text("utf-8")
    assert link in text
    assert not re.search(r"(never|not)\s+(been\s+)?(run|ran|tried)\b|untried", text.replace(link, ""))


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    text = (
        "# The `ap2` way, 0.1\n\n[a](#the-ap2-way-01) [b](a.md#other) [c](https://example.com/x)\n\n"
        "| cell |\n| --- |\n| ![d](gone.png) |\n\n```sh\n# other\n[e](code.md)\n```\n"
    )
    page.write_text(text)
    assert list(broken_links(page)) == ["a.md#other", "gone.png"]
