"""A persistent matmul. Each program takes every so-manieth tile, sums it up and runs the epilogue on it."""

from collections.abc import Sequence

from fusionbackend.executors.triton.codegen.body import Store
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, reachable
from fusionbackend.executors.triton.products.epilogue import Epilogue, as_matrix
from fusionbackend.executors.triton.products.matrices import Columns, Matrix
from fusionbackend.executors.triton.products.tiles import DEPTH, Tiling
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, minimum
from fusionbackend.lowering.symbolic.strides import extent

# Tiles are taken in bands of this many rows of them, so that their operands stay in the cache.
_BAND = 8


class ProductPrinter(ExpressionPrinter):
    def __init__(self, body: Epilogue, columns: Sequence[Columns], tiling: Tiling) -> None:
        self._body, self._columns, self._tiling = body, columns, tiling
        self._width = tiling.columns // len(columns)
        self._part = min(tiling.part, self._width)
        sides = zip(body.domain, (tiling.rows, self._width))
        super().__init__(body.terms, *(exact_quotient(size, side) is None for size, side in sides))
        self.has_descriptors = True
        self._matrices: dict[tuple[Matrix, int, int], str] = {}
        self._terms = reachable([store.value for store in body.stores])

    def print(self, name: str, processors: int) -> KernelSource:
        (rows, columns), tiling, line = self._body.domain, self._tiling, self.line
        down, across = ceil_div(rows, tiling.rows), ceil_div(columns, self._width)
        factors = [(self._columns[0].product.left, tiling.rows, DEPTH)]
        factors += [(each.product.right, DEPTH, self._width) for each in self._columns]
        for factor in factors:
            self._describe(*factor)
        line(f"down, across = {self.index(down)}, {self.index(across)}")
        flags = ", flatten=True" * (tiling.is_flat and len(self._columns) == 1)
        with self.block(f"for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0){flags})"):
            line(f"band = tile // ({_BAND} * across) * {_BAND}")
            line(f"height = tl.minimum(down - band, {_BAND})")
            line(f"top = (band + tile % height) * {tiling.rows}")
            line(f"side = tile % ({_BAND} * across) // height * {self._width}")
            if tiling.prefetches:
                self._print_prefetches()
            self._print_sums(factors)
            self._print_epilogue()
        programs = minimum(down * across, processors * tiling.programs)
        return self.source(name, programs, self._body.extents, tiling.warps, True, tiling.stages)

    def _print_sums(self, factors: Sequence[tuple[Matrix, int, int]]) -> None:
        left, *rights = factors
        for position in range(len(rights)):
            self.line(f"whole{position} = tl.zeros([{self._tiling.rows}, {self._width}], tl.float32)")
        with self.loop(f"range(0, {self.index(left[0].layout.shape[1])}, {DEPTH})"):
            self.line(f"left = {self._read(*left, 'top', 'start')}")
            for position, (right, each) in enumerate(zip(rights, self._columns)):
                tile = self._read(*right, "start", f"side + {each.start}")
                self.line(f"whole{position} = fb.dot_onto(left, {tile}, whole{position})")

    def _print_epilogue(self) -> None:
        """In parts, since the registers cannot hold a whole tile of each operand beside the sums."""
        (rows, columns), line, count = self._body.domain, self.line, self._width // self._part
        line(f"{ROW} = top + tl.arange(0, {self._tiling.rows})[:, None].to(INDEX)")
        line(f"row_mask = {ROW} < {self.index(rows)}")
        for position in range(len(self._columns)):
            line(f"parts{position} = fb.parts(whole{position}, {count})")
        with self.block(f"for part in tl.static_range({count})"):
            line(f"first = side + part * {self._part}")
            line(f"{COLUMN} = first + tl.arange(0, {self._part})[None, :].to(INDEX)")
            line(f"column_mask = {COLUMN} < {self.index(columns)}")
            for position in range(len(self._columns)):
                line(f"sums{position} = parts{position}[part]")
            self.note_alignment(columns)
            self.names.update((term, term.data) for term in self._terms if term.op == "tile")
            self.define(self._terms)
            for store in self._body.stores:
                self._store(store)

    def _store(self, store: Store) -> None:
        self.note_alignment(store.offset)
        address = self.address(store.buffer, store.offset)
        self.line(f"tl.store({address}, {self.names[store.value]}{self.mask_argument(store.address)})")

    def _print_prefetches(self) -> None:
        """All programs reach their epilogues together, and would then wait for memory together."""
        for buffer, offset in self._body.loads:
            if matrix := as_matrix(self._body, buffer, offset):
                shape, strides, start = matrix.layout
                facts = ", ".join([self.address(buffer, start), *map(self.index, (*shape, strides[0]))])
                self.line(f"fb.prefetch({facts}, top, side, {self._tiling.rows}, {self._width})")

    def _describe(self, matrix: Matrix, height: int, width: int) -> str:
        if not matrix.lies_in_rows:
            return self._describe(matrix.turned, width, height)
        if (matrix, height, width) not in self._matrices:
            shape, strides, offset = matrix.layout
            self._body.extents[offset + extent(shape, strides)] = None
            sizes = ", ".join(map(self.index, (*shape, strides[0])))
            first = self.address(matrix.buffer, offset)
            described = self.fresh(f"fb.matrix({first}, {sizes}, {height}, {width}, DESCRIPTORS)")
            self._matrices[matrix, height, width] = described
        return self._matrices[matrix, height, width]

    def _read(self, matrix: Matrix, height: int, width: int, row: str, column: str) -> str:
        if not matrix.lies_in_rows:
            return f"{self._read(matrix.turned, width, height, column, row)}.T"
        tiles = self._describe(matrix, height, width)
        return f"fb.read({tiles}, {row}, {column}, {height}, {width}, DESCRIPTORS)"
