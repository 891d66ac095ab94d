"""Who runs what falls back, and what the user is told."""

import warnings

import pytest
import torch
from harness import only_graph
from torch.nn.attention.flex_attention import flex_attention

from fusionbackend import Reason, pipeline
from fusionbackend.compiling import fallbacks


@pytest.fixture
def inductor(monkeypatch):
    """The graphs and settings that reach Inductor, which runs them as they are."""
    seen = []

    def compile(self, graph, *_, **more):
        seen.append((graph, self.config))
        return graph

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile)
    fallbacks._warn_once.cache_clear()
    return seen


@pytest.fixture
def broken_inductor(inductor, monkeypatch):
    def fail(*_, **more):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", fail)


def block(x):
    return torch.special.bessel_j0(x.detach()) * x.sin().cos()


def mostly_in_eager(x):
    return torch.special.bessel_j0(x).sum() * x[0, 0]


def mostly_compiled(x):
    for _ in range(6):
        x = x.sin()
    return block(x)


def runners():
    return [(each.kind, each.fallback_runner) for each in only_graph().subgraphs]


def test_a_heavy_fallback_sends_the_graph_to_inductor_with_one_warning(cpu, inductor):
    with pytest.warns(UserWarning, match=r"bessel_j0 at .*test_fallback_runners.py:\d+.*Inductor compiles"):
        cpu.check(mostly_in_eager, cpu.randn(1024, 1024), strict=False)
    assert runners() == [("fallback", "inductor")]
    assert [each.reason for each in only_graph().fallbacks] == [Reason.UNSUPPORTED_OP]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled = torch.compile(mostly_in_eager, backend="fusionbackend", mode="max-autotune", dynamic=False)
        compiled(cpu.randn(1100, 1024))
    assert [bool(config.get("max_autotune")) for _, config in inductor] == [False, True]


@pytest.mark.parametrize(
    ("function", "side", "options"),
    [
        (mostly_in_eager, 8, {}),
        (mostly_compiled, 1024, {}),
        (mostly_in_eager, 1024, {"fallback": "eager"}),
        (lambda x: x.sin(), 1024, {"fallback_ops": "sin"}),
    ],
    ids=["small", "small share", "by choice", "forced"],
)
@pytest.mark.filterwarnings("error:fusionbackend")
def test_other_fallbacks_run_in_eager(cpu, inductor, function, side, options):
    cpu.check(function, cpu.randn(side, side), strict=False, **options)
    assert ("fallback", "eager") in runners()
    assert inductor == []


def test_a_graph_that_the_compiler_fails_on_goes_to_inductor(cpu, inductor, monkeypatch):
    monkeypatch.setattr(pipeline, "split_graph", None)
    with pytest.warns(UserWarning, match="fusionbackend"):
        cpu.check(mostly_compiled, cpu.randn(512, 512), strict=False)
    assert runners() == [("fallback", "inductor")]


def test_the_report_says_eager_if_inductor_fails_on_the_graph(cpu, broken_inductor):
    with pytest.warns(UserWarning, match="stays in eager.*no C"):
        cpu.check(mostly_in_eager, cpu.randn(1024, 1024), strict=False)
    assert runners() == [("fallback", "eager"), ("supported", "eager")]


def test_the_report_says_eager_if_inductor_fails_on_a_subgraph(cpu, broken_inductor):
    cpu.check(mostly_compiled, cpu.randn(4), strict=False, fallback="inductor")
    assert ("fallback", "eager") in runners()


@pytest.mark.parametrize("fallback", ["auto", "inductor"])
def test_flex_attention_of_any_size_that_falls_back_goes_to_inductor(native, request, fallback):
    def attend(x):
        return flex_attention(x.sin(), x.cos(), x + 1, lambda score, b, h, q, k: score + bias(k - q))

    def bias(distance):
        """A GPU has a cause already: no executor for the kernel."""
        return torch.special.bessel_j0(distance / 8) if native.device == "cpu" else distance / 8

    if native.device == "cpu":
        request.getfixturevalue("inductor")
    fallbacks._warn_once.cache_clear()
    x = native.randn(1, 2, 128, 64, grad=native.device == "cuda")
    with pytest.warns(UserWarning, match="flex_attention.*Inductor compiles"):
        tolerance = {"rtol": 1e-3, "atol": 1e-3}
        native.check(attend, x, strict=False, fallback=fallback, executors="torch", tolerance=tolerance)
    assert runners() == [("fallback", "inductor")]
