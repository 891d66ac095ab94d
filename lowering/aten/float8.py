"""Products of float8 matrices."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import FLOAT8
from fusionbackend.lowering.unsupported import Unsupported


@lowers(aten._scaled_mm.default)
def scaled_mm(
    call: Call,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Value:
    (rows, columns), dtype, scales = call.out.shape, call.out.dtype, [scale_a, scale_b]
    if dtype in FLOAT8 or scale_result:
        raise Unsupported("scales its result, or gives it in float8")
    if bias and (bias.dtype != dtype or bias.numel != columns):
        raise Unsupported("has a bias that does not match its result")
    if any(scale.dtype is not torch.float32 or scale.device != a.device for scale in scales):
        raise Unsupported("has scales that are not float32, or lie on another device")
    if all(scale.numel == 1 for scale in scales):
        scales = [P.reshape(scale, shape=(1, 1)) for scale in scales]
    elif [scale.shape for scale in scales] != [(rows, 1), (1, columns)]:
        raise Unsupported("has scales for blocks")
    biases = [P.reshape(bias, shape=(1, columns))] if bias else []
    return P.scaled_matmul(a, b, *scales, *biases, dtype=dtype, is_fast=use_fast_accum)
