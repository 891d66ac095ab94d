"""Gives up saved values until they fit a memory budget, those that are quickest to compute again first."""

import heapq
from collections.abc import Callable, Sequence

from fusionbackend.lowering.ir import Node, Recompute, Value


def within_budget(
    saved: Sequence[Value], needed: Sequence[Value], share: float, time_of: Callable[[Node], float]
) -> list[Value]:
    """Values that take at most `share` of the bytes that `saved` takes, as far as that can be done.

    Inputs are there anyway, and count for nothing.
    """
    kept = dict.fromkeys(saved)
    limit = share * sum(value.likely_bytes for value in saved if value.node)
    # Backward runs these in any case, so that needing them once more is free.
    paid = set(_recomputed(needed, kept, set())[0])

    def price(value: Value) -> tuple[float, list[Node], list[Value]]:
        """The time for each byte that is freed, the nodes that take it, and the values to save instead."""
        assert value.node
        nodes, instead = _recomputed(value.node.inputs, kept, paid)
        nodes += [value.node] * (value.node not in paid)
        freed = value.likely_bytes - sum(x.likely_bytes for x in instead if x.node)
        return sum(map(time_of, nodes)) / freed if freed > 0 else float("inf"), nodes, instead

    queue = [(price(value)[0], index, value) for index, value in enumerate(saved) if _may_recompute(value)]
    heapq.heapify(queue)
    held = sum(value.likely_bytes for value in saved if value.node)
    while queue and held > limit:
        before, index, value = heapq.heappop(queue)
        now, nodes, instead = price(value)
        if now > before:  # A value that it is computed from has been given up since.
            heapq.heappush(queue, (now, index, value))
        elif now < float("inf"):
            del kept[value]
            kept.update(dict.fromkeys(instead))
            paid.update(nodes)
            held += sum(x.likely_bytes for x in instead if x.node) - value.likely_bytes
    return list(kept)


def _may_recompute(value: Value) -> bool:
    node = value.node
    return node is not None and node.scope.recompute is not Recompute.NONE and node.prim.is_repeatable(node)


def _recomputed(
    start: Sequence[Value], kept: dict[Value, None], paid: set[Node]
) -> tuple[list[Node], list[Value]]:
    """The further nodes that make these values from the kept ones, and the further values that those need."""
    nodes: dict[Node, None] = {}
    missing: dict[Value, None] = {}
    pending = list(start)
    while pending:
        value = pending.pop()
        if value in kept or value.node in paid or value.node in nodes:
            continue
        if value.node and _may_recompute(value):
            nodes[value.node] = None
            pending += value.node.inputs
        else:
            missing[value] = None
    return list(nodes), list(missing)
