"""Ops that read or write at positions given by tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.masked_writes import put_under_mask
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, axis, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.unsupported import Reason, Unsupported


def _index(call: Call, index: Value) -> Value:
    return call.cast(index, torch.int64)


@lowers(aten.embedding.default)
def embedding(
    call: Call,
    table: Value,
    ids: Value,
    padding_idx: Size = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Value:
    if by_frequency or sparse:
        raise Unsupported("has sparse or frequency-scaled gradients")
    ids = _index(call, ids)
    rows = P.gather(table, ids)
    if padding_idx == -1:
        return rows
    is_padding = P.reshape(P.eq(ids, padding_idx), shape=(*ids.shape, 1))
    return P.where(is_padding, P.stop_gradient(rows), rows)


class _AdvancedIndex:
    """`x[indices]`, restated with the indexed dimensions first."""

    def __init__(self, call: Call, x: Value, indices: Sequence[Value | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("indexes with a mask", Reason.DATA_DEPENDENT)
        self.dims = tuple(given)
        shape = P.broadcast_shape([index.shape for index in given.values()])
        self.indices = []
        for dim, index in given.items():
            self.indices.append(P.broadcast_to(_from_start(call, index, x.shape[dim]), shape))
        self.source = P.move_dims(x, first=self.dims)
        self.shape: Shape = shape + self.source.shape[len(given) :]
        # Adjacent indexed dimensions leave the result's in their place; others send them to the front.
        lead = self.dims[0] if self.dims[-1] - self.dims[0] == len(given) - 1 else 0
        rank = len(shape)
        self.result_order = (*range(rank, rank + lead), *range(rank), *range(rank + lead, len(self.shape)))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    plan = _AdvancedIndex(call, x, indices)
    taken = _by_views(plan, [each for each in indices if each]) or P.gather(plan.source, *plan.indices)
    return P.permute(taken, dims=plan.result_order)


def _by_views(plan: _AdvancedIndex, indices: Sequence[Value]) -> Value | None:
    """`x[i, j]` is a corner of `x` if each index counts along a dimension of its own, as under `vmap`."""
    x, axes = plan.source, dict[int, int]()
    for dim, index in enumerate(indices):
        long = [axis for axis in range(-index.rank, 0) if index.shape[axis] != 1]
        counts = base_of(index, P.reshape).made_by(P.iota) and nonnegative(x.shape[dim] - index.numel)
        if not counts or len(long) > 1 or not axes.keys().isdisjoint(long):
            return None
        x = P.narrow(x, dim, 0, index.numel)
        axes.update(dict.fromkeys(long, dim))
    return P.reshape(P.move_dims(x, first=[axes[axis] for axis in sorted(axes)]), shape=plan.shape)


def _scatter(x: Value, updates: Value, indices: Sequence[Value], accumulate: bool) -> Value:
    if accumulate:
        x, updates = P.widen(x), P.widen(updates)
    return P.scatter(x, updates, *indices, accumulate=accumulate)


def _scatter_along(x: Value, dims: Sequence[int], updates: Value, indices: Any, accumulate: bool) -> Value:
    """Scatter into `dims`; `updates` has the indices' dimensions first."""
    order = (*dims, *(dim for dim in range(x.rank) if dim not in dims))
    result = _scatter(P.permute(x, dims=order), updates, indices, accumulate)
    return P.permute(result, dims=P.inverse_permutation(order))


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(call: Call, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False) -> Value:
    values = call.cast(values)
    if any(index and index.dtype is torch.bool for index in indices):
        return put_under_mask(call, x, indices, values, accumulate)
    plan = _AdvancedIndex(call, x, indices)
    shape = tuple(plan.shape[dim] for dim in plan.result_order)
    values = P.broadcast_to(P.reshape(values, shape=values.shape[max(values.rank - len(shape), 0) :]), shape)
    updates = P.permute(values, dims=P.inverse_permutation(plan.result_order))
    return _scatter_along(x, plan.dims, updates, plan.indices, accumulate)


@lowers(aten.index_select.default)
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x, dim = at_least_1d(x), axis(x, dim)
    rows = P.gather(P.move_dims(x, first=(dim,)), at_least_1d(_index(call, index)))
    return P.permute(rows, dims=(*range(1, dim + 1), 0, *range(dim + 1, x.rank)))


def _write_slices(call: Call, x: Value, dim: int, index: Value, source: Value, accumulate: bool) -> Value:
    x, dim, index = at_least_1d(x), axis(x, dim), at_least_1d(_index(call, index))
    source = P.broadcast_to(at_least_1d(source), P.replaced(x.shape, dim, index.shape[0]))
    return _scatter_along(x, (dim,), P.move_dims(source, first=(dim,)), [index], accumulate)


@lowers(aten.index_add.default)
def index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    return _write_slices(call, x, dim, index, call.wide(source) * call.wide(alpha), accumulate=True)


@lowers(aten.index_copy.default)
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_slices(call, x, dim, index, source, accumulate=False)


@lowers(aten.gather.default)
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if sparse_grad:
        raise Unsupported("has a sparse gradient")
    if index.numel == 0:
        return P.reshape(P.narrow(P.reshape(x, shape=(x.numel,)), 0, 0, 0), shape=call.out.shape)
    return P.take_along(at_least_1d(x), at_least_1d(_index(call, index)), axis(x, dim))


def _scatter_elements(call: Call, x: Value, dim: int, index: Value, source: Any, accumulate: bool) -> Value:
    if index.numel == 0:
        raise Unsupported("has an empty index")
    x, dim, index = at_least_1d(x), axis(x, dim), at_least_1d(_index(call, index))
    if isinstance(source, Value):
        source = at_least_1d(source)
        for each, size in enumerate(index.shape):
            source = P.narrow(source, each, 0, size)
    updates = P.broadcast_to(call.stored(source), index.shape)
    return _scatter(x, updates, P.coordinates_along(index, dim), accumulate)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(call: Call, x: Value, dim: int, index: Value, source: Any) -> Value:
    return _scatter_elements(call, x, dim, index, source, accumulate=False)


@lowers(aten.scatter_add.default)
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_elements(call, x, dim, index, source, accumulate=True)


def _from_start(call: Call, index: Value, size: Size) -> Value:
    index = _index(call, index)
    return P.where(P.lt(index, 0), index + size, index)


@lowers(aten.take.default)
def take(call: Call, x: Value, index: Value) -> Value:
    return P.gather(P.reshape(x, shape=(x.numel,)), _from_start(call, index, x.numel))


@lowers(aten.put.default)
def put(call: Call, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    if index.numel != source.numel or x.dtype != source.dtype:
        raise Unsupported("has a source that may not fit the index")
    flat, index, source = (P.reshape(each, shape=(each.numel,)) for each in (x, index, source))
    return P.reshape(_scatter(flat, source, [_from_start(call, index, x.numel)], accumulate), shape=x.shape)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(call: Call, x: Value, dim: int, index: Value, value: Any) -> Value:
    x, dim = at_least_1d(x), axis(x, dim)
    index = at_least_1d(_from_start(call, index, x.shape[dim]))
    marks = P.scatter(P.full_like(index, 0, (x.shape[dim],)), P.full_like(index, 1), index, accumulate=False)
    chosen = P.reshape(P.ne(marks, 0), shape=P.positions(x, dim).shape)
    return P.where(chosen, call.stored(value), x)
