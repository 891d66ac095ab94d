"""The generated Python, and what happens when an executor fails."""

import pytest
import torch
from harness import only_graph

from fusionbackend.executors.triton.kernel import Kernel


def test_buffers_are_freed_at_their_last_use(cpu):
    def chain(x):
        for _ in range(20):
            x = x.sin() + 1
        return x

    x = cpu.randn(100_000, grad=False)
    compiled = cpu.compile(chain)
    compiled(x)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profiler:
        compiled(x)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor(
        [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    ).cumsum(0)
    assert x.nbytes <= held.max() < 3 * x.nbytes


@pytest.fixture
def softmax_kernels_fail(monkeypatch):
    generate = Kernel.generate

    def failing(self, *args):
        generate(self, *args)
        if any(root.prim.name == "softmax_stats" for root in self.roots):
            raise RuntimeError("injected")

    monkeypatch.setattr(Kernel, "generate", failing)


def two_regions(x, w):
    return ((x * 2).softmax(-1) @ w).tanh()


def test_a_region_that_fails_goes_to_the_next_executor(triton, softmax_kernels_fail):
    with pytest.warns(UserWarning, match="triton could not compile.*injected"):
        triton.check(two_regions, triton.randn(3, 20), triton.randn(20, 4), strict=False)
    forward = only_graph().subgraphs[0].passes[0]
    (failure,) = forward.failures
    assert (failure.executor, "@triton.jit" in failure.source) == ("triton", True)
    assert {region.executor for region in forward.regions if "softmax_stats" in region.primitives} == {
        "torch"
    }
    assert {region.executor for region in forward.regions if "tanh" in region.primitives} == {"triton"}


def test_strict_mode_raises_when_an_executor_fails(triton, softmax_kernels_fail):
    with pytest.raises(Exception, match=r"strict mode allows no executor to fail.*injected"):
        triton.compile(two_regions)(triton.randn(3, 20), triton.randn(20, 4))


def test_the_first_executor_in_the_list_wins(triton):
    triton.compile(lambda x: x.exp() + 1, executors="torch,triton")(triton.randn(3))
    assert {region.executor for region in only_graph().subgraphs[0].passes[0].regions} == {"torch"}


def test_repeated_layers_share_their_kernels(triton, tmp_path):
    def layers(x, w):
        for _ in range(5):
            x = (x @ w).tanh().softmax(-1)
        return x

    triton.compile(layers, dump=tmp_path)(triton.randn(4, 8, grad=False), triton.randn(8, 8, grad=False))
    assert only_graph().subgraphs[0].passes[0].launches("triton") == 5
    assert next(tmp_path.rglob("forward_kernels.py")).read_text().count("@triton.jit") == 1
