"""The code on the manual's pages, for the tests that run it."""

import shlex

from markdown_it import MarkdownIt

from tests.conftest import ROOT


def blocks(page, language):
    tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def commands(page):
    """Return the arguments of each `oneflow-face` command on the page."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("oneflow-face")
    ]
