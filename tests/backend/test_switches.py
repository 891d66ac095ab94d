"""Options, reports and dumps."""

import ast
import json
import logging
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import only_graph

import fusionbackend
from fusionbackend import OptionError, Reason
from fusionbackend.lowering import transforms
from fusionbackend.options import read_options
from fusionbackend.reporting import progress


def partly_supported(x):
    return torch.special.bessel_j0(x.detach().sin()) * x


def run(function=partly_supported, **options):
    x = torch.randn(3, requires_grad=True)
    y = torch.compile(function, backend="fusionbackend", options={"executors": "torch", **options})(x)
    y.sum().backward()
    torch.testing.assert_close(y, function(x))


@pytest.mark.parametrize(
    ("text", "value"), [("1", True), (" True ", True), ("ON", True), ("0", False), ("", False)]
)
def test_flags_are_read_as_people_type_them(monkeypatch, text, value):
    monkeypatch.setenv("FUSIONBACKEND_STRICT", text)
    assert read_options().strict is value


def test_an_option_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_STRICT", "1")
    monkeypatch.setenv("FUSIONBACKEND_EXECUTORS", " Triton , ")
    assert read_options({"strict": False}).strict is False
    assert read_options().executors == ("triton", "torch")
    assert read_options({"FUSIONBACKEND_EXECUTORS": ["torch"]}).executors == ("torch",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strict": "maybe"}, "option strict='maybe': expected one of 1, true"),
        ({"executors": "tritn"}, "unknown executor 'tritn'. Did you mean 'triton'"),
        ({"report": "out.csv"}, "ends in .txt or .json"),
        ({"dump": __file__}, "this is a file"),
        ({"cache_dir": 3}, "expected a path"),
        ({"fallback": "aot"}, "unknown runner 'aot'. The choices are eager, inductor"),
        ({"fallback_ops": "sin, sigmod"}, "no op 'sigmod'. Did you mean sigmoid"),
        ({"log": "loud"}, "The choices are debug, info"),
        ({"cudagraphs": "maybe"}, "expected auto, on or off"),
        ({"strikt": True}, "unknown option 'strikt'. Did you mean 'strict'"),
    ],
)
def test_a_bad_option_names_the_cause(options, message):
    with pytest.raises(OptionError, match=message):
        read_options(options)


def test_a_bad_variable_or_mode_is_named(monkeypatch):
    with pytest.raises(OptionError, match="unknown mode 'fast'"):
        read_options(mode="fast")
    monkeypatch.setenv("FUSIONBACKEND_DISABLE", "2")
    with pytest.raises(Exception, match="FUSIONBACKEND_DISABLE='2'"):
        run()


