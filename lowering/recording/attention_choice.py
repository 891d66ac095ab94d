"""Records a fused alternative to attention that torch would compute from matmuls for a mere layout.

On a GPU no fused kernel takes a mask whose keys are not neighbours in memory. Compiled encoders have such
a mask where eager passes none, and a relative position bias usually lies that way too. Nor does a fused
kernel broadcast one head of keys and values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.registry import Call, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import base_of

_library = torch.library.Library("fusionbackend", "FRAGMENT")
_library.define("either(Tensor plain, Tensor fused) -> Tensor")
_library.impl("either", lambda plain, fused: torch.empty_like(plain), "Meta")
_EITHER = torch.ops.fusionbackend.either.default

attend = F.scaled_dot_product_attention


@lowers(_EITHER)
def either(call: Call, plain: Value, fused: Value) -> Value:
    is_fused = [base_of(x).made_by(P.attention) is not None for x in (plain, fused)]
    return P.either(plain, fused) if is_fused == [False, True] else plain


def attend_both_ways(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **named: Any
) -> Tensor:
    if any(torch_internals.is_provable(x.numel() == 0) for x in (query, key, value)):
        with sdpa_kernel(SDPBackend.MATH):  # Eager calls no kernel, and some cannot take empty operands.
            return attend(query, key, value, attn_mask, *rest, **named)
    plain = attend(query, key, value, attn_mask, *rest, **named)
    is_unpacked = attn_mask is not None and attn_mask.dim() > 0 and not _is_one(attn_mask.stride(-1))
    shares_a_head = plain.dtype in LOW_PRECISION and _has_one_head_for_all(query, key, value)
    if not (is_unpacked or shares_a_head):
        return plain
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        # Left to torch, False might become a finite number that large scores outweigh.
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(plain.dtype)
    if attn_mask is not None and is_unpacked:
        attn_mask = attn_mask.clone(memory_format=torch.contiguous_format)
    if shares_a_head:
        key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
    return _EITHER(plain, attend(query, key, value, attn_mask, *rest, **named))


def _is_one(size: Any) -> bool:
    return torch_internals.is_provable(size == 1)


def _has_one_head_for_all(*operands: Tensor) -> bool:
    if any(x.dim() != 4 for x in operands):
        return False
    return [_is_one(x.shape[1]) for x in operands] == [False, True, True]
