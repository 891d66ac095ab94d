"""Matrix products and convolutions, which libraries run."""

from collections.abc import Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import (
    Kind,
    Node,
    Primal,
    Primitive,
    TensorType,
    Update,
    Value,
    require,
    same_type,
)
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.prims.float8 import Rounding
from fusionbackend.lowering.symbolic.sizes import Shape


class Matmul(Primitive):
    """`a @ b` for matrices or batches of them, plus an addend of the result's type if one is given.

    Once gradients are derived, `dtype` may ask for the float32 sums of narrower operands, or for those
    rounded to the other narrow dtype.
    With `float8`, it and its gradients are to round their factors, which a later stage writes out.
    """

    kind = Kind.LIBRARY

    def infer(
        self,
        a: TensorType,
        b: TensorType,
        addend: TensorType | None = None,
        dtype: torch.dtype | None = None,
        float8: Rounding | None = None,
    ) -> TensorType:
        require(len(a.shape) in (2, 3) and a.dtype == b.dtype, "the operands differ")
        require((*a.shape[:-2], a.shape[-1]) == b.shape[:-1], "the shapes do not match")
        result = a.with_shape((*a.shape[:-1], b.shape[-1])).with_dtype(dtype or a.dtype)
        require(addend is None or same_type(addend, result), "the addend does not fit")
        return result

    def reference(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        addend: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        if dtype:
            sums = self.reference(a.float(), b.float(), None if addend is None else addend.float())
            return sums.to(dtype)
        if addend is None:
            return a @ b
        return (torch.addmm if a.dim() == 2 else torch.baddbmm)(addend, a, b)

    def vjp(self, primal: Primal, g: Value, float8: Rounding | None = None) -> list[Value | None]:
        a, b, *addend = primal.inputs
        left, right = ({"float8": float8._replace(cotangent=i)} if float8 else {} for i in range(2))
        return [
            matmul(g, P.transpose(b), **left) if primal.needs[0] else None,
            matmul(P.transpose(a), g, **right) if primal.needs[1] else None,
            *(g for _ in addend),
        ]


class WriteRows(Update):
    """`base` with rows from `start` on replaced by a matrix, or by the product of two."""

    kind = Kind.LIBRARY

    def infer(self, base: TensorType, *factors: TensorType, start: int) -> TensorType:
        rows = matmul.infer(*factors) if len(factors) == 2 else factors[0]
        return P.splice.infer(base, rows, 0, start, 1)

    def update(self, base: torch.Tensor, *factors: torch.Tensor, start: int) -> None:
        rows = base.narrow(0, start, len(factors[0]))
        if len(factors) == 2:
            torch.mm(factors[0], factors[1], out=rows)
        else:
            rows.copy_(factors[0])

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class Convolution(Primitive):
    """`aten.convolution`, with an optional bias. `settings` are its other arguments."""

    kind = Kind.LIBRARY

    def infer(self, x: TensorType, *_: TensorType, shape: Shape, settings: tuple[Any, ...]) -> TensorType:
        return x.with_shape(shape)

    def reference(
        self, x: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor, shape: Any, settings: Any
    ) -> torch.Tensor:
        return torch.convolution(x, weight, bias[0] if bias else None, *settings)

    def vjp(self, primal: Primal, g: Value, shape: Shape, settings: tuple[Any, ...]) -> list[Value | None]:
        x, weight, *bias = primal.inputs
        gradients: list[Value | None] = [
            convolution_backward(g, x, weight, operand=operand, settings=settings) if needed else None
            for operand, needed in enumerate(primal.needs[:2])
        ]
        if bias:
            gradients.append(P.reshape(P.sum_widely(g, (0, *range(2, g.rank))), shape=bias[0].shape))
        return gradients


class ConvolutionBackward(Primitive):
    """The gradient of a convolution's input (operand 0) or weight (operand 1)."""

    kind = Kind.LIBRARY

    def infer(self, g: TensorType, *operands: TensorType, operand: int, settings: Any) -> TensorType:
        return operands[operand]

    def reference(
        self, g: torch.Tensor, *operands: torch.Tensor, operand: int, settings: Any
    ) -> torch.Tensor:
        wanted = [operand == 0, operand == 1, False]
        return torch.ops.aten.convolution_backward(g, *operands, None, *settings, wanted)[operand]

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (node.inputs[0], node.inputs[2 - node.params["operand"]]), node.outputs

    def vjp(self, primal: Primal, h: Value, operand: int, settings: Any) -> list[Value | None]:
        """It is linear in the cotangent, and in the operand that it is not the gradient of."""
        g, *factors = primal.inputs
        factors[operand] = h
        other = convolution_backward(g, *factors, operand=1 - operand, settings=settings)
        return [
            convolution(*factors, shape=g.shape, settings=settings),
            *((other, None) if operand else (None, other)),
        ]


matmul = Matmul("matmul")
write_rows = WriteRows("write_rows")
convolution = Convolution("convolution")
convolution_backward = ConvolutionBackward("convolution_backward")


def matmul_into(dtype: torch.dtype, a: Value, b: Value, *addend: Value) -> Value:
    return matmul(a, b, *addend, **({} if dtype is a.dtype else {"dtype": dtype}))


def rounding_of(node: Node) -> Rounding | None:
    return node.params.get("float8") if node.prim is matmul else None


def plain_product(value: Value, uses: Uses | None = None) -> Node | None:
    """The matmul that makes a value, unless it adds, widens, rounds, or has several of these `uses`."""
    node = value.made_by(matmul) if uses is None else uses.sole(value, matmul)
    return node if node and len(node.inputs) == 2 and not node.params else None


def turned_factors(value: Value) -> list[Value] | None:
    """If `value` is the transpose of a plain product, two matrices whose product it is."""
    turn = value.made_by(P.permute)
    product = plain_product(turn.inputs[0]) if turn else None
    return [P.transpose(factor) for factor in reversed(product.inputs)] if product else None
