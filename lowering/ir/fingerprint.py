"""A digest of a program that is the same in every process, and differs if anything in it does."""

import hashlib
import itertools
from typing import Any

from fusionbackend.lowering.ir.nodes import Program
from fusionbackend.lowering.symbolic.sizes import Expr, atoms_of
from fusionbackend.lowering.trees import map_leaves


def fingerprint(program: Program, *context: Any) -> str:
    """`context` holds sizes, and other values that their `repr` describes in full."""
    numbers = {value: index for index, value in enumerate(program.inputs)}
    parts: list[Any] = [context, program.symbols, [value.type for value in program.inputs]]
    for place, nodes in itertools.groupby(program.nodes, lambda node: (node.origin, node.scope)):
        parts.append(repr(place))
        for node in nodes:
            parts += f"{node.prim.name}{[numbers[x] for x in node.inputs]}", node.params
            for value in node.outputs:
                numbers[value] = len(numbers)
    parts.append([numbers[value] for value in program.outputs])
    return hashlib.sha256(ascii(map_leaves(parts, _in_full)).encode()).hexdigest()


def _in_full(leaf: Any) -> Any:
    if isinstance(leaf, Expr):
        return leaf, [(atom.hint, atom.low, atom.high) for atom in atoms_of(leaf)]
    if isinstance(leaf, Program):
        return fingerprint(leaf)
    return leaf.digest() if hasattr(leaf, "digest") else leaf
