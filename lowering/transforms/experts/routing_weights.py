"""The gradient of a weight on each row of a grouped product is taken over the product's narrow operand.

`(x @ w) * weight` has the gradients of `(x * weight) @ w`, which need no copy of the wide product.
"""

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, Value
from fusionbackend.lowering.ir.matching import Uses, base_of, unstretched
from fusionbackend.lowering.symbolic.sizes import hint

# The nodes from a value up to a grouped product, each with the position of its operand on the way.
_Path = list[tuple[Node, int]]


def weigh_narrow_rows(program: Program, context: Context) -> Program:
    if not any(node.prim is P.grouped_matmul for node in program.nodes):
        return program
    uses, copies = Uses(program), Rewriter(program)

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        for side in (0, 1) if node.prim is P.mul and node.output.rank == 2 else ():
            if _is_by_row(node.inputs[1 - side]) and (path := _path_to_product(node.inputs[side], uses)):
                weighed = _weighed(path, unstretched(operands[1 - side]), copies)
                return [P.revalue(P.stop_gradient(P.mul(*operands)), weighed)]
        return None

    return copies.run(rule)


def _is_by_row(value: Value) -> bool:
    return unstretched(value).shape == (value.shape[0], 1)


def _path_to_product(value: Value, uses: Uses) -> _Path | None:
    """It leads through masks, casts and biases, to a product that is wider than its operand."""
    node = value.node
    # Float16 could overflow or underflow where eager's order of the factors does not.
    if node is None or value.dtype is torch.float16 or not value.dtype.is_floating_point:
        return None
    if node.prim is P.grouped_matmul:
        return [(node, 0)] if hint(node.inputs[0].shape[1]) < hint(value.shape[1]) else None
    if node.prim is P.overwrite and node.inputs[0].node and node.inputs[1] in node.inputs[0].node.inputs:
        return _path_to_product(node.inputs[0], uses) if _has_one_reader(value, uses) else None
    positions = tuple(range(len(node.inputs))) if node.prim in (P.add, P.convert) else ()
    if node.prim is P.where and _is_by_row(node.inputs[0]):
        positions = tuple(side for side in (1, 2) if P.constant_value(node.inputs[3 - side]) == 0)
    elif node.prim is P.revalue and node.inputs[1].made_by(P.grouped_matmul):  # As in `grouped_product`.
        node, positions = base_of(node.inputs[0], P.stop_gradient).node, (1,)
    for position in positions if _has_one_reader(value, uses) else ():
        assert node
        if path := _path_to_product(node.inputs[position], uses):
            return [(node, position), *path]
    return None


def _has_one_reader(value: Value, uses: Uses) -> bool:
    """With another, backward would multiply twice."""
    readers = [node for node in uses[value] if node.prim is not P.overwrite or node.inputs[0] is value]
    return len(readers) == 1 and value not in uses.returned


def _weighed(path: _Path, weight: Value, copies: Rewriter) -> Value:
    (node, position), *rest = path
    operands = [copies[x] for x in node.inputs]
    if node.prim is P.where:  # A masked row may hold anything, and must give its weight no gradient.
        kept = (weight, 1) if position == 1 else (1, weight)
        weight = P.where(unstretched(operands[0]), *kept)
    if node.prim is P.add:
        operands[1 - position] = _times(operands[1 - position], weight)
    operands[position] = _weighed(rest, weight, copies) if rest else _times(operands[position], weight)
    return node.prim(*operands, **node.params)


def _times(x: Value, weight: Value) -> Value:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return P.convert(P.convert(x, dtype) * P.convert(weight, dtype), x.dtype)
