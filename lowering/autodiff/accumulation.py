"""Makes a backward add its gradients to earlier ones, in the steps that compute them."""

from collections.abc import Sequence
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Rewriter, TensorType, Value
from fusionbackend.lowering.ir.matching import Uses, chain_to, viewed_as
from fusionbackend.lowering.symbolic.sizes import Shape


class Earlier(NamedTuple):
    """A gradient from an earlier call."""

    type: TensorType
    strides: Shape
    # That of the output that is added to it, if there is one.
    position: int | None


def added_to(gradients: Sequence[Earlier], program: Program) -> Program:
    """The program takes these after its own inputs."""
    uses, copies = Uses(program), Rewriter(program)
    earlier = {each.position: copies.builder.input(each.type) for each in gradients}
    strides = {each.position: each.strides for each in gradients if each.position is not None}
    # Each takes the earlier gradient as its addend, or into its base.
    starts: dict[Node, Value] = {}
    # The other gradients, by the copy that they lie in. Each is added at once, so that it is soon freed.
    whole: dict[Node | None, list[tuple[int, list[Node]]]] = {}
    for position in strides:
        copy, views = chain_to(program.outputs[position], Kind.VIEW)
        assert copy.node
        if start := not views and _first_term(copy.node.inputs[0], earlier[position], uses):
            starts[start[0]] = start[1]
        else:
            whole.setdefault(copy.node, []).append((position, views))
    sums: dict[int, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        for position, views in whole.get(node, ()):
            total = earlier[position] + viewed_as(operands[0], views)
            sums[position] = P.copy(total, strides=strides[position])
        if node not in starts:
            return None
        if node.prim is P.matmul:
            return [P.matmul(*operands, starts[node], **node.params)]
        base = starts[node] if P.constant_value(operands[0]) == 0 else starts[node] + operands[0]
        return [node.prim(base, *operands[1:], **node.params)]

    copies.run(rule)
    outputs = (sums.get(position) or copies[x] for position, x in enumerate(program.outputs))
    return copies.builder.finish(outputs, program.symbols)


def _first_term(value: Value, earlier: Value, uses: Uses) -> tuple[Node, Value] | None:
    """The node that starts a sum of matmuls and scatters, with `earlier` as that node would see it."""
    node = value.node
    if node is None or not uses.is_single(value):
        return None
    if node.prim in (P.permute, P.reshape):
        assert isinstance(node.prim, P.View)
        return _first_term(
            node.inputs[0], node.prim.write_through(node.inputs[0], earlier, **node.params), uses
        )
    if node.prim is P.matmul:
        return _first_term(node.inputs[2], earlier, uses) if node.inputs[2:] else (node, earlier)
    if node.prim is P.scatter and node.params["accumulate"]:
        return _first_term(node.inputs[0], earlier, uses) or (node, earlier)
    return None
