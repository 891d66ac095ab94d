"""Scaled dot-product attention, forward and backward.

`kernel` names the fused kernel that eager chose for these operands. Forward hands backward three
opaque values: the log-sum-exp and the two parts of the dropout state.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import attention_kernels
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require
from fusionbackend.lowering.unsupported import Unsupported


class Attention(Primitive):
    """Operands: query, key and value as (batch, head, position, channel), and an optional additive bias."""

    kind = Kind.LIBRARY
    shareable = False

    def infer(
        self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType, **_: Any
    ) -> list[TensorType]:
        require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "the operands are not 4-d")
        require(q.dtype == k.dtype == v.dtype, "the operands differ in dtype")
        row_sums = TensorType(q.shape[:3], torch.float32, q.device, opaque=True)
        state = TensorType((), torch.int64, q.device, opaque=True)
        return [q.with_shape((*q.shape[:3], v.shape[3])), row_sums, state, state]

    def reference(self, *operands: torch.Tensor, **settings: Any) -> Sequence[torch.Tensor | None]:
        return attention_kernels.forward(*operands, **settings)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return node.inputs, node.outputs[:1]

    def vjp(self, primal: Primal, g: Value, *_: None, **settings: Any) -> list[Value | None]:
        bias_gradient = any(primal.needs[3:])
        if bias_gradient and settings["kernel"] != "efficient":
            raise Unsupported(f"the {settings['kernel']} attention kernel has no gradient for its mask")
        operands = [g, *primal.outputs, *primal.inputs]
        gradients = g.builder.apply(
            attention_backward, operands, {**settings, "bias_gradient": bias_gradient}
        )
        return [*gradients, None][: len(primal.inputs)]


class AttentionBackward(Primitive):
    """Operands: the cotangent, the four results of `attention`, and its operands."""

    kind = Kind.LIBRARY

    def infer(self, *operands: TensorType, bias_gradient: bool, **_: Any) -> list[TensorType]:
        return list(operands[5 : 9 if bias_gradient else 8])

    def reference(self, *operands: torch.Tensor, **settings: Any) -> Sequence[torch.Tensor]:
        return attention_kernels.backward(*operands, **settings)


attention = Attention("attention")
attention_backward = AttentionBackward("attention_backward")
