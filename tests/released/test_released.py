"""What users have written against, and saved with, version 0.1.0. Add to it, but change nothing.

The files beside this one were written by that version. `doctor` and `cache` are in test_reports.py.
"""

import json
import logging
from pathlib import Path

import pytest
import torch
from harness import only_graph, run_python

import fusionbackend
from fusionbackend import extend
from fusionbackend.command import main
from fusionbackend.extend import prims

REPORT = Path(__file__).with_name("report-v1.json")
REPRO = Path(__file__).with_name("repro-v1.py")
FIELDS = {
    "GraphReport": "index file line subgraphs unavailable_executors lowering_seconds fallbacks",
    "SubgraphReport": "index kind ops fallbacks passes saved_bytes fallback_runner checks repros",
    "Fallback": "reason op detail file line module code",
    "PassReport": "name regions failures declined compile_seconds seconds_by_stage cached graph_captures "
    "graph_replays without_graph launches",
    "RegionReport": "executor name primitives count microseconds gigabytes_per_second",
    "CheckReport": "name verdict detail region op file line module repro",
}
NAMES = (
    "FailureReport Report Reason FusionBackendError OptionError StrictModeError compile_graph explain "
    "reports clear_reports"
)
REASONS = (
    "unsupported_op unsupported_argument unsupported_tensor data_dependent higher_order_op global_state "
    "aliasing unexpected_input compiler_error disabled forced"
)


def step(x, w):
    return (x @ w).tanh().sum()


def arguments():
    return torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)


def assert_trains(function=step, **settings):
    x, w = arguments()
    got = torch.autograd.grad(torch.compile(function, backend="fusionbackend", **settings)(x, w), w)
    torch.testing.assert_close(got, torch.autograd.grad(function(x, w), w))
    assert only_graph().subgraphs[0].kind == "supported"


def missing(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


def assert_contains(new, old):
    """Fields may be added. The version and the wording of advice may change."""
    if isinstance(old, dict):
        for key in old.keys() - {"version", "advice"}:
            assert_contains(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_contains(*pair)
    else:
        assert new == old


def test_names():
    assert missing(fusionbackend, " ".join([NAMES, *FIELDS])) == []
    assert missing(extend, "Call Executor LibraryExecutor Node Value") == []
    assert set(REASONS.split()) <= {reason.value for reason in fusionbackend.Reason}


def test_a_saved_report_opens_whole():
    report = fusionbackend.Report.load(REPORT)
    assert_contains(json.loads(json.dumps(report.to_dict())), json.loads(REPORT.read_text()))
    graph = report.graphs[0]
    subgraph = graph.subgraphs[0]
    forward = subgraph.passes[0]
    parts = (graph, subgraph, graph.fallbacks[0], forward, forward.regions[0], subgraph.checks[0])
    for part, (name, fields) in zip(parts, FIELDS.items(), strict=True):
        assert type(part) is getattr(fusionbackend, name)
        assert missing(part, fields) == []


def test_a_saved_report_prints_and_converts(tmp_path):
    assert "special_i0e" in run_python("-m", "fusionbackend", "report", REPORT)
    assert main(["report", str(REPORT), "-o", str(tmp_path / "page.html")]) == 0
    assert "special_i0e" in (tmp_path / "page.html").read_text()


def test_a_saved_repro_runs():
    assert "backward: ok" in run_python(REPRO, "--executors", "torch")


@pytest.fixture
def logging_undone(monkeypatch):
    """The `log` option lasts for the process."""
    log = logging.getLogger("fusionbackend")
    monkeypatch.setattr(log, "handlers", list(log.handlers))
    yield
    log.setLevel(logging.NOTSET)


def test_every_option_at_once(tmp_path, logging_undone):
    options = {
        "disable": False,
        "strict": True,
        "executors": "cudnn,triton,nvfuser,torch",
        "fallback": "eager",
        "fallback_ops": "tanh",
        "cudagraphs": "off",
        "autotune": False,
        "check": True,
        "report": str(tmp_path / "report.txt"),
        "log": "warning",
        "repro": str(tmp_path / "repros"),
        "repro_tensors": True,
        "dump": str(tmp_path / "dump"),
        "cache_dir": str(tmp_path / "cache"),
    }
    assert_trains(options=options)
    assert [each.reason.value for each in only_graph().fallbacks] == ["forced"]
    assert all(any((tmp_path / name).iterdir()) for name in ("repros", "dump"))
    assert "tanh" in (tmp_path / "report.txt").read_text()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    assert_trains(mode=mode)


def test_explain():
    report = fusionbackend.explain(step, *arguments(), measure=True)
    assert (len(report.graphs), report.fallbacks) == (1, [])


def test_an_op_and_an_executor_from_outside(extensions_undone):
    @torch.library.custom_op("released::quantise", mutates_args=())
    def quantise(x: torch.Tensor, size: float) -> torch.Tensor:
        return (x / size).round() * size

    quantise.register_fake(lambda x, size: torch.empty_like(x))
    quantise.register_autograd(lambda ctx, g: (g, None))
    extend.register_op(
        torch.ops.released.quantise,
        lowering=lambda call, x, size: prims.round(call.wide(x) / size) * size,
        vjp=lambda g, x, size: g,
    )

    @extend.register_executor
    class Wide(extend.LibraryExecutor):
        name = "wide"

        def implementation(self, node):
            if node.prim is prims.matmul and len(node.inputs) == 2:
                return lambda a, b: (a.double() @ b.double()).to(node.output.dtype)

    options = {"strict": True, "executors": "wide,triton"}
    assert_trains(lambda x, w: step(quantise(x, 0.25), quantise(w, 0.25)), options=options)
    assert only_graph().subgraphs[0].passes[0].launches("wide") == 1
