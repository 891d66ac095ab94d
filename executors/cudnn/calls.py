"""The attention primitives as calls of cuDNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusionbackend.executors.cudnn import graphs
from fusionbackend.lowering.attention_kernels import aligned, is_from_cudnn, laid_out_like, unstretched

_LENGTH_NAMES = {"key_lengths": "seq_len_kv", "query_lengths": "seq_len_q"}

Strides = Sequence[tuple[int, ...]]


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

    def forward(self, strides: Strides, *operands: Tensor) -> tuple[Tensor | None, ...]:
        """`strides` are those that the result is to have."""
        tensors = self.forward_tensors(strides, *operands)
        graphs.execute(self.problem(tensors), tensors)
        return tensors["o"], tensors["stats"], tensors.get("seed"), tensors.get("offset")

    def backward(self, strides: Strides, *operands: Tensor) -> tuple[Tensor, ...]:
        if not is_from_cudnn(operands[2]):
            raise RuntimeError("another executor ran this attention's forward")
        tensors = self.backward_tensors(strides, *operands)
        graphs.execute(self.problem(tensors), tensors)
        return tuple(tensors[name] for name in ("dq", "dk", "dv", "dBias") if name in tensors)

    def problem(self, tensors: dict[str, Tensor]) -> graphs.Problem:
        scale = tensors["q"].shape[3] ** -0.5 if self.scale is None else self.scale
        return graphs.describe(tensors, self.device, self.dropout, self.causal, self.window, scale)

    def forward_tensors(self, strides: Strides, *operands: Tensor) -> dict[str, Tensor]:
        tensors = self._inputs(operands)
        q = tensors["q"]
        tensors["o"] = q.new_empty_strided((*q.shape[:3], tensors["v"].shape[3]), strides[0])
        tensors["stats"] = q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        if self.dropout:
            state = torch.randint(2**40, (2, 2, 1, 1, 1), device=q.device)
            tensors["seed"], tensors["offset"] = state[0, :1], state[1, :1]
        return tensors

    def backward_tensors(self, strides: Strides, *operands: Any) -> dict[str, Tensor]:
        g, out, stats, seed, offset, *inputs = operands
        tensors = self._inputs(inputs)
        out = aligned(out)
        tensors |= {"o": out, "dO": laid_out_like(g, out), "stats": stats}
        for name, wanted in zip("qkv", strides):
            tensors[f"d{name}"] = g.new_empty_strided(tensors[name].shape, wanted)
        if self.dropout:
            tensors["seed"], tensors["offset"] = seed.view(1, 1, 1, 1), offset.view(1, 1, 1, 1)
        if self.bias_gradient:
            # The gradient has the bias's shape. cuDNN skips the blocks that its flags hide.
            tensors["bias"] = inputs[3].contiguous()
            tensors["dBias"] = torch.zeros_like(tensors["bias"])
        return tensors

    def _inputs(self, operands: Sequence[Tensor]) -> dict[str, Tensor]:
        tensors = dict(zip("qkv", map(unstretched, operands[:3])))
        for name, tensor in zip(self.extras, operands[3:]):
            if name == "bias":
                tensors[name] = _as_cudnn_bias(tensor, operands[0].shape[2], operands[1].shape[2])
            else:
                tensors[_LENGTH_NAMES[name]] = tensor.view(-1, 1, 1, 1)
        return tensors
