"""Float32 matmuls of low rank beside 16-bit activations."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import cotangent_for
from products import generated, library_products, matrix
from torch.utils.checkpoint import checkpoint

from fusionbackend.executors.triton.products.thin import ThinKernel

HALF = torch.bfloat16
EACH_DTYPE = pytest.mark.parametrize("dtype", [HALF, torch.float16], ids=["bfloat16", "float16"])
INF, NAN = float("inf"), float("nan")


def adapted(x, weight, down, up, dropout=0.0):
    """As PEFT writes it."""
    return (F.linear(x, weight) + F.linear(F.linear(F.dropout(x.float(), dropout), down), up) * 0.3).to(
        x.dtype
    )


def adapter(target, rank=8, width=72, out=136, dtype=HALF):
    weight = target.randn(out, width, dtype=dtype, grad=False) / 8
    return weight, target.randn(rank, width), target.randn(out, rank)


def error(got, exact):
    return ((got.double() - exact).norm() / exact.norm()).item()


@EACH_DTYPE
@pytest.mark.parametrize("seed", range(4))
def test_a_thin_product_has_the_accuracy_of_float32(triton, always, seed, dtype):
    rng, most = random.Random(seed), 9000 if triton.device == "cuda" else 700
    rows, terms, rank = rng.randint(160, most // 3), rng.randint(160, most), rng.choice([1, 5, 16, 40, 72])
    x, thin = matrix(triton, rng, rows, terms, dtype).detach(), triton.randn(terms, rank, grad=False)
    x, thin = (x.abs(), thin.abs()) if seed % 2 else (x[:, ::2], thin[::2])
    function = (lambda x, thin: x.float() @ thin) if seed < 2 else (lambda x, thin: (thin.T @ x.T.float()).T)
    exact = x.double() @ thin.double()
    assert error(triton.compile(function)(x, thin), exact) < max(2 * error(function(x, thin), exact), 1e-7)
    assert (generated("thin"), library_products()) == ([["thin_matmul"]], [0])


@EACH_DTYPE
def test_an_adapter_with_changing_rows_keeps_no_float32_copy(triton, always, dtype):
    compiled, weights = triton.compile(adapted, dynamic=None), adapter(triton, dtype=dtype)
    for length in (40, 35):
        x, saved = triton.randn(2, length, 72, dtype=dtype), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            runs = [
                (y := compiled(x, *weights), *torch.autograd.grad(y, (x, *weights[1:]), cotangent_for(y)))
            ]
        runs.append((y := adapted(x, *weights), *torch.autograd.grad(y, (x, *weights[1:]), cotangent_for(y))))
        # Few results round the other way, and the adapter's gradients are rounded nowhere.
        assert (runs[0][0] != runs[1][0]).float().mean() < 0.01 * torch.finfo(HALF).eps / torch.finfo(
            dtype
        ).eps
        assert all(error(*pair) < limit for *pair, limit in zip(*runs, (5e-4, 3e-3, 1e-6, 1e-6)))
        assert all(each.numel() < x.numel() for each in saved if each.dtype is torch.float32)
    assert generated()[::2] == [["matmul_low_rank"]] * 2
    assert generated("thin") == [["thin_matmul"]] * 4


@EACH_DTYPE
@pytest.mark.parametrize("value", [INF, -INF, NAN, 3.4e38], ids=str)
def test_what_is_not_finite_is_as_in_eager(triton, always, value, dtype):
    def function(x, wide, thin, short):
        return x.float() @ thin, (wide @ short).to(dtype)

    x, wide = triton.randn(64, 64, dtype=dtype, grad=False) / 8, triton.randn(64, 4, grad=False) / 8
    thin, short = triton.randn(64, 4, grad=False) / 8, triton.randn(4, 64, grad=False) / 8
    # These have no small pieces.
    thin[3], short[0] = 0.5, 0.5
    x[1, 3], thin[5, 2], wide[7, 0], short[2, 9] = (
        min(value, torch.finfo(dtype).max) if value < INF else value,
        value,
        value,
        value,
    )
    got, want = triton.compile(function)(x, wide, thin, short), function(x, wide, thin, short)
    torch.testing.assert_close(got, want, equal_nan=True, rtol=0.01, atol=1e-5)
    assert generated("thin") == [["thin_matmul"]]


@EACH_DTYPE
def test_dropout_in_a_checkpoint_is_the_same_in_backward(triton, always, dtype):
    def function(x, weight, down, up):
        return checkpoint(adapted, x, weight, down, up, 0.25, use_reentrant=False)

    x, (weight, down, up) = triton.randn(70, 72, dtype=dtype), adapter(triton, dtype=dtype)
    out = triton.compile(function)(x, weight * 0, down, up)
    cotangent = out.detach()
    # The result is linear in each of them, with the mask that forward drew.
    for tensor, gradient in zip((x, down, up), torch.autograd.grad(out, (x, down, up), cotangent)):
        assert error((tensor.double() * gradient).sum(), cotangent.double().square().sum()) < 2e-3
    assert all(generated("thin"))


def test_float16_overflows_only_where_eager_does(triton, always):
    def function(a, b, kept, x):
        return (a @ b * torch.where(kept, 2.0, 0.0)).half(), (x.float() + (a * 1e6) @ (b * 1e-12)).half()

    a, b = triton.randn(64, 8, grad=False) * 300, triton.randn(8, 64, grad=False) * 300
    operands = a, b, (a @ b).abs() < 3e4, triton.randn(64, 64, dtype=torch.float16, grad=False)
    for got, want in zip(triton.compile(function)(*operands), function(*operands)):
        assert want.isfinite().all() and error(got, want.double()) < 5e-4


def test_a_short_product_that_stays_float32_is_not_rounded(triton, always):
    def function(a, b, x):
        product = a @ b
        return product.bfloat16(), product, (x + a @ b.flip(0)).bfloat16()

    a, b, x = triton.randn(64, 8), triton.randn(8, 64), triton.randn(64, 64)
    torch.testing.assert_close(triton.compile(function)(a, b, x), function(a, b, x), rtol=0, atol=0)


def test_the_short_product_joins_a_bias_and_a_gate(triton, always):
    def function(x, weight, down, up, bias, gate):
        return F.silu(gate) * (F.linear(x, weight, bias) + F.linear(F.linear(x.float(), down), up)).bfloat16()

    x, *others = (triton.randn(*shape, dtype=HALF, grad=False) for shape in ((140, 72), (136,), (140, 136)))
    weights = [each.detach() for each in adapter(triton)]
    assert (
        error(triton.compile(function, check=True)(x, *weights, *others), function(x, *weights, *others))
        < 5e-4
    )
    assert (generated(), library_products()) == ([["matmul_low_rank_mul_silu"]], [0])


def test_second_derivatives_of_an_adapter(triton, always):
    def penalty(function, x, weight, down, up):
        (gradient,) = torch.autograd.grad(
            function(x, weight, down, up).float().square().sum(), up, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), down)[0]

    operands = triton.randn(64, 72, dtype=HALF, grad=False), *adapter(triton, out=64)
    assert error(penalty(triton.compile(adapted), *operands), penalty(adapted, *operands)) < 2e-3


def test_a_kernel_that_fails_hands_over_to_torch(triton, always, monkeypatch):
    monkeypatch.setattr(ThinKernel, "generate", lambda *_: 1 / 0)
    x, thin = triton.randn(64, 600, dtype=HALF, grad=False), triton.randn(600, 3, grad=False)
    with pytest.warns(UserWarning, match="triton failed on thin_matmul"):
        triton.check(lambda x, thin: x.float() @ thin, x, thin, strict=False)
