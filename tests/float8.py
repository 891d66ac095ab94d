"""A linear layer in FP8, written out in eager, and what the tests of the `fp8` switch share."""

import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F

import fusionbackend

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ["tensor", "row"]


def _rounded(x, dtype, dim):
    wide = x.double()
    largest = wide.abs().amax() if dim is None else wide.abs().amax(dim, keepdim=True)
    stretch = (torch.finfo(dtype).max / largest.clamp(min=1e-30)).float()
    stretch = stretch if dim is None else 2 ** stretch.log2().floor()
    return (x.float() * stretch).to(dtype).double() / stretch


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, by_row):
        ctx.save_for_backward(x, weight)
        ctx.dims, ctx.dtype = ((0, 1), E4M3) if by_row else ((None, None), E5M2)
        return (_rounded(x, E4M3, ctx.dims[1]) @ _rounded(weight, E4M3, ctx.dims[1]).T).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        (x, weight), (down, across) = ctx.saved_tensors, ctx.dims
        to_input = _rounded(g, ctx.dtype, across) @ _rounded(weight, E4M3, down)
        return to_input, _rounded(g, ctx.dtype, down).T @ _rounded(x, E4M3, down), None


def _linear(recipe, plain, x, weight, bias=None):
    if any(side % 16 for side in weight.shape):
        return plain(x, weight, bias)
    if torch.is_autocast_enabled(x.device.type):
        x, bias = x.bfloat16(), bias if bias is None else bias.bfloat16()
    result = _Product.apply(x.flatten(0, -2), weight, recipe == "row").unflatten(0, x.shape[:-1])
    return result if bias is None else result + bias


def by_hand(recipe):
    """While it is active, `F.linear` runs in FP8 if both sides of its weight are multiples of 16."""
    return mock.patch.object(F, "linear", functools.partial(_linear, recipe, F.linear))


def results_of(function, leaves, *arguments, inside=contextlib.nullcontext):
    """The output, and each leaf's gradient for a fixed cotangent."""
    with inside():
        out = function(*arguments)
        cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        return [out.detach(), *torch.autograd.grad(out, list(leaves), cotangent)]


def distances(got, want):
    return torch.tensor(
        [(a.double() - b.double()).norm() / b.double().norm() for a, b in zip(got, want, strict=True)]
    )


def passes():
    return [each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes]


def products():
    """For each pass that multiplies, how many of its matmuls run in FP8, and how many do not."""
    names = ("scaled_matmul", "matmul")
    counts = (
        tuple(sum(x.count for x in each.regions if name in x.primitives) for name in names)
        for each in passes()
    )
    return [pair for pair in counts if any(pair)]


def told():
    return [line for each in passes() for line in each.rewrites if "in FP8" in line]
