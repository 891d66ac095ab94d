"""Grouped matrix products."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import CUSTOM_OPS, Call, aten, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.unsupported import Unsupported


@lowers(aten._grouped_mm.default)
def grouped_mm(
    call: Call, a: Value, b: Value, offs: Value | None = None, bias: Any = None, out_dtype: Any = None
) -> Value:
    if bias or not a.dtype == b.dtype == call.out.dtype:
        raise Unsupported("has a bias, or mixes dtypes")
    if offs is None:
        return P.matmul(a, b)
    ends = call.cast(offs, torch.int32)
    if a.shape[-1] != b.shape[-2]:
        raise Unsupported("multiplies matrices whose inner sizes may differ")
    if b.rank == 3:
        return P.grouped_product(a, b, ends)
    if a.rank == 3:
        return P.transpose(P.grouped_product(P.transpose(b), a, ends, transposed=True))
    return P.grouped_outer(P.transpose(a), b, ends)


# Torch traces its own op only in bfloat16, so transformers has this one for the other dtypes.
CUSTOM_OPS["transformers::grouped_mm_fallback"] = grouped_mm
