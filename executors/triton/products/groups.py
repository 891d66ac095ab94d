"""Gives a grouped product the lists that its kernel needs, all worked out on the device."""

from collections.abc import Sequence

import torch

from fusionbackend.executors.triton.products.tiles import LARGE
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.matching import operand_of, unstretched
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint


def picked_side(node: Node) -> int | None:
    """The widest operand whose rows are picked from a table, and so need no buffer."""
    sides = [side for side in range(1 + (node.prim is P.grouped_outer)) if _is_picked(node.inputs[side])]
    return max(sides, key=lambda side: hint(node.inputs[side].shape[1]), default=None)


def with_lists(node: Node, operands: Sequence[Value]) -> Value:
    (*factors, ends), side, places = operands, picked_side(node), []
    edges = P.pad(P.pad(P.convert(ends, torch.int64), 0, 1, 0), 0, 0, 1, factors[0].shape[0])
    starts, stops = (P.narrow(edges, 0, start, ends.shape[0] + 1) for start in (0, 1))
    # The rows of no group count as one more. Looking the sizes up makes ends out of order an error.
    sizes = P.gather(P.iota(ends.builder, factors[0].shape[0] + 1, ends.device), stops - starts)
    if side is not None:
        factors[side], chosen = _picked(factors[side])
        places = [chosen]
    if node.prim is P.grouped_outer:
        return P.listed_outer(*factors, ends, starts, sizes, *places, picked=side)
    lists = _tiles(sizes, floor_div(operands[0].shape[0], LARGE.rows) + sizes.shape[0])
    return P.listed_matmul(*factors, ends, *lists, *places, picked=side, **node.params)


def _tiles(sizes: Value, most: Size) -> tuple[Value, Value]:
    """How many tiles end with each group or before it, and each tile's group, first row and group's end."""
    counts = P.reshape(P.trunc_div(sizes + (LARGE.rows - 1), LARGE.rows), shape=(1, *sizes.shape))
    groups = P.positions(counts, 1)
    lasts = P.transpose(P.sum(P.where(P.le(groups, P.transpose(groups)), counts, 0), dims=(1,)))
    tile = P.reshape(P.iota(sizes.builder, most, sizes.device), shape=(most, 1))

    def before(limits: Value, amounts: Value) -> Value:
        return P.sum(P.where(P.le(limits, tile), amounts, 0), dims=(1,))

    top = before(lasts, sizes - counts * LARGE.rows) + tile * LARGE.rows
    facts = P.cat(before(lasts, P.full_like(lasts, 1)), top, before(lasts - counts, sizes), dim=1)
    return P.reshape(lasts, shape=sizes.shape), facts


def _unmasked(value: Value) -> tuple[Value, Value, bool] | None:
    """If `value` has zeroed rows: its operand, the condition, and whether that is true for the rows kept."""
    node = value.made_by(P.where)
    if node and unstretched(node.inputs[0]).shape == (value.shape[0], 1):
        for side in (1, 2):
            if P.constant_value(node.inputs[3 - side]) == 0:
                return node.inputs[side], unstretched(node.inputs[0]), side == 1
    return None


def _is_picked(value: Value) -> bool:
    while masking := _unmasked(value):
        value = masking[0]
    node = value.made_by(P.gather)
    return node is not None and len(node.inputs) == 2 and node.inputs[1].rank == 1


def _picked(value: Value) -> tuple[Value, Value]:
    """A table, and the row of it that each row of `value` is, or -1 for zeros."""
    if masking := _unmasked(value):
        (table, places), condition = _picked(masking[0]), P.reshape(masking[1], shape=value.shape[:1])
        return table, P.where(condition, places, -1) if masking[2] else P.where(condition, -1, places)
    assert value.node
    table, index = value.node.inputs
    places = P.gather(P.iota(index.builder, table.shape[0], index.device), index)
    repeated = operand_of(table, P.reshape) or table
    once = unstretched(repeated)
    if repeated.rank == 3 and once.shape == (repeated.shape[0], 1, table.shape[1]):
        return P.reshape(once, shape=once.shape[::2]), P.trunc_div(places, repeated.shape[1])
    return table, places
