"""Gives up saved values until they fit a memory budget, those that are quickest to compute again first."""

import heapq
from collections.abc import Callable, Iterable, Sequence

from fusionbackend.lowering.ir import Node, Recompute, Value, ancestry

# The peak is estimated at this many budgets between the given one and 1.
_TRIALS = 24


def within_budget(
    saved: Sequence[Value], needed: Sequence[Value], share: float, time_of: Callable[[Node], float]
) -> tuple[list[Value], list[Value]]:
    """Values that take at most `share` of the bytes of `saved` if that can be, and those to restore.

    With very few saved, backward would hold nearly all of forward's values at once. So it first restores
    those of the budget with the lowest peak, and computes the rest from them, piece by piece.
    """
    steps = _giving_up(saved, needed, share, time_of)
    trials = steps[:: -max(len(steps) // _TRIALS, 1)]
    lowest = min(trials, key=lambda kept: _likely_peak(kept, saved))
    return steps[-1], [value for value in lowest if value.node and value not in steps[-1]]


def _bytes(values: Iterable[Value]) -> int:
    """Inputs are there anyway, and count for nothing."""
    return sum(value.likely_bytes for value in values if value.node)


def _likely_peak(kept: Sequence[Value], usual: Sequence[Value]) -> int:
    """What is kept, and the most of the usually saved values that backward computes again in one go."""
    boundary = set(kept)
    given_up = {value for value in usual if value.node and value not in boundary}
    behind: dict[Value, frozenset[Value]] = {}
    for node in ancestry([value.node for value in usual if value.node and value in given_up], boundary):
        above = frozenset(given_up.intersection(node.outputs)).union(
            *(behind.get(x, ()) for x in node.inputs)
        )
        behind.update((value, above) for value in node.outputs if value not in boundary)
    return _bytes(kept) + max((_bytes(behind[value]) for value in given_up), default=0)


def _giving_up(
    saved: Sequence[Value], needed: Sequence[Value], share: float, time_of: Callable[[Node], float]
) -> list[list[Value]]:
    """The saved values at first, and after each one that is given up."""
    kept = dict.fromkeys(saved)
    steps, limit = [list(kept)], share * _bytes(saved)
    # Backward runs these in any case, so that needing them once more is free.
    paid = set(_recomputed(needed, kept, set())[0])

    def price(value: Value) -> tuple[float, list[Node], list[Value]]:
        """The time for each byte that is freed, the nodes that take it, and the values to save instead."""
        assert value.node
        nodes, instead = _recomputed(value.node.inputs, kept, paid)
        nodes += [value.node] * (value.node not in paid)
        freed = value.likely_bytes - _bytes(instead)
        return sum(map(time_of, nodes)) / freed if freed > 0 else float("inf"), nodes, instead

    queue = [(price(value)[0], index, value) for index, value in enumerate(saved) if _may_recompute(value)]
    heapq.heapify(queue)
    held = _bytes(saved)
    while queue and held > limit:
        before, index, value = heapq.heappop(queue)
        now, nodes, instead = price(value)
        if now > before:  # A value that it is computed from has been given up since.
            heapq.heappush(queue, (now, index, value))
        elif now < float("inf"):
            del kept[value]
            kept.update(dict.fromkeys(instead))
            paid.update(nodes)
            held += _bytes(instead) - value.likely_bytes
            steps.append(list(kept))
    return steps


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
