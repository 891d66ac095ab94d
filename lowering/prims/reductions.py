"""Primitives that combine elements. Reduced dimensions stay, with size 1."""

from collections.abc import Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require
from fusionbackend.lowering.symbolic.sizes import product

Dims = tuple[int, ...]


class Reduction(Primitive):
    kind = Kind.REDUCTION

    def infer(self, x: TensorType, dims: Dims) -> Any:
        require(bool(dims) and list(dims) == sorted(set(dims)), "dims must be sorted and not empty")
        return x.with_shape(1 if dim in dims else size for dim, size in enumerate(x.shape))

    def fold(self, x: Value, dims: Dims) -> Value | None:
        if all(x.shape[dim] == 1 for dim in dims):
            return x
        if any(x.shape[dim] == 1 for dim in dims):
            return self(x, dims=tuple(dim for dim in dims if x.shape[dim] != 1))
        return None


class Sum(Reduction):
    def reference(self, x: torch.Tensor, dims: Dims) -> torch.Tensor:
        return x.sum(dims, keepdim=True, dtype=x.dtype)

    def vjp(self, primal: Primal, g: Value, dims: Dims) -> list[Value]:
        return [P.broadcast_to(g, primal.inputs[0].shape)]


class Extreme(Reduction):
    """The largest or smallest element. NaN wins, and ties share the gradient."""

    def reference(self, x: torch.Tensor, dims: Dims) -> torch.Tensor:
        return getattr(torch, self.name)(x, dims, keepdim=True)

    def vjp(self, primal: Primal, g: Value, dims: Dims) -> list[Value]:
        chosen = P.convert(P.eq(primal.inputs[0], primal.output), g.dtype)
        return [g / sum_widely(chosen, dims) * chosen]


class SoftmaxStats(Reduction):
    """A finite `peak` that no element exceeds, and the sum of `exp(x - peak)`.

    Users of the pair must not depend on which peak it is, so the peak has no gradient.
    """

    def infer(self, x: TensorType, dims: Dims) -> list[TensorType]:
        return [super().infer(x, dims)] * 2

    def reference(self, x: torch.Tensor, dims: Dims) -> tuple[torch.Tensor, torch.Tensor]:
        floor = torch.finfo(x.dtype).min
        if x.numel():
            peak = x.amax(dims, keepdim=True).clamp_(min=floor)
        else:
            peak = x.sum(dims, keepdim=True).fill_(floor)
        return peak, (x - peak).exp_().sum(dims, keepdim=True)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return node.inputs, node.outputs[1:]

    def vjp(self, primal: Primal, _: None, g: Value, dims: Dims) -> list[Value]:
        return [g * P.exp_below(primal.inputs[0], primal.outputs[0])]

    def fold(self, x: Value, dims: Dims) -> None:
        return None


class StripSums(Primitive):
    """The first stage of a sum over the rows of a matrix: `strips` rows that add up to that sum."""

    kind = Kind.REDUCTION

    def infer(self, x: TensorType, strips: int) -> TensorType:
        require(len(x.shape) == 2, "the operand is not a matrix")
        return x.with_shape((strips, x.shape[1]))

    def reference(self, x: torch.Tensor, strips: int) -> torch.Tensor:
        return torch.stack([x[strip::strips].sum(0) for strip in range(strips)])

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class Cumsum(Primitive):
    kind = Kind.LIBRARY

    def infer(self, x: TensorType, dim: int) -> TensorType:
        return x

    def reference(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.cumsum(dim, dtype=x.dtype)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value]:
        return [_from_the_end(cumsum, g, dim)]


class Cumprod(Cumsum):
    def reference(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.cumprod(dim, dtype=x.dtype)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value]:
        (x,) = primal.inputs
        is_zero = P.eq(x, 0)
        zeros_so_far = cumsum(P.convert(is_zero, torch.int64), dim=dim)
        gradient = _from_the_end(cumsum, g * primal.output, dim) / P.where(is_zero, 1, x)
        # A zero cannot be divided out. The second one's gradient is zero, but has a derivative.
        for count in (1, 2):
            chosen = is_zero & P.eq(zeros_so_far, count)
            without = cumprod(P.where(chosen, 1, x), dim=dim)
            gradient = P.where(chosen, _from_the_end(cumsum, g * without, dim), gradient)
        return [gradient]


class LogCumsumExp(Cumsum):
    def reference(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.logcumsumexp(dim)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value]:
        def through_logarithms(part: Value) -> Value:
            is_absent = P.le(part, 0)
            logarithm = P.where(is_absent, torch.finfo(g.dtype).min, P.log(P.where(is_absent, 1, part)))
            return P.exp(_from_the_end(logcumsumexp, logarithm - primal.output, dim) + primal.inputs[0])

        return [through_logarithms(g) - through_logarithms(-g)]


def _from_the_end(scan: Primitive, x: Value, dim: int) -> Value:
    return P.flip(scan(P.flip(x, dims=(dim,)), dim=dim), dims=(dim,))


sum = Sum("sum")
amax = Extreme("amax")
amin = Extreme("amin")
strip_sums = StripSums("strip_sums")
cumsum = Cumsum("cumsum")
cumprod = Cumprod("cumprod")
logcumsumexp = LogCumsumExp("logcumsumexp")
softmax_stats = SoftmaxStats("softmax_stats")


def sum_widely(x: Value, dims: Dims) -> Value:
    """Sum in float32 or wider, and round once."""
    return P.convert(sum(P.widen(x), dims=dims), x.dtype)


def mean(x: Value, dims: Dims) -> Value:
    return sum(x, dims=dims) / product(x.shape[dim] for dim in dims)


def peak_and_total(x: Value, dims: Dims) -> tuple[Value, Value]:
    peak, total = x.builder.apply(softmax_stats, [x], {"dims": dims})
    return peak, total
