"""Sizes such as `int(1.5 * n)`, which resizing by a factor gives, as exact arithmetic on integers."""

from fractions import Fraction
from typing import Any

_LARGEST_DENOMINATOR = 1000
# A factor that is at most this much too small still gives a product that rounds to the whole number.
_HARMLESS_SHORTFALL = Fraction(1, 2**54)


def as_scaled_size(expression: Any) -> tuple[Any, int, int] | None:
    """`(n, p, q)`, if a sympy expression is `n * p // q` whatever the size `n`."""
    if type(expression).__name__ not in ("TruncToInt", "FloorToInt"):
        return None
    coefficient, rest = expression.args[0].as_coeff_Mul()
    if type(rest).__name__ != "ToFloat" or coefficient <= 0:
        return None
    if type(expression).__name__ == "TruncToInt" and not _is_nonnegative(rest.args[0]):
        return None
    factor = float(coefficient)
    ratio = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    is_exact = float(ratio) == factor and Fraction(factor) >= ratio * (1 - _HARMLESS_SHORTFALL)
    return (rest.args[0], ratio.numerator, ratio.denominator) if is_exact else None


def _is_nonnegative(size: Any) -> bool:
    inner = as_scaled_size(size)
    return _is_nonnegative(inner[0]) if inner else bool(size.is_nonnegative)
