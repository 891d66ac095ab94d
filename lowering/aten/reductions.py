"""Sums, extremes, moments, norms and orderings."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, axis, lowers, static
from fusionbackend.lowering.ir import Primitive, Value
from fusionbackend.lowering.symbolic.arithmetic import maximum
from fusionbackend.lowering.symbolic.sizes import Size, product
from fusionbackend.lowering.unsupported import Unsupported

Dims = tuple[int, ...]


def _dims(x: Value, dim: Any) -> Dims:
    """None and the empty list both mean every dimension."""
    if isinstance(dim, list | tuple):
        return tuple(sorted({axis(x, each) for each in dim})) if dim and x.rank else tuple(range(x.rank))
    return (axis(x, dim),) if dim is not None and x.rank else tuple(range(x.rank))


def _count(x: Value, dims: Dims) -> Size:
    return product(x.shape[dim] for dim in dims)


def _as_number(x: Value) -> Value:
    return P.convert(x, torch.int32) if x.dtype is torch.bool else x


@lowers(aten.sum.default, aten.sum.dim_IntList)
def sum(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    wide = call.wide(x)
    return P.sum(wide if wide.dtype.is_floating_point else P.convert(wide, torch.int64), dims=_dims(x, dim))


@lowers(aten.nansum.default)
def nansum(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return sum(call, P.where(P.isnan(x), 0, x), dim)


@lowers(aten.prod.default, aten.prod.dim_int)
def prod(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = call.wide(P.reshape(x, shape=(x.numel,)) if dim is None else at_least_1d(x))
    return P.prod(x, dim=axis(x, dim or 0))


@lowers(aten.mean.default, aten.mean.dim)
def mean(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return P.mean(call.wide(x), _dims(x, dim))


def _extreme(prim: Primitive, x: Value, dims: Dims) -> Value:
    if _count(x, dims) == 0:
        raise Unsupported("takes the extreme of no elements")
    return prim(_as_number(x), dims=dims)


@lowers(aten.amax.default)
def amax(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _extreme(P.amax, x, _dims(x, dim))


@lowers(aten.amin.default)
def amin(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _extreme(P.amin, x, _dims(x, dim))


@lowers(aten.aminmax.default)
def aminmax(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(call, x, dim), amax(call, x, dim)


def _is_extreme(x: Value, extreme: Value) -> Value:
    return P.eq(x, extreme) | P.isnan(x)


def _overall(prim: Primitive, x: Value) -> Value:
    """Unlike `amax`, `max` shares its gradient among NaNs too."""
    return _shared_by_its_equals(P.stop_gradient(_extreme(prim, x, _dims(x, None))), x)


def _shared_by_its_equals(value: Value, x: Value) -> Value:
    """`value`, whose gradient goes evenly to the elements of `x` that equal it."""
    if not x.dtype.is_floating_point:
        return value
    chosen = P.eq(x, value) | (P.isnan(x) & P.isnan(value))
    wide, dims = P.widen(x), _dims(x, None)
    share = P.sum(P.where(chosen, wide, 0), dims=dims) / P.sum(P.convert(chosen, wide.dtype), dims=dims)
    return P.revalue(value, P.convert(share, x.dtype))


lowers(aten.max.default)(lambda call, x: _overall(P.amax, x))
lowers(aten.min.default)(lambda call, x: _overall(P.amin, x))
lowers(aten.median.default)(lambda call, x: _shared_by_its_equals(P.look_up("median", [x], call.out), x))
lowers(aten.nanmedian.default)(
    lambda call, x: _shared_by_its_equals(P.look_up("nanmedian", [x], call.out), x)
)


def first_extreme(prim: Primitive, x: Value, dim: Any) -> tuple[Value, Value]:
    """The extreme along `dim`, or of the flattened tensor, and its first position."""
    x = _as_number(P.reshape(x, shape=(x.numel,)) if dim is None else at_least_1d(x))
    dim = axis(x, dim or 0)
    value = P.stop_gradient(_extreme(prim, x, (dim,)))
    index = P.amin(P.where(_is_extreme(x, value), P.positions(x, dim), x.shape[dim]), dims=(dim,))
    return (P.revalue(value, P.pick(x, index, dim=dim)) if x.dtype.is_floating_point else value), index


lowers(aten.max.dim)(lambda call, x, dim, keepdim=False: first_extreme(P.amax, x, dim))
lowers(aten.min.dim)(lambda call, x, dim, keepdim=False: first_extreme(P.amin, x, dim))
lowers(aten.argmax.default)(lambda call, x, dim=None, keepdim=False: first_extreme(P.amax, x, dim)[1])
lowers(aten.argmin.default)(lambda call, x, dim=None, keepdim=False: first_extreme(P.amin, x, dim)[1])


def _any(flags: Value, dim: Any) -> Value:
    dims = () if dim in ([], ()) else _dims(flags, dim)
    return P.ne(P.sum(P.convert(flags, torch.int64), dims=dims), 0)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _any(P.convert(x, torch.bool), dim)


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ~_any(~P.convert(x, torch.bool), dim)


def _moments(call: Call, x: Value, dim: Any, correction: Any) -> tuple[Value, Value]:
    x, dims = call.wide(x), _dims(x, dim)
    correction = 1 if correction is None else static(correction)
    centre = P.mean(x, dims)
    deviation = x - centre
    count = _count(x, dims)
    if correction == int(correction):
        freedom: Size | float = maximum(count - int(correction), 0)
    else:
        freedom = max(static(count) - correction, 0.0)
    return P.sum(deviation * deviation, dims=dims) / freedom, centre


def root(square: Value, degree: float = 2) -> Value:
    """A root whose gradient at zero is zero."""
    zero = P.eq(square, 0)
    safe = P.where(zero, 1, square)
    return P.where(zero, 0, P.sqrt(safe) if degree == 2 else P.pow(safe, 1 / degree))


@lowers(aten.var.correction, aten.var_mean.correction)
def var_mean(call: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return _moments(call, x, dim, correction)


@lowers(aten.std.correction, aten.std_mean.correction)
def std_mean(call: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    variance, centre = _moments(call, x, dim, correction)
    return root(variance), centre


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    call: Call, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x, dims = call.wide(x), _dims(x, dim)
    if abs(static(ord)) == float("inf"):
        return _extreme(P.amax if ord > 0 else P.amin, P.abs(x), dims)
    if ord == 0:
        return P.sum(P.convert(P.ne(x, 0), x.dtype), dims=dims)
    if ord < 1:  # A zero gets no gradient.
        is_zero = P.eq(x, 0)
        powers = P.pow(P.where(is_zero, 1, P.abs(x)), ord)
        total = P.sum(P.where(is_zero, 0 if ord > 0 else float("inf"), powers), dims=dims)
        return root(total, ord)
    if ord == 1:
        return P.sum(P.abs(x), dims=dims)
    return root(P.sum(x * x if ord == 2 else P.pow(P.abs(x), ord), dims=dims), ord)


@lowers(aten.norm.ScalarOpt_dim, aten.norm.Scalar)
def norm(call: Call, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    return vector_norm(call, x, 2 if ord is None else ord, dim)


@lowers(aten.renorm.default)
def renorm(call: Call, x: Value, ord: Any, dim: int, limit: Any) -> Value:
    length = vector_norm(call, x, ord, [each for each in range(x.rank) if each != axis(x, dim)])
    is_long = P.gt(length, call.wide(limit))
    return P.widen(x) * P.where(is_long, call.wide(limit) / (P.where(is_long, length, 1) + 1e-7), 1)


@lowers(aten.dist.default)
def dist(call: Call, a: Value, b: Value, ord: Any = 2) -> Value:
    return vector_norm(call, call.cast(a) - call.cast(b), ord)


@lowers(aten.logsumexp.default)
def logsumexp(call: Call, x: Value, dim: Any, keepdim: bool = False) -> Value:
    x, dims = call.wide(x), _dims(x, dim)
    if _count(x, dims) == 0:
        return P.log(P.sum(x, dims=dims))
    peak = P.stop_gradient(P.amax(x, dims=dims))
    peak = P.where(P.eq(P.abs(peak), float("inf")), 0, peak)
    return P.log(P.sum(P.exp(x - peak), dims=dims)) + peak


@lowers(aten.cumsum.default)
def cumsum(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    return P.cumsum(at_least_1d(_as_number(call.wide(x))), dim=axis(x, dim))


@lowers(aten.cumprod.default)
def cumprod(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    return P.cumprod(at_least_1d(_as_number(call.wide(x))), dim=axis(x, dim))


@lowers(aten.logcumsumexp.default)
def logcumsumexp(call: Call, x: Value, dim: int) -> Value:
    return P.logcumsumexp(at_least_1d(call.wide(x)), dim=axis(x, dim))


def _ordered(x: Value, dim: int, descending: bool, count: Size | None, stable: bool) -> tuple[Value, Value]:
    x, dim = at_least_1d(x), axis(x, dim)
    index = P.order(x, dim=dim, descending=descending, count=count, stable=stable)
    return P.take_along(x, index, dim), index


@lowers(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _ordered(x, dim, descending, None, bool(stable))


@lowers(aten.topk.default)
def topk(call: Call, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _ordered(x, dim, largest, k, sorted)
