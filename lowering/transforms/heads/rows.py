"""How a value that follows from a head's logits lies over their rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.symbolic.sizes import Shape, Size, product


class Selection(NamedTuple):
    """A slice or a reordering of the rows, which it sees in this `shape`."""

    view: P.View
    shape: Shape
    params: dict[str, Any]

    def of(self, matrix: Value) -> Value:
        rows = _reshaped(matrix, self.shape)
        return _flattened(self.view(rows, **self.params))

    def undone(self, matrix: Value, fill: float) -> Value:
        """`matrix` holds the selected rows, and the others get `fill`."""
        base = P.full_like(matrix, fill, (*self.shape, matrix.shape[1]))
        selected = self.view.infer(base.type, **self.params).shape[:-1]
        return _flattened(self.view.write_through(base, _reshaped(matrix, selected), **self.params))


class Rows(NamedTuple):
    # The dimension that runs along a row, or None if each row has one element.
    dim: int | None
    selections: tuple[Selection, ...] = ()

    def width(self, value: Value) -> Size:
        return 1 if self.dim is None else value.shape[self.dim]

    def shape(self, value: Value) -> Shape:
        """The dimensions that count the rows."""
        return tuple(size for dim, size in enumerate(value.shape) if dim != self.dim)

    def as_matrix(self, value: Value, count: Size, fill: float) -> Value:
        """With one row for each of the logits' `count`. Those that no selection keeps get `fill`."""
        matrix = P.reshape(value, shape=(value.numel, 1)) if self.dim is None else self._turned(value)
        for selection in reversed(self.selections):
            matrix = selection.undone(matrix, fill)
        return _reshaped(matrix, (count,))

    def from_matrix(self, matrix: Value, like: Value) -> Value:
        for selection in self.selections:
            matrix = selection.of(matrix)
        value = _reshaped(matrix, self.shape(like))
        if self.dim is None:
            return P.reshape(value, shape=like.shape)
        last = value.rank - 1
        return P.permute(value, dims=(*range(self.dim), last, *range(self.dim, last)))

    def reshaped(self, before: Shape, after: Shape) -> Rows | None:
        """None if the reshape mixes rows."""
        if self.dim is None:
            return self
        wanted = (before[self.dim], product(before[self.dim + 1 :]))
        dims = (dim for dim, size in enumerate(after) if (size, product(after[dim + 1 :])) == wanted)
        return next((self._replace(dim=dim) for dim in dims), None)

    def _turned(self, value: Value) -> Value:
        assert self.dim is not None
        return _flattened(P.move_dims(value, last=[self.dim]))


def _flattened(value: Value) -> Value:
    return P.reshape(value, shape=(product(value.shape[:-1]), value.shape[-1]))


def _reshaped(matrix: Value, shape: Shape) -> Value:
    """The counts of rows differ in form only where the program that is being rewritten restates them."""
    width = matrix.shape[1]
    return P.reshape(P.restate(matrix, shape=(product(shape), width)), shape=(*shape, width))


def rows_after(node: Node, known: Mapping[Value, Rows], widths: Collection[Size]) -> Rows | None:
    """Those of a node's results, if each of their rows needs only one row of the `known` operands.

    A row of one element may be stretched only to one of the `widths`.
    """
    first, *others = (known[operand] for operand in node.inputs if operand in known)
    x, prim = node.inputs[0], node.prim
    if any(rows.selections != first.selections for rows in others):
        return None
    if prim.kind is Kind.POINTWISE:
        return first if all(rows == first for rows in others) else None
    if x not in known:
        return None
    if prim is P.pick or prim.kind is Kind.REDUCTION:
        dims = (node.params["dim"],) if prim is P.pick else node.params["dims"]
        return first._replace(dim=None) if dims == (first.dim,) else None
    if prim is P.broadcast:
        stretched = [dim for dim, size in enumerate(node.output.shape) if size != x.shape[dim]]
        fits = first.dim is None and len(stretched) == 1 and node.output.shape[stretched[0]] in widths
        return first._replace(dim=stretched[0]) if fits else None
    if prim is P.reshape:
        return first.reshaped(x.shape, node.output.shape)
    if prim is P.restate:
        return first if first.width(x) == first.width(node.output) else None
    return _selected(node, first) if prim in (P.narrow, P.permute) else None


def _selected(node: Node, rows: Rows) -> Rows | None:
    """Dimensions of size 1 are left out, so that the same selection of two values compares equal."""
    (x,), params, dim = node.inputs, node.params, rows.dim
    counting = [each for each, size in enumerate(x.shape) if each != dim and size != 1]
    shape = tuple(x.shape[each] for each in counting)
    if node.prim is P.narrow:
        if params["dim"] not in counting:
            return rows if params["dim"] == dim and params["size"] != 0 else None
        selection = Selection(P.narrow, shape, params | {"dim": counting.index(params["dim"])})
        return Rows(dim, (*rows.selections, selection))
    order = [counting.index(each) for each in params["dims"] if each in counting]
    reordering = (
        [] if order == sorted(order) else [Selection(P.permute, shape, {"dims": (*order, len(order))})]
    )
    return Rows(None if dim is None else params["dims"].index(dim), (*rows.selections, *reordering))
