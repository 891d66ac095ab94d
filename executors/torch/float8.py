"""The library's float8 matmul, which wants the terms of each sum side by side in both factors."""

from collections.abc import Sequence

from fusionbackend.executors.planning.layouts import natural_strides, strides_of_source
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.layouts import TORCH_LAYOUTS, scaled_operand_strides
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program, Value, rewrite
from fusionbackend.lowering.ir.matching import chain_to, viewed_as
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import same_layout, with_strides


def with_factors_turned(program: Program, input_strides: Sequence[Shape | None]) -> Program:
    """Copy each factor that lies the wrong way. Products that need the same copy share it."""
    if not any(node.prim is P.scaled_matmul for node in program.nodes):
        return program
    natural = natural_strides(program, input_strides, lambda _: TORCH_LAYOUTS)
    copies: dict[tuple[Value, Shape], Value] = {}

    def laid_out(node: Node, position: int, factor: Value) -> Value:
        strides = scaled_operand_strides(node, position)
        if same_layout(factor.shape, natural[node.inputs[position]], strides):
            return factor
        source, turns = chain_to(factor, P.permute)
        for turn in turns:
            strides = strides_of_source(turn, strides) or ()
        if (source, strides) not in copies:
            copies[source, strides] = P.copy(source, strides=strides)
        return viewed_as(copies[source, strides], turns)

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node.prim is not P.scaled_matmul:
            return None
        factors = (laid_out(node, position, operands[position]) for position in range(2))
        return [P.scaled_matmul(*factors, *operands[2:], **node.params)]

    return rewrite(program, rule)


def emit_scaled_matmul(node: Node, writer: FunctionWriter) -> None:
    operands = [_operand(node, position, writer) for position in range(len(node.inputs))]
    out, strides = writer.allocate(node.output), writer.placement.buffers[node.output]
    if strides and strides[1] != 1 and node.output.shape[1] != 1:
        # The transposed factors, swapped, lie as the library wants too.
        operands, out = [f"{operands[position]}.t()" for position in (1, 0, 3, 2)], f"{out}.t()"
    call = writer.bind(P.multiply_scaled, "multiply_scaled")
    writer.line(f"{call}({', '.join(operands)}, is_fast={node.params['is_fast']}, out={out})")


def _operand(node: Node, position: int, writer: FunctionWriter) -> str:
    """Only an input with unusual strides is still to be copied."""
    value, strides = node.inputs[position], scaled_operand_strides(node, position)
    if writer.placement.lies_with(value, strides):
        return writer.operand(value)
    return f"{writer.bind(with_strides, 'with_strides')}({writer.operand(value)}, {writer.literal(strides)})"
