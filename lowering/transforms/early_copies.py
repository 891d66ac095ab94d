"""Puts each output's copy right after its source, where it can join the kernel that makes it."""

import dataclasses
from collections.abc import Iterable

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program


def hoist_copies(program: Program, context: Context) -> Program:
    copies: dict[Node | None, list[Node]] = {}
    for node in program.nodes:
        if node.prim is P.copy:
            copies.setdefault(node.inputs[0].node, []).append(node)

    def with_copies(nodes: Iterable[Node]) -> list[Node]:
        return [each for node in nodes for each in (node, *with_copies(copies.get(node, ())))]

    nodes = with_copies([*copies.get(None, ()), *(node for node in program.nodes if node.prim is not P.copy)])
    return program if nodes == program.nodes else dataclasses.replace(program, nodes=nodes)
