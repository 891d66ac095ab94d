"""Presents the documents that are packed into rows to cuDNN as the entries of a ragged batch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fusionbackend.executors.cudnn.graphs import OFFSETS, Layout
from fusionbackend.executors.cudnn.lengths import SMALLEST_BUCKET
from fusionbackend.lowering import torch_internals

_OPERANDS = ("q", "k", "v")
_RAGGED = (*_OPERANDS, "o", "stats", "dO", "dq", "dk", "dv")


def with_offsets(tensors: Mapping[str, Tensor], starts: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """Results are planned with their tokens evenly spaced. Operands are copied if theirs are not."""
    tensors = {name: by_tokens(x) if name in _OPERANDS else x for name, x in tensors.items()}
    batch, heads, length, _ = tensors["q"].shape
    tensors["stats"] = tensors["stats"].view(batch, length, heads, 1).transpose(1, 2)
    steps = {name: tensors[name].stride(2) for name in _RAGGED if name in tensors}
    distinct = list(dict.fromkeys(steps.values()))
    offsets = dict(zip(distinct, torch_internals.times_each(starts.view(-1, 1, 1, 1), distinct)))
    tensors |= dict.fromkeys(("seq_len_q", "seq_len_kv"), lengths.view(-1, 1, 1, 1))
    return tensors | {name + OFFSETS: offsets[step] for name, step in steps.items()}


def as_ragged(layouts: Mapping[str, Layout]) -> tuple[dict[str, Layout], int]:
    """The layouts of the ragged batch, and a bound on its tokens. Few lengths need a plan of their own."""
    batch, _, length, _ = layouts["q"].shape
    count, longest = layouts["seq_len_q"].shape[0], _bucket(length)

    def ragged(layout: Layout) -> Layout:
        (_, heads, _, channels), (_, head_step, step, _), dtype = layout
        strides = (longest * step, channels if heads == 1 else head_step, step, 1)
        return Layout((count, heads, longest, channels), strides, dtype)

    return {name: ragged(x) if name in _RAGGED else x for name, x in layouts.items()}, _bucket(batch * length)


def by_tokens(x: Tensor) -> Tensor:
    (batch, heads, length, _), (row_step, head_step, step, _) = x.shape, x.stride()
    if (batch == 1 or row_step == length * step) and (heads == 1 or head_step < step):
        return x
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _bucket(length: int) -> int:
    return max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
