"""Ops that join, pad, repeat or reorder tensors."""

from collections.abc import Sequence
from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, axis, lowers, static
from fusionbackend.lowering.aten.views import from_start, slice_start
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.prims.matrices import above_diagonal
from fusionbackend.lowering.symbolic.arithmetic import maximum, mod
from fusionbackend.lowering.symbolic.sizes import Size


@lowers(aten.cat.default)
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    shape = call.out.shape
    dim %= len(shape)
    # A 1-d empty tensor may be joined to anything.
    fitted = [P.reshape(x, shape=P.replaced(shape, dim, 0)) if x.shape == (0,) else x for x in tensors]
    return P.cat(*map(call.cast, fitted), dim=dim)


@lowers(aten.stack.default)
def stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(call.out.shape)
    return cat(call, [P.reshape(x, shape=P.replaced(call.out.shape, dim, 1)) for x in tensors], dim)


@lowers(aten.constant_pad_nd.default)
def constant_pad(call: Call, x: Value, widths: Sequence[Size], value: Any = 0) -> Value:
    for dim, before, after in zip(reversed(range(x.rank)), widths[::2], widths[1::2]):
        cut_before, cut_after = maximum(-before, 0), maximum(-after, 0)
        x = P.narrow(x, dim, cut_before, x.shape[dim] - cut_before - cut_after)
        base = P.broadcast_to(call.stored(value), P.replaced(x.shape, dim, call.out.shape[dim]))
        x = P.splice(base, x, dim=dim, start=maximum(before, 0), step=1)
    return x


@lowers(aten.flip.default)
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return P.flip(x, dims=tuple(sorted(axis(x, dim) for dim in dims))) if x.rank and dims else x


@lowers(aten.roll.default)
def roll(call: Call, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if x.numel == 0 or not x.rank:
        return x
    rolled = x if dims else P.reshape(x, shape=(x.numel,))
    for shift, dim in zip(shifts, [axis(x, dim) for dim in dims] or [0]):
        size = rolled.shape[dim]
        tail = mod(shift, size)
        rolled = P.cat(
            P.narrow(rolled, dim, size - tail, tail), P.narrow(rolled, dim, 0, size - tail), dim=dim
        )
    return P.reshape(rolled, shape=x.shape)


@lowers(aten.repeat.default)
def repeat(call: Call, x: Value, repeats: Sequence[Size]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = P.reshape(x, shape=tuple(n for size in sizes for n in (1, size)))
    return P.reshape(
        P.broadcast_to(spaced, [n for pair in zip(repeats, sizes) for n in pair]), shape=call.out.shape
    )


@lowers(aten.tril.default)
def tril(call: Call, x: Value, diagonal: Size = 0) -> Value:
    return P.where(P.le(above_diagonal(x), diagonal), x, 0)


@lowers(aten.triu.default)
def triu(call: Call, x: Value, diagonal: Size = 0) -> Value:
    return P.where(P.ge(above_diagonal(x), diagonal), x, 0)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    call: Call, x: Value, update: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Value:
    dim = axis(x, dim)
    return P.splice(x, call.cast(update), dim=dim, start=slice_start(start, x.shape[dim]), step=step)


@lowers(aten.select_scatter.default)
def select_scatter(call: Call, x: Value, update: Value, dim: int, index: Size) -> Value:
    dim = axis(x, dim)
    row = P.reshape(call.cast(update), shape=P.replaced(x.shape, dim, 1))
    return P.splice(x, row, dim=dim, start=from_start(index, x.shape[dim]), step=1)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(
    call: Call, x: Value, update: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    last = (axis(x, dim1), axis(x, dim2))
    order = (*(dim for dim in range(x.rank) if dim not in last), *last)
    moved = P.permute(x, dims=order)
    *batch, rows, columns = moved.shape
    start = offset if static(offset) >= 0 else -offset * columns
    flat = P.reshape(moved, shape=(*batch, rows * columns))
    written = P.splice(flat, call.cast(update), dim=len(batch), start=start, step=columns + 1)
    return P.permute(P.reshape(written, shape=moved.shape), dims=P.inverse_permutation(order))
