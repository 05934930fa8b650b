"""Check the docs' links, the source files that they name, and their charts."""

import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("src", "csrc", "tests", "benchmarks", "examples")
SOURCE_PATH = re.compile(rf"[\w/]+\.(py|h|cpp)|({'|'.join(SOURCE_FOLDERS)})/[\w/.-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans_of(page: Path) -> Iterator[Token]:
    for block in blocks_of(page):
        yield from block.children or []


def anchors_of(page: Path) -> set[str]:
    """Return the anchors that GitHub gives to a page's headings."""
    blocks = blocks_of(page)
    titles = [blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page: Path, link: str) -> bool:
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors_of(target))


@each_page
def test_relative_links_resolve(page):
    links = [str(span.attrs[key]) for span in spans_of(page) for key in ("href", "src") if key in span.attrs]
    assert [link for link in links if not urlsplit(link).scheme and not resolves(page, link)] == []


@pytest.fixture(scope="module")
def source_paths() -> list[str]:
    paths = [path for name in SOURCE_FOLDERS for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return [f"/{path.relative_to(ROOT).as_posix()}" for path in paths]


@each_page
def test_named_source_files_exist(page, source_paths):
    """A page may leave out the leading folders of a path, as in `formats/affine.py`."""
    quoted = [span.content for span in spans_of(page) if span.type == "code_inline"]
    named = [text.rstrip("/") for text in quoted if SOURCE_PATH.fullmatch(text)]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in source_paths)] == []


def test_the_charts_show_the_tables_figures(tmp_path):
    runpy.run_path(str(ROOT / "benchmarks/charts.py"))["main"](tmp_path)
    for name in ("llama-cpp.svg", "meam.svg"):
        drawn, kept = (
            re.findall(r">([\d,.]+)</text>", (at / name).read_text("utf-8")) for at in (tmp_path, ROOT / "docs")
        )
        assert drawn and drawn == kept
