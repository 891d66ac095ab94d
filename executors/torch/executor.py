"""Runs each primitive through its torch reference, and matmuls straight into their buffers."""

from collections.abc import Sequence, Set

import torch

from fusionbackend.executors.codegen import FunctionWriter
from fusionbackend.executors.interface import Executor, LibraryCall, Region
from fusionbackend.executors.placement import Placement
from fusionbackend.executors.torch.padding import pad_matmuls
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.sizes import Shape
from fusionbackend.lowering.strides import with_strides


class TorchCall(LibraryCall):
    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        if node.prim is P.matmul:
            _emit_matmul(node, writer)
            return
        arguments = [writer.operand(operand) for operand in node.inputs]
        arguments += [f"{key}={writer.literal(value)}" for key, value in node.params.items()]
        call = f"{writer.bind(node.prim.reference, node.prim.name)}({', '.join(arguments)})"
        if node.prim.kind is Kind.VIEW:
            writer.line(f"{writer.allocate(node.output)}.copy_({call})")
            return
        writer.line(f"{writer.receive(node.outputs)} = {call}")
        for value in node.outputs:
            # The plan's strides are a forecast. Where torch chose others, a copy makes them true.
            if strides := writer.placement.buffers[value]:
                name, fix = writer.name(value), writer.bind(with_strides, "with_strides")
                writer.line(f"{name} = {fix}({name}, {writer.literal(strides)})")


def _emit_matmul(node: Node, writer: FunctionWriter) -> None:
    a, b, *addend = node.inputs
    operands = [*(_addend(value, writer) for value in addend), writer.operand(a), writer.operand(b)]
    function = [["mm", "addmm"], ["bmm", "baddbmm"]][a.rank - 2][len(addend)]
    out = writer.allocate(node.output)
    writer.line(f"{writer.bind(getattr(torch, function), function)}({', '.join(operands)}, out={out})")


def _addend(value: Value, writer: FunctionWriter) -> str:
    """cuBLAS adds a bias in the matmul's epilogue only if it is given as a vector."""
    if value.rank == 2 and value in writer.placement.views:
        buffer, layout = writer.placement.views[value]
        if layout.strides[0] == 0 or layout.shape[0] == 1:
            return writer.view(buffer, Strided(layout.shape[1:], layout.strides[1:], layout.offset))
    return writer.operand(value)


class TorchExecutor(Executor):
    name = "torch"
    fuses = False

    def claims(self, node: Node) -> bool:
        return True

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        return pad_matmuls(
            program, input_strides, {node for node in owned if node.output.device.type == "cuda"}
        )

    def region(self, root: Node, placement: Placement) -> Region:
        return TorchCall(self, root, placement)
