"""Rarer functions, which are left to torch's kernels and are never fused."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value
from fusionbackend.lowering.prims.pointwise import Pointwise
from fusionbackend.lowering.symbolic.sizes import Shape


class Special(Pointwise):
    kind = Kind.LIBRARY


class Polygamma(Special):
    def vjp(self, primal: Primal, g: Value, **params: Any) -> list[Value]:
        return [g * polygamma(primal.inputs[0], order=params["order"] + 1)]


class Product(Primitive):
    """The product along one dimension, which stays, with size 1."""

    kind = Kind.LIBRARY

    def infer(self, x: TensorType, dim: int) -> TensorType:
        return x.with_shape(P.replaced(x.shape, dim, 1))

    def reference(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.prod(dim, keepdim=True, dtype=x.dtype)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value]:
        (x,) = primal.inputs
        is_zero = P.eq(x, 0)
        nonzero, zeros, counted = (
            P.where(is_zero, 1, x),
            P.where(is_zero, x, 0),
            P.convert(is_zero, torch.int64),
        )
        other_zeros = P.sum(counted, dims=(dim,)) - counted
        # The one other zero is kept as a factor, for the sake of second derivatives.
        factor = P.where(P.eq(other_zeros, 1), P.sum(zeros, dims=(dim,)) - zeros, 0)
        return [g * (prod(nonzero, dim=dim) / nonzero) * P.where(P.eq(other_zeros, 0), 1, factor)]


class Lookup(Primitive):
    """One result of an ATen op, without a gradient: positions, counts, signs or a value to give one."""

    kind = Kind.LIBRARY

    def infer(
        self, x: TensorType, *_: TensorType, shape: Shape, dtype: torch.dtype, **call: Any
    ) -> TensorType:
        return TensorType(shape, dtype, x.device)

    def reference(
        self,
        *tensors: torch.Tensor,
        op: str,
        arguments: Any,
        keywords: Any,
        result: int | None,
        named: Any = (),
        **_: Any,
    ) -> torch.Tensor:
        """The last tensors are passed under the keywords in `named`."""
        # Some kernels read their indices without a look at the strides.
        tensors = tuple(x if x.is_floating_point() else x.contiguous() for x in tensors)
        count = len(tensors) - len(named)
        keywords = dict(keywords) | dict(zip(named, tensors[count:]))
        found = getattr(torch.ops.aten, op)(*tensors[:count], *arguments, **keywords)
        return found if result is None else found[result]

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


def _bessel_i1_partial(g: Value, y: Value, x: Value) -> Value:
    is_tiny = P.le(P.abs(x), torch.finfo(x.dtype).eps)
    return g * P.where(is_tiny, 0.5, bessel_i0(x) - y / P.where(is_tiny, 1, x))


erfinv = Special("erfinv", torch.erfinv, lambda g, y, x: math.sqrt(math.pi) / 2 * P.exp(y * y) * g)
lgamma = Special("lgamma", torch.lgamma, lambda g, y, x: g * polygamma(x, order=0))
polygamma: Polygamma = Polygamma("polygamma", lambda x, order: torch.polygamma(order, x))
erfcx = Special("erfcx", torch.special.erfcx, lambda g, y, x: g * (2 * x * y - 2 / math.sqrt(math.pi)))
ndtri = Special("ndtri", torch.special.ndtri, lambda g, y, x: g * math.sqrt(math.tau) * P.exp(y * y / 2))
log_ndtr = Special(
    "log_ndtr", torch.special.log_ndtr, lambda g, y, x: g / math.sqrt(math.tau) * P.exp(-(y + x * x / 2))
)
bessel_i0: Special = Special("bessel_i0", torch.i0, lambda g, y, x: g * bessel_i1(x))
bessel_i1: Special = Special("bessel_i1", torch.special.i1, _bessel_i1_partial)
prod = Product("prod")
lookup = Lookup("lookup")


def look_up(
    op: str,
    tensors: Sequence[Value],
    type: TensorType,
    *arguments: Any,
    result: int | None = None,
    **keywords: Any,
) -> Value:
    named = {name: x for name, x in keywords.items() if isinstance(x, Value)}
    settings = tuple(item for item in keywords.items() if item[0] not in named)
    call = {"op": op, "arguments": arguments, "keywords": settings, "named": tuple(named), "result": result}
    return lookup(*tensors, *named.values(), shape=type.shape, dtype=type.dtype, **call)
