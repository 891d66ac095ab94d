"""The kernel of a thin product, which reads the large factor once and multiplies it by each piece."""

from collections.abc import Collection

import torch

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.terms import ROW
from fusionbackend.executors.triton.products import tiles
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.skeleton import Skeleton, SkeletonPrinter
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, row_major_strides
from fusionbackend.lowering.symbolic.sizes import hint

# The rows of the pieces start at multiples of 16 bytes.
_ALIGNED_LENGTH = 8


def in_parts(large: Value, thin: Value, *, processors: int) -> Value:
    (rows, terms), columns = large.shape, hint(thin.shape[1])
    padded = P.pad(thin, 1, 0, -columns % _ALIGNED_LENGTH)
    pieces = P.pieces_of(padded, 1, (P.Piece.HIGH, P.Piece.MIDDLE, P.Piece.LOW))
    pieces = P.copy(pieces, strides=row_major_strides(pieces.shape))
    parts = tiles.thin_parts(hint(rows), hint(terms), columns, processors)
    total = P.sum(P.partial_products(large, pieces, parts=parts), dims=(0,))
    return P.narrow(P.reshape(total, shape=total.shape[1:]), 1, 0, columns)


class ThinKernel(Skeleton):
    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        super().__init__(executor, "thin_matmul", [node], Body(placement, Domain(*node.output.shape[1:])))

    def generate(self, needed: Collection[Value], processors: int) -> None:
        (node,), (rows, columns) = self.roots, self.body.domain
        large, pieces, out = (Matrix.of(value, self.placement) for value in (*node.inputs, node.output))
        tile, terms, parts = tiles.for_thin(hint(columns)), large.layout.shape[1], node.params["parts"]
        printer, across = SkeletonPrinter(self.body, tile), ceil_div(columns, tile.columns)
        line, steps = printer.line, ceil_div(terms, tile.depth)
        line(f"program, down = tl.program_id(0).to(INDEX), {printer.index(ceil_div(rows, tile.rows))}")
        line(f"part = program // {across} // down")
        printer.start_rows(f"program // {across} % down * {tile.rows}", printer.index(rows))
        side = printer.span(f"program % {across} * {tile.columns}", tile.columns, axis=1)
        printer.note_alignment(rows)
        on_rows, on_columns = ["row_mask"] * printer.masks_rows, printer.below(side, columns, tile.columns)
        printer.start_sums("negated")
        printer.start_sums("rest")
        with printer.block(f"for step in range(part, {printer.index(steps)}, {parts})"):
            along, down = (printer.span(f"step * {tile.depth}", tile.depth, axis) for axis in (1, 0))
            x = printer.loaded(large, (ROW, along), [*on_rows, *printer.below(along, terms, tile.depth)])
            inside = [*printer.below(down, terms, tile.depth), *on_columns]
            high, middle, low = (printer.loaded(pieces, (down, str(i), side), inside) for i in range(3))
            if node.inputs[0].dtype is torch.float16:  # Two bfloat16 numbers add up to it.
                whole, x = x, printer.fresh(f"{x}.to(tl.float32).to(tl.bfloat16)")
                rest = printer.fresh(f"({whole}.to(tl.float32) - {x}.to(tl.float32)).to(tl.bfloat16)")
                line(f"rest = fb.dot_onto({rest}, {high}, fb.dot_onto({rest}, {middle}, rest))")
            # Tensor cores round their running sums towards zero. Triton would move an addition into them.
            line(f"negated -= fb.dot({x}, {high})")
            line(f"rest = fb.dot_onto({x}, {middle}, fb.dot_onto({x}, {low}, rest))")
        # An infinity makes NaN of the small pieces' products.
        total = 'tl.where(tl.abs(negated) < float("inf"), rest, 0.0) - negated'
        printer.stored(out, ("part", ROW, side), [*on_rows, *on_columns], total)
        self.generated = printer.finished(self.name, parts * ceil_div(rows, tile.rows) * across)
