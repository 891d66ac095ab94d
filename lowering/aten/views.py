"""Ops that return views."""

from collections.abc import Sequence
from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import LOWERINGS, VIEWS, Call, aten, axis, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.arithmetic import maximum, minimum, nonnegative, running_totals
from fusionbackend.lowering.symbolic.sizes import Size, hint
from fusionbackend.lowering.torch_internals import OpOverload


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.alias.default,
    aten.detach.default,
    view=True,
)
def reshape(call: Call, x: Value, *_: Any) -> Value:
    return P.restated_as(x, call.out.shape)


@lowers(aten.permute.default, view=True)
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return P.permute(x, dims=tuple(axis(x, dim) for dim in dims))


@lowers(aten.transpose.int, aten.t.default, view=True)
def transpose(call: Call, x: Value, a: int = 0, b: int = -1) -> Value:
    return P.transpose(x, axis(x, a), axis(x, b)) if x.rank else x


@lowers(aten.expand.default, view=True)
def expand(call: Call, x: Value, *_: Any, implicit: bool = False) -> Value:
    return P.broadcast_to(x, call.out.shape)


def from_start(position: Size, size: Size) -> Size:
    """A position that may count from the end, as one that does not."""
    if nonnegative(position):
        return position
    if nonnegative(-position - 1):
        return position + size
    # -1 if negative, else 0: right for either sign, which Dynamo may not have guarded.
    return position - size * maximum(minimum(position, 0), -1)


def slice_start(start: Size | None, size: Size) -> Size:
    return minimum(maximum(from_start(0 if start is None else start, size), 0), size)


@lowers(aten.slice.Tensor, view=True)
def slice_(call: Call, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Value:
    dim = axis(x, dim)
    length = call.out.shape[dim]
    first = from_start(0 if start is None else start, x.shape[dim])
    # A start that needs no clamping now may need it for other sizes, unless the length rules that out.
    if not (nonnegative(first) or first + length == x.shape[dim]) or hint(first) < 0:
        first = slice_start(start, x.shape[dim])
    return P.narrow(x, dim, 0 if length == 0 else first, length, step)


@lowers(aten.select.int, view=True)
def select(call: Call, x: Value, dim: int, index: Size) -> Value:
    dim = axis(x, dim)
    return P.narrow(x, dim, from_start(index, x.shape[dim]), 1)


@lowers(
    aten.split.Tensor,
    aten.unsafe_split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split_with_sizes.default,
    view=True,
)
def split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim = axis(x, dim)
    lengths = [result.shape[dim] for result in call.results if result]
    return [P.narrow(x, dim, *span) for span in zip(running_totals(lengths), lengths)]


@lowers(aten.unbind.int, view=True)
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [P.narrow(x, axis(x, dim), index, 1) for index in range(len(call.results))]


@lowers(aten.diagonal.default, view=True)
def diagonal(call: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    moved = P.move_dims(x, last=(axis(x, dim1), axis(x, dim2)))
    *batch, rows, columns = moved.shape
    start = offset if static(offset) >= 0 else -offset * columns
    flat = P.reshape(moved, shape=(*batch, rows * columns))
    return P.narrow(flat, len(batch), start, call.out.shape[-1], columns + 1)


@lowers(aten.unfold.default, view=True)
def unfold(call: Call, x: Value, dim: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return P.narrow(P.reshape(x, shape=(1,)), 0, 0, size)
    dim = axis(x, dim)
    starts = P.reshape(P.iota(x.builder, call.out.shape[dim], x.device), shape=(call.out.shape[dim], 1))
    windows = P.gather(P.move_dims(x, first=(dim,)), starts * step + P.iota(x.builder, size, x.device))
    return P.permute(windows, dims=(*range(2, dim + 2), 0, *range(dim + 2, x.rank + 1), 1))


def _lower_copy_of(view: OpOverload) -> None:
    packet = getattr(aten, f"{view.overloadpacket.__name__}_copy", None)
    if packet is not None and (overload := view.__name__.partition(".")[2]) in packet.overloads():
        lowers(getattr(packet, overload))(LOWERINGS[view])


for _view in list(VIEWS):
    if _view is not aten.detach.default:
        _lower_copy_of(_view)


@lowers(aten.narrow_copy.default)
def narrow_copy(call: Call, x: Value, dim: int, start: Size, length: Size) -> Value:
    return P.narrow(x, axis(x, dim), from_start(start, x.shape[axis(x, dim)]), length)
