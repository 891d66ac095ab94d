"""Less common elementwise functions."""

import math
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.gradients import with_gradient
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.unsupported import Unsupported

_INFINITY = float("inf")

lowers(aten.deg2rad.default)(lambda call, x: call.wide(x) * (math.pi / 180))
lowers(aten.rad2deg.default)(lambda call, x: call.wide(x) * (180 / math.pi))
lowers(aten.erfinv.default)(lambda call, x: P.erfinv(call.wide(x)))
lowers(aten.lgamma.default)(lambda call, x: P.lgamma(call.wide(x)))
lowers(aten.digamma.default)(lambda call, x: P.polygamma(call.wide(x), order=0))
lowers(aten.polygamma.default)(lambda call, order, x: P.polygamma(call.wide(x), order=static(order)))
lowers(aten.special_erfcx.default)(lambda call, x: P.erfcx(call.wide(x)))
lowers(aten.special_ndtri.default)(lambda call, x: P.ndtri(call.wide(x)))
lowers(aten.special_log_ndtr.default)(lambda call, x: P.log_ndtr(call.wide(x)))
lowers(aten.i0.default)(lambda call, x: P.bessel_i0(call.wide(x)))
lowers(aten.special_i1.default)(lambda call, x: P.bessel_i1(call.wide(x)))


def _lower_without_gradient(name: str) -> None:
    """Where eager's result requires grad and its backward raises, the op falls back."""

    @lowers(getattr(aten, name).default)
    def function(call: Call, *operands: Value) -> Value:
        return P.look_up(name, [P.transfer(x, device=call.out.device) for x in operands], call.out)


for _name in ("nextafter", "igamma", "igammac", "special_zeta"):
    _lower_without_gradient(_name)
for _name in (
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
):
    _lower_without_gradient(f"special_{_name}")
for _kind in "tuvw":
    _lower_without_gradient(f"special_chebyshev_polynomial_{_kind}")
    _lower_without_gradient(f"special_shifted_chebyshev_polynomial_{_kind}")


def _equals(call: Call, x: Value, infinity: float) -> Value:
    return P.eq(x, infinity) if x.dtype.is_floating_point else P.full(x.builder, False, call.out)


lowers(aten.isposinf.default)(lambda call, x: _equals(call, x, _INFINITY))
lowers(aten.isneginf.default)(lambda call, x: _equals(call, x, -_INFINITY))


@lowers(aten.signbit.default)
def signbit(call: Call, x: Value) -> Value:
    return P.look_up("signbit", [x], x.type.with_dtype(torch.bool))


