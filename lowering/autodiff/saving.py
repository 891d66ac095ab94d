"""Chooses which forward values to keep for backward, and which to compute again."""

from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value

_CHEAP_KINDS = (Kind.SOURCE, Kind.VIEW, Kind.MOVEMENT, Kind.POINTWISE)


def draws(node: Node) -> bool:
    """Whether it advances torch's generator."""
    return node.prim is P.seed or (node.prim is P.attention and bool(node.params["dropout"]))


def is_repeatable(node: Node) -> bool:
    return node.prim is not P.uninitialised and not draws(node)


def choose_saved(
    nodes: Sequence[Node], needed: Iterable[Value], stored: Collection[Value], volatile: Collection[Value]
) -> list[Value]:
    """The cheapest set of values from which backward can get all that it needs.

    `stored` are the values that forward writes to memory in any case. `volatile` are the inputs
    that will be overwritten before backward, so that keeping one takes a copy.
    """
    needed = list(needed)
    crosses_checkpoint = {
        operand
        for node in nodes
        for operand in node.inputs
        if operand.node and operand.node.origin.checkpoint != node.origin.checkpoint
    }

    def may_recompute(value: Value) -> bool:
        node = value.node
        if node is None:
            return False
        if node.prim.kind in (Kind.VIEW, Kind.SOURCE):
            return True
        if must_recompute(value):
            return True
        # Computing a stored value again would cost the write that forward has already paid for.
        return node.prim.kind in _CHEAP_KINDS and value not in stored and value not in crosses_checkpoint

    def must_recompute(value: Value) -> bool:
        node = value.node
        inside = node is not None and node.origin.checkpoint != 0 and is_repeatable(node)
        return inside and not leaves_checkpoint(value)

    leaving: dict[Value, bool] = {}
    for node in reversed(nodes):
        if node.prim.kind is Kind.VIEW and (node.output in crosses_checkpoint or leaving.get(node.output)):
            leaving[node.inputs[0]] = True

    def leaves_checkpoint(value: Value) -> bool:
        return value in crosses_checkpoint or value in leaving

    def cost_of_saving(value: Value) -> int | None:
        if value.made_by(P.narrow) and not must_recompute(value):  # A copy of it can free a large base.
            return max(value.likely_bytes, 1) * 3
        if value.node and (value.node.prim.kind is Kind.VIEW or must_recompute(value)):
            return None
        written_anyway = value in stored or (value.node is None and value not in volatile)
        return max(value.likely_bytes, 1) * (1 if written_anyway else 2)

    # Each value is an edge from (value, "made") to (value, "usable"); cutting it saves the value.
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from(("forward", "backward"))
    free_inputs: dict[Value, None] = {}
    seen = dict.fromkeys(needed)
    pending = list(seen)
    while pending:
        value = pending.pop()
        if value.node is None and value not in volatile:
            free_inputs[value] = None
            continue
        cost = cost_of_saving(value)
        graph.add_edge((value, "made"), (value, "usable"), **({} if cost is None else {"capacity": cost}))
        if not may_recompute(value):
            graph.add_edge("forward", (value, "made"))
            continue
        assert value.node
        for operand in value.node.inputs:
            graph.add_edge((operand, "usable"), (value, "made"))
            if operand not in seen:
                seen[operand] = None
                pending.append(operand)
    graph.add_edges_from(((value, "usable"), "backward") for value in needed)

    cut = set(free_inputs)
    for part in nx.weakly_connected_components(graph.subgraph(set(graph) - {"forward", "backward"})):
        cut.update(_minimum_cut(nx.DiGraph(graph.subgraph({*part, "forward", "backward"}))))
    return _first_reached(needed, cut)


def _minimum_cut(graph: nx.DiGraph) -> list[Value]:
    _, (before, after) = nx.minimum_cut(graph, "forward", "backward")
    made = (vertex[0] for vertex in before if vertex != "forward" and vertex[1] == "made")
    return [value for value in made if (value, "usable") in after]


def _first_reached(needed: Sequence[Value], cut: Collection[Value]) -> list[Value]:
    """The values of `cut` that a walk up from `needed` ends at."""
    seen = dict.fromkeys(needed)
    pending = list(seen)
    while pending:
        value = pending.pop()
        if value not in cut and value.node:
            fresh = [operand for operand in value.node.inputs if operand not in seen]
            seen.update(dict.fromkeys(fresh))
            pending += fresh
    return [value for value in seen if value in cut]
