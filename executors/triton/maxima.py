"""Takes the maxima behind float8 scales in two stages, so that they join other kernels and fill the GPU."""

import math
from collections.abc import Mapping, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import memory_order

# A shorter piece of a row would leave too many partial maxima, and a longer one holds too many registers.
_SHORTEST_PIECE, _LONGEST_PIECE = 256, 4096
# Columns are cut into as many parts as the second stage can write out, if each then has enough rows.
_COLUMN_PARTS, _LEAST_ROWS = 16, 64


class ScaleMaxima:
    def __init__(self, program: Program) -> None:
        self._has_float8 = any(node.prim is P.scaled_matmul for node in program.nodes)
        # The values that follow from a reduction, as a norm's result does. Their kernels hold whole rows.
        self._normalised: set[Value] = set()
        for node in program.nodes if self._has_float8 else ():
            follows = node.prim.kind is not Kind.LIBRARY and not self._normalised.isdisjoint(node.inputs)
            if follows or (node.prim.kind is Kind.REDUCTION and node.output.dtype.is_floating_point):
                self._normalised.update(node.outputs)

    def of_rows(self, node: Node, operands: Sequence[Value], natural: Mapping[Value, Shape]) -> Value | None:
        """For the maximum of a whole matrix, those of its rows, which the kernel that makes it can find."""
        if not (self._has_float8 and node.prim is P.amax and node.output.numel == 1):
            return None
        x = P.permute(operands[0], dims=memory_order(operands[0].shape, natural[node.inputs[0]]))
        width = x.shape[-1]
        if not isinstance(width, int) or width == x.numel or width < 2:
            return None
        piece = math.gcd(width, _LONGEST_PIECE)
        if width > _LONGEST_PIECE and piece >= _SHORTEST_PIECE and node.inputs[0] not in self._normalised:
            width = piece
        count = floor_div(x.numel, width)
        return P.reshape(P.amax(P.reshape(x, shape=(count, width)), dims=(1,)), shape=(1, count))

    def least_parts(self, node: Node, strides: Shape) -> int:
        """For the maxima of a matrix's columns. Whole columns would give few programs, with narrow loads."""
        x = node.inputs[0]
        if not (self._has_float8 and node.prim is P.amax and x.rank == 2):
            return 1
        down = memory_order(x.shape, strides)[0]
        is_tall = hint(x.shape[down]) >= _COLUMN_PARTS * _LEAST_ROWS
        return _COLUMN_PARTS if node.params["dims"] == (down,) and is_tall else 1
