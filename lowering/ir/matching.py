"""Small questions about how a value was made and how it is used, from which rewrites build their matches."""

from collections.abc import Container, Sequence

from fusionbackend.lowering.ir.nodes import PRIMITIVES, Kind, Node, Primitive, Program, Value


def chain_to(
    value: Value, *through: Primitive | Kind, until: Container[Value] = ()
) -> tuple[Value, list[Node]]:
    """Walk up first operands through such nodes. Returns the end, and the nodes from there down."""
    chain = []
    while (
        value.node and value not in until and (value.node.prim in through or value.node.prim.kind in through)
    ):
        chain.append(value.node)
        value = value.node.inputs[0]
    return value, chain[::-1]


def viewed_as(x: Value, views: Sequence[Node]) -> Value:
    """`x` after a chain of views, which may belong to another program."""
    for view in views:
        (x,) = x.builder.apply(view.prim, [x], view.params)
    return x


def base_of(value: Value, *through: Primitive | Kind) -> Value:
    """What `value` is a view of, or else what it was made from by these."""
    through = through or (Kind.VIEW,)
    while value.node and (value.node.prim.kind in through or value.node.prim in through):
        value = value.node.inputs[0]
    return value


def operand_of(value: Value, prim: Primitive) -> Value | None:
    """The first operand of the node that made `value`, if that is a `prim`."""
    return value.node.inputs[0] if value.node and value.node.prim is prim else None


def unstretched(value: Value) -> Value:
    """`value` before any broadcast."""
    return operand_of(value, PRIMITIVES["broadcast"]) or value


class Uses(dict[Value, list[Node]]):
    """The nodes that read each value."""

    def __init__(self, program: Program) -> None:
        super().__init__((value, []) for value in program.inputs)
        for node in program.nodes:
            for operand in dict.fromkeys(node.inputs):
                self[operand].append(node)
            for result in node.outputs:
                self[result] = []
        self.returned = set(program.outputs)

    def is_single(self, value: Value) -> bool:
        return len(self[value]) + (value in self.returned) == 1

    def sole(self, value: Value, prim: Primitive) -> Node | None:
        """The node that makes a value, if it is a `prim` and the value has one use."""
        return value.made_by(prim) if self.is_single(value) else None

    def sums(self, nodes: Sequence[Node]) -> dict[Node, list[Value]]:
        """The last `add` of each chain `a + b + ...`, with its terms. No partial sum has another use."""
        terms: dict[Value, list[Value]] = {}
        for node in nodes:
            if node.prim.name == "add" and node.inputs[0] is not node.inputs[1]:
                first, second = node.inputs
                chain = terms.pop(first) if first in terms and self.is_single(first) else [first]
                chain.append(second)
                terms[node.output] = chain
        return {value.node: chain for value, chain in terms.items() if value.node}
