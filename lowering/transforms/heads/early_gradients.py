"""Takes a head's gradients during forward, where its cotangents are known up to a factor.

That is so if the rows add up to one loss, whose own cotangent is the factor. It is also so if each row gives
one number, and only operands with rows need gradients. Each row then has a factor of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence, Set

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values, differentiate, reaching
from fusionbackend.lowering.ir import Copier, Kind, Program, Value, ancestry
from fusionbackend.lowering.transforms.chained_products import add_product
from fusionbackend.lowering.transforms.heads.finding import Head

# How many of the numbers that follow from a head are tried as its loss.
_MOST_TRIED = 32


class Total:
    """A number that the head's exits add up to, with weights that do not depend on the logits."""

    def __init__(self, loss: Value, head: Head, active: Set[Value]) -> None:
        assert loss.node
        tail = set(head.tail)
        outside = {x for node in head.tail for x in node.inputs if x.node not in tail}
        nodes = ancestry([loss.node], outside)
        self.loss = loss
        self.program = Program(
            list({x: None for n in nodes for x in n.inputs if x in outside}), nodes, [loss]
        )
        reached = reaching(nodes, [loss]) & active
        self.exits = [x for x in self.program.inputs if x in head.rows and x in reached]
        # The other terms of the loss, and weights that are trained.
        self.others = [x for x in self.program.inputs if x not in head.rows and x in reached]

    @property
    def is_linear(self) -> bool:
        """Whether its gradients are in proportion to its cotangent. A hook may clip them."""
        return all(node.prim.kind is not Kind.LIBRARY or node.prim is P.matmul for node in self.program.nodes)

    @functools.cached_property
    def weights_need(self) -> list[Value]:
        """The values that the exits' cotangents follow from."""
        return list(differentiate(self.program, self.exits, [self.loss]).residuals.values())

    def gradients(self, sources: Sequence[Value], copies: Copier) -> dict[Value, Value]:
        one = P.full(copies.builder, 1, self.loss.type)
        return gradients_of(self.program, sources, {self.loss: one}, copies)


def find_total(head: Head, program: Program, active: Set[Value]) -> Total | None:
    """The likeliest loss, among the numbers that are some result's only way to the head."""
    exits = [value for value in head.exits if value in active]
    on_paths = active_values(head.tail, exits) & reaching(head.tail, program.outputs)
    waiting = {*head.rows, *(value for node in head.tail for value in node.outputs)}
    numbers = (x for node in head.tail for x in node.outputs if x in on_paths and x.numel == 1)
    totals = [Total(loss, head, active) for loss in itertools.islice(numbers, _MOST_TRIED)]
    picks = active_values(head.nodes, [node.output for node in head.nodes if node.prim is P.pick])

    def results_served(total: Total) -> int:
        around = active_values([node for node in head.tail if total.loss not in node.outputs], exits)
        return len((active_values(head.tail, [total.loss]) - around).intersection(program.outputs))

    def likelihood(total: Total) -> tuple[int, bool, int]:
        return len(total.exits), not picks.isdisjoint(total.exits), results_served(total)

    # Among equals the last is best. It takes in a division by a count that may be zero, as eager does.
    for total in sorted(totals, key=likelihood)[::-1]:
        if results_served(total) and total.is_linear and waiting.isdisjoint(total.weights_need):
            return total
    return None


def gradients_of(
    program: Program, sources: Sequence[Value], cotangents: Mapping[Value, Value], copies: Copier
) -> dict[Value, Value]:
    """`copies` holds the program's values, and its builder gets the new nodes, in the scope that it has."""
    adjoint = differentiate(program, sources, list(cotangents))
    backward, residuals = adjoint.program, adjoint.residuals.values()
    inner = Copier(copies.builder, keeps_origins=False)
    operands = [*cotangents.values(), *map(copies.values.__getitem__, residuals)]
    inner.values.update(zip(backward.inputs, operands, strict=True))
    for node in backward.nodes:
        copies.builder.origin = node.origin
        inner.add(node)
    return {source: inner.values[value] for source, value in zip(adjoint.reached, backward.outputs)}


def added_up(so_far: Value | None, part: Value, is_wide: bool) -> Value:
    """A product is added in its matmul, and laid out like the weight that it is the gradient of."""
    product = P.plain_product(part)
    if factors := product.inputs if product else P.turned_factors(part):
        return add_product(so_far, factors, part.dtype, is_wide)
    return P.widen(part) if so_far is None else so_far + P.widen(part)
