"""The manual's examples run, its dumps are real, and its links lead somewhere."""

import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import torchrun

import fusionbackend
from fusionbackend import autoload

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.stem != "recipes"
    for number, source in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
]
RECIPES = dict(
    re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
)
OPENING, ON_EACH_RANK = RECIPES.pop("A model to try them on"), RECIPES.pop("FSDP2 and tensor parallelism")


def run_example(source, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "example.py").write_text(source)
    return runpy.run_path(str(folder / "example.py"))


@pytest.mark.parametrize("source", EXAMPLES)
def test_example(source, tmp_path, monkeypatch, extensions_undone):
    run_example(source, tmp_path, monkeypatch)
    assert fusionbackend.reports()


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    """Trainer leaves variables, a singleton and a setting for TF32 behind."""
    from accelerate.state import AcceleratorState

    precision = torch.backends.fp32_precision
    executors = "cudnn,triton" if torch.cuda.is_available() else "torch"
    switches = {"FUSIONBACKEND_REPORT": str(tmp_path / "report.json"), "FUSIONBACKEND_EXECUTORS": executors}
    # Offline, TRL sends no telemetry.
    with (
        mock.patch.dict(os.environ, switches, FUSIONBACKEND="1"),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        monkeypatch.setattr(torch, "compile", torch.compile)
        autoload.activate()
        yield lambda name: run_example(OPENING + RECIPES[name], tmp_path, monkeypatch)
    fusionbackend.clear_reports()
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.backends.fp32_precision = precision


def assert_trains_without_findings(report):
    assert ([str(each) for each in report.findings], report.summary.compiled_share) == ([], 1)
    passes = [each for graph in report.graphs for part in graph.subgraphs for each in part.passes]
    assert any(each.name.endswith("backward") for each in passes)


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in ("TRL", "`generate()`")])
def test_a_training_recipe(name, run_recipe):
    run_recipe(name)
    assert_trains_without_findings(fusionbackend.current_report())
    assert [graph.calls for graph in fusionbackend.reports()] == [4]


@pytest.mark.trl
def test_the_trl_recipe(run_recipe):
    run_recipe("TRL")
    report = fusionbackend.current_report()
    assert report.graphs[0].file.endswith("modeling_qwen2.py") and not report.graphs[0].fallbacks
    assert [str(each) for each in report.findings if "trl" not in Path(each.place.file).parts[-3:]] == []


def test_the_recipe_for_generate(run_recipe):
    assert run_recipe("`generate()`")["written"].shape == (2, 24)
    report = fusionbackend.current_report()
    assert ([graph.calls for graph in report.graphs], report.summary.compiled_share) == ([1, 7], 1)
    assert {(x.kind, Path(x.place.file).parent.name) for x in report.findings} <= {
        ("host_wait", "generation")
    }


def test_the_recipe_for_several_ranks(tmp_path):
    (tmp_path / "train.py").write_text(ON_EACH_RANK)
    switches = {"FUSIONBACKEND": "1", "FUSIONBACKEND_REPORT": str(tmp_path / "report.json")}
    torchrun(2, tmp_path / "train.py", CUDA_VISIBLE_DEVICES="", **switches)
    for rank in range(2):
        assert_trains_without_findings(fusionbackend.Report.load(tmp_path / f"report.rank{rank}.json"))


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
