"""The attention primitives on torch's fused kernels, which each have a convention of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering.prims import cudnn_faults

aten = torch.ops.aten

# The kernels load 16 bytes at a time.
_ALIGNMENT = 16
# The `kernel` of attention for which eager has none, since it is written out with matmuls.
WRITTEN_OUT = "written_out"
# The `extras` of attention within documents.
DOCUMENTS = ("document_starts", "document_lengths")


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it whose rows are contiguous and start on aligned addresses."""
    unit = _ALIGNMENT // x.element_size()
    *outer, inner = x.stride()
    if inner == 1 and not (x.is_cuda and (x.data_ptr() % _ALIGNMENT or any(s % unit for s in outer))):
        return x
    compact = x[tuple(slice(None) if stride else slice(1) for stride in outer)]
    width = x.shape[-1]
    padded = compact.new_empty((*compact.shape[:-1], width + -width % unit if x.is_cuda else width))
    return padded[..., :width].copy_(compact).expand(x.shape)


def unstretched(x: Tensor) -> Tensor:
    return aligned(x if all(x.stride()) else x.contiguous())


def laid_out_like(g: Tensor, out: Tensor) -> Tensor:
    """Torch caches cuDNN's plans without the cotangent's strides, so it always gets the output's."""
    fits = g.stride() == out.stride() and not g.data_ptr() % _ALIGNMENT
    return g if fits else torch.empty_like(out).copy_(g)


def is_from_cudnn(row_sums: Tensor) -> bool:
    """Only cuDNN gives the log-sum-exp a trailing dimension."""
    return row_sums.dim() == 4


def _sound(kernel: str, q: Tensor, k: Tensor, must_suit_backward: bool) -> str:
    """`kernel`, unless that is cuDNN on a problem that it is known to get wrong."""
    if kernel == WRITTEN_OUT:
        return "efficient" if q.is_cuda else "cpu"
    if kernel != "cudnn":
        return kernel
    is_wrong = cudnn_faults.known_fault(q.shape, q.device, torch.backends.cudnn.version() or 0)
    needs_lengths = must_suit_backward and cudnn_faults.backward_needs_lengths(q.shape[2], k.shape[2])
    return "efficient" if is_wrong or needs_lengths else kernel


def _prepared(
    operands: Sequence[Tensor], kernel: str, extras: Sequence[str], window: int | None
) -> tuple[str, Tensor, Tensor, Tensor, Tensor | None]:
    """The kernel to use and its operands. Torch's kernels take lengths and windows only as a bias."""
    q, k, v = map(unstretched, operands[:3])
    named = dict(zip(extras, operands[3:]))
    bias = named.get("bias")
    hidden = []
    if "key_lengths" in named:
        hidden.append(torch.arange(k.shape[2], device=q.device) >= named["key_lengths"].view(-1, 1, 1, 1))
    if "document_starts" in named:
        tokens = torch.arange(q.shape[0] * q.shape[2], device=q.device).view(q.shape[0], 1, -1, 1)
        document = torch.bucketize(tokens, named["document_starts"], right=True)
        hidden.append(document != document.mT)
    if window:
        hidden.append(q.new_ones((1, 1, q.shape[2], k.shape[2]), dtype=torch.bool).tril_(-window))
    for each in hidden:
        bias = torch.where(each, -torch.inf, q.new_zeros(()) if bias is None else bias)
    if bias is not None and kernel in ("flash", "efficient"):
        kernel, bias = "efficient", aligned(bias.expand(*q.shape[:3], k.shape[2]))
    elif bias is not None and kernel == "cudnn" and (bias.stride(-1) != 1 or bias.data_ptr() % _ALIGNMENT):
        bias = aligned(bias)
    if kernel == "efficient" and k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return kernel, q, k, v, bias


def forward(
    *operands: Tensor,
    kernel: str,
    extras: Sequence[str],
    dropout: float,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> Sequence[Any]:
    # Without dropout, backward can run this again with a kernel of its own choice.
    kernel = _sound(kernel, operands[0], operands[1], must_suit_backward=dropout > 0)
    kernel, q, k, v, bias = _prepared(operands, kernel, extras, window)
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
    g: Tensor, out: Tensor, row_sums: Tensor, *rest: Tensor, bias_gradient: bool, **settings: Any
) -> Sequence[Tensor]:
    seed, offset, *operands = rest
    dropout, causal, scale = settings["dropout"], settings["causal"], settings["scale"]
    settings["kernel"] = _sound(settings["kernel"], operands[0], operands[1], must_suit_backward=True)
    # Our calls of cuDNN leave the row sums past a query length unwritten.
    has_gaps = "query_lengths" in settings["extras"] and not dropout
    if is_from_cudnn(row_sums) and (settings["kernel"] != "cudnn" or has_gaps):
        if dropout and bias_gradient:
            raise RuntimeError("only cuDNN can repeat the dropout of an attention that it ran forward")
        if dropout:
            settings["kernel"], offset = "cudnn", seed
        else:
            out, row_sums, seed, offset = forward(*operands, **settings)
    kernel, q, k, v, bias = _prepared(operands, settings["kernel"], settings["extras"], settings["window"])
    if kernel == "efficient":  # It takes positions to lie outside heads.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    g = laid_out_like(g, out)
    lengths = (None, None, q.shape[2], k.shape[2])
    arguments: tuple[Any, ...]
    if kernel == "cpu":
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return run(g, q, k, v, out, row_sums, dropout, causal, attn_mask=bias, scale=scale)
    if kernel == "efficient":
        run = aten._scaled_dot_product_efficient_attention_backward.default
        arguments = (bias, out, row_sums, seed, offset, dropout, [True, True, True, bias_gradient], causal)
    elif kernel == "flash":
        run = aten._scaled_dot_product_flash_attention_backward.default
        arguments = (out, row_sums, *lengths, dropout, causal, seed, offset)
    else:
        run = aten._scaled_dot_product_cudnn_attention_backward.default
        arguments = (out, row_sums, seed, offset, bias, *lengths, dropout, causal)
    gradients = list(run(g, q, k, v, *arguments, scale=scale)[: 3 + bias_gradient])
    if k.shape[1] != operands[1].shape[1]:
        gradients[1:3] = (x.unflatten(1, (operands[1].shape[1], -1)).sum(2) for x in gradients[1:3])
    return gradients
