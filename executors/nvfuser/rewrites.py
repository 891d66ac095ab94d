"""Keeps programs to the forms that nvFuser gets right, and compiles quickly.

Version 0.2.36 computes wrong values when it slices or pads a dimension of size 1, and fails on some
slices of computed values. So slices are moved onto buffers, where they are plain views.
"""

from collections.abc import Set

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value, rewrite
from fusionbackend.lowering.symbolic.sizes import Size

# How many ops a slice is moved past. Each is then computed once for every slice of it.
_FURTHEST = 6


def prepare(program: Program, owned: Set[Node]) -> Program:
    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in owned:
            return None
        if node.prim is P.narrow:
            return [_sliced_early(operands[0], _FURTHEST, **node.params)]
        if node.prim is P.splice:
            return [_spliced(operands[0], operands[1], node.params["dim"], node.params["start"])]
        if node.prim is P.uniform:
            # As a flat buffer of their own, all random numbers come from one compiled kernel.
            flat = P.uniform(operands[0], shape=(node.output.numel,), stream=node.params["stream"])
            return [P.reshape(P.copy(flat, strides=(1,)), shape=node.output.shape)]
        return None

    return rewrite(program, rule)


def _sliced_early(x: Value, reach: int, dim: int, start: Size, size: Size, step: Size) -> Value:
    node = x.node
    if node and node.prim is P.broadcast:
        source = node.inputs[0]
        source = source if source.shape[dim] == 1 else _sliced_early(source, reach, dim, start, size, step)
        return P.broadcast_to(source, P.replaced(x.shape, dim, size))
    if node and node.prim is P.permute:
        source = _sliced_early(node.inputs[0], reach, node.params["dims"][dim], start, size, step)
        return P.permute(source, **node.params)
    if node and node.prim.kind is Kind.POINTWISE and reach and not _follows_reduction(x):
        operands = [_sliced_early(operand, reach - 1, dim, start, size, step) for operand in node.inputs]
        return x.builder.apply(node.prim, operands, node.params)[0]
    return P.narrow(x, dim, start, size, step)


def _follows_reduction(x: Value) -> bool:
    cast = x.made_by(P.convert)
    producer = cast.inputs[0].node if cast else None
    return producer is not None and producer.prim.kind is Kind.REDUCTION


def _spliced(base: Value, update: Value, dim: int, start: Size) -> Value:
    """A selection, and at most a padding with a constant."""
    length, positions = update.shape[dim], P.positions(base, dim)
    if length == 1:
        return P.where(P.eq(positions, start), update, base)
    if P.constant_value(base) is not None and P.constant_value(update) is None:
        return P.splice(base, update, dim=dim, start=start, step=1)
    fill = P.constant_value(update)
    spread = (
        P.pad(update, dim, start, base.shape[dim] - start - length)
        if fill is None
        else P.full_like(base, fill)
    )
    return P.where(P.ge(positions, start) & P.lt(positions, start + length), spread, base)
