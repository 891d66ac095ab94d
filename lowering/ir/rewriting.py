"""Copies nodes from one program into another. Every rewrite is a rule for such a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fusionbackend.lowering.ir.nodes import Builder, Node, Program, Value, ancestry

# Gets a node and the copies of its operands. Returns its new results, or None to copy it as it is.
Rule = Callable[[Node, list[Value]], Sequence[Value] | None]


class Copier:
    def __init__(self, builder: Builder, keeps_origins: bool = True) -> None:
        """Without `keeps_origins`, the copies get the origin and scope that the builder has."""
        self.builder = builder
        # The copy of each value, or what replaces it.
        self.values: dict[Value, Value] = {}
        self._keeps_origins = keeps_origins

    def add_inputs(self, values: Iterable[Value]) -> None:
        self.values.update((value, self.builder.input(value.type)) for value in values)

    def add(self, node: Node) -> None:
        if self._keeps_origins:
            self.builder.enter(node)
        results = self.builder.apply(node.prim, [self.values[x] for x in node.inputs], node.params)
        self.values.update(zip(node.outputs, results, strict=True))

    def __getitem__(self, value: Value) -> Value:
        """The copy of a value, made now with all that it needs if there is none yet."""
        if value not in self.values:
            assert value.node, "an input has no copy"
            before = self.builder.origin, self.builder.scope
            for node in ancestry([value.node], self.values):
                self.add(node)
            self.builder.origin, self.builder.scope = before
        return self.values[value]

    def inline(self, program: Program, operands: Sequence[Value]) -> list[Value]:
        self.values.update(zip(program.inputs, operands, strict=True))
        for node in program.nodes:
            self.add(node)
        return [self.values[value] for value in program.outputs]


class Rewriter(Copier):
    """A rule that looks past its own node takes operands from here, and enters other nodes' replacements."""

    def __init__(self, program: Program) -> None:
        super().__init__(Builder(values_only=program.values_only))
        self.program = program
        self.add_inputs(program.inputs)

    def run(self, rule: Rule) -> Program:
        values = self.values
        for node in self.program.nodes:
            if node.outputs and node.output in values:
                continue
            self.builder.enter(node)
            if (results := rule(node, [values[operand] for operand in node.inputs])) is None:
                self.add(node)
            else:
                values.update(zip(node.outputs, results, strict=True))
        return self.builder.finish(map(values.__getitem__, self.program.outputs), self.program.symbols)


def rewrite(program: Program, rule: Rule) -> Program:
    return Rewriter(program).run(rule)
