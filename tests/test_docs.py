"""The manual's links lead somewhere, and its reference of the Python API is current."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import oneflow_face
from tools import api_reference

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def relative_links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline]
    return [target for target in targets if target and not re.match(r"\w+:", target)]


def anchors(page):
    """Those that GitHub gives the page's headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, at in enumerate(parsed) if at.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def exists(link, start):
    """Whether a link on the page `start` leads to a file, and to its heading if it names one."""
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_exists(page):
    assert [link for link in relative_links(page) if not exists(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(README)}
    assert set(PAGES) - linked == set()


def test_every_page_that_the_source_names_exists():
    sources = [ROOT / "run.sh", ROOT / "Dockerfile"]
    for folder in ("oneflow_face", "configs", "benchmarks", "tools", "tests"):
        sources += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".sh")]
    named = {
        (source, link)
        for source in sources
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source.read_text(encoding="utf-8"))
    }
    assert named
    assert {(source, link) for source, link in named if not exists(link, README)} == set()


def test_the_api_reference_is_current():
    written = api_reference.PAGE.read_text(encoding="utf-8")
    assert written == api_reference.page(), "run python tools/api_reference.py"


@pytest.mark.parametrize(
    "name",
    [
        "train",
        "load_model",
        "FaceModel.embed",
        "FaceModel.embed_folder",
        "PartialFC",
        "PartialFC.forward",
        "PartialFC.step",
    ],
)
def test_the_api_reference_describes_every_argument(name):
    section = api_reference.page().split(f"# `{name}`\n")[1].split("\n#")[0]
    items = " ".join(re.findall(r"(?m)^- `(.*?)`: ", section))
    arguments = set(inspect.signature(attrgetter(name)(oneflow_face)).parameters) - {"self"}
    assert arguments - set(re.findall(r"\w+", items)) == set()


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"(?m)^## (.*)", changelog)[1] == oneflow_face.__version__
