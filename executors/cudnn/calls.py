"""The attention primitives as calls of cuDNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusionbackend.executors.cudnn import documents, graphs
from fusionbackend.executors.interface import Cache
from fusionbackend.lowering.prims.attention_kernels import (
    DOCUMENTS,
    aligned,
    is_from_cudnn,
    laid_out_like,
    unstretched,
)

_LENGTH_NAMES = {"key_lengths": "seq_len_kv", "query_lengths": "seq_len_q"}


def _as_cudnn_bias(bias: Tensor, queries: int, keys: int) -> Tensor:
    """Batch and head broadcast by size 1. Backward is wrong if queries do, so they get stride 0."""
    bias = bias[(None,) * (4 - bias.dim())].expand(-1, -1, queries, keys)
    bias = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride()[:2])]
    return aligned(bias) if bias.stride(3) != 1 or bias.data_ptr() % 16 else bias


@dataclass(frozen=True)
class AttentionCall:
    device: int
    extras: tuple[str, ...]
    dropout: float
    causal: bool
    window: int | None
    scale: float | None
    bias_gradient: bool = False

    def forward(self, cache: Cache, stream: int, results: Sequence[Any], *operands: Tensor) -> None:
        """Fills the output, the row sums and, with dropout, a seed that differs for each `stream`."""
        if self.dropout:
            torch.add(operands[-1], stream, out=results[2])
        tensors = self.forward_tensors(results, *operands)
        graphs.execute(self.problem(tensors), tensors, cache)

    def backward(self, cache: Cache, gradients: Sequence[Tensor], *operands: Tensor) -> None:
        if not is_from_cudnn(operands[2]):
            raise RuntimeError("another executor ran this attention's forward")
        if self.bias_gradient:  # cuDNN skips the blocks that its flags hide.
            gradients[3].zero_()
        tensors = self.backward_tensors(gradients, *operands)
        graphs.execute(self.problem(tensors), tensors, cache)

    def problem(self, tensors: dict[str, Tensor]) -> graphs.Problem:
        scale = tensors["q"].shape[3] ** -0.5 if self.scale is None else self.scale
        layouts = {name: graphs.Layout(x.shape, x.stride(), x.dtype) for name, x in tensors.items()}
        layouts, tokens = documents.as_ragged(layouts) if self.extras == DOCUMENTS else (layouts, None)
        settings = (self.device, self.dropout, self.causal, self.window, scale, tokens)
        return graphs.Problem(tuple(layouts.items()), *settings)

    def forward_tensors(self, results: Sequence[Any], *operands: Tensor) -> dict[str, Tensor]:
        tensors = self._inputs(operands, results[2]) | {"o": results[0], "stats": results[1]}
        return documents.with_offsets(tensors, *operands[3:]) if self.extras == DOCUMENTS else tensors

    def backward_tensors(self, gradients: Sequence[Tensor], *operands: Any) -> dict[str, Tensor]:
        g, out, stats, seed, _, *inputs = operands
        out = aligned(out)
        tensors = self._inputs(inputs, seed) | {"o": out, "dO": laid_out_like(g, out), "stats": stats}
        if self.bias_gradient:
            tensors["bias"] = inputs[3].contiguous()
        tensors |= dict(zip(("dq", "dk", "dv", "dBias"), gradients))
        return documents.with_offsets(tensors, *inputs[3:]) if self.extras == DOCUMENTS else tensors

    def _inputs(self, operands: Sequence[Tensor], seed: Tensor) -> dict[str, Tensor]:
        tensors = dict(zip("qkv", map(unstretched, operands[:3])))
        for name, tensor in zip(self.extras, operands[3:]):
            if name == "bias":
                tensors[name] = _as_cudnn_bias(tensor, operands[0].shape[2], operands[1].shape[2])
            elif name in _LENGTH_NAMES:
                tensors[_LENGTH_NAMES[name]] = tensor.view(-1, 1, 1, 1)
        if self.dropout:
            tensors["seed"] = tensors["offset"] = seed.view(1, 1, 1, 1)
        return tensors
