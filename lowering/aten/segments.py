"""Reductions over groups of elements that indices or offsets choose."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, axis, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.matching import unstretched
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.unsupported import Unsupported

_SUM, _MEAN, _MAX = range(3)
_OLDER_NAMES = {"add": "sum", "multiply": "prod"}


def _arrivals(x: Value, index: Value, dim: int) -> Value:
    """How many updates each element of `x` gets. Where the index is stretched, it is counted once."""
    source = unstretched(index)
    alike = [
        each != dim and source.shape[each] == 1 and index.shape[each] == n for each, n in enumerate(x.shape)
    ]
    index = P.broadcast_to(source, [1 if is_alike else n for is_alike, n in zip(alike, index.shape)])
    zeros = P.full_like(index, 0, [1 if is_alike else n for is_alike, n in zip(alike, x.shape)])
    return P.scatter(zeros, P.full_like(index, 1), *P.coordinates_along(index, dim), accumulate=True)


def _reduced_into(x: Value, dim: int, index: Value, updates: Value, reduce: str, include_self: bool) -> Value:
    if x.dtype is torch.bool or updates.dtype != x.dtype:
        raise Unsupported("reduces booleans, or mixes dtypes")
    x, updates = P.widen(x), P.widen(updates)
    if reduce in ("amax", "amin", "prod"):
        return P.scatter_reduce(x, updates, index, dim=dim, reduce=reduce, include_self=include_self)
    if reduce not in ("sum", "mean"):
        raise Unsupported(f"reduces by {reduce}")
    arrivals = _arrivals(x, index, dim)
    base = x if include_self else P.where(P.eq(arrivals, 0), x, 0)
    total = P.scatter(base, updates, *P.coordinates_along(index, dim), accumulate=True)
    if reduce == "sum":
        return total
    count = arrivals + 1 if include_self else P.maximum(arrivals, 1)
    if x.dtype.is_floating_point:
        return total / P.convert(count, x.dtype)
    total = P.convert(total, torch.int64)
    return P.trunc_div(total, count) - P.convert(P.lt(P.fmod(total, count), 0), torch.int64)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    x, dim, source = at_least_1d(x), axis(x, dim), at_least_1d(source)
    if index.numel == 0:
        nothing = P.narrow(P.reshape(source, shape=(source.numel,)), 0, 0, 0)
        return P.overwrite(x, P.sum(nothing, dims=(0,))) if x.dtype.is_floating_point else x
    index = at_least_1d(call.cast(index, torch.int64))
    for each, size in enumerate(index.shape):
        source = P.narrow(source, each, 0, size)
    return _reduced_into(x, dim, index, source, _OLDER_NAMES.get(reduce, reduce), include_self)


@lowers(aten.index_reduce.default)
def index_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    x, dim, source = at_least_1d(x), axis(x, dim), at_least_1d(source)
    if source.shape != P.replaced(x.shape, dim, index.numel) or reduce == "sum":
        raise Unsupported("has a source whose shape may not fit, or a reduction that eager refuses")
    index = P.reshape(call.cast(index, torch.int64), shape=P.positions(source, dim).shape)
    return _reduced_into(x, dim, P.broadcast_to(index, source.shape), source, reduce, include_self)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, used_results=1)
def embedding_bag(
    call: Call,
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: Size = -1,
) -> Value:
    """Torch's kernel needs no atomics and checks the offsets. Only the gradient is written in primitives."""
    if by_frequency or sparse:
        raise Unsupported("has sparse or frequency-scaled gradients")
    if ids.rank != 1 or call.out.shape[0] == 0:
        raise Unsupported("has no bags, or indices that are not a vector")
    settings: dict[str, Any] = {
        "mode": mode,
        "per_sample_weights": per_sample_weights,
        "include_last_offset": include_last_offset,
        "padding_idx": static(padding_idx),
    }
    operands = [table, ids, offsets]
    ids, offsets = call.cast(ids, torch.int64), call.cast(offsets, torch.int64)
    places, starts = P.positions(ids, 0), P.narrow(offsets, 0, 0, call.out.shape[0])
    zeros = P.full_like(ids, 0, (ids.shape[0] + 1,))
    opened = P.scatter(zeros, P.full_like(starts, 1), starts, accumulate=True)
    bags = P.cumsum(P.narrow(opened, 0, 0, ids.shape[0]), dim=0) - 1
    counted = P.ne(ids, padding_idx)
    if include_last_offset and _stops_at_last_offset(table, mode, padding_idx):
        counted = counted & P.lt(places, P.narrow(offsets, 0, starts.shape[0], 1))
    sizes = P.scatter(P.full_like(starts, 0), P.convert(counted, torch.int64), bags, accumulate=True)
    sizes = P.reshape(sizes, shape=(*starts.shape, 1))
    if mode == _MAX:
        winners = P.look_up(
            "_embedding_bag", operands, call.out.with_dtype(operands[1].dtype), result=3, **settings
        )
        winners = P.where(P.gt(sizes, 0), P.convert(winners, torch.int64), 0)
        return P.where(P.gt(sizes, 0), P.gather(table, *P.coordinates_along(winners, 0)), 0)
    rows = P.widen(P.gather(table, ids))
    if per_sample_weights:
        rows = rows * P.reshape(P.widen(per_sample_weights), shape=(*ids.shape, 1))
    rows = P.where(P.reshape(counted, shape=(*ids.shape, 1)), rows, 0)
    pooled = P.scatter(P.full_like(rows, 0, call.out.shape), rows, bags, accumulate=True)
    if mode == _MEAN:
        pooled = pooled / P.convert(P.maximum(sizes, 1), pooled.dtype)
    value = P.look_up("_embedding_bag_forward_only", operands, call.out, result=0, **settings)
    return P.revalue(value, call.cast(pooled))


def _stops_at_last_offset(table: Value, mode: int, padding_idx: Size) -> bool:
    """Eager's other kernels put the indices that follow the last offset in the last bag."""
    return (
        table.device.type == "cpu" and table.dtype is not torch.float64 and (mode, padding_idx) == (_SUM, -1)
    )
