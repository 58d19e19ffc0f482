"""The documentation's examples run, and its links lead somewhere.

A page's Python blocks run in order, as one script, in a folder that holds only the demo shop.
A `<!-- not run -->` line above a block leaves it out.
"""

from __future__ import annotations

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from sql_source.demo import shop

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

BLOCK = re.compile(
    r"(?P<skip><!-- not run -->\s*)?^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|(?:src|href)=\"([^\"]+)\"")


def examples(text: str) -> str:
    """The blocks to run, each on its own lines, so that a traceback gives line numbers of the page."""
    script = ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python" and not block["skip"]:
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
            script += textwrap.dedent(block["code"])
    return script


def prose(page: Path) -> str:
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """What GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md" and target.exists():
        return url.fragment in anchors(target)
    return target.exists()


def page_name(page: Path) -> str:
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page.read_text(encoding="utf-8"))], ids=page_name
)
def test_examples_run(page, project, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", shop("shop.db"))
    script = project / "example.py"
    script.write_text(examples(page.read_text(encoding="utf-8")), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"Line numbers are those of {page_name(page)}.\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_resolve(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    links = [markdown or html for markdown, html in LINK.findall(text)]
    assert [link for link in links if not resolves(link, page)] == []


def test_only_python_blocks_without_the_mark_are_examples():
    page = "```sh\nls\n```\n<!-- not run -->\n```python\nno\n```\n- item\n  ```python\n  yes\n  ```\n"
    assert examples(page) == "\n" * 9 + "yes\n"
