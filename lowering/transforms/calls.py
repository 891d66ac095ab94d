"""Puts each call's body in its place, so later stages see across its border. Its nodes keep their scope.

A repeated region stays a call where it can, to be differentiated and planned once.
"""

import itertools

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.nested import can_be_shared
from fusionbackend.lowering.autodiff.vjp import active_values
from fusionbackend.lowering.ir import Node, Program, Scope, Value
from fusionbackend.lowering.ir.rewriting import Rewriter
from fusionbackend.lowering.ir.stages import Context


def inline_calls(program: Program, context: Context) -> Program:
    while inlined := _calls_to_inline(program, context):
        program = _inline(program, inlined)
    return program


def _calls_to_inline(program: Program, context: Context) -> set[Node]:
    calls = {node for node in program.nodes if node.prim is P.call}
    if not all(node.params.get("is_repeated") for node in calls):
        return {node for node in calls if not node.params.get("is_repeated")}
    sources = list(itertools.compress(program.inputs, context.needs_gradient))
    active = active_values(program.nodes, sources) if calls else set()
    alike: dict[tuple[Program, Scope, tuple[bool, ...]], list[Node]] = {}
    for node in calls:
        needs = tuple(operand in active for operand in node.inputs)
        alike.setdefault((node.params["body"], node.scope._replace(name=""), needs), []).append(node)
    return {node for key, nodes in alike.items() if not can_be_shared(nodes[0], key[2]) for node in nodes}


def _inline(program: Program, calls: set[Node]) -> Program:
    rewriter = Rewriter(program)
    builder = rewriter.builder

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in calls:
            return None
        body = node.params["body"]
        values = dict(zip(body.inputs, operands, strict=True))
        for inner in body.nodes:
            # A region's nodes lie in the checkpoint around its call.
            builder.origin, builder.scope = inner.origin, node.scope if node.scope.name else inner.scope
            values.update(
                zip(inner.outputs, builder.apply(inner.prim, [values[x] for x in inner.inputs], inner.params))
            )
        return [values[value] for value in body.outputs]

    return rewriter.run(rule)
