"""Custom ops and users' Triton kernels run inside the pass, as they are."""

import pytest
import torch
from harness import only_graph, run_python
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.errors import FusionBackendError

CALLS = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


@torch.library.custom_op("foreign::scaled", mutates_args=())
def scaled(
    x: Tensor, w: Tensor, factor: float = 2.0, *, dims: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    CALLS.append(("scaled", x.stride()))
    return (x * w * factor).contiguous(), x.sum(dims or [0])


@torch.library.custom_op("foreign::scaled_backward", mutates_args=())
def scaled_backward(g: Tensor, w: Tensor, factor: float) -> Tensor:
    return (g * w * (factor + 1)).contiguous()


def keep_for_backward(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs[:2], output[0])
    ctx.factor = inputs[2]


def backward_of_scaled(ctx, g, g_sum):
    x, w, y = ctx.saved_tensors
    return scaled_backward(g, w, ctx.factor) + g_sum, (g * x * y).sum(0), None


scaled.register_fake(lambda x, w, factor=2.0, *, dims=None: (x.new_empty(x.shape), x.sum(dims or [0])))
scaled.register_autograd(backward_of_scaled, setup_context=keep_for_backward)
scaled_backward.register_fake(lambda g, w, factor: g.new_empty(g.shape))


@torch.library.custom_op("foreign::add_into", mutates_args=("target",))
def add_into(target: Tensor, x: Tensor) -> None:
    CALLS.append(("add_into", target.data_ptr()))
    target.add_(1).add_(x)


@torch.library.custom_op("foreign::note", mutates_args=())
def note(x: Tensor, text: str) -> None:
    CALLS.append((text, float(x.sum())))


@torch.library.custom_op("foreign::noisy", mutates_args=())
def noisy(x: Tensor) -> Tensor:
    CALLS.append("noisy")
    return x * torch.rand_like(x)


@torch.library.custom_op("foreign::stacked", mutates_args=())
def stacked(parts: list[Tensor], bias: Tensor | None, rows: int) -> list[Tensor]:
    return [torch.stack(parts)[:, :rows].clone(), parts[0] + (0 if bias is None else bias)]


note.register_fake(lambda x, text: None)
noisy.register_fake(torch.empty_like)
noisy.register_autograd(
    lambda ctx, g: g * ctx.saved_tensors[1] / ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output),
)
stacked.register_fake(
    lambda parts, bias, rows: [
        parts[0].new_empty(len(parts), rows, parts[0].shape[1]),
        torch.empty_like(parts[0]),
    ]
)


def layer(x, w):
    y, total = scaled(x.sin(), w, 1.5, dims=[0])
    return y.tanh() + total


def into_a_view(x, w):
    y = (x * w).detach()
    add_into(y[1:], x.detach()[:-1])
    return y * w


def into_itself(x, w):
    y = (x * w).detach()
    add_into(y, y)
    return y * w


def into_equal_tensors(x, w):
    a, b = torch.zeros_like(x), torch.zeros_like(x)
    add_into(a, x.detach())
    add_into(b, a)
    return a * w, b


