"""Chooses which forward values to keep for backward, and which to compute again."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import networkx as nx

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Recompute, Value

_CHEAP_KINDS = (Kind.SOURCE, Kind.VIEW, Kind.MOVEMENT, Kind.POINTWISE)


def draws(node: Node) -> bool:
    """Whether it advances torch's generator."""
    return node.prim is P.seed or (node.prim is P.attention and bool(node.params["dropout"]))


class SavingPolicy:
    """Which values backward may compute again, by each one's scope, and what it costs to save one instead.

    `stored` are the values that forward writes to memory in any case. `volatile` are the inputs
    that may be overwritten before backward, so that keeping one takes a copy.
    """

    def __init__(self, nodes: Sequence[Node], stored: Collection[Value], volatile: Collection[Value]) -> None:
        self._stored, self._volatile = stored, volatile
        self._crossing = {
            x for node in nodes for x in node.inputs if x.node and x.node.scope.name != node.scope.name
        }
        # Those, and the values that they are views of.
        self._leaving = set(self._crossing)
        for node in reversed(nodes):
            if node.prim.kind is Kind.VIEW and node.output in self._leaving:
                self._leaving.add(node.inputs[0])

    def is_free(self, value: Value) -> bool:
        return value.node is None and value not in self._volatile

    def may_recompute(self, value: Value) -> bool:
        if value.node is None:
            return False
        kind = value.node.prim.kind
        if kind in (Kind.VIEW, Kind.SOURCE) or self._must_recompute(value):
            return True
        if value.node.scope.recompute is Recompute.NONE:
            return False
        # Computing a stored value again would cost the write that forward has already paid for.
        return kind in _CHEAP_KINDS and value not in self._stored and value not in self._crossing

    def cost(self, value: Value) -> int | None:
        """None if it is never saved."""
        size = max(value.likely_bytes, 1)
        if self._must_recompute(value):
            return None
        if value.node and value.node.prim.kind is Kind.VIEW:
            return 3 * size if value.made_by(P.narrow) else None  # A copy of a slice can free a large base.
        return size if value in self._stored else 2 * size

    def _must_recompute(self, value: Value) -> bool:
        node = value.node
        is_asked = (
            node is not None and node.scope.recompute is Recompute.ALL and node.prim.is_repeatable(node)
        )
        return is_asked and value not in self._leaving


def choose_saved(needed: Sequence[Value], policy: SavingPolicy) -> list[Value]:
    """The cheapest set of values from which backward can get all that it needs."""
    candidates = _walk_up(needed, policy.may_recompute)
    cut = set(filter(policy.is_free, candidates))
    graph = _flow_network([value for value in candidates if value not in cut], needed, policy)
    for part in nx.weakly_connected_components(graph.subgraph(set(graph) - {"forward", "backward"})):
        cut.update(_minimum_cut(nx.DiGraph(graph.subgraph({*part, "forward", "backward"}))))
    return [value for value in _walk_up(needed, lambda value: value not in cut) if value in cut]


def implied_masks(saved: Sequence[Value], nodes: Sequence[Node]) -> dict[Value, Value]:
    """For each saved mask of a ReLU, its saved result. That is at most the threshold where the operand is."""
    kept, readers = set(saved), Counter(x for node in nodes for x in node.inputs)
    implied = {}
    for node in filter(None, (value.made_by(P.where) for value in saved)):
        mask, fill, x = node.inputs
        test = mask.made_by(P.le)
        if test and test.inputs[0] is x and mask in kept and readers[mask] == 1:
            low, threshold = P.constant_value(fill), P.constant_value(test.inputs[1])
            if isinstance(low, int | float) and isinstance(threshold, int | float) and low <= threshold:
                implied[mask] = node.output
    return implied


def _flow_network(values: Iterable[Value], needed: Iterable[Value], policy: SavingPolicy) -> nx.DiGraph:
    """Each value is an edge from (value, "made") to (value, "usable"), and cutting that saves the value."""
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from(("forward", "backward"))
    for value in values:
        cost = policy.cost(value)
        graph.add_edge((value, "made"), (value, "usable"), **({} if cost is None else {"capacity": cost}))
        if value.node and policy.may_recompute(value):
            graph.add_edges_from(((operand, "usable"), (value, "made")) for operand in value.node.inputs)
        else:
            graph.add_edge("forward", (value, "made"))
    graph.add_edges_from(((value, "usable"), "backward") for value in needed)
    return graph


def _minimum_cut(graph: nx.DiGraph) -> list[Value]:
    _, (before, after) = nx.minimum_cut(graph, "forward", "backward")
    made = (vertex[0] for vertex in before if vertex != "forward" and vertex[1] == "made")
    return [value for value in made if (value, "usable") in after]


def _walk_up(start: Sequence[Value], goes_on: Callable[[Value], bool]) -> list[Value]:
    seen = dict.fromkeys(start)
    pending = list(seen)
    while pending:
        value = pending.pop()
        if value.node and goes_on(value):
            fresh = [operand for operand in value.node.inputs if operand not in seen]
            seen.update(dict.fromkeys(fresh))
            pending += fresh
    return list(seen)
