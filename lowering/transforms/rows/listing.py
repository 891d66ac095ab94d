"""Copies a program so that some of its nodes run on lists of rows."""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Kind, Node, Value
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.rows.attending import attend_on_list, suits_list
from fusionbackend.lowering.transforms.rows.dims import embedded, with_rows
from fusionbackend.lowering.transforms.rows.places import Lists
from fusionbackend.lowering.transforms.rows.proofs import operand_rows
from fusionbackend.lowering.transforms.rows.remaking import Recipe
from fusionbackend.lowering.transforms.rows.sets import Rows


@dataclass(kw_only=True)
class Choices:
    # The rows on which a node runs, and those that it takes of each operand.
    results: dict[Node, Rows] = field(default_factory=dict)
    operands: dict[Node, Sequence[Rows | None]] = field(default_factory=dict)
    # The values that follow from cotangents, and the nodes that rely on their being zero in other rows.
    carriers: Container[Value] = ()
    sparse: set[Node] = field(default_factory=set)
    # Attention takes whole tensors, but may stop in each sequence after the last of these.
    queries: dict[Node, Rows] = field(default_factory=dict)


def _index_has(gather: Node, rows: Rows) -> bool:
    return max(rows.dims) < gather.inputs[1].rank


class Listing:
    """It has each value whole, listed, or both."""

    def __init__(
        self,
        choices: Choices,
        lists: Lists,
        inputs: dict[Value, Value],
        builder: Builder,
        scorer: Scorer | None,
        recipes: Mapping[Value, Recipe],
    ) -> None:
        """Only with a `scorer` does attention run on lists. Inputs with `recipes` are computed again."""
        self._choices, self._lists, self._builder, self._scorer = choices, lists, builder, scorer
        self._results, self._recipes = dict(choices.results), recipes
        self._whole, self._listed = inputs, dict[Value, Value]()

    def add(self, node: Node) -> None:
        choices, builder = self._choices, self._builder
        rows, wanted = choices.results.get(node), choices.operands.get(node) or [None] * len(node.inputs)
        builder.enter(node)
        queries = choices.queries.get(node)
        if queries and self._attend_on_list(node, queries):
            return
        operands = [
            self._operand(node, i, each) if each else self.whole(node.inputs[i])
            for i, each in enumerate(wanted)
        ]
        if node.prim in (P.grouped_matmul, P.grouped_outer) and wanted[0]:
            operands[2] = self._lists.ends(operands[2], wanted[0])
        if rows:
            self._listed.update(zip(node.outputs, self._applied(node, rows, operands), strict=True))
            return
        if queries:
            lengths = self._lists.lengths_of_sequences(queries, node.output.shape[:3:2])
            results = P.up_to_lengths(node, operands, lengths)
        else:
            results = builder.apply(node.prim, operands, node.params)
        self._whole.update(zip(node.outputs, results, strict=True))

    def _attend_on_list(self, node: Node, rows: Rows) -> bool:
        if not (self._scorer and suits_list(node, rows)):
            return False
        operands = [*(self._on(x, rows) for x in node.inputs[:3]), *map(self.whole, node.inputs[3:])]
        if out := attend_on_list(node, operands, rows, self._lists, self._scorer):
            self._listed[node.output], self._results[node] = out, rows
        return out is not None

    def _applied(self, node: Node, rows: Rows, operands: Sequence[Value]) -> Sequence[Value]:
        if embedded(node, rows):
            return operands[-1:]
        if node.prim in (P.grouped_matmul, P.gather):  # Neither takes over the zeros in spare slots.
            return [self._lists.without_repeats(node.prim(*operands, **node.params), rows)]
        shape = {"shape": with_rows(node.output.shape, rows.dims, self._lists.length(rows.members))}
        return self._builder.apply(node.prim, operands, shape if "shape" in node.params else node.params)

    def _operand(self, node: Node, position: int, rows: Rows) -> Value:
        value, choices = node.inputs[position], self._choices
        if node.prim is P.pick and position == 1:  # An index out of range is an error in any row.
            columns = P.iota(self._builder, node.inputs[0].shape[node.params["dim"]], value.device)
            return self._lists.listed(P.gather(columns, self.whole(value)), rows)
        has_zeros = value.node in choices.sparse and choices.results.get(value.node) == rows
        if node in choices.sparse and value in choices.carriers and not has_zeros:
            return self._lists.without_repeats(self._on(value, rows), rows)
        return self._on(value, rows)

    def _on(self, value: Value, rows: Rows) -> Value:
        node = value.node
        if node and self._results.get(node) == rows:
            return self._listed[value]
        if node and node.prim.kind is Kind.VIEW and (before := operand_rows(node, rows)):
            source = self._on(node.inputs[0], before[0]) if before[0] else self.whole(node.inputs[0])
            return self._applied(node, rows, [source])[0]
        # In backward, forward has already checked the indices of the rows that are left out.
        if node and node.prim is P.gather and self._builder.values_only and _index_has(node, rows):
            return P.gather(self.whole(node.inputs[0]), *(self._on(x, rows) for x in node.inputs[1:]))
        recipe = self._recipes.get(value)
        return (recipe and self._remade(recipe, rows)) or self._lists.listed(self.whole(value), rows)

    def _remade(self, recipe: Recipe, rows: Rows) -> Value | None:
        """None if some step does not take these rows by themselves."""

        @functools.cache
        def on(value: Value, rows: Rows) -> Value | None:
            if value in recipe.saved:
                return self._on(recipe.saved[value], rows)
            if (number := P.constant_value(value)) is not None:
                shape = with_rows(value.shape, rows.dims, self._lists.length(rows.members))
                return P.full(self._builder, number, value.type.with_shape(shape))
            node = value.node
            assert node
            operands = [
                each and on(x, each) for x, each in zip(node.inputs, operand_rows(node, rows) or [None])
            ]
            if not all(operands) or embedded(node, rows):
                return None
            return self._applied(node, rows, list(filter(None, operands)))[0]

        return on(recipe.result, rows)

    def whole(self, value: Value) -> Value:
        """Views stay views, so that repeated heads are not spread out as copies."""
        if value not in self._whole:
            node = value.node
            assert node
            if node.prim.kind is Kind.VIEW:
                self._whole[value] = node.prim(self.whole(node.inputs[0]), **node.params)
            else:
                self._whole[value] = self._lists.spread(self._listed[value], self._results[node], value.shape)
        return self._whole[value]
