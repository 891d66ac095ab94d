"""Runs the programs that nodes hold, each as a pass of its own that is planned once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fusionbackend.executors.interface import Cache, Executor, Layouts, LibraryCall, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.runtime.plan import InnerPass, LaunchFailed
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program
from fusionbackend.lowering.symbolic.sizes import Shape, Size

if TYPE_CHECKING:
    from fusionbackend.executors.planning.planner import CompiledPass

Compiler = Callable[[Program, Sequence[Shape | None]], "CompiledPass"]


class _Passes(Layouts):
    """A body's results lie as its plan has them, so asking for their strides compiles it."""

    def __init__(self, compile: Compiler) -> None:
        self._compile = compile
        self._known: dict[object, tuple[CompiledPass, InnerPass]] = {}

    def of(self, node: Node, operands: Sequence[Shape | None]) -> list[tuple[CompiledPass, InnerPass]]:
        strides = tuple(operands[node.prim is P.branch :])
        for body in node.programs:
            if (body, strides) not in self._known:
                compiled = self._compile(body, strides)
                self._known[body, strides] = compiled, InnerPass(compiled.plan, compiled.rescue)
        return [self._known[body, strides] for body in node.programs]

    def results(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        return [strides or () for strides in self.of(node, operands)[0][0].plan.output_strides]


class _NestedCall(LibraryCall):
    def __init__(self, executor: NestedExecutor, node: Node, placement: Placement) -> None:
        super().__init__(executor, node, placement)
        self.passes = executor.passes.of(node, [placement.strides_of(x) for x in node.inputs])
        steps = [step for compiled, _ in self.passes for step in compiled.plan.steps]
        inner = next(filter(None, (step.obstacle for step in steps)), None)
        self.obstacle = "it waits for a condition" if node.prim is P.branch else inner

    @property
    def is_capturable(self) -> bool:
        return True

    @property
    def is_ordered(self) -> bool:
        return any(part.is_ordered for part in self.parts)

    @property
    def parts(self) -> Sequence[Region]:
        return [part for compiled, _ in self.passes for region in compiled.regions for part in region.parts]

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        operands = list(map(writer.operand, node.inputs))
        functions = [inner for _, inner in self.passes]
        if node.prim is P.branch:
            function: Any = _choose
            operands[:1] = [operands[0], *(writer.bind(each, "inner") for each in functions)]
        else:
            (function,) = functions
        arguments = ", ".join([*operands, *self.passes[0][0].plan.symbols])
        writer.attempt(self, function, "inner", arguments, node.outputs, returned=True, catching=LaunchFailed)
        for value in node.outputs:  # Some may share memory.
            writer.protect(value)


def _choose(test: Any, then: InnerPass, otherwise: InnerPass, *arguments: Any) -> list[Any]:
    return (then if test else otherwise)(*arguments)


class NestedExecutor(Executor):
    name = "nested"
    fuses = False

    def __init__(self, cache: Cache, compile: Compiler) -> None:
        super().__init__(cache)
        self.layouts = self.passes = _Passes(compile)

    def claims(self, node: Node) -> bool:
        return node.prim is P.routine or node.prim is P.branch

    def picoseconds(self, region: Region, moved_bytes: Size) -> Size:
        assert isinstance(region, _NestedCall)
        return region.passes[0][0].plan.picoseconds

    def region(self, root: Node, placement: Placement) -> Region:
        return _NestedCall(self, root, placement)
