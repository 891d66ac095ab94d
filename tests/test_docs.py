"""The manual's examples run, its dumps are real, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import fusionbackend

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
]


def run_example(source, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "example.py").write_text(source)
    return runpy.run_path(str(folder / "example.py"))


@pytest.mark.parametrize("source", EXAMPLES)
def test_example(source, tmp_path, monkeypatch, extensions_undone):
    run_example(source, tmp_path, monkeypatch)
    assert fusionbackend.reports()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the page shows the interpreter's dump")
def test_the_architecture_page_shows_the_real_dump(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    run_example(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], tmp_path, monkeypatch)
    shown = re.findall(r"`(\w+\.py)`[^`]*?\n\n```text\n(.*?)^```", page, re.M | re.S)
    assert len(shown) == 5
    for name, text in shown:
        assert next(tmp_path.rglob(name)).read_text().strip() == text.strip(), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]
