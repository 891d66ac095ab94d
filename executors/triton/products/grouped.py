"""The kernels of grouped products. Where a factor's rows are picked from a table, its loads pick them."""

import contextlib
from collections.abc import Collection, Sequence

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.persistent import TilePrinter
from fusionbackend.executors.triton.products.skeleton import Skeleton, SkeletonPrinter
from fusionbackend.executors.triton.products.tiles import LARGE, STAGES_FOR_PICKING, for_groups
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient
from fusionbackend.lowering.symbolic.sizes import Shape

# What float32 factors are cut into. Tensor cores read TF32 pieces in only one layout, which gradients lack.
_PIECES = "bf16x6"


class _Lists:
    """Reads the lists among the operands of a grouped product."""

    def __init__(self, printer: SkeletonPrinter, node: Node) -> None:
        self._printer, self._picked = printer, node.params["picked"]
        self.operands = [Matrix.of(value, printer.body.placement) for value in node.inputs]

    def entry(self, position: int, *at: str) -> str:
        return f"tl.load({self._printer.pointers_to(self.operands[position], at)}).to(INDEX)"

    def rows_of(self, side: int, rows: str, inside: str) -> tuple[str, str]:
        """Where a factor has these rows, and which of them to load."""
        if self._picked != side:
            return rows, inside
        pointers = self._printer.pointers_to(self.operands[-1], [rows])
        places = self._printer.fresh(f"tl.load({pointers}, {inside}, -1).to(INDEX)")
        return places, f"({places} >= 0)"


def print_grouped(name: str, body: Epilogue, processors: int) -> KernelSource:
    """A program goes through its share of the listed tiles. The rows of no group get sums of zero."""
    node, columns, printer = body.products[0].node, body.domain.columns, TilePrinter(body)
    lists, line, printer.masks_rows = _Lists(printer, node), printer.line, True
    rows, matrices, ends, *_ = lists.operands
    terms, count = rows.layout.shape[1], ends.layout.shape[0]
    (height, width, depth, *_), left, right = body.tile, None, None
    # A group may start at any row, and a descriptor's block only at a multiple of 16 bytes.
    if node.params["picked"] is None and rows.lies_in_rows and rows.is_describable:
        left = printer.described(rows, ("top", "start"), (height, depth))
    if node.params["transposed"]:
        matrices = matrices.turned
    if stacked := _stacked(matrices):
        right = printer.described(*stacked, (depth, width))

    def listed_tile() -> contextlib.AbstractContextManager[None]:
        for position, fact in enumerate(("group", "top", "end")):
            line(f"{fact} = {lists.entry(4, '(tile // across)', str(position))}")
        return printer.tile_at("tile % across")

    line(f"first, across = tl.program_id(0).to(INDEX), {printer.index(printer.across)}")
    line(f"grouped = {lists.entry(3, printer.grouped(count - 1))} * across")
    with printer.tiles_up_to("grouped"), listed_tile():
        own, side = printer.span("top", height, axis=0), printer.span("side", width, axis=1)
        places, is_loaded = lists.rows_of(0, own, printer.fresh(f"{own} < end"))
        with printer.loop(f"range(0, {printer.index(terms)}, {depth})"):
            along, down = (printer.span("start", depth, axis) for axis in (1, 0))
            inside = [is_loaded, *printer.below(along, terms, depth)]
            left = left or printer.loaded(rows, (places, along), inside)
            inside = [*printer.below(down, terms, depth)]
            printer.note_alignment(columns)
            inside += [f"({side} < {printer.index(columns)})"] * printer.masks_columns
            right = right or printer.loaded(matrices, ("group", down, side), inside)
            line(f"whole = fb.dot_onto({left}, {right}, whole, {_PIECES!r})")
    if any(store.buffer is not node.output for store in (*body.stores, *body.later)):
        line("first += grouped")
        last = f"{lists.entry(3, printer.grouped(count))} * across"
        with printer.tiles_up_to(last, is_multiplied=False), listed_tile():
            pass
    return printer.spread_over(name, node.inputs[4].shape[0] * printer.across, processors)


def _stacked(matrices: Matrix) -> tuple[Matrix, tuple[str, str]] | None:
    """All groups' matrices as one that a descriptor can read, and where a step's block starts in it."""
    (count, terms, columns), (step, *strides), offset = matrices.layout
    if not (isinstance(terms, int) and isinstance(columns, int)):
        return None
    shape: Shape
    # A block that reaches into the next matrix may do so only with columns that are not stored.
    if step == columns * strides[1] and strides[0] == 1:
        shape, at = (terms, count * columns), ("start", f"group * {columns} + side")
    elif step == terms * strides[0] and exact_quotient(terms, LARGE.depth) is not None:
        shape, at = (count * terms, columns), (f"group * {terms} + start", "side")
    else:
        return None
    whole = Matrix(matrices.buffer, Strided(shape, tuple(strides), offset))
    return (whole, at) if whole.is_describable else None


class OuterKernel(Skeleton):
    """A program takes one tile of one group's matrix, and goes down that group's rows."""

    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        super().__init__(executor, "grouped_outer", [node], Body(placement, Domain(*node.output.shape[1:])))

    def generate(self, needed: Collection[Value], processors: int) -> None:
        (node,), sizes = self.roots, self.body.domain
        tile = for_groups(node.output.dtype)
        tile = tile if node.params["picked"] is None else tile._replace(stages=STAGES_FOR_PICKING)
        printer = SkeletonPrinter(self.body, tile)
        lists, line, (down, across) = _Lists(printer, node), printer.line, map(ceil_div, sizes, tile)
        line(f"down, across = {printer.index(down)}, {printer.index(across)}")
        line("program = tl.program_id(0).to(INDEX)")
        line("group = program // across // down")
        line(f"first = {lists.entry(3, 'group')}")
        starts: Sequence[str] = (
            f"program // across % down * {tile.rows}",
            f"program % across * {tile.columns}",
        )
        line(f"end = first + {lists.entry(4, 'group')}")
        columns = [printer.span(start, count, axis=1) for start, count in zip(starts, tile)]
        printer.start_sums()
        with printer.loop(f"range(first, end, {tile.depth})"):
            rows, blocks = printer.span("start", tile.depth, axis=0), []
            for side, matrix in enumerate(lists.operands[:2]):
                places, is_loaded = lists.rows_of(side, rows, f"({rows} < end)")
                inside = [is_loaded, *printer.below(columns[side], sizes[side], tile[side])]
                blocks.append(printer.loaded(matrix, (places, columns[side]), inside))
            line(f"whole = fb.dot_onto({blocks[0]}.T, {blocks[1]}, whole, {_PIECES!r})")
        at = (printer.span(starts[0], tile.rows, axis=0), columns[1])
        inside = [each for triple in zip(at, sizes, tile) for each in printer.below(*triple)]
        printer.stored(Matrix.of(node.output, self.placement), ("group", *at), inside, "whole")
        self.generated = printer.finished(self.name, node.output.shape[0] * down * across)
