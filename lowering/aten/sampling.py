"""Random numbers of the rarer distributions, made from uniform ones."""

import math
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.factories import standard_normal, uniform_floats
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.aten.searches import assert_all
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import Size, hint
from fusionbackend.lowering.unsupported import Unsupported

# A uniform number is one of this many.
_LEVELS = 2**24
# Of 48 random bits, the remainder by this much is even to one part in 65,536.
_WIDEST_RANGE = 2**32


def _above_zero(uniform: Value, dtype: torch.dtype) -> Value:
    return P.maximum(P.convert(uniform, compute_dtype(dtype)), 0.5 / _LEVELS)


def _with_zero_gradients(result: Value, *operands: Any) -> Value:
    result = P.stop_gradient(result)
    for operand in operands:
        result = (
            P.overwrite(result, P.convert(operand, result.dtype)) if isinstance(operand, Value) else result
        )
    return result


@lowers(aten.bernoulli_.Tensor)
def bernoulli_into(call: Call, x: Value, chances: Value, generator: Any = None) -> Value:
    if not chances.dtype.is_floating_point:
        raise Unsupported("has probabilities that are not floats")
    chances = call.cast(chances, compute_dtype(chances.dtype))
    assert_all(P.ge(chances, 0) & P.le(chances, 1), "bernoulli: a probability is not between 0 and 1")
    drawn = call.cast(P.lt(P.convert(uniform_floats(call, generator), chances.dtype), chances))
    return _with_zero_gradients(drawn, chances) if drawn.dtype.is_floating_point else drawn


@lowers(aten.bernoulli.default)
def bernoulli(call: Call, chances: Value, generator: Any = None) -> Value:
    return bernoulli_into(call, chances, chances, generator)


def _require(condition: bool, call: Call) -> None:
    if not (condition and call.out.dtype.is_floating_point):
        raise Unsupported("has a parameter out of range, or a dtype that is no float")


@lowers(aten.exponential_.default)
def exponential(call: Call, x: Value, rate: float = 1.0, generator: Any = None) -> Value:
    _require(static(rate) > 0, call)
    return P.log(_above_zero(uniform_floats(call, generator), x.dtype)) * (-1 / rate)


@lowers(aten.geometric_.default)
def geometric(call: Call, x: Value, p: float, generator: Any = None) -> Value:
    _require(0 < static(p) < 1, call)
    return P.ceil(P.log(_above_zero(uniform_floats(call, generator), x.dtype)) * (1 / math.log1p(-p)))


@lowers(aten.cauchy_.default)
def cauchy(call: Call, x: Value, median: float = 0.0, sigma: float = 1.0, generator: Any = None) -> Value:
    _require(static(sigma) > 0, call)
    return P.tan((_above_zero(uniform_floats(call, generator), x.dtype) - 0.5) * math.pi) * sigma + static(
        median
    )


@lowers(aten.log_normal_.default)
def log_normal(call: Call, x: Value, mean: float = 1.0, std: float = 2.0, generator: Any = None) -> Value:
    _require(static(std) > 0, call)
    return P.exp(standard_normal(call, generator) * std + static(mean))


@lowers(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(call: Call, mean: Any, std: Any = 1.0, generator: Any = None) -> Value:
    if isinstance(std, Value):
        assert_all(P.ge(std, 0), "normal expects all elements of std >= 0.0")
    else:
        _require(static(std) >= 0, call)
    drawn = standard_normal(call, generator) * call.wide(std) + call.wide(mean)
    return _with_zero_gradients(drawn, mean, std)


@lowers(aten.normal.float_float)
def normal_of_size(call: Call, mean: float, std: float, size: Any, **options: Any) -> Value:
    if options.get("pin_memory"):
        raise Unsupported("asks for pinned memory")
    return normal(call, mean, std, options.get("generator"))


def _integers(call: Call, low: Size, high: Size, pin_memory: bool | None = None, **_: Any) -> Value:
    dtype = call.out.dtype
    if dtype is not torch.int64:  # A later call's bounds might not fit.
        low, high = static(low), static(high)
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
        least = -most
    else:
        least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    fits = least <= hint(low) and hint(high) - 1 <= most and hint(high - low) <= _WIDEST_RANGE
    if pin_memory or not (fits and nonnegative(high - low - 1)):
        raise Unsupported("asks for pinned memory, or for a range that may be empty or is too wide")
    upper, lower = (P.convert(uniform_floats(call) * _LEVELS, torch.int64) for _ in range(2))
    return P.fmod(upper * _LEVELS + lower, high - low) + low


lowers(aten.randint.default)(lambda call, high, size, **options: _integers(call, 0, high, **options))
lowers(aten.randint.low)(lambda call, low, high, size, **options: _integers(call, low, high, **options))
lowers(aten.randint_like.default)(lambda call, x, high, **options: _integers(call, 0, high, **options))
lowers(aten.randint_like.low_dtype)(
    lambda call, x, low, high, **options: _integers(call, low, high, **options)
)
