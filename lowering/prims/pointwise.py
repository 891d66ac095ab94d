"""Elementwise primitives. Like eager, each computes in float32 or wider and rounds its result once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import (
    Kind,
    Node,
    Operand,
    Primal,
    Primitive,
    TensorType,
    Value,
    require,
    same_type,
)
from fusionbackend.lowering.ir.dtypes import FLOAT8, compute_dtype
from fusionbackend.lowering.symbolic.sizes import Expr

# Takes the cotangent, the result and the operands.
Partial = Callable[..., Value]


class Pointwise(Primitive):
    """Calling one broadcasts its operands, and turns numbers and sizes into constants."""

    kind = Kind.POINTWISE

    def __init__(self, name: str, function: Callable[..., torch.Tensor], *partials: Partial) -> None:
        super().__init__(name)
        self.function = function
        self.partials = partials

    def __call__(self, *operands: Operand, **params: Any) -> Value:
        like = next(operand for operand in reversed(operands) if isinstance(operand, Value))
        values = [
            x if isinstance(x, Value) else P.constant(like.builder, x, like.dtype, like.device)
            for x in operands
        ]
        if any(value.shape != like.shape for value in values):
            shape = P.broadcast_shape([value.shape for value in values])
            values = [P.broadcast_to(value, shape) for value in values]
        return like.builder.apply(self, values, params)[0]

    def infer(self, *operands: Any, **params: Any) -> TensorType:
        require(all(same_type(operands[0], other) for other in operands[1:]), "the operands differ")
        return operands[0]

    def reference(self, *operands: Any, **params: Any) -> torch.Tensor:
        return self.function(*operands, **params)

    def vjp(self, primal: Primal, g: Value, **params: Any) -> Sequence[Value | None]:
        return [
            partial(g, primal.output, *primal.inputs) if needed else None
            for partial, needed in zip(self.partials, primal.needs, strict=True)
        ]

    def fold(self, *operands: Any, **params: Any) -> Value | None:
        return self._fold_constants(operands, params) or self._before_broadcast(operands, params)

    def _fold_constants(self, operands: Sequence[Value], params: dict[str, Any]) -> Value | None:
        scalars = [P.constant_value(operand) for operand in operands]
        if any(scalar is None or isinstance(scalar, Expr) for scalar in scalars):
            return None
        tensors = [torch.tensor(s, dtype=x.dtype, device="cpu") for s, x in zip(scalars, operands)]
        try:
            result = self.reference(*tensors, **params).item()
        except RuntimeError:  # Such as integer division by zero, which belongs to run time.
            return None
        return P.full(operands[0].builder, result, self.infer(*(x.type for x in operands), **params))

    def _before_broadcast(self, operands: Sequence[Value], params: dict[str, Any]) -> Value | None:
        """Work on the smaller tensors when every operand is stretched along some dimension."""
        if not all(operand.made_by(P.broadcast) for operand in operands):
            return None
        sources = [operand.node.inputs[0] for operand in operands if operand.node]
        shape = operands[0].shape
        # Rounding many cotangents' sum is not the same as summing rounded ones, so casts stay put.
        if self is convert and not operands[0].builder.values_only:
            return None
        if not any(size != 1 and all(x.shape[dim] == 1 for x in sources) for dim, size in enumerate(shape)):
            return None
        return P.broadcast_to(self(*sources, **params), shape)


class Comparison(Pointwise):
    def infer(self, *operands: Any, **params: Any) -> TensorType:
        return super().infer(*operands).with_dtype(torch.bool)


class WithIdentity(Pointwise):
    """A binary op that one constant leaves unchanged."""

    def __init__(self, *definition: Any, identity: Callable[[torch.dtype], Any], commutes: bool) -> None:
        super().__init__(*definition)
        self.identity = identity
        self.commutes = commutes

    def fold(self, a: Value, b: Value) -> Value | None:
        identity = self.identity(a.dtype)
        if identity is not None and P.constant_value(b) == identity:
            return a
        if identity is not None and self.commutes and P.constant_value(a) == identity:
            return b
        return super().fold(a, b)


class Convert(Pointwise):
    def __call__(self, x: Value, dtype: torch.dtype) -> Value:  # type: ignore[override]
        return x if x.dtype == dtype else super().__call__(x, dtype=dtype)

    def infer(self, x: TensorType, dtype: torch.dtype) -> TensorType:
        return x.with_dtype(dtype)

    def vjp(self, primal: Primal, g: Value, **params: Any) -> list[Value]:
        return [convert(g, primal.inputs[0].dtype)]

    def fold(self, x: Value, dtype: torch.dtype) -> Value | None:
        if x.dtype == dtype:
            return x
        inner = x.made_by(convert)
        if inner and x.builder.values_only and holds_exactly(x.dtype, inner.inputs[0].dtype):
            return convert(inner.inputs[0], dtype)
        return super().fold(x, dtype=dtype)

    def fold_values(self, x: Value, dtype: torch.dtype) -> Value | None:
        """A clamp to the range of a float8 type is part of the card's cast."""
        if dtype not in FLOAT8 or x.dtype is not torch.float32:
            return None
        for clamp, bound in ((minimum, torch.finfo(dtype).max), (maximum, torch.finfo(dtype).min)):
            node = x.made_by(clamp)
            if node is None or P.constant_value(node.inputs[1]) != bound:
                return None
            x = node.inputs[0]
        return P.saturate(x, dtype=dtype)


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    both_float = wide.is_floating_point and narrow.is_floating_point
    return narrow is torch.bool or (both_float and wide.itemsize > narrow.itemsize)


