"""Ops that make tensors, copy them, or fill them with constants or random numbers."""

import math
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.aten.scalars import HostFloat
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.symbolic.strides import may_overlap
from fusionbackend.lowering.unsupported import Reason, Unsupported


def _filled(call: Call, value: Any, pin_memory: bool | None = None, **_: Any) -> Value:
    if pin_memory:
        raise Unsupported("asks for pinned memory")
    return P.broadcast_to(call.stored(value), call.out.shape)


@lowers(
    aten.zeros.default,
    aten.zeros_like.default,
    aten.new_zeros.default,
    aten.zero.default,
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.new_empty.default,
    aten.empty_permuted.default,
)
def zeros(call: Call, *_: Any, **options: Any) -> Value:
    return _filled(call, 0, **options)


@lowers(aten.empty_strided.default, aten.new_empty_strided.default)
def empty_strided(call: Call, *args: Any, **options: Any) -> Value:
    if may_overlap(call.out.shape, tuple(args[-1])):
        raise Unsupported("makes a tensor whose elements may share memory", Reason.ALIASING)
    return _filled(call, 0, **options)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(call: Call, *_: Any, **options: Any) -> Value:
    return _filled(call, 1, **options)


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)
def full(call: Call, *args: Any, **options: Any) -> Value:
    return _filled(call, args[-1], **options)


@lowers(aten.fill.Scalar, aten.fill.Tensor)
def fill(call: Call, x: Value, value: Any) -> Value:
    filled = _filled(call, value)
    return P.overwrite(filled, x) if x.dtype.is_floating_point else filled


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(call: Call, *bounds: Any, **_: Any) -> Value:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    steps = P.iota(call.builder, call.out.shape[0], call.out.device)
    if call.out.dtype.is_floating_point and any(isinstance(b, float | HostFloat) for b in (start, step)):
        steps = P.convert(steps, torch.float64)
    return steps * call.cast(step, steps.dtype) + call.cast(start, steps.dtype)


def _lower_triangle(op: Any, upper: bool) -> None:
    @lowers(op)
    def triangle(call: Call, rows: Size, columns: Size, offset: Size = 0, **_: Any) -> Value:
        params = {"count": call.out.shape[1], "device": call.out.device, "upper": upper}
        return call.builder.apply(P.triangle, (), params | {"bounds": (rows, columns, offset)})[0]


_lower_triangle(aten.tril_indices.default, upper=False)
_lower_triangle(aten.triu_indices.default, upper=True)


@lowers(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def literal(call: Call, data: Value | P.TensorData) -> Value:
    if isinstance(data, Value):
        return data
    if data.tensor.numel() <= 1:
        return _filled(call, data.tensor.item() if data.tensor.numel() else 0)
    return call.builder.apply(P.literal, (), {"data": data})[0]


@lowers(aten.clone.default, aten._to_copy.default)
def clone(call: Call, x: Value, pin_memory: bool | None = None, **_: Any) -> Value:
    if pin_memory:
        raise Unsupported("asks for pinned memory")
    return call.cast(x)


@lowers(aten.copy.default)
def copy(call: Call, x: Value, source: Any, non_blocking: bool = False) -> Value:
    copied = P.broadcast_to(call.cast(source), x.shape)
    return P.overwrite(copied, x) if x.dtype.is_floating_point else copied


def uniform_floats(call: Call, generator: Any = None) -> Value:
    if generator is not None:
        raise Unsupported("draws from a generator of its own")
    return call.random(call.out)


def _unit_interval(call: Call, generator: Any) -> Value:
    """Values in [0, 1) that fill the result's significand, and that the cast to it cannot round up to 1."""
    dtype = call.out.dtype
    values = uniform_floats(call, generator)
    if dtype is torch.float64:
        return P.convert(values, dtype) + P.convert(uniform_floats(call), dtype) * 2.0**-24
    levels = 2 / torch.finfo(dtype).eps
    return values if dtype is torch.float32 else P.floor(values * levels) * (1 / levels)


@lowers(aten.rand.default, aten.rand_like.default)
def rand(call: Call, *_: Any, **options: Any) -> Value:
    return _unit_interval(call, options.get("generator"))


@lowers(aten.uniform.default)
def uniform(call: Call, x: Value, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Value:
    values = call.cast(_unit_interval(call, generator) * (static(high) - static(low)) + low)
    return P.where(P.ge(values, high), low, values)


def standard_normal(call: Call, generator: Any) -> Value:
    """The Box-Muller transform."""
    dtype = compute_dtype(call.out.dtype)
    first, second = (P.convert(uniform_floats(call, generator), dtype) for _ in range(2))
    return P.sqrt(P.log1p(-first) * -2) * P.cos(second * math.tau)


@lowers(aten.randn.default, aten.randn_like.default)
def randn(call: Call, *_: Any, **options: Any) -> Value:
    return standard_normal(call, options.get("generator"))


@lowers(aten.normal_.default)
def normal(call: Call, x: Value, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Value:
    return standard_normal(call, generator) * call.wide(std) + call.wide(mean)


@lowers(aten.bernoulli_.float, aten.bernoulli.p)
def bernoulli(call: Call, x: Value, p: float = 0.5, generator: Any = None) -> Value:
    if not 0 <= static(p) <= 1:
        raise Unsupported("the probability is not between 0 and 1")
    return P.lt(uniform_floats(call, generator), p)


@lowers(aten.native_dropout.default)
def dropout(call: Call, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, P.full(call.builder, True, x.type.with_dtype(torch.bool))
    keep = P.ge(uniform_floats(call), static(p))
    # A dropped NaN or infinity is NaN in eager, which multiplies by the mask.
    return P.widen(x) * P.where(keep, call.wide(0 if p == 1 else 1 / (1 - p)), call.wide(0)), keep
