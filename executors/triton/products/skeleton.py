"""What all generated matmuls share: their place in a plan, the loads of their factors, and their epilogue."""

import abc
from collections.abc import Collection, Sequence

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.codegen.body import Body, Store
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, reachable
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.executors.triton.products.epilogue import SUMS
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.tiles import Tile
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.symbolic.strides import extent


def reads_of(part: Node | Region, placement: Placement) -> Collection[Value]:
    return dict.fromkeys(map(placement.buffer_of, part.inputs)) if isinstance(part, Node) else part.reads


class Skeleton(Region):
    launcher: Launcher
    generated: KernelSource

    def __init__(self, executor: Executor, name: str, parts: Sequence[Node | Region], body: Body) -> None:
        """It does the work of `parts`, products and kernels in the order in which they would run."""
        self.executor, self.name, self.body, self.placement = executor, name, body, body.placement
        self.roots = [root for part in parts for root in ([part] if isinstance(part, Node) else part.roots)]
        self.device = self.roots[0].output.device
        self.reads = {
            x: None for part in parts for x in reads_of(part, body.placement) if x.node not in self.roots
        }
        body.nodes.update(dict.fromkeys(self.roots))

    @property
    def nodes(self) -> Sequence[Node]:
        return list(self.body.nodes)

    @property
    def source(self) -> str | None:
        return self.generated.code.text(self.name) if hasattr(self, "generated") else None

    @abc.abstractmethod
    def generate(self, needed: Collection[Value], processors: int) -> None: ...

    def emit(self, writer: FunctionWriter) -> None:
        results = [value for value in self.writes if value in self.generated.buffers]
        for value in results:
            writer.allocate(value)
        writer.attempt(self, self.launcher, self.name, self.generated.arguments(writer, self.device), results)


class SkeletonPrinter(ExpressionPrinter):
    def __init__(self, body: Body, tile: Tile) -> None:
        super().__init__(body.terms, *(exact_quotient(*pair) is None for pair in zip(body.domain, tile)))
        self.body, self.tile = body, tile

    def turn_to(self, body: Body) -> None:
        """Go on with another body that has the same rows."""
        body.extents.update(self.body.extents)
        self.body, self.terms = body, body.terms
        self.masks_columns = exact_quotient(body.domain.columns, self.tile.columns) is None

    def finished(self, name: str, programs: Size) -> KernelSource:
        tile = self.tile
        return self.source(name, programs, self.body.extents, tile.warps, True, tile.stages, tile.registers)

    def start_sums(self, name: str = "whole") -> None:
        self.line(f"{name} = tl.zeros([{self.tile.rows}, {self.tile.columns}], tl.float32)")

    def start_rows(self, top: str, end: str, count: int | None = None) -> None:
        self.line(f"{ROW} = {top} + tl.arange(0, {count or self.tile.rows})[:, None].to(INDEX)")
        self.line(f"row_mask = {ROW} < {end}")

    def described(self, matrix: Matrix, at: tuple[str, ...], block: tuple[int, ...]) -> str:
        """Describe a factor, and return the expression for its block at a place."""
        if not matrix.lies_in_rows:
            return f"{self.described(matrix.turned, at[::-1], block[::-1])}.T"
        shape, strides, offset = matrix.layout
        self.body.extents[offset + extent(shape, strides)] = None
        self.has_descriptors = True
        facts = ", ".join([self.address(matrix.buffer, offset), *map(self.index, (*shape, strides[0]))])
        constants = f"{block[0]}, {block[1]}, DESCRIPTORS"
        return f"fb.read({self.fresh(f'fb.matrix({facts}, {constants})')}, {', '.join(at)}, {constants})"

    def span(self, start: str, count: int, axis: int) -> str:
        """Coordinates from `start` on, down a tile or across it."""
        return self.fresh(f"{start} + tl.arange(0, {count})[{('None, :', ':, None')[axis == 0]}].to(INDEX)")

    def below(self, coordinates: str, size: Size, block: int) -> list[str]:
        """The condition that keeps blocks within a size, if one is needed."""
        self.note_alignment(size)
        return [f"({coordinates} < {self.index(size)})"] * (exact_quotient(size, block) is None)

    def pointers_to(self, matrix: Matrix, at: Sequence[str]) -> str:
        shape, strides, offset = matrix.layout
        self.body.extents[offset + extent(shape, strides)] = None
        for size in (offset, *strides):
            self.note_alignment(size)
        steps = (f"{each} * {self.grouped(stride)}" for each, stride in zip(at, strides, strict=True))
        return " + ".join([self.address(matrix.buffer, offset), *steps])

    def loaded(self, matrix: Matrix, at: Sequence[str], conditions: Sequence[str]) -> str:
        """A block of a factor with any strides. It is zero where a condition fails."""
        masking = f", {' & '.join(conditions)}, 0.0" if conditions else ""
        return self.fresh(f"tl.load({self.pointers_to(matrix, at)}{masking})")

    def stored(self, matrix: Matrix, at: Sequence[str], conditions: Sequence[str], value: str) -> None:
        masking = f", {' & '.join(conditions)}" if conditions else ""
        self.line(f"tl.store({self.pointers_to(matrix, at)}, {value}{masking})")

    def print_epilogue(self, parts: int, in_each_part: Sequence[str] = (), right: str | None = None) -> None:
        """Finish the tile `whole`, whose rows have been started, from column `side` up to `right`."""
        columns, stores, line = self.body.domain.columns, self.body.stores, self.line
        width = self.tile.columns // parts
        self.note_alignment(columns)
        line(f"parts = fb.parts(whole, {parts})")
        with self.block(f"for part in tl.static_range({parts})"):
            line(f"{COLUMN} = side + part * {width} + tl.arange(0, {width})[None, :].to(INDEX)")
            line(f"column_mask = {COLUMN} < {right or self.index(columns)}")
            for statement in (f"{SUMS[0]} = parts[part]", *in_each_part):
                line(statement)
            terms = reachable(store.value for store in stores)
            self.names.update((term, term.data) for term in terms if term.op == "tile")
            self.define(terms)
            for store in stores:
                self.print_store(store)

    def print_store(self, store: Store) -> None:
        self.note_alignment(store.offset)
        address = self.address(store.buffer, store.offset)
        self.line(f"tl.store({address}, {self.names[store.value]}{self.mask_argument(store.address)})")
