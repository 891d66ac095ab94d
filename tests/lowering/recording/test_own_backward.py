"""`autograd.Function`s and hooks: the user's forward and backward compile with their neighbours."""

import pytest
import torch
from harness import kernel_counts, observe, only_graph
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.errors import FusionBackendError


class Rounded(Function):
    """Its backward is not its derivative."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward((x.abs() < 1).to(x.dtype), x)
        return (x / scale).round() * scale

    @staticmethod
    def backward(ctx, g):
        inside, x = ctx.saved_tensors
        return g * inside, g * x


class Several(Function):
    @staticmethod
    def forward(ctx, x, factor, w):
        y = x * w
        size = y.abs()
        ctx.save_for_backward(x, w, y.sin())
        ctx.factor, ctx.rows = factor, x.shape[0]
        ctx.mark_non_differentiable(size)
        return y, y.argmax(1), size, x.cos(), None

    @staticmethod
    def backward(ctx, g, _, __, g_cos, ___):
        x, w, sine = ctx.saved_tensors
        return g * w * ctx.factor * ctx.rows + g_cos, None, (g * x * sine).sum(0)


class Reversed(Function):
    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return -ctx.strength * g, None


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Thrifty(Function):
    """It works in place on what it saved, as Liger's functions do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x * 3)
        return x.square()

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].mul_(g)


