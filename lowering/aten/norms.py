"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.arithmetic import floor_div
from fusionbackend.lowering.aten.registry import Call, aten, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.sizes import Size, product


def _standardise(x: Value, dims: tuple[int, ...], eps: Value) -> tuple[Value, Value, Value, Value]:
    """The normalised values, the mean, the reciprocal of the deviation, and the variance."""
    mean = P.mean(x, dims)
    centred = x - mean
    variance = P.mean(centred * centred, dims)
    scale = P.rsqrt(variance + eps)
    return centred * scale, mean, scale, variance


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * P.convert(weight, x.dtype) if weight else x
    return x + P.convert(bias, x.dtype) if bias else x


def _per_channel(values: Value | None, x: Value) -> Value | None:
    return values and P.reshape(P.convert(values, x.dtype), shape=(values.numel, *(1,) * (x.rank - 2)))


def _trailing(x: Value, shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(range(x.rank - len(shape), x.rank))


@lowers(aten.native_layer_norm.default)
def layer_norm(call: Call, x: Value, shape: Any, weight: Value | None, bias: Value | None, eps: Any) -> Any:
    normal, mean, scale, _ = _standardise(P.widen(x), _trailing(x, shape), call.wide(eps))
    return _affine(normal, weight, bias), P.stop_gradient(mean), P.stop_gradient(scale)


@lowers(aten._fused_rms_norm.default)
def rms_norm(call: Call, x: Value, shape: Any, weight: Value | None, eps: Any) -> Any:
    x = P.widen(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = P.rsqrt(P.mean(x * x, _trailing(x, shape)) + call.wide(eps))
    return _affine(x * scale, weight, None), P.stop_gradient(scale)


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
    x = P.widen(x)
    grouped = P.reshape(x, shape=(x.shape[0], groups, floor_div(x.shape[1], groups), *x.shape[2:]))
    normal, mean, scale, _ = _standardise(grouped, tuple(range(2, grouped.rank)), call.wide(eps))
    result = _affine(P.reshape(normal, shape=x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return result, P.stop_gradient(mean), P.stop_gradient(scale)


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
    x, eps = P.widen(x), call.wide(eps)
    old_mean, old_var = _per_channel(running_mean, x), _per_channel(running_var, x)
    if training:
        dims = (0, *range(2, x.rank))
        normal, mean, _, variance = _standardise(x, dims, eps)
        count, rate = product(x.shape[dim] for dim in dims), call.wide(momentum)
        for position, old, new in ((3, old_mean, mean), (4, old_var, variance * count / (count - 1))):
            if old:
                call.side_writes[position] = P.reshape((1 - rate) * old + rate * new, shape=(x.shape[1],))
    else:
        assert old_mean and old_var
        normal = (x - P.stop_gradient(old_mean)) * P.rsqrt(P.stop_gradient(old_var) + eps)
    return _affine(normal, _per_channel(weight, x), _per_channel(bias, x))


@lowers(aten._native_batch_norm_legit.no_stats, used_results=1)
def batch_norm_without_statistics(call: Call, x: Value, weight: Any, bias: Any, *settings: Any) -> Value:
    return batch_norm(call, x, weight, bias, None, None, *settings)


@lowers(aten._native_batch_norm_legit_no_training.default, used_results=1)
def batch_norm_in_evaluation(
    call: Call, x: Value, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
) -> Value:
    return batch_norm(call, x, weight, bias, mean, var, False, *rest)