def test_disable_runs_dynamos_graph_even_in_strict_mode(monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_DISABLE", "1")
    run(strict=True)
    (subgraph,) = only_graph().subgraphs
    assert (subgraph.passes, subgraph.fallbacks[0].reason) == ([], Reason.DISABLED)


def test_nothing_is_printed_unless_asked_for(capsys):
    run()
    assert capsys.readouterr() == ("", "")


def test_report_on_stderr(capsys):
    run(report="stderr")
    text = capsys.readouterr().err
    assert f"special_bessel_j0 at {__file__}:{partly_supported.__code__.co_firstlineno + 1}" in text
    assert "subgraph 2: backward, compiled in" in text


def test_report_files_hold_every_graph_and_the_backward_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_REPORT", str(tmp_path / "new folder" / "report.json"))
    run()
    run(lambda x: x.exp())
    run(lambda x: x.cos(), report=tmp_path / "report.txt")
    written = json.loads((tmp_path / "new folder" / "report.json").read_text())
    assert (written["version"], len(written["frames"])) == (1, 2)
    assert written["graphs"] == [graph.to_dict() for graph in fusionbackend.reports()[:2]]
    _, fallback, last = written["graphs"][0]["subgraphs"]
    assert (fallback["kind"], fallback["fallbacks"][0]["reason"]) == ("fallback", "unsupported_op")
    assert [each["name"] for each in last["passes"]] == ["forward", "backward"]
    assert (tmp_path / "report.txt").read_text() == f"{fusionbackend.Report(fusionbackend.reports()[2:])}\n"


def test_a_report_that_cannot_be_written_costs_a_warning(tmp_path):
    (tmp_path / "taken.txt").mkdir()
    with pytest.warns(UserWarning, match="could not write .*taken.txt"):
        run(report=tmp_path / "taken.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.txt"]


def test_a_cache_that_cannot_be_made_costs_a_warning(triton):
    with pytest.warns(UserWarning, match="cannot keep kernels in"):
        triton.check(lambda x: x * 3, triton.randn(3), cache_dir=Path(__file__) / "cache")


def test_dump_writes_every_stage_and_users_names_stay_text(triton, tmp_path):
    name = "a'b\"\nraise SystemExit # <script>"
    model = torch.nn.ModuleDict({name: torch.nn.LayerNorm(8)}).to(triton.device)
    triton.check(lambda x: model[name](x), triton.randn(3, 8), dump=tmp_path)
    staged = sorted(tmp_path.rglob("*_stages/*.py"))
    files = {path.name: path.read_text() for path in tmp_path.rglob("*.py") if path not in staged}
    for folder, stages in {
        "forward_stages": [*transforms.OPENING, *transforms.BEFORE_DIFFERENTIATION, *transforms.ON_FORWARD],
        "backward1_stages": transforms.ON_BACKWARD,
    }.items():
        names = [path.stem.partition("_")[2] for path in staged if path.parent.name == folder]
        assert names[: len(stages)] == [stage.name for stage in stages] and names[-1] == "prepare_triton"
    passes = [
        f"{each}_{stage}.py"
        for each in ("forward", "backward1")
        for stage in ("ir", "prepared_ir", "run", "kernels")
    ]
    assert set(files) == {"dynamo_graph.py", "lowered_ir.py", *passes}
    for text in [*files.values(), *(path.read_text() for path in staged)]:
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(text)))
    assert "@triton.jit" in files["backward1_kernels.py"]


def test_a_fault_in_the_compiler_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr("fusionbackend.runtime.compiled_program.derive", None)
    with pytest.warns(UserWarning, match="could not compile"):
        run(lambda x: x.exp())
    assert [fallback.reason for fallback in only_graph().fallbacks] == [Reason.COMPILER_ERROR]
    with pytest.raises(Exception, match="strict mode allows no fallback"):
        run(lambda x: x.sin(), strict=True)


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_STRIKT", "1")
    with pytest.warns(UserWarning, match="FUSIONBACKEND_STRIKT'. Did you mean 'FUSIONBACKEND_STRICT'"):
        run()


@pytest.mark.parametrize(
    "name", ["silu", " F.SiLU ", "aten.silu.default", "aten::silu_", "torch.ops.aten.silu", "silu,mm"]
)
def test_an_op_can_be_forced_out(name):
    run(lambda x: torch.nn.functional.silu(x.exp()).cos(), fallback_ops=name, strict=True)
    assert [(each.op, each.reason) for each in only_graph().fallbacks] == [("silu", Reason.FORCED)]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_inductor_can_run_the_fallbacks(cpu, monkeypatch, fullgraph):
    seen = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper,
        "__call__",
        lambda _, graph, *rest, **more: seen.append(graph.code) or graph,
    )
    cpu.check(partly_supported, cpu.randn(3), strict=False, fullgraph=fullgraph, fallback=" Inductor ")
    assert ["bessel_j0" in code and "sin" not in code for code in seen] == [True]
    assert "fallback, 1 op, run by inductor" in str(only_graph())


def test_the_log_goes_through_logging(caplog):
    try:
        run(log="DEBUG")
    finally:
        logging.getLogger("fusionbackend").setLevel(logging.NOTSET)
    records = [record for record in caplog.records if record.name == "fusionbackend"]
    assert {record.levelname for record in records} == {"DEBUG", "INFO"}
    assert any("bessel_j0" in record.message for record in records)


def test_a_long_task_shows_on_a_terminal_and_is_erased(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress("compiling"):
        while "fusionbackend: compiling (" not in capsys.readouterr().err:
            time.sleep(0.01)
    assert capsys.readouterr().err.endswith("\r\x1b[K")
