"""The Triton expression for each pointwise primitive."""

import torch

_ANY_TYPE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "fb.maximum({0}, {1})",
    "minimum": "fb.minimum({0}, {1})",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
_INTEGER = {
    **_ANY_TYPE,
    "neg": "-{0}",
    # Triton's integer division rounds toward zero, as C's does.
    "trunc_div": "{0} // {1}",
    "fmod": "{0} % {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
}
_LIBDEVICE_UNARY = [
    *("floor", "ceil", "trunc", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc"),
]
_FLOAT64 = {
    **_ANY_TYPE,
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE_UNARY},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "atan2", "fmod")},
    # Triton negates by subtracting from zero, which loses the sign of zero.
    "neg": "{0} * -1.0",
    "round": "libdevice.rint({0})",
    "div": "{0} / {1}",
    "reciprocal": "1.0 / {0}",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "exp_below": "tl.exp({0} - {1})",
}
# In float32 Triton's own division and square root are approximate.
_FLOAT32 = {
    **_FLOAT64,
    "div": "tl.div_rn({0}, {1})",
    "reciprocal": "tl.div_rn(tl.full([], 1.0, tl.float32), {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "sigmoid": "fb.sigmoid({0})",
    "tanh": "fb.tanh({0})",
    "piece": "fb.piece({0}, {1})",
    # For the scores of attention in float16 and in bfloat16.
    "quick_tanh": "fb.quick_tanh({0})",
    "rough_tanh": "fb.rough_tanh({0})",
}


def formula(op: str, operand_dtype: torch.dtype) -> str | None:
    if not operand_dtype.is_floating_point:
        return _INTEGER.get(op)
    return (_FLOAT64 if operand_dtype is torch.float64 else _FLOAT32).get(op)
