"""The README and the manual: examples run, links resolve, and the reference is complete.

A block fenced as `python` is run. A fragment, or one that needs other hardware, is fenced as `py`.
"""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot as plt

import cemjax
import cemjax.plot
import cemjax.sklearn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    monkeypatch.setattr(plt, "show", lambda: None)  # Agg would warn that it has no window
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    try:
        for block in FENCE.finditer(text):
            if block[1] == "python":
                # Blank lines in front make a traceback point at the page's own line.
                source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
                exec(compile(source, str(page), "exec"), namespace)
    finally:
        plt.close("all")


@each_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        has_headings = anchor and target.suffix == ".md"
        if not target.exists() or (has_headings and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("module", [cemjax, cemjax.plot, cemjax.sklearn], ids=lambda m: m.__name__)
def test_the_reference_names_everything_public(module):
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    named = set(re.findall(r"(?:`|^cemjax\.)(\w+)", reference, re.MULTILINE))
    assert not set(module.__all__) - named
