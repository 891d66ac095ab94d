"""Activation functions and softmax. Each keeps eager's gradient at its corners."""

import math
from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, axis, lowers
from fusionbackend.lowering.ir import Value


@lowers(aten.relu.default, aten.threshold.default)
def threshold(call: Call, x: Value, threshold: Any = 0, value: Any = 0) -> Value:
    return P.where(P.le(x, call.cast(threshold)), call.cast(value), x)


@lowers(aten.leaky_relu.default, aten._prelu_kernel.default)
def leaky_relu(call: Call, x: Value, slope: Any = 0.01) -> Value:
    x = P.widen(x)
    return P.where(P.gt(x, 0), x, x * call.wide(slope))


@lowers(aten.hardtanh.default)
def hardtanh(call: Call, x: Value, low: Any = -1, high: Any = 1) -> Value:
    low, high = call.stored(low), call.stored(high)
    return P.where(P.ge(x, high), high, P.where(P.le(x, low), P.minimum(low, high), x))


@lowers(aten.hardsigmoid.default)
def hardsigmoid(call: Call, x: Value) -> Value:
    x = P.widen(x)
    ramp = (x + 3) / 6
    return P.where(P.lt(P.abs(x), 3), ramp, P.stop_gradient(P.minimum(P.maximum(ramp, 0), 1)))


@lowers(aten.hardswish.default)
def hardswish(call: Call, x: Value) -> Value:
    x = P.widen(x)
    return x * hardsigmoid(call, x)


@lowers(aten.elu.default)
def elu(call: Call, x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    x = P.widen(x)
    negative = P.le(x, 0)
    # The branch not taken must stay finite, or its zero cotangent would turn into NaN.
    curve = P.expm1(P.where(negative, x, 0) * call.wide(input_scale)) * call.wide(alpha)
    return P.where(negative, curve, x) * call.wide(scale)


@lowers(aten.softplus.default)
def softplus(call: Call, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    x, beta = P.widen(x), call.wide(beta)
    linear = P.gt(x * beta, call.wide(threshold))
    return P.where(linear, x, P.log1p(P.exp(P.where(linear, 0, x * beta))) / beta)


@lowers(aten.mish.default)
def mish(call: Call, x: Value) -> Value:
    x = P.widen(x)
    return x * P.tanh(softplus(call, x))


@lowers(aten.log_sigmoid_forward.default, used_results=1)
def log_sigmoid(call: Call, x: Value) -> Value:
    x = P.widen(x)
    negative = P.lt(x, 0)
    return P.where(negative, x, 0) - P.log1p(P.exp(P.where(negative, x, -x)))


@lowers(aten.silu.default)
def silu(call: Call, x: Value) -> Value:
    x = P.widen(x)
    return x * P.sigmoid(x)


@lowers(aten.gelu.default)
def gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    x = P.widen(x)
    if approximate == "tanh":
        return 0.5 * x * (1 + P.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + P.erf(x * math.sqrt(0.5)))


@lowers(aten.glu.default)
def glu(call: Call, x: Value, dim: int = -1) -> Value:
    x, dim = P.widen(x), axis(x, dim)
    half = call.out.shape[dim]
    return P.narrow(x, dim, 0, half) * P.sigmoid(P.narrow(x, dim, half, half))


def _softmax_parts(call: Call, x: Value, dim: int) -> tuple[Value, Value, Value]:
    x = at_least_1d(call.wide(x))
    return x, *P.peak_and_total(x, (axis(x, dim),))


@lowers(aten._softmax.default)
def softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    x, peak, total = _softmax_parts(call, x, dim)
    return P.exp_below(x, peak) * P.reciprocal(total)


@lowers(aten._safe_softmax.default)
def safe_softmax(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row of nothing but -inf gives zeros."""
    x, peak, total = _softmax_parts(call, x, dim)
    return P.exp_below(x, peak) * P.reciprocal(P.where(P.eq(total, 0), 1, total))


@lowers(aten._log_softmax.default)
def log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    x, peak, total = _softmax_parts(call, x, dim)
    return x - peak - P.log(total)
