"""Checks that a program is well formed."""

from fusionbackend.lowering.ir.nodes import IRError, Node, Program, Value, require, result_types, same_type
from fusionbackend.lowering.symbolic.sizes import symbols_of


def verify(program: Program, outer_symbols: frozenset[str] = frozenset()) -> None:
    """Raise `IRError` unless each value is defined once, before its uses, with the type its rule gives."""
    defined = set(program.inputs)
    symbols = outer_symbols.union(program.symbols, program.found_symbols)

    require(all(value.node is None for value in program.inputs), "an input is also computed")
    for node in program.nodes:
        if fault := _fault_of(node, defined):
            raise IRError(f"{node.prim} {fault}")
        for inner in node.programs:
            verify(inner, symbols)
        defined.update(node.outputs)
    count = len(program.inputs) + sum(len(node.outputs) for node in program.nodes)
    require(len(defined) == count, "a value is defined twice")
    for shape in {value.shape for value in defined}:
        bound = (isinstance(size, int) or symbols_of(size) <= symbols for size in shape)
        require(all(bound), "a size has an unbound symbol")
    require(defined.issuperset(program.outputs), "an output is never defined")


def _fault_of(node: Node, defined: set[Value]) -> str | None:
    if not defined.issuperset(node.inputs):
        return "uses a value before its definition"
    types = result_types(node)
    if len(types) != len(node.outputs):
        return "has the wrong number of results"
    for value, type in zip(node.outputs, types):
        if value.node is not node:
            return "has a result that names another producer"
        if not same_type(value.type, type):
            return "has a result of the wrong type"
    return None
