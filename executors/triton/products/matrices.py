"""A matmul's operands and result as they lie in memory."""

from __future__ import annotations

from typing import NamedTuple

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.sizes import Shape, Size, terms_of

_ALIGNMENT = 16


def _turned(sizes: Shape) -> Shape:
    return (*sizes[:-2], sizes[-1], sizes[-2])


class Matrix(NamedTuple):
    buffer: Value
    layout: Strided

    @staticmethod
    def of(value: Value, placement: Placement) -> Matrix:
        if value in placement.buffers:
            return Matrix(value, Strided(value.shape, placement.buffers[value] or ()))
        return Matrix(*placement.views[value])

    @property
    def turned(self) -> Matrix:
        shape, strides, offset = self.layout
        return Matrix(self.buffer, Strided(_turned(shape), _turned(strides), offset))

    @property
    def lies_in_rows(self) -> bool:
        return self.layout.strides[1] == 1

    @property
    def is_describable(self) -> bool:
        """Whether a descriptor can copy its tiles, at any value of the symbolic sizes."""
        _, (step, inner), offset = (self if self.lies_in_rows else self.turned).layout
        return inner == 1 and step != 0 and self._is_aligned(step) and self._is_aligned(offset)

    def _is_aligned(self, elements: Size) -> bool:
        return all(factor * self.buffer.dtype.itemsize % _ALIGNMENT == 0 for _, factor in terms_of(elements))


class Product(NamedTuple):
    """`out = left @ right`, transposed if need be so that `out` lies in rows."""

    node: Node
    left: Matrix
    right: Matrix
    out: Matrix
    is_turned: bool

    @staticmethod
    def of(node: Node, placement: Placement) -> Product:
        left, right, out = (Matrix.of(value, placement) for value in (*node.inputs[:2], node.output))
        if out.lies_in_rows or node.prim is not P.matmul:
            return Product(node, left, right, out, False)
        return Product(node, right.turned, left.turned, out.turned, True)

    @property
    def is_describable(self) -> bool:
        return self.left.is_describable and self.right.is_describable
