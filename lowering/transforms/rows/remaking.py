"""Finds the saved activations that a backward on lists of rows should compute again, and not gather.

A matmul needs its listed operand in memory. A kernel that gathers that operand's sources anyway can write it.
"""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.transforms.rows.dims import PRODUCTS

_MOST_NODES = 32


class Recipe(NamedTuple):
    """A value of forward, and backward's input for each of the saved values that it is made of."""

    result: Value
    saved: Mapping[Value, Value]


def recipes_for(
    program: Program, sources: Mapping[Value, Value], listed: Container[Node]
) -> dict[Value, Recipe]:
    """`sources` has forward's value for each input that is saved. The `listed` nodes run on lists."""
    uses = Uses(program)

    def readers(value: Value) -> Iterator[Node]:
        for node in uses[value]:
            yield from readers(node.output) if node.prim.kind is Kind.VIEW else [node]

    gathered = {
        source: value
        for value, source in sources.items()
        if any(node.prim.kind is Kind.POINTWISE and node in listed for node in readers(value))
    }
    return {
        value: Recipe(source, gathered)
        for value, source in sources.items()
        if all(node.prim in PRODUCTS for node in readers(value)) and _follows_from(source, gathered)
    }


def _follows_from(value: Value, known: Container[Value]) -> bool:
    """Element by element, in a few steps."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().node
        if not node or len(seen) > _MOST_NODES:
            return False
        if node.prim.kind is not Kind.POINTWISE and node.prim not in (P.reshape, P.narrow):
            return False
        fresh = {x for x in node.inputs if x not in known and P.constant_value(x) is None} - seen
        seen |= fresh
        pending += fresh
    return True
