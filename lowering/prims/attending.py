"""Scaled dot-product attention, forward and backward.

Query, key and value are (batch, head, position, channel); key and value may have fewer heads.
`extras` names the operands that follow them: an additive "bias", and "key_lengths" and
"query_lengths" as one int32 for each batch entry. Queries past their length do not matter: their
cotangents are zero, and a kernel may give any finite results for them.
With "document_starts" and "document_lengths", a query sees only its own document. The tokens of all rows
are counted through, and the last start is their number. Spare documents start there too, and are empty.
A last extra, "seed", may decide the dropout instead of torch's generator.
`kernel` is the fused kernel that eager chose, or that torch can run it with. Forward hands backward
three opaque values: the log-sum-exp and the two parts of the dropout state.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require
from fusionbackend.lowering.prims import attention_kernels
from fusionbackend.lowering.symbolic.sizes import hint
from fusionbackend.lowering.unsupported import Unsupported

# How many operands of a backward come before the query.
_STATE = 5


class Attention(Primitive):
    kind = Kind.LIBRARY
    shareable = False

    def infer(
        self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType, extras: Sequence[str], **_: Any
    ) -> list[TensorType]:
        require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "the operands are not 4-d")
        require(q.dtype == k.dtype == v.dtype and len(rest) == len(extras), "the operands do not fit")
        row_sums = TensorType(q.shape[:3], torch.float32, q.device, opaque=True)
        state = TensorType((), torch.int64, q.device, opaque=True)
        return [q.with_shape((*q.shape[:3], v.shape[3])), row_sums, state, state]

    def reference(self, *operands: torch.Tensor, **settings: Any) -> Sequence[torch.Tensor | None]:
        return attention_kernels.forward(*operands, **settings)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return node.inputs, node.outputs[:1]

    def is_repeatable(self, node: Node) -> bool:
        return not node.params["dropout"]

    def vjp(self, primal: Primal, g: Value, *_: None, **settings: Any) -> list[Value | None]:
        bias_gradient = any(primal.needs[3:])
        if bias_gradient and settings["kernel"] != "efficient":
            raise Unsupported(f"the {settings['kernel']} attention kernel has no gradient for its mask")
        operands = [g, *primal.outputs, *primal.inputs]
        gradients = g.builder.apply(
            attention_backward, operands, {**settings, "bias_gradient": bias_gradient}
        )
        return [*gradients, *[None] * (len(primal.inputs) - len(gradients))]


class AttentionBackward(Primitive):
    """Operands: the cotangent, the four results of `attention`, and its operands."""

    kind = Kind.LIBRARY

    def infer(self, *operands: TensorType, bias_gradient: bool, **_: Any) -> list[TensorType]:
        return list(operands[_STATE:][: 3 + bias_gradient])

    def reference(self, *operands: torch.Tensor, **settings: Any) -> Sequence[torch.Tensor]:
        return attention_kernels.backward(*operands, **settings)

    def vjp(self, *_: Any, **settings: Any) -> list[Value | None]:
        raise Unsupported("fused attention has no second derivative, as in eager; use SDPBackend.MATH")


def attended(node: Node) -> Sequence[Value]:
    """The query, key, value and extras of an attention node, forward or backward."""
    return node.inputs[_STATE * (node.prim is attention_backward) :]


def has_positive_scale(params: Mapping[str, Any]) -> bool:
    return params["scale"] is None or params["scale"] > 0


def scale_for(q: Value, scale: float | None) -> float:
    return hint(q.shape[3]) ** -0.5 if scale is None else scale


def up_to_lengths(node: Node, operands: Sequence[Value], lengths: Value) -> Sequence[Value]:
    """The node on these operands, told how many queries matter if its mask and dropout allow that."""
    extras = node.params["extras"]
    if node.params["dropout"] or not {"bias", "key_lengths"}.issuperset(extras):
        return lengths.builder.apply(node.prim, operands, node.params)
    params = node.params | {"extras": (*extras, "query_lengths")}
    return lengths.builder.apply(node.prim, [*operands, lengths], params)


attention = Attention("attention")
attention_backward = AttentionBackward("attention_backward")
ATTENTION = (attention, attention_backward)
