"""Products of a large 16-bit matrix and a thin float32 one, with float32's accuracy on tensor cores."""

import enum
from collections.abc import Sequence

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primitive, TensorType, Value, require
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.prims.pointwise import Pointwise


class Piece(enum.IntEnum):
    """The first three are bfloat16 numbers that add up to a float32 one. All but the first are finite."""

    HIGH = 0
    MIDDLE = 1
    LOW = 2
    # Zero where `HIGH` is not finite, so that a small piece of the other factor makes no NaN of it.
    FINITE_HIGH = 3


def _piece(x: torch.Tensor, kind: torch.Tensor) -> torch.Tensor:
    finite, largest = x.where(x.isfinite(), 0), torch.finfo(torch.bfloat16).max
    high = finite.clamp(-largest, largest).bfloat16().float()
    middle = (finite - high).bfloat16().float()
    small = middle.where(kind == Piece.MIDDLE, finite - high - middle)
    return high.where(x.isfinite(), x).where(kind == Piece.HIGH, high.where(kind == Piece.FINITE_HIGH, small))


def pieces_of(x: Value, dim: int, kinds: Sequence[Piece]) -> Value:
    """These pieces of each element, along a new dimension."""
    x = P.reshape(x, shape=(*x.shape[:dim], 1, *x.shape[dim:]))
    x = P.broadcast_to(x, P.replaced(x.shape, dim, len(kinds)))
    places = P.positions(x, dim)
    kind = P.full_like(x, float(kinds[0]), places.shape)
    for place in range(1, len(kinds)):
        kind = P.where(P.eq(places, place), float(kinds[place]), kind)
    return P.convert(piece(x, kind), torch.bfloat16)


class ThinProduct(Primitive):
    """`large.float() @ thin`. Gradients go through the matmul that it stands in for."""

    kind = Kind.LIBRARY

    def infer(self, large: TensorType, thin: TensorType) -> TensorType:
        require(large.dtype in LOW_PRECISION and len(large.shape) == 2, "the first operand does not fit")
        return P.matmul.infer(large.with_dtype(torch.float32), thin)

    def reference(self, large: torch.Tensor, thin: torch.Tensor) -> torch.Tensor:
        return large.float() @ thin

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class PartialProducts(ThinProduct):
    """`parts` matrices that add up to a thin product, whose thin factor comes as its three pieces."""

    def infer(self, large: TensorType, thin: TensorType, parts: int) -> TensorType:  # type: ignore[override]
        require(thin.dtype is torch.bfloat16 and thin.shape[1:2] == (3,), "the pieces do not fit")
        whole = super().infer(large, thin.with_shape(thin.shape[::2]).with_dtype(torch.float32))
        return whole.with_shape((parts, *whole.shape))

    def reference(self, large: torch.Tensor, thin: torch.Tensor, parts: int) -> torch.Tensor:  # type: ignore[override]
        whole = super().reference(large, thin.float().sum(1))
        return torch.cat([whole[None], whole.new_zeros(parts - 1, *whole.shape)])


piece = Pointwise("piece", _piece)
thin_product = ThinProduct("thin_product")
partial_products = PartialProducts("partial_products")
