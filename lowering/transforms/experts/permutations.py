"""Rows that move by a permutation are gathered, in forward and in backward, and never scattered.

A scatter needs a buffer of zeros and atomic additions. A gather by the inverse permutation needs neither, and
becomes a part of the kernel that reads it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient, floor_div, mod
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.transforms.experts.positions import Positions, inverse_of, is_permutation


class _Route(NamedTuple):
    """Indices that repeat each row of a table along `dim` of `shape`, and then permute all those rows."""

    permutation: Value
    shape: Shape
    dim: int


def invert_permutations(program: Program, context: Context) -> Program:
    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node.prim is P.order and is_permutation(operands[0]) and node.output.shape == operands[0].shape:
            return None if node.params["descending"] else [inverse_of(operands[0])]
        if node.prim is P.gather and node.output.dtype.is_floating_point:
            route = _route(operands[0], operands[1:], node.output.shape)
            return [_gathered(route, *operands)] if route else None
        if node.prim is P.scatter:
            route = _route(operands[0], operands[2:], operands[1].shape)
            result = route and _scattered(route, *operands, **node.params)
            return [result] if result else None
        return None

    return rewrite(program, rule) if any(is_permutation(node.output) for node in program.nodes) else program


def _route(table: Value, indices: Sequence[Value], shape: Shape) -> _Route | None:
    """`shape` is that of the rows on the other side of the gather or scatter."""
    if indices[0].rank != len(indices) or shape[1:] != table.shape[1:] or hint(shape[0]) < 2:
        return None
    reader, rows = Positions(indices[0].shape), table.shape[0]
    row, *others = (reader.value_at(index, reader.at) for index in indices)
    repeats = exact_quotient(shape[0], rows)
    if reader.permutation is None or repeats is None or tuple(others) != reader.at[1:]:
        return None
    if row == floor_div(reader.place, repeats):
        return _Route(reader.permutation, (rows, repeats, *shape[1:]), 1)
    if row == mod(reader.place, rows):
        return _Route(reader.permutation, (repeats, rows, *shape[1:]), 0)
    return None


def _gathered(route: _Route, table: Value, *indices: Value) -> Value:
    """Its gradient is that of a scatter with the same value, and so a gather."""
    rows = P.gather(table, *indices)
    repeated = P.broadcast_to(P.reshape(table, shape=P.replaced(route.shape, route.dim, 1)), route.shape)
    updates, inverse = P.reshape(repeated, shape=rows.shape), inverse_of(route.permutation)
    return P.revalue(
        P.stop_gradient(rows), P.scatter(P.full_like(rows, 0), updates, inverse, accumulate=False)
    )


def _scattered(route: _Route, base: Value, updates: Value, *indices: Value, accumulate: bool) -> Value | None:
    if not accumulate and route.shape[route.dim] != 1:
        return None
    inverse, reader = inverse_of(route.permutation), Positions(updates.shape)
    if not updates.dtype.is_floating_point:
        is_inverse = (
            updates.rank == 1 and not accumulate and reader.value_at(updates, reader.at) == reader.at[0]
        )
        return P.convert(inverse, base.dtype) if is_inverse else None
    rows = P.reshape(P.gather(updates, inverse), shape=route.shape)
    total = P.reshape(P.sum_widely(rows, (route.dim,)), shape=base.shape)
    scattered = P.scatter(base, updates, *indices, accumulate=accumulate)
    return P.revalue(P.stop_gradient(base + total if accumulate else total), scattered)
