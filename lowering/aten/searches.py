"""Ops that search, count or pick by rank. Torch's kernels find the positions, and gradients follow those."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, axis, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.unsupported import Unsupported


def _chosen(op: str, x: Value, dim: int, *arguments: Any, reduces: bool = True) -> tuple[Value, Value]:
    x = at_least_1d(x)
    shape = P.replaced(x.shape, dim, 1) if reduces else x.shape
    index = P.look_up(op, [x], x.type.with_shape(shape).with_dtype(torch.int64), *arguments, result=1)
    return P.take_along(x, index, dim), index


@lowers(aten.kthvalue.default)
def kthvalue(call: Call, x: Value, k: Size, dim: int = -1, keepdim: bool = False) -> Any:
    return _chosen("kthvalue", x, axis(x, dim), k, axis(x, dim), True)


def _lower_by_dim(name: str, overload: str) -> None:
    @lowers(getattr(getattr(aten, name), overload))
    def middle(call: Call, x: Value, dim: int = -1, keepdim: bool = False) -> Any:
        return _chosen(name, x, axis(x, dim), axis(x, dim), True)


for _name, _overload in (("median", "dim"), ("nanmedian", "dim"), ("mode", "default")):
    _lower_by_dim(_name, _overload)

lowers(aten.cummax.default)(
    lambda call, x, dim: _chosen("cummax", x, axis(x, dim), axis(x, dim), reduces=False)
)
lowers(aten.cummin.default)(
    lambda call, x, dim: _chosen("cummin", x, axis(x, dim), axis(x, dim), reduces=False)
)


@lowers(aten.histc.default)
def histc(call: Call, x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    return P.look_up("histc", [x], call.out, *map(static, (bins, min, max)))


@lowers(aten.bucketize.Tensor)
def bucketize(call: Call, x: Value, boundaries: Value, **options: bool) -> Value:
    return P.look_up("bucketize", [x, boundaries], call.out, **options)


@lowers(aten.searchsorted.Tensor)
def searchsorted(call: Call, ordered: Value, x: Value, sorter: Value | None = None, **options: Any) -> Value:
    if sorter:
        ordered = P.take_along(ordered, sorter, ordered.rank - 1)
    return P.look_up("searchsorted", [ordered, x], call.out, **options)


@lowers(aten.isin.Tensor_Tensor)
def isin(call: Call, x: Value, members: Value, **options: bool) -> Value:
    return P.look_up("isin", [x, members], call.out, **options)


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assertion(call: Call, condition: Value, message: str = "") -> Value:
    if condition.numel != 1:
        raise Unsupported("asserts a tensor that is not one number")
    return P.assertion(P.reshape(condition, shape=()), message=message)


def assert_all(conditions: Value, message: str) -> None:
    faults = P.reshape(P.convert(~conditions, torch.int64), shape=(conditions.numel,))
    P.assertion(P.reshape(P.eq(P.sum(faults, dims=(0,)), 0), shape=()), message=message)
