"""Casts to float8 that cannot overflow, and products of float8 matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Kind, Node, Primitive, TensorType, Value, require, same_type
from fusionbackend.lowering.ir.dtypes import FLOAT8
from fusionbackend.lowering.prims.pointwise import Pointwise

# The library wants a product's inner size and its columns to be multiples of this.
FLOAT8_ALIGNMENT = 16


class Rounding(NamedTuple):
    """How a `matmul` is to round its factors to float8."""

    # One scale for each row of the left factor and each column of the right, or else one for each factor.
    by_row: bool
    # That of cotangents. All other factors take e4m3.
    cotangent_dtype: torch.dtype
    # The position of the factor that is a cotangent.
    cotangent: int | None = None

    def dtype_of(self, position: int) -> torch.dtype:
        return self.cotangent_dtype if position == self.cotangent else torch.float8_e4m3fn


class Saturate(Pointwise):
    """The nearest finite float8 number. NaN stays NaN."""

    def infer(self, x: TensorType, dtype: torch.dtype) -> TensorType:
        require(x.dtype is torch.float32 and dtype in FLOAT8, "it takes float32 to float8")
        return x.with_dtype(dtype)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


def _saturated(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


class ScaledMatmul(Primitive):
    """`(a * a_scale) @ (b * b_scale)` for float8 matrices, plus a row of biases if one is given.

    There is one scale for each matrix, or else one for each row of `a` and each column of `b`.
    With `is_fast`, tensor cores keep the sums throughout, in fewer bits than float32 has.
    """

    kind = Kind.LIBRARY

    def infer(
        self, a: TensorType, b: TensorType, *others: TensorType, dtype: torch.dtype, is_fast: bool
    ) -> TensorType:
        require(a.dtype in FLOAT8 and b.dtype in FLOAT8 and len(a.shape) == 2, "the factors do not fit")
        result = P.matmul.infer(a.with_dtype(dtype), b.with_dtype(dtype))
        (rows, columns), scales, bias = result.shape, others[:2], others[2:]
        shapes = [scale.shape for scale in scales]
        require(shapes in ([(1, 1), (1, 1)], [(rows, 1), (1, columns)]), "the scales do not fit")
        require(all(scale.dtype is torch.float32 for scale in scales), "a scale is not float32")
        require(all(same_type(x, result.with_shape((1, columns))) for x in bias), "the bias does not fit")
        return result

    def reference(self, *operands: torch.Tensor, dtype: torch.dtype, is_fast: bool) -> torch.Tensor:
        a, b, *others = operands
        out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
        lying_right = [a.contiguous(), b.T.contiguous().T, *(x.contiguous() for x in others)]
        return multiply_scaled(*lying_right, is_fast=is_fast, out=out)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


def multiply_scaled(*operands: torch.Tensor, is_fast: bool, out: torch.Tensor) -> torch.Tensor:
    """The first factor and `out` lie in rows, and the second in columns. Only a GPU has the instructions."""
    a, b, a_scale, b_scale, *bias = operands
    if a.is_cuda:
        return torch_internals.scaled_mm(a, b, a_scale, b_scale, bias[0][0] if bias else None, is_fast, out)
    return out.copy_(sum(bias, (a.float() @ b.float()) * (a_scale * b_scale)))


def has_one_scale_each(product: Node) -> bool:
    return all(scale.numel == 1 for scale in product.inputs[2:4])


saturate = Saturate("saturate", _saturated)
scaled_matmul = ScaledMatmul("scaled_matmul")
