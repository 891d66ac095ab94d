"""The kernel that multiplies a dense tensor by a number in place, and touches nothing if that is 1."""

from collections.abc import Collection

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.expressions import triton_type
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.skeleton import Skeleton, SkeletonPrinter
from fusionbackend.executors.triton.products.tiles import Tile
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, minimum

# The programs stay and loop, since one for each tile would take long even to find that it has no work.
_TILE, _PROGRAMS_PER_PROCESSOR = Tile(1, 4096, depth=1, warps=4, stages=1), 8


class RescaleKernel(Skeleton):
    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        super().__init__(executor, "rescale", [node], Body(placement, Domain(1, node.output.numel)))

    def generate(self, needed: Collection[Value], processors: int) -> None:
        (node,), printer, width = self.roots, SkeletonPrinter(self.body, _TILE), _TILE.columns
        count, factor = node.output.numel, Matrix.of(node.inputs[1], self.placement)
        self.body.extents[count + width * processors * _PROGRAMS_PER_PROCESSOR] = None
        printer.line(f"factor = tl.load({printer.address(factor.buffer, factor.layout.offset)})")
        steps = f"tl.program_id(0).to(INDEX) * {width}, {printer.index(count)}, tl.num_programs(0) * {width}"
        with printer.block("if factor != 1"), printer.loop(f"range({steps})"):
            places = printer.fresh(f"start + tl.arange(0, {width})")
            mask = "".join(f", mask={each}" for each in printer.below(places, count, width))
            address = f"{printer.address(node.output, 0)} + {places}"
            x = printer.fresh(f"tl.load({address}{mask}).to(factor.dtype)")
            scaled = f"tl.where({x} == 0, 0, {x} * factor).to({triton_type(node.output.dtype)})"
            printer.line(f"tl.store({address}, {scaled}{mask})")
        programs = minimum(ceil_div(count, width), processors * _PROGRAMS_PER_PROCESSOR)
        self.generated = printer.finished(self.name, programs)

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        writer.start_from(node.output, node.inputs[0], may_overwrite=True)
        arguments = self.generated.arguments(writer, self.device)
        writer.attempt(self, self.launcher, self.name, arguments, [node.output])
