"""Puts each output's copy right after its source, where it can join the kernel that makes it."""

import dataclasses

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program
from fusionbackend.lowering.ir.stages import Context


def hoist_copies(program: Program, context: Context) -> Program:
    copies: dict[Node | None, list[Node]] = {}
    for node in program.nodes:
        if node.prim is P.copy:
            copies.setdefault(node.inputs[0].node, []).append(node)
    nodes = list(copies.get(None, ()))
    for node in program.nodes:
        if node.prim is not P.copy:
            nodes += [node, *copies.get(node, ())]
    return dataclasses.replace(program, nodes=nodes)
