"""A matrix as float8 numbers and their scales, and the way back."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import FLOAT8
from fusionbackend.lowering.ir.matching import base_of, operand_of, unstretched

# That of a tensor of zeros. Its reciprocal is still a normal float32 number.
MOST_STRETCH = 2.0**120
Dims = tuple[int, ...]


class Scaled(NamedTuple):
    """`numbers * scale`."""

    numbers: Value
    scale: Value

    @property
    def transposed(self) -> Scaled:
        return Scaled(*map(P.transpose, self))

    def restored(self, dtype: torch.dtype) -> Value:
        return P.convert(P.widen(self.numbers) * self.scale, dtype)

    @staticmethod
    def behind(x: Value) -> Scaled | None:
        """What `x` is restored from."""
        product = (operand_of(x, P.convert) or x).made_by(P.mul)
        numbers = product and operand_of(product.inputs[0], P.convert)
        if not (product and numbers and numbers.dtype in FLOAT8 and product.output.dtype is torch.float32):
            return None
        return Scaled(numbers, unstretched(product.inputs[1]))


def shared_dims(rounding: P.Rounding, position: int) -> Dims:
    """Those along which a factor's elements share a scale."""
    return (1 - position,) if rounding.by_row else (0, 1)


def stretch_for(x: Value, dims: Dims, dtype: torch.dtype) -> Value:
    """What takes `x` to the whole range of `dtype`. Its reciprocal is the scale.

    An infinity or NaN makes the scale infinite or NaN, and then no product that it scales is finite.
    """
    top = torch.finfo(dtype).max
    stretch = top / P.maximum(P.widen(_largest(x, dims)), top / MOST_STRETCH)
    # Backward scales the same numbers along the other dimension. With powers of two, that rounds none again.
    return P.exp2(P.floor(P.log2(stretch))) if len(dims) == 1 else stretch


def _largest(x: Value, dims: Dims) -> Value:
    """The pieces of joined matrices are searched apart, each in the kernel that makes it."""
    if source := operand_of(x, P.permute):
        return P.transpose(_largest(source, turned(dims)))
    if (join := x.made_by(P.cat)) and join.params["dim"] in dims:
        return functools.reduce(P.maximum, (_largest(piece, dims) for piece in join.inputs))
    return P.amax(P.abs(x), dims=dims)


def turned(dims: Dims) -> Dims:
    return tuple(sorted(1 - dim for dim in dims))


def rounded(x: Value, stretch: Value, dtype: torch.dtype) -> Scaled:
    return Scaled(P.saturate(P.convert(x, torch.float32) * stretch, dtype=dtype), P.reciprocal(stretch))


def before_rounding(numbers: Value) -> Value | None:
    """The matrix that `rounded` made these from, if this program has it."""
    quotient = operand_of(numbers, P.saturate)
    wide = quotient and operand_of(quotient, P.mul)
    return wide and base_of(wide, P.convert)
