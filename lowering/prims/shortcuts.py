"""A result whose gradients forward has already taken, so that backward only scales them."""

from collections.abc import Sequence

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require


class Shortcut(Primitive):
    """Its first operand. The others are some values that it depends on, and then its gradient for each.

    It is one number, or else one for each row of those values. The known gradients are constants, so a second
    derivative goes the long way, through the first operand. `differentiate` follows one way or the other.
    """

    kind = Kind.LIBRARY

    def infer(self, result: TensorType, *others: TensorType) -> TensorType:
        count = len(others) // 2
        shapes = [each.shape for each in others]
        require(shapes[:count] == shapes[count:], "the gradients do not fit")
        is_number = all(size == 1 for size in result.shape)
        require(is_number or all((shape[0], 1) == result.shape for shape in shapes), "the rows differ")
        return result

    def reference(self, result: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return result.clone()

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return node.inputs[: len(node.inputs) // 2 + 1], node.outputs

    def fold_values(self, result: Value, *others: Value) -> Value:
        return result

    def vjp(self, primal: Primal, g: Value) -> list[Value | None]:
        count = len(primal.inputs) // 2
        factor = P.reshape(g, shape=()) if g.numel == 1 else g
        # An ignored label stops even an infinite cotangent, as in a mean over no labels.
        scaled = [
            P.convert(P.where(P.eq(wide, 0), 0, wide * P.convert(factor, wide.dtype)), source.dtype)
            for source, wide in zip(primal.inputs[1 : count + 1], map(P.widen, primal.inputs[count + 1 :]))
        ]
        return [g, *scaled, *[None] * count]


shortcut = Shortcut("shortcut")


def with_shortcut(result: Value, gradients: Sequence[tuple[Value, Value]]) -> Value:
    """Each pair is a value and the result's gradient for it. Together they must cover all its paths."""
    return shortcut(result, *(source for source, _ in gradients), *(gradient for _, gradient in gradients))
