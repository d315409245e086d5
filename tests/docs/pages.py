"""The manual's pages, read as a Markdown renderer reads them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "examples/*/*.md")
    for path in ROOT.glob(pattern)
)
MANUAL = ["README.md", *(page for page in PAGES if Path(page).parent == Path("docs"))]
NEEDS_A_GPU = "# Needs a GPU"  # a block's first line
INSTALLS = re.compile(r"python3 -m venv |pip install |make demo( |$)")


@dataclass(frozen=True)
class Example:
    """A block of Python, or one command of a shell block."""

    is_python: bool
    text: str
    needs_gpu: bool

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page, kind):
    return [part for token in _tokens(page) for part in token.children or () if part.type == kind]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    found = [link.attrs["href"] for link in _inline(page, "link_open")]
    return found + [image.attrs["src"] for image in _inline(page, "image")]


def anchors(page):
    """As GitHub makes them."""
    titles = [
        "".join(part.content for part in title.children)
        for opening, title in pairwise(_tokens(page))
        if opening.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def blocks(page):
    return [token for token in _tokens(page) if token.type in ("fence", "code_block")]


def examples(page):
    for block in blocks(page):
        needs_gpu = block.content.startswith(NEEDS_A_GPU)
        if block.info == "python":
            yield Example(True, block.content, needs_gpu)
        elif block.info == "sh":
            for line in map(str.strip, block.content.replace("\\\n", " ").splitlines()):
                if line and not line.startswith("#"):
                    yield Example(False, line, needs_gpu)


def commands(page, program):
    return [e for e in examples(page) if not e.is_python and e.text.startswith(f"{program} ")]


def install_commands():
    """Those of the whole manual that need no GPU, each once, with no comments."""
    lines = [e.text for page in MANUAL for e in examples(page) if not (e.is_python or e.needs_gpu)]
    return list(dict.fromkeys(s.partition(" #")[0].strip() for s in lines if INSTALLS.match(s)))
