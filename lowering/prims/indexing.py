"""Primitives whose coordinates are data. An index outside `[0, size)` is an error."""

from collections.abc import Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import (
    Kind,
    Node,
    Primal,
    Primitive,
    TensorType,
    Update,
    Value,
    require,
)
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.symbolic.arithmetic import within
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint


def _indexed_shape(x: TensorType, indices: Sequence[TensorType]) -> Shape:
    require(0 < len(indices) <= len(x.shape), "wrong number of indices")
    for index in indices:
        require(index.dtype is torch.int64 and index.device == x.device, "an index has the wrong type")
        require(index.shape == indices[0].shape, "the indices differ in shape")
    return indices[0].shape + x.shape[len(indices) :]


def _without_wrapping(x: torch.Tensor, indices: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Torch counts a negative index from the end, so move those out of its range too."""
    return tuple(torch.where(index < 0, index - size, index) for index, size in zip(indices, x.shape))


class Gather(Primitive):
    """`x[i, j, ...]`: the indices address the leading dimensions."""

    kind = Kind.MOVEMENT

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(_indexed_shape(x, indices))

    def reference(self, x: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.index(x, _without_wrapping(x, indices))

    def fold(self, x: Value, index: Value, *others: Value) -> Value | None:
        position = P.constant_value(index)
        if others or position is None or not within(position, x.shape[0]):
            return None
        row = P.reshape(P.narrow(x, 0, position, 1), shape=x.shape[1:])
        return P.broadcast_to(row, index.shape + row.shape)

    def vjp(self, primal: Primal, g: Value) -> list[Value | None]:
        x, *indices = primal.inputs
        wide = P.widen(g)
        if wide is not g and len(indices) == 1 and hint(x.shape[0]) > 2 * hint(indices[0].numel) > 0:
            return [_sum_into_few_rows(wide, indices[0], x), None]
        spread = scatter(P.full_like(wide, 0, x.shape), wide, *indices, accumulate=True)
        return [P.convert(spread, x.dtype), *(None for _ in indices)]


def _sum_into_few_rows(updates: Value, index: Value, table: Value) -> Value:
    """A scatter-add into zeros like `table`, with a wide accumulator only for the rows that are named."""
    count, rows, row_shape = index.numel, table.shape[0], table.shape[1:]
    index, updates = P.reshape(index, shape=(count,)), P.reshape(updates, shape=(count, *row_shape))
    # Each named row is summed at the position of one of its updates, and the other positions get zeros.
    slots = scatter(P.full_like(index, 0, (rows,)), P.positions(index, 0), index, accumulate=False)
    sums = scatter(P.full_like(updates, 0), updates, gather(slots, index), accumulate=True)
    narrow = P.convert(sums, table.dtype)
    return scatter(P.full_like(narrow, 0, table.shape), narrow, index, accumulate=True)


class Pick(Primitive):
    """One element of each row. Unlike a gather's, its gradient needs no scatter."""

    kind = Kind.MOVEMENT

    def infer(self, x: TensorType, index: TensorType, dim: int) -> TensorType:
        shape = P.replaced(x.shape, dim, 1)
        require(index.dtype is torch.int64 and index.shape == shape, "the index does not fit")
        return x.with_shape(shape)

    def reference(self, x: torch.Tensor, index: torch.Tensor, dim: int) -> torch.Tensor:
        return x.gather(dim, index)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value | None]:
        x, index = primal.inputs
        return [P.where(P.eq(P.positions(x, dim), index), g, 0), None]

    def fold(self, x: Value, index: Value, dim: int) -> Value | None:
        """Pick before shifting a row, so that the rest of it is never computed."""
        if x.node is None or not _is_shifted_row(x, dim):
            return None
        picked = pick(x.node.inputs[0], index, dim=dim)
        if x.node.prim is P.convert:
            return P.convert(picked, x.dtype)
        stretch = x.node.inputs[1].node
        assert stretch
        return picked - stretch.inputs[0]

    def fold_values(self, x: Value, index: Value, dim: int) -> Value | None:
        cast = x.made_by(P.convert)
        return P.convert(pick(cast.inputs[0], index, dim=dim), x.dtype) if cast else None


def _is_shifted_row(x: Value, dim: int) -> bool:
    """Whether `x` is, up to casts, something minus one number for each row."""
    difference = base_of(x, P.convert).made_by(P.sub)
    shift = difference.inputs[1].made_by(P.broadcast) if difference else None
    return shift is not None and shift.inputs[0].shape[dim] == 1