class Where(Pointwise):
    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype is torch.bool, "the condition is not boolean")
        require(condition.shape == a.shape, "the condition has another shape")
        return super().infer(a, b)

    def fold_values(self, condition: Value, a: Value, b: Value) -> Value | None:
        known = P.constant_value(condition)
        if isinstance(known, bool):
            return a if known else b
        return a if a is b else None


class GradientMarker(Pointwise):
    """Its value is that of its first operand; it exists only to steer gradients."""

    def fold(self, *operands: Any) -> Value | None:
        return None

    def fold_values(self, *operands: Value) -> Value:
        return operands[0]


class StopGradient(GradientMarker):
    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()

    def fold(self, x: Value) -> Value | None:
        constant = P.constant_value(x) is not None
        return x if constant or not x.dtype.is_floating_point or x.made_by(self) else None


def _zero(g: Value, *_: Value) -> Value:
    # Eager gives zeros here, not None.
    return P.full_like(g, 0)


def _same(g: Value, *_: Value) -> Value:
    return g


def _first(*operands: torch.Tensor) -> torch.Tensor:
    return operands[0].clone()


def _integer_zero(dtype: torch.dtype) -> int | None:
    # Adding 0.0 turns -0.0 into 0.0.
    return None if dtype.is_floating_point else 0


def _share_of_tie(g: Value, loses: Value, a: Value, b: Value) -> Value:
    return where(loses, 0, where(eq(a, b), g * 0.5, g))


def _over_squared_radius(a: Value, b: Value) -> Value:
    """Zero at the origin, as in eager."""
    squared = a * a + b * b
    at_origin = eq(squared, 0)
    return where(at_origin, 0, a / where(at_origin, 1, squared))


def _pow_base(g: Value, _: Value, base: Value, power: Value) -> Value:
    return where(eq(power, 0), 0, g * (power * pow(base, power - 1)))


def _pow_exponent(g: Value, result: Value, base: Value, power: Value) -> Value:
    return g * where(eq(base, 0) & ge(power, 0), 0, result * log(base))


def _trunc_div(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode="trunc")


def _sigmoid_partial(g: Value, y: Value, x: Value) -> Value:
    return g * (1 - y) * y


convert = Convert("convert", lambda x, dtype: x.to(dtype, copy=True))
where: Where = Where(
    "where", torch.where, _zero, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)
)
stop_gradient = StopGradient("stop_gradient", _first, _zero)
# `overwrite(new, old)` is a write that autograd sees; `revalue(new, old)` is one hidden from it.
overwrite = GradientMarker("overwrite", _first, _same, _zero)
revalue = GradientMarker("revalue", _first, _zero, _same)
# A `revalue` of equal operands, so that whatever needs the second's value can read the first.
equate = GradientMarker("equate", _first, _zero, _same)
# Two ways to compute one result. The first holds unless a rewrite chooses the second.
either = GradientMarker("either", _first, _same, _zero)
# In the programs of a `scored_attention`, a value that is zero throughout every full tile.
in_mixed_tiles = GradientMarker("in_mixed_tiles", _first, _same)

add = WithIdentity("add", torch.add, _same, _same, identity=_integer_zero, commutes=True)
sub = WithIdentity("sub", torch.sub, _same, lambda g, *_: -g, identity=_integer_zero, commutes=False)
mul = WithIdentity(
    "mul", torch.mul, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, identity=lambda _: 1, commutes=True
)
div = WithIdentity(
    "div",
    torch.div,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * (y / b),
    identity=lambda _: 1,
    commutes=False,
)
trunc_div = Pointwise("trunc_div", _trunc_div, _zero, _zero)
fmod = Pointwise("fmod", torch.fmod, _same, lambda g, y, a, b: -g * trunc(a / b))
pow = Pointwise("pow", torch.pow, _pow_base, _pow_exponent)
atan2 = Pointwise(
    "atan2",
    torch.atan2,
    lambda g, y, a, b: g * _over_squared_radius(b, a),
    lambda g, y, a, b: g * -_over_squared_radius(a, b),
)
maximum = Pointwise(
    "maximum",
    torch.maximum,
    lambda g, y, a, b: _share_of_tie(g, lt(a, b), a, b),
    lambda g, y, a, b: _share_of_tie(g, gt(a, b), a, b),
)
minimum = Pointwise(
    "minimum",
    torch.minimum,
    lambda g, y, a, b: _share_of_tie(g, gt(a, b), a, b),
    lambda g, y, a, b: _share_of_tie(g, lt(a, b), a, b),
)
# exp(x - peak) where x <= peak. There a fast exponential's error is negligible next to the peak's 1.
exp_below = Pointwise(
    "exp_below", lambda x, peak: (x - peak).exp_(), lambda g, y, *_: g * y, lambda g, y, *_: -(g * y)
)

