"""A tied embedding's few rows are added into the output head's gradient, not into zeros."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.matching import Uses


def scatter_onto_sums(program: Program, context: Context) -> Program:
    uses = Uses(program)
    sides = {
        node: side
        for node in program.nodes
        if node.prim is P.add and node.inputs[0] is not node.inputs[1]
        for side, operand in enumerate(node.inputs)
        if (scatter := uses.sole(operand, P.scatter)) and scatter.params["accumulate"]
        if P.constant_value(scatter.inputs[0]) == 0
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node in turned:
            return [P.transpose(P.matmul(*map(P.transpose, reversed(operands))))]
        scatter = operands[sides[node]].made_by(P.scatter) if node in sides else None
        if scatter is None:
            return None
        return [P.scatter(operands[1 - sides[node]], *scatter.inputs[1:], accumulate=True)]

    # The scatter can update a matmul's result in place only if no transpose lies between them.
    turns = (uses.sole(node.inputs[1 - side], P.permute) for node, side in sides.items())
    turned = {
        product
        for turn in turns
        if turn and turn.output.rank == 2
        if (product := P.plain_product(turn.inputs[0], uses))
    }
    return rewrite(program, rule) if sides else program
