"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, axis, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION, compute_dtype
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint, product
from fusionbackend.lowering.unsupported import Unsupported

# The mean of one in n of any numbers lies within sqrt(n) deviations of the mean of all. A variance taken
# about it therefore has at most n times float32's rounding error, which float16 does not show.
_SAMPLED_ONE_IN = 256


def _widened(x: Value, dims: Sequence[int]) -> Value:
    """Two numbers always normalise to -1 and 1, but for epsilon. All else in their gradient must cancel."""
    is_degenerate = x.dtype in LOW_PRECISION and product(x.shape[dim] for dim in dims) == 2
    return P.convert(x, torch.float64) if is_degenerate else P.widen(x)


def _inverse_root(variance: Value, eps: Value) -> Value:
    return P.rsqrt(variance + P.convert(eps, variance.dtype))


def _sample(x: Value, dims: Sequence[int]) -> Value:
    remaining = _SAMPLED_ONE_IN
    for dim in dims:
        parts = max(min(remaining, hint(x.shape[dim])), 1)
        x = P.narrow(x, dim, 0, ceil_div(x.shape[dim], parts))
        remaining //= parts
    return x


def _normalise_widely(
    x: Value, dims: tuple[int, ...], weight: Value | None, bias: Value | None, eps: Value
) -> tuple[Value, Value, Value, Value]:
    """The result, the mean, the reciprocal of the deviation, and the variance, for many elements a group.

    The moments are taken about an origin near the mean. It is a constant to the gradient, so both sums
    share one pass over `x`, in backward too.
    """
    sample = _sample(x, dims) if x.dtype in LOW_PRECISION and 0 not in x.shape else x
    wide = _widened(x, dims)
    origin = P.stop_gradient(P.mean(P.convert(sample, wide.dtype), dims))
    shifted = wide - origin
    drift = P.mean(shifted, dims)
    variance = P.mean(shifted * shifted, dims) - drift * drift
    variance = P.revalue(P.maximum(variance, 0), variance)
    scale = _inverse_root(variance, eps)
    gain = _affine(scale, weight, None)
    return shifted * gain + _affine(-drift * gain, None, bias), origin + drift, scale, variance


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * P.convert(weight, x.dtype) if weight else x
    return x + P.convert(bias, x.dtype) if bias else x


def _per_channel(values: Value | None, x: Value) -> Value | None:
    return values and P.reshape(
        P.convert(values, compute_dtype(x.dtype)), shape=(values.numel, *(1,) * (x.rank - 2))
    )


def _trailing(x: Value, shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(range(x.rank - len(shape), x.rank))


@lowers(aten.native_layer_norm.default)
def layer_norm(call: Call, x: Value, shape: Any, weight: Value | None, bias: Value | None, eps: Any) -> Any:
    dims = _trailing(x, shape)
    x = _widened(x, dims)
    mean = P.mean(x, dims)
    centred = x - mean
    scale = _inverse_root(P.mean(centred * centred, dims), call.wide(eps))
    return _affine(centred * scale, weight, bias), P.stop_gradient(mean), P.stop_gradient(scale)


@lowers(aten._fused_rms_norm.default)
def rms_norm(call: Call, x: Value, shape: Any, weight: Value | None, eps: Any) -> Any:
    x = P.widen(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = _inverse_root(P.mean(x * x, _trailing(x, shape)), call.wide(eps))
    return _affine(x * scale, weight, None), P.stop_gradient(scale)


@lowers(aten._weight_norm_interface.default, used_results=1)
def weight_norm(call: Call, direction: Value, length: Value, dim: int = 0) -> Value:
    direction, dim = P.widen(direction), axis(direction, dim)
    squares = P.sum(direction * direction, dims=tuple(each for each in range(direction.rank) if each != dim))
    if length.numel != squares.numel:
        raise Unsupported("has another number of lengths than of vectors")
    return direction * (P.reshape(P.convert(length, squares.dtype), shape=squares.shape) / P.sqrt(squares))


@lowers(aten.native_group_norm.default)
def group_norm(
    call: Call,
    x: Value,
    weight: Any,
    bias: Any,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: Any,
) -> Any:
    split = (groups, floor_div(x.shape[1], groups))
    grouped = P.restated_as(x, (x.shape[0], *split, *x.shape[2:]))
    weight, bias = (each and P.restated_as(each, (*split, *(1,) * (x.rank - 2))) for each in (weight, bias))
    dims = tuple(range(2, grouped.rank))
    result, mean, scale, _ = _normalise_widely(grouped, dims, weight, bias, call.wide(eps))
    return P.restated_as(result, x.shape), P.stop_gradient(mean), P.stop_gradient(scale)


@lowers(
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten.cudnn_batch_norm.default,
    used_results=1,
)
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Value:
    given = (weight, bias, running_mean, running_var)
    weight, bias, old_mean, old_var = (_per_channel(each, x) for each in given)
    if not training:
        assert old_mean and old_var
        scale = P.rsqrt(P.stop_gradient(old_var) + call.wide(eps))
        return _affine((P.widen(x) - P.stop_gradient(old_mean)) * scale, weight, bias)
    dims = (0, *range(2, x.rank))
    result, mean, _, variance = _normalise_widely(x, dims, weight, bias, call.wide(eps))
    count, rate = product(x.shape[dim] for dim in dims), call.wide(momentum)
    for position, old, new in ((3, old_mean, mean), (4, old_var, variance * count / (count - 1))):
        if old:
            blend = (1 - rate) * old + rate * P.convert(new, old.dtype)
            call.side_writes[position] = P.reshape(blend, shape=(x.shape[1],))
    return result


@lowers(aten._native_batch_norm_legit.no_stats, used_results=1)
def batch_norm_without_statistics(call: Call, x: Value, weight: Any, bias: Any, *settings: Any) -> Value:
    return batch_norm(call, x, weight, bias, None, None, *settings)


@lowers(aten._native_batch_norm_legit_no_training.default, used_results=1)
def batch_norm_in_evaluation(
    call: Call, x: Value, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
) -> Value:
    return batch_norm(call, x, weight, bias, mean, var, False, *rest)