class Scatter(Update):
    """`base` after `base[i, j, ...] = updates`, or `+=` with every repeat counted.

    A sum in low precision may have only one update for each element that is not zero.
    """

    kind = Kind.SCATTER

    def infer(
        self, base: TensorType, updates: TensorType, *indices: TensorType, accumulate: bool
    ) -> TensorType:
        fits = updates.dtype == base.dtype and updates.shape == _indexed_shape(base, indices)
        require(fits, "the updates do not fit")
        return base

    def update(
        self, base: torch.Tensor, updates: torch.Tensor, *indices: torch.Tensor, accumulate: bool
    ) -> None:
        base.index_put_(_without_wrapping(base, indices), updates, accumulate)

    def vjp(self, primal: Primal, g: Value, accumulate: bool) -> list[Value | None]:
        _, updates, *indices = primal.inputs
        kept = g if accumulate else scatter(g, P.full_like(updates, 0), *indices, accumulate=False)
        return [kept, gather(g, *indices), *(None for _ in indices)]


class ScatterReduce(Primitive):
    """`torch.scatter_reduce` by "amax", "amin" or "prod"."""

    kind = Kind.LIBRARY

    def infer(self, base: TensorType, updates: TensorType, index: TensorType, **_: Any) -> TensorType:
        require(index.dtype is torch.int64 and len(index.shape) == len(base.shape), "the index does not fit")
        require(updates.dtype == base.dtype and updates.shape == index.shape, "the updates do not fit")
        return base

    def reference(
        self, base: torch.Tensor, updates: torch.Tensor, index: torch.Tensor, dim: int, **how: Any
    ) -> torch.Tensor:
        return base.scatter_reduce(dim, index, updates, **how)

    def vjp(self, primal: Primal, g: Value, **params: Any) -> list[Value | None]:
        base, updates, index = primal.inputs
        at = coordinates_along(index, params["dim"])

        def count(flags: Value) -> Value:
            return scatter(P.full_like(base, 0), P.convert(flags, base.dtype), *at, accumulate=True)

        if params["reduce"] == "prod":
            is_zero, factor = P.eq(updates, 0), P.where(P.eq(base, 0), 1, base)
            to_base = g * self(factor, updates, index, **params) / factor
            is_only_zero = is_zero & P.eq(gather(count(is_zero), *at), 1)
            others = self(base, P.where(is_only_zero, 1, updates), index, **params)
            usual = gather(g * primal.output, *at) / P.where(is_zero, 1, updates)
            to_updates = P.where(is_only_zero, gather(g * others, *at), usual)
        else:
            # As in eager, an element of the base that equals the result takes a share even if it is left out.
            base_ties = P.convert(P.eq(base, primal.output), g.dtype)
            ties = P.eq(updates, gather(primal.output, *at))
            share = g / (base_ties + count(ties))
            to_base, to_updates = base_ties * share, P.convert(ties, g.dtype) * gather(share, *at)
        if not params["include_self"]:
            to_base = scatter(to_base, P.full_like(updates, 0), *at, accumulate=False)
        return [to_base, to_updates, None]


class Triangle(Primitive):
    """`torch.tril_indices` or `torch.triu_indices`, which give `count` positions."""

    kind = Kind.LIBRARY

    def infer(self, count: Size, device: torch.device, **_: Any) -> TensorType:
        return TensorType((2, count), torch.int64, device)

    def reference(self, count: int, device: torch.device, upper: bool, bounds: Any) -> torch.Tensor:
        return (torch.triu_indices if upper else torch.tril_indices)(*bounds, device=device)


class Order(Primitive):
    """The positions of the `count` first elements along `dim`, in the order of torch's sort or topk."""

    kind = Kind.LIBRARY

    def infer(
        self, x: TensorType, dim: int, descending: bool, count: Size | None, stable: bool
    ) -> TensorType:
        shape = x.shape if count is None else P.replaced(x.shape, dim, count)
        return TensorType(shape, torch.int64, x.device)

    def reference(
        self, x: torch.Tensor, dim: int, descending: bool, count: int | None, stable: bool
    ) -> torch.Tensor:
        if count is None:
            return x.sort(dim=dim, descending=descending, stable=stable).indices
        return x.topk(count, dim, largest=descending, sorted=stable).indices

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


gather = Gather("gather")
pick = Pick("pick")
scatter = Scatter("scatter")
scatter_reduce = ScatterReduce("scatter_reduce")
triangle = Triangle("triangle")
order = Order("order")


def coordinates_along(index: Value, dim: int) -> list[Value]:
    """The indices of `torch.gather` and `torch.scatter`: `index` for `dim`, its own position elsewhere."""
    return [
        index if axis == dim else P.broadcast_to(P.positions(index, axis), index.shape)
        for axis in range(index.rank)
    ]


def take_along(x: Value, index: Value, dim: int) -> Value:
    if index.shape == P.replaced(x.shape, dim, 1):
        return pick(x, index, dim=dim)
    return gather(x, *coordinates_along(index, dim))
