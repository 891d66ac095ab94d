"""A result whose gradients forward has already taken, so that backward only scales them."""

from collections.abc import Sequence

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Update, Value, require
from fusionbackend.lowering.ir.matching import operand_of, unstretched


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
        factor = P.reshape(g, shape=()) if g.numel == 1 else g
        scaled = [
            P.convert(_rescaled(P.widen(gradient), factor), source.dtype)
            for source, gradient in known_gradients(primal.inputs)
        ]
        return [g, *scaled, *[None] * len(scaled)]


class Rescale(Update):
    """What `_rescaled` gives for a dense tensor and one number, rounded to the tensor's dtype."""

    kind = Kind.LIBRARY

    def infer(self, base: TensorType, factor: TensorType) -> TensorType:
        require(all(size == 1 for size in factor.shape), "the factor is not one number")
        return base

    def update(self, base: torch.Tensor, factor: torch.Tensor) -> None:
        base.copy_((base.to(factor.dtype) * factor.reshape(())).where(base != 0, 0))

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


shortcut = Shortcut("shortcut")
rescale = Rescale("rescale")


def _rescaled(wide: Value, factor: Value) -> Value:
    """An ignored label stops even an infinite cotangent, as in a mean over no labels."""
    return P.where(P.eq(wide, 0), 0, wide * P.convert(factor, wide.dtype))


def rescaling_behind(value: Value) -> tuple[Value, Value] | None:
    """The gradient and the number of which a shortcut's rule has made `value`."""
    choice = (operand_of(value, P.convert) or value).made_by(P.where)
    test, product = (
        (choice.inputs[0].made_by(P.eq), choice.inputs[2].made_by(P.mul)) if choice else (None,) * 2
    )
    if not (choice and test and product and test.inputs[0] is product.inputs[0]):
        return None
    (wide, zero), factor = test.inputs, unstretched(product.inputs[1])
    is_same = P.constant_value(zero) == P.constant_value(choice.inputs[1]) == 0 and factor.numel == 1
    return (operand_of(wide, P.convert) or wide, factor) if is_same else None


def known_gradients(operands: Sequence[Value]) -> list[tuple[Value, Value]]:
    """The pairs that `with_shortcut` was given."""
    count = len(operands) // 2
    return list(zip(operands[1 : count + 1], operands[count + 1 :]))


def with_shortcut(result: Value, gradients: Sequence[tuple[Value, Value]]) -> Value:
    """Each pair is a value and the result's gradient for it. Together they must cover all its paths."""
    return shortcut(result, *(source for source, _ in gradients), *(gradient for _, gradient in gradients))
