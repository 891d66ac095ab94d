"""Primitives that run for their effect, in order, whether or not anything uses their result."""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Kind, Node, Primitive, TensorType, Value, require


class Effect(Primitive):
    """It takes one number, and its result means nothing."""

    kind = Kind.LIBRARY
    has_effect = True

    def infer(self, condition: TensorType, **_: str) -> TensorType:
        require(condition.shape == (), "the operand is not one number")
        return condition

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class Assertion(Effect):
    """An error unless its operand is true. On a GPU the host does not wait for it."""

    def reference(self, condition: torch.Tensor, message: str) -> torch.Tensor:
        torch_internals.assert_on_device(condition, message)
        return torch.empty_like(condition)


assertion = Assertion("assertion")
# The program is right only if the operand, a count of exceptions, is zero. It moves into a check of its own.
assumption = Effect("assumption")
