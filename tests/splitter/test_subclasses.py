"""Tensor subclasses compile as the plain tensors inside them."""

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fusionbackend

aten = torch.ops.aten


class Quantised(torch.Tensor):
    """A frozen int8 weight. It rounds the activations too, so its gradient is not that of its forward."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), dtype=scale.dtype, device=codes.device
        )

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Quantised"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Quantised(parts["codes"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.mm.default:
            return args[0].round() @ (args[1].codes * args[1].scale)
        return Quantised(op(args[0].codes, *args[1:]), args[0].scale)


def layer(x, w):
    return F.silu(F.layer_norm(x, x.shape[-1:]) @ w).softmax(-1) * x


def pair(target, *shape, grad=True):
    return TwoTensor(target.randn(*shape, grad=False), target.randn(*shape, grad=False)).requires_grad_(grad)


@pytest.mark.parametrize("function", [layer, lambda *args: checkpoint(layer, *args, use_reentrant=False)])
def test_values_and_gradients_keep_their_class(target, function):
    compiled = target.compile(function, dynamic=None)
    for rows in (3, 5, 6):
        x, w, g = pair(target, rows, 8), pair(target, 8, 8), pair(target, rows, 8, grad=False)
        got, want = ([y := f(x, w), *torch.autograd.grad(y, (x, w), g)] for f in (compiled, function))
        torch.testing.assert_close(
            [(t.a, t.b) for t in got], [(t.a, t.b) for t in want], rtol=1e-4, atol=1e-5
        )
    assert [len(graph.subgraphs) for graph in fusionbackend.reports()] == [1, 1]


def test_a_plain_cotangent_serves_a_wrapped_result(cpu):
    x = pair(cpu, 4)
    (gradient,) = torch.autograd.grad(cpu.compile(torch.sin)(x), x, torch.ones(4))
    torch.testing.assert_close((gradient.a, gradient.b), (x.a.cos(), x.b.cos()))


def test_a_quantised_weight_keeps_eagers_gradient(target):
    weight = Quantised(target.randint(-9, 9, 8, 8).to(torch.int8), target.tensor(0.1))

    def function(x, adapter):
        return (F.linear(x * 3, weight) + x @ adapter).tanh()

    target.check(function, target.randn(4, 8), target.randn(8, 8))
    assert len(only_graph().subgraphs) == 1


def test_a_write_reaches_the_parts_and_the_version(target):
    def step(w, g):
        with torch.no_grad():
            w.add_(g, alpha=-0.5)
        return w * 2

    w, g = pair(target, 4), pair(target, 4, grad=False)
    want, version = w.a - 0.5 * g.a, w._version
    y = target.compile(step)(w, g)
    torch.testing.assert_close((w.a, y.a), (want, want * 2))
    assert w._version > version and y.requires_grad


def test_a_plain_tensor_with_a_wrapped_gradient_falls_back(cpu):
    x, bias = pair(cpu, 4), cpu.randn(4)
    (gradient,) = torch.autograd.grad(cpu.compile(torch.mul, strict=False)(x, bias), bias, torch.ones_like(x))
    torch.testing.assert_close((gradient.a, gradient.b), (x.a, x.b))
    assert "different classes" in only_graph().fallbacks[0].detail
