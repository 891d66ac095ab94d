"""`create_graph=True`."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import cotangent_for
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusionbackend import FusionBackendError


def attend(x, w):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x[None], (x @ w)[None], x[None], is_causal=True)


def write(x, w):
    y = x * 2
    y[0] *= w[0]
    return y.sin() * y.detach()


FUNCTIONS = {
    "network": lambda x, w: F.gelu(F.layer_norm(x @ w, (6,), w[0])) @ w.T,
    "loss": lambda x, w: F.cross_entropy(x @ w, torch.arange(4, device=x.device)),
    "siblings": lambda x, w: (x @ w).tanh() * (x @ w.T),
    "piecewise linear": lambda x, w: (x @ w).relu().amax(1),
    "only the result is saved": lambda x, w: (x + w[0]).cumsum(1).exp().cumsum(0),
    "lookup": lambda x, w: (w[torch.tensor([1, 1, 4, 0], device=x.device)] * x).prod(1),
    "image": lambda x, w: F.max_pool2d(F.conv2d(x[None], w[:2, :3][None, None]).sin(), 2) ** 2,
    "batch norm": lambda x, w: F.batch_norm(x @ w, None, None, w[0], w[1], training=True),
    "group norm": lambda x, w: F.group_norm(x @ w, 2, w[0], w[1]),
    "attention": attend,
    "write": write,
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin() @ w, x, use_reentrant=False).cos(),
}


def derivatives(call, x, w, order=2):
    # `x * 1` is no leaf, and the sine gives the cotangent a history.
    total, found = call(x * 1, w).sin(), []
    for _ in range(order):
        gradients = torch.autograd.grad(total, (x, w), cotangent_for(total), create_graph=True)
        total = torch.cat([gradient.flatten() for gradient in gradients]).tanh()
        found += gradients
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_are_eagers(native, name):
    x, w = native.randn(4, 6, dtype=torch.float64), native.randn(6, 6, dtype=torch.float64)
    function = FUNCTIONS[name]
    torch.testing.assert_close(derivatives(native.compile(function), x, w), derivatives(function, x, w))


def test_third_derivatives_with_symbolic_sizes(triton):
    function = lambda x, w: (x @ w).softmax(-1) * x  # noqa: E731
    compiled = triton.compile(function, dynamic=True)
    for rows in (4, 7):
        x, w = triton.randn(rows, 6, dtype=torch.float64), triton.randn(6, 6, dtype=torch.float64)
        torch.testing.assert_close(derivatives(compiled, x, w, 3), derivatives(function, x, w, 3))


def test_both_derivatives_see_one_dropout_mask(native):
    x = native.randn(200)
    y = native.compile(lambda x: F.dropout(x**3, 0.5))(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close((first, second), ((y != 0) * 6 * x**2, (y != 0) * 12 * x))


def test_fused_attention_fails_only_when_differentiated_twice(cpu):
    function = lambda q: F.scaled_dot_product_attention(q, q, q)  # noqa: E731
    q = cpu.randn(1, 2, 8, 8)
    got, want = (
        torch.autograd.grad(f(q).sum(), q, create_graph=True)[0] for f in (cpu.compile(function), function)
    )
    torch.testing.assert_close(got, want)
    with pytest.raises(FusionBackendError, match="no second derivative"):
        got.sum().backward()


def test_an_input_that_backward_does_not_need_is_not_kept(cpu):
    compiled, x = cpu.compile(lambda h: h * 2), cpu.randn(5)
    compiled(x + 1)
    h = x + 1
    output, h = compiled(h), weakref.ref(h)
    gc.collect()
    assert (h(), output.requires_grad) == (None, True)
