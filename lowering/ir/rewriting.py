"""Copies a program whose gradients are yet to be derived, so that a rewrite can replace parts of it."""

from __future__ import annotations

from fusionbackend.lowering.ir.nodes import Builder, Node, Program, Value, ancestry


class Replay:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.builder = Builder()
        # The copy of each value. A rewrite enters its replacements here.
        self.values = {value: self.builder.input(value.type) for value in program.inputs}

    def add(self, node: Node) -> None:
        """Copy a node, unless it has been copied or replaced."""
        if node.output not in self.values:
            self.builder.replay(node, self.values)

    def now(self, value: Value) -> Value:
        """The copy of a value, made ahead of its turn if need be."""
        if value not in self.values:
            assert value.node
            for node in ancestry([value.node], self.values):
                self.add(node)
        return self.values[value]

    def finish(self) -> Program:
        return self.builder.finish(map(self.values.__getitem__, self._program.outputs), self._program.symbols)
