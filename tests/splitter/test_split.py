import inspect

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusionbackend
from fusionbackend import Reason


@torch.library.custom_op("fusionbackend_tests::power", mutates_args=())
def power(x: torch.Tensor, exponent: torch.types.Number) -> torch.Tensor:
    return x**exponent.real


power.register_fake(lambda x, exponent: torch.empty_like(x))
power.register_autograd(
    lambda ctx, g: (3 * ctx.saved_tensors[0] ** 2 * g, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@torch.library.custom_op("fusionbackend_tests::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, factor: torch.types.Number) -> None:
    x.mul_(factor.real)


def cube(x):
    """No pass holds a complex number, so these two ops always fall back."""
    return power(x, 3 + 0j)


def double_(x):
    scale_(x, 2 + 0j)


@torch.library.custom_op("fusionbackend_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    """Its real result is transposed in memory, and its fake one is not."""
    return x.T.contiguous().T


misdescribed.register_fake(lambda x: x.new_empty(x.shape))


def kinds():
    return "".join(subgraph.kind[0] for subgraph in only_graph().subgraphs)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(6, 8), torch.nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.first(x).tanh()
        hidden = cube(hidden) + hidden
        return self.last(hidden.relu())


def test_a_model_with_an_unsupported_op_trains_and_the_report_names_it(target):
    x, y = target.randn(16, 6, grad=False), target.randn(16, 1, grad=False)

    def losses(wrap):
        torch.manual_seed(1)
        model = Network().to(target.device)
        call, optimizer, history = wrap(model), torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(10):
            history.append(F.mse_loss(call(x), y))
            optimizer.zero_grad()
            history[-1].backward()
            optimizer.step()
        return torch.stack(history)

    torch.testing.assert_close(
        losses(lambda model: target.compile(model, strict=False)), losses(lambda model: model)
    )
    assert kinds() == "sfs"
    (fallback,) = only_graph().fallbacks
    assert fallback.reason is Reason.UNSUPPORTED_ARGUMENT
    assert "power" in fallback.op
    assert (fallback.file, fallback.line) == (__file__, line_of(cube, "power("))
    assert only_graph().subgraphs[1].ops == 1


def test_strict_mode_raises_with_the_op_and_its_line(cpu):
    with pytest.raises(Exception, match=rf"strict mode.*\n.*power.*test_split.py:{line_of(cube, 'power(')}"):
        cpu.compile(Network())(cpu.randn(2, 6))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: cube(x.sin()).cos() + cube(y.exp()).tanh(), "sfs"),
        (lambda x, y: x.sin() + cube(y), "fs"),
        (lambda x, y: (cube(x), cube(y.sin())), "sf"),
        (lambda x, y: cube(cube(x).sin()).cos() * y, "fsfs"),
        (lambda x, y: cube(cube(x)), "f"),
    ],
)
def test_independent_work_is_gathered_into_the_fewest_subgraphs(cpu, function, expected):
    cpu.check(function, cpu.randn(3), cpu.randn(3), strict=False)
    assert kinds() == expected


def test_writes_keep_their_order_across_borders(target):
    def function(x, state):
        before = x * state
        scratch = state + 1
        early = x * scratch[0].cos()
        double_(scratch)
        double_(state[1:])
        return before.detach(), early, scratch + state

    x, state = target.randn(3, 4), target.randn(3, 4, grad=False)
    target.check(function, x, state, strict=False)
    assert kinds() == "sfs"


def test_views_and_tuples_cross_borders(target):
    def function(x):
        y = x * 2
        left, right = y.split(2, 1)
        values, places = cube(left).cummax(0)
        return values + right, places, y

    target.check(function, target.randn(3, 4), strict=False)


def test_grad_mode_carries_across_borders(target):
    def function(x):
        before = x.exp()
        with torch.no_grad():
            gain = cube(before * 0.5) + 2
            with torch.enable_grad():
                inner = cube(before) * 2
        return before * gain, gain, inner

    target.check(function, target.randn(5), strict=False)


@pytest.mark.parametrize("outside", [False, True])
def test_autocast_carries_across_borders(target, outside):
    def function(x, w):
        with torch.autocast(target.device, torch.bfloat16, enabled=not outside):
            inside = torch.addbmm(x, (x @ w).float()[None], w[None]) @ w
        return inside, torch.addbmm(x, x[None], w[None]), x @ w

    with torch.autocast(target.device, torch.bfloat16, enabled=outside):
        args = target.randn(4, 4), target.randn(4, 4)
        got, want = target.compile(function, fallback_ops="addbmm")(*args), function(*args)
        assert torch.is_autocast_enabled(target.device) == outside
    assert "f" in kinds()
    torch.testing.assert_close(got, want)


def test_modes_are_restored_when_a_fallback_raises(cpu):
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return torch.linalg.cholesky(x * 2)

    with pytest.raises(torch.linalg.LinAlgError):
        cpu.compile(function, fallback_ops="linalg_cholesky")(-torch.eye(3))
    assert "f" in kinds()
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_grad_mode_that_the_function_leaves_set_stays_set(cpu):
    def function(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y + 1

    with torch.enable_grad():
        cpu.compile(function)(cpu.randn(2))
        assert not torch.is_grad_enabled()


def test_a_choice_of_attention_kernel_is_honoured(cpu):
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    cpu.check(function, cpu.randn(1, 2, 5, 8))
    assert "attention" not in {region.name for region in only_graph().subgraphs[0].passes[0].regions}
    assert torch.backends.cuda.flash_sdp_enabled()


def test_sizes_and_floats_reach_fallbacks_and_outputs(cpu):
    def function(x, scale):
        rows = x.shape[0] * 2 + 1
        return torch.kaiser_window(rows).sum() * x, torch.special.xlog1py(x * scale, scale + 1), rows, x.shape

    compiled = cpu.compile(function, strict=False, dynamic=True)
    for rows, scale in ((3, 0.5), (5, 1.5)):
        cpu.check(function, cpu.randn(rows, 4), scale, compiled=compiled)


def test_a_number_read_from_a_tensor_is_never_stale(cpu):
    def function(x, n):
        return x.cos() * n.item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = cpu.compile(function, strict=False)
        for n in (2, 7, 0.5, 1.5):
            cpu.check(function, cpu.randn(3), torch.tensor(n), compiled=compiled)


def test_complex_tensors_fall_back(cpu):
    cpu.check(lambda x: torch.fft.rfft(x * 2).abs() + 1, cpu.randn(8), strict=False)
    assert kinds() == "sfs"
    assert {fallback.reason for fallback in only_graph().fallbacks} == {Reason.UNSUPPORTED_TENSOR}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return -3 * g


@torch.compiler.allow_in_graph
def opaque_reverse(x):
    return Reverse.apply(x) + x


@pytest.mark.parametrize("reverse", [lambda x: Reverse.apply(x), opaque_reverse], ids=["traced", "opaque"])
def test_the_users_own_backward_is_the_one_that_runs(cpu, reverse):
    cpu.check(lambda x: reverse(x.sin()).cos(), cpu.randn(3))


def test_nothing_inside_a_gradient_transform_is_compiled(cpu):
    slopes = torch.vmap(torch.func.grad(lambda row: row.sin().sum()))
    cpu.check(lambda x: slopes(x + 1).sin(), cpu.randn(3, 4), strict=False)
    assert {fallback.reason for fallback in only_graph().fallbacks} == {Reason.GLOBAL_STATE}
    assert kinds()[-1] == "s"


def test_a_write_that_cannot_be_inverted_costs_only_that_op(cpu):
    def function(x):
        y = x * 2
        y.unfold(0, 2, 2).mul_(3)
        return y + 1

    cpu.check(function, cpu.randn(6), strict=False)
    assert kinds() == "sfs"
    assert [fallback.reason for fallback in only_graph().fallbacks] == [Reason.ALIASING]


@pytest.mark.parametrize("forced", ["", "fusionbackend_tests::misdescribed"])
def test_a_result_with_other_strides_than_foreseen_is_read_correctly(target, forced):
    x = target.randn(3, 5, grad=False)
    got = target.compile(lambda x: misdescribed(x).sin() + x, fallback_ops=forced)(x)
    torch.testing.assert_close(got, x.sin() + x)


def test_overlapping_inputs_run_in_eager_for_that_call_only(cpu):
    def function(a, b):
        a.sub_(3)
        return b * 2

    compiled = cpu.compile(function, strict=False)
    cpu.check(function, *cpu.randn(8, grad=False).split(4), compiled=compiled)
    assert not any(graph.fallbacks for graph in fusionbackend.reports())
    pool = cpu.randn(8, grad=False)
    cpu.check(function, pool[:4], pool[2:6], compiled=compiled)
    assert [fallback.reason for fallback in fusionbackend.reports()[-1].fallbacks] == [Reason.ALIASING]
