"""One calling convention for torch's fused attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# The kernels load 16 bytes at a time.
_ALIGNMENT = 16


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it whose rows are contiguous and start on aligned addresses."""
    unit = _ALIGNMENT // x.element_size()
    *outer, inner = x.stride()
    if inner == 1 and not (x.is_cuda and (x.data_ptr() % _ALIGNMENT or any(s % unit for s in outer))):
        return x
    compact = x[tuple(slice(None) if stride else slice(1) for stride in outer)]
    width = x.shape[-1]
    padded = compact.new_empty((*compact.shape[:-1], width + -width % unit if x.is_cuda else width))
    return padded[..., :width].copy_(compact).expand(x.shape)


def _prepared(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, *bias = operands
    q, k, v = (_aligned(x if all(x.stride()) else x.contiguous()) for x in (q, k, v))
    return q, k, v, bias[0] if bias else None


def _bias_for(kernel: str, bias: Tensor | None) -> Tensor | None:
    if bias is None or kernel == "cpu":
        return bias
    return _aligned(bias) if kernel == "efficient" or bias.stride(-1) != 1 or bias.data_ptr() % 16 else bias


def forward(
    *operands: Tensor, kernel: str, dropout: float, causal: bool, scale: float | None
) -> Sequence[Tensor | None]:
    q, k, v, bias = _prepared(operands)
    bias = _bias_for(kernel, bias)
    if kernel == "cpu":
        run = aten._scaled_dot_product_flash_attention_for_cpu.default
        return (*run(q, k, v, dropout, causal, attn_mask=bias, scale=scale), None, None)
    if kernel == "efficient":
        run = aten._scaled_dot_product_efficient_attention.default
        return run(q, k, v, bias, True, dropout, causal, scale=scale)
    if kernel == "flash":
        results = aten._scaled_dot_product_flash_attention.default(q, k, v, dropout, causal, scale=scale)
    else:
        run = aten._scaled_dot_product_cudnn_attention.default
        results = run(q, k, v, bias, True, dropout, causal, scale=scale)
    return results[0], results[1], results[6], results[7]


def backward(
    g: Tensor,
    out: Tensor,
    row_sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    *operands: Tensor,
    kernel: str,
    dropout: float,
    causal: bool,
    scale: float | None,
    bias_gradient: bool,
) -> Sequence[Tensor]:
    q, k, v, bias = _prepared(operands)
    bias = _bias_for(kernel, bias)
    # cuDNN's plans are cached without the cotangent's strides, so it always gets the output's.
    if g.stride() != out.stride() or g.data_ptr() % _ALIGNMENT:
        g = torch.empty_like(out).copy_(g)
    lengths = (None, None, q.shape[2], k.shape[2])
    rest: tuple[Any, ...]
    if kernel == "cpu":
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return run(g, q, k, v, out, row_sums, dropout, causal, attn_mask=bias, scale=scale)
    if kernel == "efficient":
        run = aten._scaled_dot_product_efficient_attention_backward.default
        rest = (bias, out, row_sums, seed, offset, dropout, [True, True, True, bias_gradient], causal)
    elif kernel == "flash":
        run = aten._scaled_dot_product_flash_attention_backward.default
        rest = (out, row_sums, *lengths, dropout, causal, seed, offset)
    else:
        run = aten._scaled_dot_product_cudnn_attention_backward.default
        rest = (out, row_sums, seed, offset, bias, *lengths, dropout, causal)
    return run(g, q, k, v, *rest, scale=scale)[: 4 if bias_gradient else 3]
