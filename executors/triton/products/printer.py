"""A persistent matmul: a program goes through its share of the tiles, and finishes each by the epilogue."""

from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, reachable
from fusionbackend.executors.triton.products.epilogue import SUMS, Epilogue
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, minimum
from fusionbackend.lowering.symbolic.strides import extent

# A tile, and how many terms of its sums a step takes. Measured on an H100.
ROWS, COLUMNS, _DEPTH = 128, 256, 64
_WARPS, _STAGES = 8, 3
# The registers cannot hold a whole tile of each operand of the epilogue beside the sums.
_PARTS = 4
# Tiles are taken in bands of this many rows of them, so that their operands stay in the cache.
_BAND = 8


class ProductPrinter(ExpressionPrinter):
    def __init__(self, body: Epilogue) -> None:
        is_ragged = (exact_quotient(size, side) is None for size, side in zip(body.domain, (ROWS, COLUMNS)))
        super().__init__(body.terms, *is_ragged)
        self._body, self.has_descriptors = body, True

    def print(self, name: str, processors: int) -> KernelSource:
        (rows, columns), product, line = self._body.domain, self._body.product, self.line
        down, across = ceil_div(rows, ROWS), ceil_div(columns, COLUMNS)
        left = self._reader(product.left, ("top", "start"), (ROWS, _DEPTH))
        right = self._reader(product.right, ("start", "side"), (_DEPTH, COLUMNS))
        line(f"down, across = {self.index(down)}, {self.index(across)}")
        # As one loop, the first loads of a tile start before the epilogue of the one before.
        with self.block(
            "for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True)"
        ):
            line(f"band = tile // ({_BAND} * across) * {_BAND}")
            line(f"height = tl.minimum(down - band, {_BAND})")
            line(f"top = (band + tile % height) * {ROWS}")
            line(f"side = tile % ({_BAND} * across) // height * {COLUMNS}")
            line(f"whole = tl.zeros([{ROWS}, {COLUMNS}], tl.float32)")
            with self.loop(f"range(0, {self.index(product.left.layout.shape[1])}, {_DEPTH})"):
                line(f"whole = fb.dot_onto({left}, {right}, whole)")
            self._print_epilogue()
        return self.source(
            name, minimum(down * across, processors), self._body.extents, _WARPS, True, _STAGES
        )

    def _reader(self, matrix: Matrix, at: tuple[str, ...], block: tuple[int, ...]) -> str:
        """Describe a factor, and return the expression for its block at a place."""
        if not matrix.lies_in_rows:
            return f"{self._reader(matrix.turned, at[::-1], block[::-1])}.T"
        shape, strides, offset = matrix.layout
        self._body.extents[offset + extent(shape, strides)] = None
        facts = ", ".join([self.address(matrix.buffer, offset), *map(self.index, (*shape, strides[0]))])
        constants = f"{block[0]}, {block[1]}, DESCRIPTORS"
        return f"fb.read({self.fresh(f'fb.matrix({facts}, {constants})')}, {', '.join(at)}, {constants})"

    def _print_epilogue(self) -> None:
        (rows, columns), stores, line = self._body.domain, self._body.stores, self.line
        width = COLUMNS // _PARTS
        self.note_alignment(columns)
        line(f"{ROW} = top + tl.arange(0, {ROWS})[:, None].to(INDEX)")
        line(f"row_mask = {ROW} < {self.index(rows)}")
        line(f"parts = fb.parts(whole, {_PARTS})")
        with self.block(f"for part in tl.static_range({_PARTS})"):
            line(f"{COLUMN} = side + part * {width} + tl.arange(0, {width})[None, :].to(INDEX)")
            line(f"column_mask = {COLUMN} < {self.index(columns)}")
            line(f"{SUMS} = parts[part]")
            terms = reachable(store.value for store in stores)
            self.names.update((term, term.data) for term in terms if term.op == "tile")
            self.define(terms)
            for store in stores:
                self.note_alignment(store.offset)
                address = self.address(store.buffer, store.offset)
                line(f"tl.store({address}, {self.names[store.value]}{self.mask_argument(store.address)})")