neg = Pointwise("neg", torch.neg, lambda g, y, x: -g)
abs = Pointwise("abs", torch.abs, lambda g, y, x: g * sign(x))
sign: Pointwise = Pointwise("sign", torch.sign, _zero)
floor = Pointwise("floor", torch.floor, _zero)
ceil = Pointwise("ceil", torch.ceil, _zero)
trunc: Pointwise = Pointwise("trunc", torch.trunc, _zero)
round = Pointwise("round", torch.round, _zero)
reciprocal = Pointwise("reciprocal", torch.reciprocal, lambda g, y, x: -g * (y * y))
sqrt = Pointwise("sqrt", torch.sqrt, lambda g, y, x: g / (2 * y))
rsqrt = Pointwise("rsqrt", torch.rsqrt, lambda g, y, x: -0.5 * g * (y * y * y))
exp = Pointwise("exp", torch.exp, lambda g, y, x: g * y)
exp2 = Pointwise("exp2", torch.exp2, lambda g, y, x: g * y * math.log(2))
expm1 = Pointwise("expm1", torch.expm1, lambda g, y, x: g * (y + 1))
log = Pointwise("log", torch.log, lambda g, y, x: g / x)
log2 = Pointwise("log2", torch.log2, lambda g, y, x: g / (x * math.log(2)))
log10 = Pointwise("log10", torch.log10, lambda g, y, x: g / (x * math.log(10)))
log1p = Pointwise("log1p", torch.log1p, lambda g, y, x: g / (x + 1))
sin = Pointwise("sin", torch.sin, lambda g, y, x: g * cos(x))
cos: Pointwise = Pointwise("cos", torch.cos, lambda g, y, x: g * -sin(x))
tan = Pointwise("tan", torch.tan, lambda g, y, x: g * (1 + y * y))
asin = Pointwise("asin", torch.asin, lambda g, y, x: g * rsqrt(1 - x * x))
acos = Pointwise("acos", torch.acos, lambda g, y, x: g * -rsqrt(1 - x * x))
atan = Pointwise("atan", torch.atan, lambda g, y, x: g / (x * x + 1))
sinh = Pointwise("sinh", torch.sinh, lambda g, y, x: g * cosh(x))
cosh: Pointwise = Pointwise("cosh", torch.cosh, lambda g, y, x: g * sinh(x))
tanh = Pointwise("tanh", torch.tanh, lambda g, y, x: g * (1 - y * y))
asinh = Pointwise("asinh", torch.asinh, lambda g, y, x: g * rsqrt(x * x + 1))
acosh = Pointwise("acosh", torch.acosh, lambda g, y, x: g * rsqrt(x * x - 1))
atanh = Pointwise("atanh", torch.atanh, lambda g, y, x: g / (1 - x * x))
erf = Pointwise("erf", torch.erf, lambda g, y, x: 2 / math.sqrt(math.pi) * exp(-(x * x)) * g)
erfc = Pointwise("erfc", torch.erfc, lambda g, y, x: -2 / math.sqrt(math.pi) * exp(-(x * x)) * g)
sigmoid = Pointwise("sigmoid", torch.sigmoid, _sigmoid_partial)

eq = Comparison("eq", torch.eq)
ne = Comparison("ne", torch.ne)
lt: Comparison = Comparison("lt", torch.lt)
le = Comparison("le", torch.le)
gt: Comparison = Comparison("gt", torch.gt)
ge = Comparison("ge", torch.ge)
bitwise_and = WithIdentity(
    "bitwise_and", torch.bitwise_and, identity=lambda dtype: 1 if dtype is torch.bool else -1, commutes=True
)
bitwise_or = WithIdentity("bitwise_or", torch.bitwise_or, identity=_integer_zero, commutes=True)
bitwise_xor = Pointwise("bitwise_xor", torch.bitwise_xor)
bitwise_not = Pointwise("bitwise_not", torch.bitwise_not)


def widen(x: Value) -> Value:
    return convert(x, compute_dtype(x.dtype))


def isnan(x: Value) -> Value:
    return ne(x, x)
