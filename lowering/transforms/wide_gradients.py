"""A weight's gradient under autocast comes from the matmul in float32, with no cast after it."""

from collections.abc import Callable

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Kind, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses


def widen_gradients(program: Program, context: Context) -> Program:
    uses = Uses(program)

    def only_reaches(value: Value, is_wanted: Callable[[Node], bool]) -> bool:
        """Whether every use of it, seen through views, is a wanted node."""
        return value not in uses.returned and all(
            only_reaches(user.output, is_wanted) if user.prim.kind is Kind.VIEW else is_wanted(user)
            for user in uses[value]
        )

    def widens_a_gradient(node: Node) -> bool:
        is_widening = node.prim is P.convert and node.output.dtype is torch.float32
        return is_widening and only_reaches(node.output, lambda user: user.prim is P.copy)

    widened = {
        node
        for node in program.nodes
        if _can_widen(node) and node.output.dtype in LOW_PRECISION
        if only_reaches(node.output, widens_a_gradient)
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        return [node.prim(*operands, **node.params | {"dtype": torch.float32})] if node in widened else None

    return rewrite(program, rule) if widened else program


def _can_widen(node: Node) -> bool:
    if node.prim is P.scaled_matmul:
        return len(node.inputs) == 4 and P.has_one_scale_each(node)
    return node.prim is P.matmul and len(node.inputs) == 2
