"""Backward scales the gradient that forward took where it lies. That costs nothing if the factor is 1."""

from collections.abc import Collection

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, Value
from fusionbackend.lowering.ir.matching import base_of, chain_to, viewed_as


def gradients_of_inputs(program: Program) -> list[Value]:
    """Those that forward takes, and that backward has only to multiply by one number."""
    return [
        gradient
        for node in program.nodes
        if node.prim is P.shortcut and node.output.numel == 1
        for source, gradient in P.known_gradients(node.inputs)
        if base_of(source).node is None and source.dtype is gradient.dtype
    ]


def rescale_in_place(spent: Collection[int], program: Program, context: Context) -> Program:
    """It may overwrite the inputs at the `spent` positions."""
    inputs = {program.inputs[position] for position in spent}
    # Any other reader takes in the multiplication for nothing.
    stored = {base_of(node.inputs[0]) for node in program.nodes if node.prim in (P.copy, P.scatter)}
    found: dict[Node | None, tuple[Value, list[Node], Value]] = {}
    for value in stored:
        if (scaling := P.rescaling_behind(value)) and context.generates(P.rescale, value.device):
            base, views = chain_to(scaling[0], P.permute, P.reshape)
            if base in inputs and base.dtype is value.dtype:
                found[value.node] = base, views, scaling[1]

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in found:
            return None
        base, views, factor = found[node]
        return [viewed_as(P.rescale(copies[base], copies[factor]), views)]

    copies = Rewriter(program)
    return copies.run(rule) if found else program
