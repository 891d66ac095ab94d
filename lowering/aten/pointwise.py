"""Elementwise arithmetic, comparisons and selection."""

from collections.abc import Callable
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers
from fusionbackend.lowering.aten.scalars import HostFloat
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.symbolic.sizes import Expr
from fusionbackend.lowering.unsupported import Unsupported

_FLOAT_FUNCTIONS = [
    *("reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "sigmoid"),
]


def _lower_unary(name: str, rule: Callable[[Call, Value], Value]) -> None:
    lowers(getattr(aten, name).default)(rule)


def _widely(prim: P.Pointwise) -> Callable[[Call, Value], Value]:
    return lambda call, x: prim(call.wide(x))


def _rounding(prim: P.Pointwise) -> Callable[[Call, Value], Value]:
    return lambda call, x: prim(x) if x.dtype.is_floating_point else x


for _name in _FLOAT_FUNCTIONS:
    _lower_unary(_name, _widely(getattr(P, _name)))
for _name in ("floor", "ceil", "trunc", "round"):
    _lower_unary(_name, _rounding(getattr(P, _name)))
_lower_unary("neg", lambda call, x: -x)
_lower_unary("abs", lambda call, x: P.abs(x))
_lower_unary("bitwise_not", lambda call, x: ~x)
_lower_unary("logical_not", lambda call, x: ~P.convert(x, torch.bool))
_lower_unary("isnan", lambda call, x: P.isnan(x))
_lower_unary("frac", lambda call, x: x - P.trunc(x))
for _name in ("sign", "sgn"):
    _lower_unary(_name, lambda call, x: x if x.dtype is torch.bool else P.sign(x))


@lowers(aten.isinf.default)
def isinf(call: Call, x: Value) -> Value:
    return P.eq(P.abs(x), float("inf")) if x.dtype.is_floating_point else P.full(x.builder, False, call.out)


def promoted_dtype(*operands: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty((1,) * min(x.rank, 1), dtype=x.dtype, device="meta")
        return 1 if isinstance(x, Expr) else 1.0 if isinstance(x, HostFloat) else x

    return torch.result_type(*map(stand_in, operands))


def _operands(call: Call, a: Any, b: Any) -> tuple[Value, Value]:
    """Both operands in the type that eager computes in. A number is not rounded to low precision."""
    dtype = promoted_dtype(a, b)
    if call.out.dtype.is_floating_point and not dtype.is_floating_point:
        dtype = call.out.dtype
    is_tensor = [isinstance(x, Value) and x.device == call.out.device for x in (a, b)]
    if all(is_tensor):
        return call.cast(a, dtype), call.cast(b, dtype)
    a, b = (call.cast(x, dtype) if tensor else x for x, tensor in zip((a, b), is_tensor))
    return call.cast(a, compute_dtype(dtype)), call.cast(b, compute_dtype(dtype))


def _scaled(call: Call, a: Any, b: Any, alpha: Any) -> tuple[Value, Value]:
    a, b = _operands(call, a, b)
    if alpha == 1:
        return a, b
    scale = call.cast(alpha, compute_dtype(b.dtype))
    return P.widen(a), (b & scale if b.dtype is torch.bool else P.widen(b) * scale)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = _scaled(call, a, b, alpha)
    return a | b if a.dtype is torch.bool else a + b


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    if torch.bool in (x.dtype if isinstance(x, Value) else None for x in (a, b)):
        raise Unsupported("subtracts booleans")
    return P.sub(*_scaled(call, a, b, alpha))


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return sub(call, b, a, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(call: Call, a: Any, b: Any) -> Value:
    a, b = _operands(call, a, b)
    return a & b if a.dtype is torch.bool else a * b


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    return P.ne(remainder, 0) & P.ne(P.lt(remainder, 0), P.lt(divisor, 0))


def _floor_divide(a: Value, b: Value) -> Value:
    rest = P.fmod(a, b)
    if not a.dtype.is_floating_point:
        return P.trunc_div(a, b) - P.convert(_signs_differ(rest, b), a.dtype)
    # Python's algorithm: flooring `a / b` is off by one where the quotient rounds up to an integer.
    quotient = P.round((a - rest) / b) - P.convert(_signs_differ(rest, b), a.dtype)
    # The CPU's vectorised fmod gives NaN where the quotient is beyond the largest float.
    overflows = P.isnan(rest) & P.eq(a - a, 0)
    return P.floor(P.where(P.eq(b, 0) | overflows, a / b, quotient))


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    by_number = not isinstance(b, Value) or b.device != call.out.device
    a, b = _operands(call, a, b)
    if rounding_mode is None:
        # Eager's CUDA kernel multiplies by a number's reciprocal.
        return a * (1 / b) if by_number and a.device.type == "cuda" else a / b
    exact = [P.widen(P.stop_gradient(x)) for x in (a, b)]
    if rounding_mode == "floor":
        quotient = _floor_divide(*exact)
    elif a.dtype.is_floating_point:
        quotient = P.trunc(P.stop_gradient(a) / P.stop_gradient(b))
    else:
        quotient = P.trunc_div(a, b)
    # Eager's gradient is zero, not absent.
    return P.overwrite(P.convert(quotient, a.dtype), a + b) if a.dtype.is_floating_point else quotient


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(call: Call, a: Any, b: Any) -> Value:
    return div(call, a, b, "floor")


def _common(call: Call, a: Any, b: Any) -> tuple[Value, Value]:
    """Both operands rounded to their promoted type."""
    dtype = promoted_dtype(a, b)
    return call.cast(a, dtype), call.cast(b, dtype)


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(call: Call, a: Any, b: Any) -> Value:
    return P.fmod(*_common(call, a, b))


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(call: Call, a: Any, b: Any) -> Value:
    a, b = map(P.widen, _common(call, a, b))
    rest = P.fmod(a, b)
    return P.where(_signs_differ(rest, b), rest + b, rest)


_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: P.sqrt,
    -0.5: P.rsqrt,
    -1: P.reciprocal,
    -2: lambda x: P.reciprocal(x * x),
}


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def pow(call: Call, base: Any, power: Any) -> Value:
    is_float = call.out.dtype.is_floating_point
    if call.out.dtype is torch.bool or (not is_float and isinstance(power, int) and power < 0):
        raise Unsupported("raises booleans to a power, or integers to a negative one")
    if isinstance(power, int | float) and power in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[power](call.wide(base))
    return P.pow(call.wide(base), call.wide(power))


@lowers(aten.atan2.default)
def atan2(call: Call, a: Value, b: Value) -> Value:
    return P.atan2(call.wide(a), call.wide(b))


@lowers(aten.maximum.default)
def maximum(call: Call, a: Value, b: Value) -> Value:
    return (P.bitwise_or if call.out.dtype is torch.bool else P.maximum)(call.cast(a), call.cast(b))


@lowers(aten.minimum.default)
def minimum(call: Call, a: Value, b: Value) -> Value:
    return (P.bitwise_and if call.out.dtype is torch.bool else P.minimum)(call.cast(a), call.cast(b))


@lowers(aten.fmax.default)
def fmax(call: Call, a: Value, b: Value) -> Value:
    a, b = call.cast(a), call.cast(b)
    return P.where(P.ge(a, b) | P.isnan(b), a, b)


@lowers(aten.fmin.default)
def fmin(call: Call, a: Value, b: Value) -> Value:
    a, b = call.cast(a), call.cast(b)
    return P.where(P.le(a, b) | P.isnan(b), a, b)


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(call: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    if call.out.dtype is torch.bool:
        raise Unsupported("clamps booleans")
    x = call.cast(x)
    low, high = (None if bound is None else call.stored(bound) for bound in (min, max))
    value = P.maximum(x, low) if low else x
    value = P.stop_gradient(P.minimum(value, high) if high else value)
    if not x.dtype.is_floating_point:
        return value
    # The gradient goes whole to `x` on a bound, and nowhere for a NaN.
    carrier = value
    inside = P.full(x.builder, True, x.type.with_dtype(torch.bool))
    if low:
        carrier = P.where(P.lt(x, low) & P.lt(low, high) if high else P.lt(x, low), low, carrier)
        inside = inside & P.ge(x, low)
    if high:
        carrier = P.where(P.gt(x, high) | P.lt(high, low) if low else P.gt(x, high), high, carrier)
        inside = inside & P.le(x, high)
    return P.revalue(value, P.where(inside, x, carrier))


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(call: Call, x: Value, max: Any) -> Value:
    return clamp(call, x, None, max)


def _lower_binary(name: str, rule: Callable[[Call, Any, Any], Value]) -> None:
    packet = getattr(aten, name)
    names = {"Tensor", "Scalar", "Scalar_Tensor"} & set(packet.overloads()) or {"default"}
    lowers(*(getattr(packet, overload) for overload in names))(rule)


def _promoting(prim: P.Pointwise) -> Callable[[Call, Any, Any], Value]:
    return lambda call, a, b: prim(*_common(call, a, b))


def _logical(prim: P.Pointwise) -> Callable[[Call, Any, Any], Value]:
    return lambda call, a, b: prim(call.cast(a, torch.bool), call.cast(b, torch.bool))


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _lower_binary(_name, _promoting(getattr(P, _name)))
for _name in ("and", "or", "xor"):
    _lower_binary(f"logical_{_name}", _logical(getattr(P, f"bitwise_{_name}")))


@lowers(aten.where.self)
def where(call: Call, condition: Value, a: Any, b: Any) -> Value:
    return P.where(call.cast(condition, torch.bool), call.cast(a), call.cast(b))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(call: Call, x: Value, mask: Value, value: Any) -> Value:
    return P.where(call.cast(mask, torch.bool), call.stored(value), x)


@lowers(aten.addcmul.default)
def addcmul(call: Call, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return call.wide(x) + call.wide(value) * (call.wide(a) * call.wide(b))


@lowers(aten.addcdiv.default)
def addcdiv(call: Call, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return call.wide(x) + call.wide(value) * (call.wide(a) / call.wide(b))


@lowers(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(call: Call, start: Value, end: Value, weight: Any) -> Value:
    start, end, weight = call.wide(start), call.wide(end), call.wide(weight)
    # Measuring from the nearer end makes both ends exact.
    return P.where(
        P.lt(P.abs(weight), 0.5), start + weight * (end - start), end - (end - start) * (1 - weight)
    )


@lowers(aten.nan_to_num.default)
def nan_to_num(call: Call, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    result = P.where(P.isnan(x), call.cast(0 if nan is None else nan), x)
    result = P.where(P.eq(x, float("inf")), call.cast(limits.max if posinf is None else posinf), result)
    return P.where(P.eq(x, float("-inf")), call.cast(limits.min if neginf is None else neginf), result)
