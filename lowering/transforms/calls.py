"""Puts each call's body in its place, so later stages see across its border. Its nodes keep their scope."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program, Value
from fusionbackend.lowering.ir.rewriting import Copier, Rewriter
from fusionbackend.lowering.ir.stages import Context


def inline_calls(program: Program, context: Context) -> Program:
    if not any(node.prim is P.call for node in program.nodes):
        return program
    rewriter = Rewriter(program)

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node.prim is not P.call:
            return None
        return Copier(rewriter.builder).inline(inline_calls(node.params["body"], context), operands)

    return rewriter.run(rule)
