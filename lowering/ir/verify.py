"""Checks that a program is well formed."""

from fusionbackend.lowering.ir.nodes import Program, Value, require, result_types, same_type
from fusionbackend.lowering.symbolic.sizes import symbols_of


def verify(program: Program, outer_symbols: frozenset[str] = frozenset()) -> None:
    """Raise `IRError` unless each value is defined once, before its uses, with the type its rule gives."""
    defined: set[Value] = set()
    symbols = outer_symbols.union(program.symbols)

    def define(value: Value) -> None:
        require(value not in defined, "a value is defined twice")
        for size in value.shape:
            require(isinstance(size, int) or symbols_of(size) <= symbols, "a size has an unbound symbol")
        defined.add(value)

    for value in program.inputs:
        require(value.node is None, "an input is also computed")
        define(value)
    for node in program.nodes:
        require(defined.issuperset(node.inputs), f"{node.prim} uses a value before its definition")
        for inner in node.programs:
            verify(inner, symbols)
        types = result_types(node)
        require(len(types) == len(node.outputs), f"{node.prim} has the wrong number of results")
        for value, type in zip(node.outputs, types):
            require(value.node is node, f"a result of {node.prim} names another producer")
            require(same_type(value.type, type), f"a result of {node.prim} has the wrong type")
            define(value)
    require(defined.issuperset(program.outputs), "an output is never defined")
