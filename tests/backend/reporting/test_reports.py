"""`explain`, the three forms of a report, and the command."""

import html.parser
import json

import pytest
import torch
import zoo

import fusionbackend
from fusionbackend.command import main

NAME = "a'b\"\n<script>alert(1)</script>"


class Layer(torch.nn.Linear):
    def forward(self, x):
        return torch.special.bessel_j0(super().forward(x).detach()) * x  # <script> & so on


@pytest.fixture
def report():
    model = torch.nn.Sequential()
    for index in range(6):
        model.add_module(f"{NAME}{index}", Layer(4, 4))
    return fusionbackend.explain(model, torch.randn(2, 4, requires_grad=True))


def test_identical_layers_fold_into_one_row(report):
    text = str(report.graphs[0])
    assert [finding.times for finding in report.findings] == [6]
    assert len(report.fallbacks) == 6
    assert text.count("has no lowering") == 1
    assert "subgraphs 1, 3, ..., 11 (x6): fallback" in text
    assert "return torch.special.bessel_j0(" in text
    assert fusionbackend.Reason.UNSUPPORTED_OP.advice in text


def test_names_stay_text_in_the_page(report, tmp_path):
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        (lambda tag, attributes: tags.append((tag, dict(attributes)))),
        texts.append,
    )
    report.save(tmp_path / "report.html")
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in tags}
    assert sum("<script>" in text for text in texts) == 4
    blocks = [attributes for tag, attributes in tags if tag == "a"]
    assert [block["class"] for block in blocks] == ["supported", "fallback"] * 6 + ["supported"]
    assert {block["href"][1:] for block in blocks} == {each["id"] for _, each in tags if "id" in each}


def test_explain_runs_once_and_leaves_gradients_alone(native):
    model, inputs = zoo.build("resnet", native.device), zoo.batch("resnet", native.device, 2, 4, False)
    (graph,) = fusionbackend.explain(model, **inputs, measure=True).graphs
    assert {int(buffer) for name, buffer in model.named_buffers() if "tracked" in name} == {1}
    assert all(parameter.grad is None for parameter in model.parameters())
    passes = graph.subgraphs[0].passes
    assert [each.name for each in passes] == ["forward", "backward"]
    assert all(
        row.microseconds > 0 and row.gigabytes_per_second > 0 for each in passes for row in each.regions
    )
    assert "GB/s" in str(graph)


def test_explain_works_however_often_it_is_called():
    function = lambda x: x.sin()  # noqa: E731
    assert [len(fusionbackend.explain(function, torch.ones(2)).graphs) for _ in range(10)] == [1] * 10


def test_the_command_prints_and_converts_a_report(report, tmp_path, capsys):
    report.save(tmp_path / "report.json")
    assert main(["report", str(tmp_path / "report.json")]) == 0
    assert capsys.readouterr().out == f"{report}\n"
    assert main(["report", str(tmp_path / "report.json"), "-o", str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").read_text() == report.render(".html")


def test_a_report_with_only_the_first_releases_fields_opens(tmp_path):
    fallback = {"reason": "aliasing", "op": "add_", "detail": "why", "file": "a.py", "line": 3, "module": ""}
    subgraph = {
        "index": 0,
        "kind": "fallback",
        "ops": 1,
        "fallbacks": [fallback],
        "passes": [],
        "saved_bytes": 0,
    }
    graph = {"index": 0, "file": "a.py", "line": 3, "subgraphs": [subgraph], "unavailable_executors": {}}
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "graphs": [graph]}))
    text = str(fusionbackend.Report.load(tmp_path / "old.json"))
    assert text.startswith("fusionbackend: 1 finding:\n  1. fallback at a.py:3")
    assert "add_ at a.py:3: why [aliasing]" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\xff\x00fusionbackend graph 0", "is not a report in JSON"),
        (b"[]", "is not a report in JSON"),
        (b'{"version": 2}', "has version 2"),
        (b'{"version": 1, "graphs": [{"index": 0, "subgraphs": [{"kind": 3}]}]}', "is not a report in JSON"),
    ],
)
def test_a_bad_report_file_gets_one_clear_line(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "report.json").write_bytes(content)
    assert main(["report", str(tmp_path / "report.json")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_doctor_says_which_executors_work(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_CACHE_DIR", str(tmp_path))
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "executor torch: works" in text
    assert all(f"{name}: " in text for name in ("torch", "GPU", "executor cudnn", "executor nvfuser"))


def test_cache_clear_removes_entries_and_nothing_else(cpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    cpu.check(lambda x: x.exp(), cpu.randn(3))
    for action, answer in (("info", ": 3 entries"), ("clear", "removed 3"), ("info", ": 0 entries")):
        assert main(["cache", action]) == 0
        assert answer in capsys.readouterr().out
    assert (tmp_path / "notes.txt").read_text() == "mine"