class Precomputed(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.sin()
        return x.sum()

    @staticmethod
    def backward(ctx, g):
        return ctx.slope


class Halves(Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 2).chunk(2, 1)

    @staticmethod
    def backward(ctx, left, right):
        return torch.cat([right, left], 1)


class Outer(Function):
    @staticmethod
    def forward(ctx, x):
        return Exp.apply(x) + 1

    @staticmethod
    def backward(ctx, g):
        return Exp.apply(g / 4)


def several(x, w):
    y, index, size, cosine, _ = Several.apply(x + 1, 2.5, w)
    return y * size + cosine, index, size


def hooked(x, w):
    y = (x * w).sin()
    z = y + 1
    y.register_hook(lambda g: g * 2)
    y.register_hook(lambda g: g + 1)
    return y.cos() * z


PROGRAMS = {
    "straight through": lambda x, w: Rounded.apply(x * 1.5, w.exp()).tanh(),
    "several results": several,
    "an unused result": lambda x, w: Several.apply(x, 2, w)[3],
    "identity": lambda x, w: Reversed.apply(x * w, 0.5).sin() + x,
    "a returned alias of an input": lambda x, w: (Reversed.apply(x, 2.0), w * 2),
    "a returned alias of a result": lambda x, w: (y := x * w, Reversed.apply(y, 2.0)[1:]),
    "a saved result": lambda x, w: Exp.apply(x * w),
    "a write to the result": lambda x, w: Rounded.apply(x, w.exp()).mul_(w)[1:].add_(x[1:]),
    "in place in backward": lambda x, w: Thrifty.apply(x * w) + 1,
    "a saved gradient": lambda x, w: Precomputed.apply(x * w),
    "views of one result": lambda x, w: Halves.apply(x * w),
    "nested": lambda x, w: Outer.apply(x * w),
    "hooks": hooked,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_functions_match_eager_over_changing_sizes(target, name):
    compiled = target.compile(PROGRAMS[name], dynamic=None)
    for rows in (3, 5, 6):
        target.check(PROGRAMS[name], target.randn(rows, 8), target.randn(8), compiled=compiled)
    assert [len(graph.subgraphs) for graph in fusionbackend.reports()] == [1, 1]


@pytest.mark.parametrize("name", ["straight through", "several results", "identity", "in place in backward"])
def test_functions_in_a_checkpoint_save_nothing(native, name):
    def function(x, w):
        return checkpoint(PROGRAMS[name], x, w, use_reentrant=False)

    native.check(function, native.randn(4, 8), native.randn(8))
    assert only_graph().subgraphs[0].saved_bytes == 0


def test_both_passes_fuse_with_their_neighbours(triton):
    triton.check(lambda x: Reversed.apply(Thrifty.apply(x.sin()), 2.0).cos(), triton.randn(4, 8))
    assert kernel_counts() == [1, 1]


def test_a_float_that_changes_reaches_backward(cpu):
    def function(x, strength):
        return Reversed.apply(x.sin() * strength, strength)

    compiled = cpu.compile(function, dynamic=None)
    for strength in (0.5, 1.5, 2.5):
        cpu.check(function, cpu.randn(4), strength, compiled=compiled)


@pytest.mark.parametrize("decorated", [False, True])
def test_backward_runs_outside_autocast_unless_it_asks(native, decorated):
    on_forward, on_backward = (
        (each(device_type=native.device) if decorated else lambda f: f)
        for each in (torch.amp.custom_fwd, torch.amp.custom_bwd)
    )

    class Product(Function):
        @staticmethod
        @on_forward
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        @on_backward
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g.float() @ w.T, x.T @ g.float()

    def function(x, w):
        with torch.autocast(native.device, torch.bfloat16):
            return Product.apply(x, w)

    # With autocast, eager rounds the gradients to bfloat16.
    tolerance = {"rtol": 2**-7, "atol": 2**-7} if decorated else None
    native.check(function, native.randn(4, 8), native.randn(8, 8), tolerance=tolerance)


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return torch.rand_like(g)


def test_each_backward_draws_its_own_numbers(target):
    compiled = target.compile(lambda x, y: Noisy.apply(x) + Noisy.apply(y))
    runs = [observe(compiled, [target.randn(256), target.randn(256)])["gradients"] for _ in range(2)]
    noise = torch.stack([*runs[0], *runs[1]])
    assert (noise.mean(1) - 0.5).abs().max() < 0.1
    assert (noise.corrcoef().cpu() - torch.eye(4)).abs().max() < 0.3


def test_a_second_derivative_goes_through_the_users_backward(cpu):
    def penalty(function, x):
        (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    def function(x):
        return Exp.apply(Reversed.apply(x.sin(), 2.0))

    x = cpu.randn(5)
    torch.testing.assert_close(penalty(cpu.compile(function), x), penalty(function, x))


def test_a_second_derivative_that_could_be_wrong_is_an_error(cpu):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    x = cpu.randn(5)
    (gradient,) = torch.autograd.grad(
        cpu.compile(lambda x: Sine.apply(x).exp())(x).sum(), x, create_graph=True
    )
    torch.testing.assert_close(gradient, x.sin().exp() * x.cos())
    with pytest.raises(FusionBackendError, match="cannot be differentiated"):
        gradient.sum().backward()


class Counting(Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, g):
        ctx.total.add_(g.abs().sum())
        return g * 2, None


class Late(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, g):
        return g * ctx.scale, None


def changed_later(x, scale):
    y = Late.apply(x.sin(), scale)
    scale.add_(1)
    return y


@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (lambda x, total: Counting.apply(x.sin(), total), "others can see"),
        (changed_later, "changed afterwards"),
    ],
)
def test_a_backward_that_shares_state_runs_in_eager(cpu, function, detail):
    cpu.check(function, cpu.randn(4), cpu.randn(1, grad=False), strict=False)
    (fallback,) = only_graph().fallbacks
    assert detail in fallback.detail and fallback.file == __file__


def test_an_op_without_a_lowering_costs_only_its_half_of_a_function(cpu):
    class Spectrum(Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin() * 2

        @staticmethod
        def backward(ctx, g):
            return torch.fft.fft(g).real

    cpu.check(lambda x: Spectrum.apply(x).cos(), cpu.randn(4), strict=False)
    (fallback,) = only_graph().fallbacks
    assert "in its backward" in fallback.detail
    assert [subgraph.kind for subgraph in only_graph().subgraphs] == ["supported", "fallback", "supported"]


def test_the_check_switch_judges_a_function_and_shows_a_fault_near_one(cpu, monkeypatch):
    cpu.check(PROGRAMS["identity"], cpu.randn(4, 8), cpu.randn(8), check=True)
    assert [check.verdict for check in only_graph().subgraphs[0].checks] == ["ok", "ok"]
    monkeypatch.setattr(fusionbackend.extend.prims.sin, "reference", torch.cos)
    with pytest.raises(FusionBackendError, match="fault"):
        cpu.compile(PROGRAMS["identity"], check=True)(cpu.randn(3, 8), cpu.randn(8))
