"""The kernels of grouped products. Where a factor's rows are picked from a table, its loads pick them."""

from collections.abc import Collection, Sequence

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import ROW
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.skeleton import Skeleton, SkeletonPrinter
from fusionbackend.executors.triton.products.tiles import LARGE, PARTS, PICKING_IN_STEPS
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, minimum
from fusionbackend.lowering.symbolic.sizes import Shape


class _GroupedPrinter(SkeletonPrinter):
    def __init__(self, body: Body, node: Node) -> None:
        picks_in_steps = node.prim is P.listed_outer and node.params["picked"] is not None
        super().__init__(body, PICKING_IN_STEPS if picks_in_steps else LARGE)
        self.node, self.operands = node, [Matrix.of(value, body.placement) for value in node.inputs]

    def listed(self, position: int, *at: str) -> str:
        return f"tl.load({self.pointers_to(self.operands[position], at)}).to(INDEX)"

    def rows_of(self, side: int, rows: str, inside: str) -> tuple[str, str]:
        """Where a factor has these rows, and which of them to load."""
        if self.node.params["picked"] != side:
            return rows, inside
        places = self.fresh(f"tl.load({self.pointers_to(self.operands[-1], [rows])}, {inside}, -1).to(INDEX)")
        return places, f"({places} >= 0)"


def print_grouped(name: str, body: Epilogue, processors: int) -> KernelSource:
    """A program goes through its share of the listed tiles. The rows of no group get sums of zero."""
    node, columns = body.products[0].node, body.domain.columns
    printer, across = _GroupedPrinter(body, node), ceil_div(columns, LARGE.columns)
    (rows, matrices, ends, *_), line, printer.masks_rows = printer.operands, printer.line, True
    terms, count = rows.layout.shape[1], ends.layout.shape[0]
    left = right = None
    # A group may start at any row, and a descriptor's block only at a multiple of 16 bytes.
    if node.params["picked"] is None and rows.lies_in_rows and rows.is_describable:
        left = printer.described(rows, ("top", "start"), (LARGE.rows, LARGE.depth))
    if node.params["transposed"]:
        matrices = matrices.turned
    if stacked := _stacked(matrices):
        right = printer.described(*stacked, (LARGE.depth, LARGE.columns))

    def start_tile() -> None:
        for position, fact in enumerate(("group", "top", "end")):
            line(f"{fact} = {printer.listed(4, '(tile // across)', str(position))}")
        line(f"side = tile % across * {LARGE.columns}")
        printer.start_rows("top", "end")
        printer.start_sums()

    line(f"program, across = tl.program_id(0).to(INDEX), {printer.index(across)}")
    line(f"grouped = {printer.listed(3, printer.grouped(count - 1))} * across")
    with printer.block("for tile in tl.range(program, grouped, tl.num_programs(0), flatten=True)"):
        start_tile()
        places, is_loaded = printer.rows_of(0, ROW, "row_mask")
        side = printer.span("side", LARGE.columns, axis=1)
        with printer.loop(f"range(0, {printer.index(terms)}, {LARGE.depth})"):
            along, down = (printer.span("start", LARGE.depth, axis) for axis in (1, 0))
            inside = [is_loaded, *printer.below(along, terms, LARGE.depth)]
            left = left or printer.loaded(rows, (places, along), inside)
            inside = [*printer.below(down, terms, LARGE.depth), *printer.below(side, columns, LARGE.columns)]
            right = right or printer.loaded(matrices, ("group", down, side), inside)
            line(f"whole = fb.dot_onto({left}, {right}, whole)")
        printer.print_epilogue(PARTS)
    if any(store.buffer is not node.output for store in body.stores):
        last = f"{printer.listed(3, printer.grouped(count))} * across"
        with printer.block(f"for tile in range(grouped + program, {last}, tl.num_programs(0))"):
            start_tile()
            printer.print_epilogue(PARTS)
    return printer.finished(name, minimum(node.inputs[4].shape[0] * across, processors))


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
        printer, (down, across) = _GroupedPrinter(self.body, node), map(ceil_div, sizes, LARGE)
        line = printer.line
        line(f"down, across = {printer.index(down)}, {printer.index(across)}")
        line("program = tl.program_id(0).to(INDEX)")
        line("group = program // across // down")
        line(f"first = {printer.listed(3, 'group')}")
        starts: Sequence[str] = (
            f"program // across % down * {LARGE.rows}",
            f"program % across * {LARGE.columns}",
        )
        line(f"end = first + {printer.listed(4, 'group')}")
        columns = [printer.span(start, count, axis=1) for start, count in zip(starts, LARGE)]
        printer.start_sums()
        with printer.loop(f"range(first, end, {LARGE.depth})"):
            rows, blocks = printer.span("start", LARGE.depth, axis=0), []
            for side, matrix in enumerate(printer.operands[:2]):
                places, is_loaded = printer.rows_of(side, rows, f"({rows} < end)")
                inside = [is_loaded, *printer.below(columns[side], sizes[side], LARGE[side])]
                blocks.append(printer.loaded(matrix, (places, columns[side]), inside))
            line(f"whole = fb.dot_onto({blocks[0]}.T, {blocks[1]}, whole)")
        at = (printer.span(starts[0], LARGE.rows, axis=0), columns[1])
        inside = [each for triple in zip(at, sizes, LARGE) for each in printer.below(*triple)]
        printer.stored(Matrix.of(node.output, self.placement), ("group", *at), inside, "whole")
        self.generated = printer.finished(self.name, node.output.shape[0] * down * across)