@lowers(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(call: Call, x: Value, sign: Any) -> Value:
    size, sign = P.abs(call.cast(x)), call.cast(sign)
    return P.overwrite(P.where(signbit(call, sign), -size, size), sign)


@lowers(aten.angle.default)
def angle(call: Call, x: Value) -> Value:
    x = call.wide(x)
    return P.overwrite(P.where(P.isnan(x), P.stop_gradient(x), P.convert(P.lt(x, 0), x.dtype) * math.pi), x)


@lowers(aten.round.decimals)
def round_to_decimals(call: Call, x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(static(decimals))
    # The GPU's kernel rounds every step to the tensor's dtype.
    x = x if x.device.type == "cuda" else P.widen(x)
    return P.round(x * scale) / scale if decimals >= 0 else P.round(x / scale) * scale


@lowers(aten.sinc.default)
def sinc(call: Call, x: Value) -> Value:
    angle = call.wide(x) * math.pi
    is_zero = P.eq(angle, 0)
    safe = P.where(is_zero, 1, angle)
    return P.where(is_zero, 1 - angle * angle / 6, P.sin(safe) / safe)


@lowers(aten.hypot.default)
def hypot(call: Call, a: Value, b: Value) -> Value:
    a, b = call.wide(a), call.wide(b)
    # Dividing by the larger keeps the squares in range, and the result does not depend on the divisor.
    larger = P.stop_gradient(P.maximum(P.abs(a), P.abs(b)))
    scale = P.where(P.eq(larger, 0) | P.eq(larger, _INFINITY), 1, larger)
    length = P.sqrt((a / scale) * (a / scale) + (b / scale) * (b / scale)) * scale
    is_infinite = P.eq(P.abs(a), _INFINITY) | P.eq(P.abs(b), _INFINITY)
    return P.revalue(P.where(is_infinite, _INFINITY, length), length)


def _log_of_sum(call: Call, a: Value, b: Value, unit: float) -> Value:
    a, b = call.wide(a), call.wide(b)
    first_is_larger = P.ge(a, b)
    larger, smaller = P.where(first_is_larger, a, b), P.where(first_is_larger, b, a)
    total = larger + P.log1p(P.exp((smaller - larger) * unit)) * (1 / unit)
    return P.revalue(P.where(P.eq(a, b) & P.eq(P.abs(a), _INFINITY), a, total), total)


lowers(aten.logaddexp.default)(lambda call, a, b: _log_of_sum(call, a, b, 1))
lowers(aten.logaddexp2.default)(lambda call, a, b: _log_of_sum(call, a, b, math.log(2)))


def _times_log(x: Value, y: Value, logarithm: P.Pointwise, pole: float) -> Value:
    """Zero where `x` is, unless `y` is NaN. There `x` gets a gradient only if the logarithm is finite."""
    product = x * logarithm(y)
    carrier = P.where(P.eq(x, 0) & P.le(y, pole), P.stop_gradient(x), x) * logarithm(y)
    return P.revalue(P.stop_gradient(P.where(P.eq(x, 0) & ~P.isnan(y), 0, product)), carrier)


@lowers(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(call: Call, x: Any, y: Any) -> Value:
    return _times_log(call.wide(x), call.wide(y), P.log, pole=0)


@lowers(aten.special_xlog1py.default, aten.special_xlog1py.self_scalar, aten.special_xlog1py.other_scalar)
def xlog1py(call: Call, x: Any, y: Any) -> Value:
    return _times_log(call.wide(x), call.wide(y), P.log1p, pole=-1)


@lowers(aten.celu.default)
def celu(call: Call, x: Value, alpha: Any = 1) -> Value:
    x, alpha = P.widen(x), call.wide(alpha)
    negative = P.le(x, 0)
    return P.where(negative, P.expm1(P.where(negative, x, 0) / alpha) * alpha, x)


@lowers(aten.logit.default)
def logit(call: Call, x: Value, eps: float | None = None) -> Value:
    x = call.wide(x)
    is_clamped = eps is not None and static(eps) >= 0
    low = eps if eps and is_clamped else 0.0
    bound = P.full_like(x, low, ())
    inside = P.where(P.lt(x, bound), bound, P.where(P.gt(x, 1 - bound), 1 - bound, x)) if is_clamped else x

    def gradient(g: Value, x: Value) -> list[Value]:
        bound = P.full_like(x, low, ())
        is_outside = P.lt(x, bound) | P.gt(x, 1 - bound)
        return [P.where(is_outside, 0 if is_clamped else math.nan, g / (x * (1 - x)))]

    return with_gradient(P.log(inside / (1 - inside)), [x], gradient)


@lowers(aten.special_entr.default)
def entropy(call: Call, x: Value) -> Value:
    x = call.wide(x)
    value = P.where(P.lt(x, 0), -_INFINITY, P.where(P.eq(x, 0), 0, -x * P.log(x)))
    return with_gradient(value, [x], lambda g, x: [g * -(1 + P.log(x))])


@lowers(aten.ldexp.Tensor)
def ldexp(call: Call, x: Value, power: Value) -> Value:
    if not power.dtype.is_floating_point:
        raise Unsupported("has integer powers, which eager applies exactly")
    # Eager rounds the factor to the power's dtype. The power's gradient need not be rounded on its way.
    factor = call.wide(P.stop_gradient(P.exp2(power)))
    return call.wide(x) * P.revalue(factor, P.convert(P.exp2(P.widen(power)), factor.dtype))


@lowers(aten.frexp.Tensor)
def frexp(call: Call, x: Value) -> tuple[Value, Value]:
    power = P.look_up("frexp", [x], x.type.with_dtype(torch.int32), result=1)
    scaled = P.widen(x) / P.exp2(P.convert(power, P.widen(x).dtype))
    return P.revalue(P.look_up("frexp", [x], x.type, result=0), call.cast(scaled)), power