PROGRAMS = {
    "with a backward": layer,
    "an unused result": lambda x, w: scaled(x, w)[1],
    "in a checkpoint": lambda x, w: checkpoint(layer, x * 2, w, use_reentrant=False),
    "writes to a view": into_a_view,
    "writes to what it reads": into_itself,
    "writes to equal tensors": into_equal_tensors,
    "lists and sizes": lambda x, w: stacked([x.detach().cos(), x.detach()], None, x.shape[0] - 1)[0] * w,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_custom_ops_match_eager_over_changing_sizes(target, name):
    compiled = target.compile(PROGRAMS[name], dynamic=None)
    for rows in (3, 5, 6):
        target.check(PROGRAMS[name], target.randn(rows, 8), target.randn(8), compiled=compiled)
    assert [len(graph.subgraphs) for graph in fusionbackend.reports()] == [1, 1]


def test_an_op_sees_eagers_strides(target):
    def function(x, w):
        y = x.exp()
        return [scaled(z, w)[0] for z in (y.T, (y @ y)[:, :4], (y * 2)[0].expand(4, 4), x.T.cos())]

    x, w = target.randn(4, 4, grad=False), target.randn(4, grad=False)
    target.check(function, x, w)
    assert CALLS[:4] == CALLS[4:] and len(CALLS) == 8


def test_a_write_to_an_input_is_made_in_place(target):
    def function(cache, x):
        add_into(cache[1], x * 2)
        return cache.sum(0)

    cache, x = target.randn(3, 4, grad=False), target.randn(4, grad=False)
    compiled = target.compile(function)
    target.check(function, cache, x, compiled=compiled)
    version = cache._version
    compiled(cache, x)
    assert CALLS[-1] == ("add_into", cache[1].data_ptr()) and cache._version > version


def test_ops_without_results_run_once_each_and_in_order(target):
    def function(x):
        y = x.sin()
        note(y, 'first"\n')
        note(x, "second")
        note(x, "second")
        return y + 1

    target.check(lambda x: checkpoint(function, x, use_reentrant=False), target.randn(4))
    assert [text for text, _ in CALLS[-3:]] == ['first"\n', "second", "second"]
    assert [value for _, value in CALLS[-3:]] == pytest.approx([value for _, value in CALLS[:3]], abs=1e-5)


def test_a_checkpoint_repeats_an_op_with_the_same_random_numbers(native):
    def function(x):
        return checkpoint(lambda x: noisy(noisy(x.exp())), x, use_reentrant=False)

    x = native.randn(64)
    y = native.compile(function)(x)
    after = torch.rand(4, device=native.device)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())
    assert CALLS == ["noisy"] * 4 and only_graph().subgraphs[0].saved_bytes < 64
    assert not torch.equal(torch.rand(4, device=native.device), after)


def test_the_report_lists_foreign_calls_apart_from_fallbacks(cpu, tmp_path):
    cpu.check(layer, cpu.randn(3, 8), cpu.randn(8))
    fusionbackend.Report(fusionbackend.reports()).save(tmp_path / "report.json")
    (graph,) = fusionbackend.Report.load(tmp_path / "report.json").graphs
    assert graph.fallbacks == []
    assert "foreign (1): foreign::scaled\n" in str(graph) and "foreign (1): foreign::scaled_backward" in str(
        graph
    )


KEPT = torch.ones(4)


@torch.library.custom_op("foreign::kept", mutates_args=())
def kept(x: Tensor) -> Tensor:
    return KEPT


@torch.library.custom_op("foreign::mistaken", mutates_args=())
def mistaken(x: Tensor) -> Tensor:
    return x.double()


kept.register_fake(torch.empty_like)
mistaken.register_fake(torch.empty_like)


def test_a_tensor_that_an_op_keeps_is_not_overwritten(cpu):
    def function(x):
        y = kept(x).clone()
        y[0] = 5
        return y

    cpu.check(function, cpu.randn(4, grad=False))
    assert KEPT.tolist() == [1] * 4


def test_a_wrong_fake_kernel_costs_a_fallback_or_a_clear_error(cpu):
    cpu.check(lambda x: mistaken(x) + 1, cpu.randn(4, grad=False), strict=False)
    assert "foreign::mistaken returned torch.float64" in only_graph().fallbacks[0].detail
    with pytest.raises(FusionBackendError, match="where its fake kernel gives"):
        cpu.compile(lambda x: mistaken(x.add_(1)) + 1, strict=False)(cpu.randn(4, grad=False))


def test_a_pass_with_a_custom_op_comes_from_the_cache(tmp_path):
    script = """
import torch, fusionbackend
@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2
double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, g: double(g) + 1)
x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: double(x + 1), backend="fusionbackend", options={"strict": True})(x).sum().backward()
print(x.grad.tolist(), [each.cached for each in fusionbackend.reports()[0].subgraphs[0].passes])
"""
    runs = [run_python("-c", script, FUSIONBACKEND_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert "[3.0, 3.0] [False, False]" in runs[0] and "[3.0, 3.0] [True, True]" in runs[1]
