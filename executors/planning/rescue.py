"""Hands a region to the next executor, when it fails to compile or in the middle of a call.

A launch that fails has written nothing, so there is nothing to undo.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import Attempt, FunctionWriter
from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Node, Program, Value, ancestry
from fusionbackend.lowering.ir.rewriting import Copier
from fusionbackend.lowering.symbolic.sizes import Shape

# Reports a region's failure, and compiles a program with the executors that come after its own.
HandOver = Callable[[Region, Exception, Program, Sequence[Shape | None]], PassFunction]


class Rescue:
    def __init__(self, writer: FunctionWriter, hand_over: HandOver) -> None:
        self._writer = writer
        self._hand_over = hand_over
        self._replacements: dict[int, PassFunction] = {}

    def __call__(self, index: int, error: Exception, arguments: list[Any]) -> list[Any]:
        if index not in self._replacements:
            attempt, placement = self._writer.attempts[index], self._writer.placement
            raise_unless_executors_fault(error, attempt.results[0].device)
            strides = [placement.buffers[value] for value in attempt.region.reads]
            self._replacements[index] = self._hand_over(
                attempt.region, error, as_program(attempt, placement), strides
            )
        return self._replacements[index](arguments)


class Replacement(Region):
    """Another executor's function, from the region's reads to its `results`, in the region's place."""

    def __init__(
        self, executor: Executor, original: Region, results: Sequence[Value], function: Callable[..., Any]
    ) -> None:
        self.executor = executor
        self.name, self.roots, self.reads = original.name, original.roots, original.reads
        self.results = results
        self.function = function
        self._original = original

    @property
    def nodes(self) -> Sequence[Node]:
        return self._original.nodes

    def arguments(self, writer: FunctionWriter) -> str:
        return ", ".join([*map(writer.operand, self.reads), *writer.symbols])

    def emit(self, writer: FunctionWriter) -> None:
        call = f"{writer.bind(self.function, self.name)}([{self.arguments(writer)}])"
        writer.line(f"[{writer.receive(self.results)}] = {call}")


def raise_unless_executors_fault(error: Exception, device: torch.device | None) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if "out of memory" in str(error):  # A library has wrapped the allocator's error in its own.
        raise torch.OutOfMemoryError(str(error)) from error
    if device and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        # After a failed device assertion every launch fails. This raises that error instead.
        torch.cuda.synchronize(device)


def as_program(attempt: Attempt, placement: Placement) -> Program:
    """A region as a program from its reads to its results."""
    copier = Copier(Builder(values_only=True))
    copier.add_inputs(attempt.region.reads)
    builder, values = copier.builder, copier.values
    for node in ancestry(attempt.region.roots, placement.buffers):
        # A buffer that the region does not read lies under a branch that is never taken.
        values.update((x, P.full(builder, 0, x.type)) for x in node.inputs if x not in values)
        copier.add(node)
    results = [(values[value], placement.buffers[value]) for value in attempt.results]
    outputs = [value if strides is None else P.copy(value, strides=strides) for value, strides in results]
    return builder.finish(outputs, placement.program.symbols + placement.program.found_symbols)
