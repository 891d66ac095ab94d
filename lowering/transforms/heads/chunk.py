"""The program for one chunk of a head's rows, and the values that it takes from outside."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Copier, Kind, Node, Scope, TensorType, Value
from fusionbackend.lowering.ir.matching import operand_of, unstretched
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.transforms.heads.finding import Head
from fusionbackend.lowering.transforms.heads.rows import Rows

# What an operand holds in the rows that a slice drops. It is safe to divide by.
_FILL = 1


class Feed(NamedTuple):
    """An input of every chunk."""

    # None for a flag that says whether the selections keep a row.
    value: Value | None
    # None if each chunk takes all of the value, and not some rows of it once it is stretched to `shape`.
    rows: Rows | None = None
    shape: Shape = ()

    def whole(self, head: Head, copies: Copier) -> Value:
        """For all chunks, in the program that `copies` builds."""
        if self.value:
            value = copies.values[self.value]
            if self.rows is None:
                return value
            return self.rows.as_matrix(P.broadcast_to(value, self.shape), head.row_count, _FILL)
        assert self.rows
        flags = TensorType((head.row_count, 1), torch.bool, head.matmuls[0].output.device)
        kept = P.full(copies.builder, True, flags)
        for selection in self.rows.selections:
            kept = selection.of(kept)
        return self.rows.as_matrix(kept, head.row_count, False)


class Chunk:
    """Its `program` goes from its `feeds` to the head's exits, with every value as a matrix of `count` rows.

    It also computes the rows that a slice drops, from zeros, and lets no gradient out of them.
    """

    def __init__(self, head: Head, count: Size, scope: Scope, active: Container[Value]) -> None:
        self.feeds: list[Feed] = []
        self._head, self._count, self._active = head, count, active
        self._builder = Builder(scope=scope)
        self._values: dict[Value, Value] = {}
        for node in head.nodes:
            self._builder.origin = node.origin
            self._values.update(zip(node.outputs, self._results(node), strict=True))
        self.program = self._builder.finish(map(self._values.__getitem__, head.exits))

    def _results(self, node: Node) -> tuple[Value, ...]:
        prim, rows = node.prim, self._head.rows[node.output]
        if prim is P.matmul:
            x, weight, *bias = node.inputs
            stored = operand_of(weight, P.permute)
            factor = P.transpose(self._shared(stored)) if stored else self._shared(weight)
            return (P.matmul(self._fed(x, rows), factor, *(self._matrix(each, rows) for each in bias)),)
        if prim.kind is Kind.POINTWISE:
            return self._builder.apply(prim, [self._matrix(x, rows) for x in node.inputs], node.params)
        x = self._values[node.inputs[0]]
        if prim is P.pick:
            return (self._picked(x, self._kept(self._matrix(node.inputs[1], rows), rows, 0)),)
        if prim.kind is Kind.REDUCTION:
            return self._builder.apply(prim, [x], {"dims": (1,)})
        if prim is P.broadcast:
            return (P.broadcast_to(x, (self._count, rows.width(node.output))),)
        if prim is P.narrow and node.params["dim"] == rows.dim:
            return self._builder.apply(prim, [x], node.params | {"dim": 1})
        return (self._kept(x, rows, 0) if prim is P.narrow else x,)

    def _picked(self, x: Value, index: Value) -> Value:
        """A sum joins the kernel that reads the row, and may overwrite it. The gather checks the index."""
        if not x.dtype.is_floating_point:
            return P.pick(x, index, dim=1)
        label = P.gather(P.iota(self._builder, x.shape[1], x.device), index)
        chosen = P.where(P.eq(P.positions(x, 1), label), P.widen(x), 0)
        return P.convert(P.sum(chosen, dims=(1,)), x.dtype)

    def _kept(self, x: Value, rows: Rows, fill: float) -> Value:
        if all(selection.view is P.permute for selection in rows.selections):
            return x
        flags = TensorType((self._count, 1), torch.bool, x.device)
        return P.where(self._input(Feed(None, rows._replace(dim=None)), flags), x, fill)

    def _matrix(self, value: Value, rows: Rows) -> Value:
        if value in self._values:
            return self._values[value]
        source, shape = unstretched(value), (self._count, rows.width(value))
        if (number := P.constant_value(value)) is not None:
            return P.full(self._builder, number, value.type.with_shape(shape))
        if all(size == 1 for size in rows.shape(source)):
            matrix = P.broadcast_to(P.reshape(self._shared(source), shape=(1, source.numel)), shape)
            return self._kept(matrix, rows, _FILL) if source in self._active else matrix
        if shape[1] != 1 and (made := self._remade(value, rows)):
            return made
        return self._fed(value, rows)

    def _fed(self, value: Value, rows: Rows) -> Value:
        source, shape = unstretched(value), (self._count, rows.width(value))
        width = rows.width(source)
        feed = Feed(
            source, rows, value.shape if rows.dim is None else P.replaced(value.shape, rows.dim, width)
        )
        return P.broadcast_to(self._input(feed, value.type.with_shape((self._count, width))), shape)

    def _remade(self, value: Value, rows: Rows) -> Value | None:
        """An operand as large as the logits, such as a one-hot label, is made a chunk at a time too."""
        node = value.node
        if node and node.prim.kind is Kind.POINTWISE:
            operands = [self._matrix(operand, rows) for operand in node.inputs]
            (self._values[value],) = self._builder.apply(node.prim, operands, node.params)
            return self._values[value]
        source = operand_of(value, P.reshape)
        before = source and rows.reshaped(value.shape, source.shape)
        return self._matrix(source, before) if source and before else None

    def _shared(self, value: Value) -> Value:
        return self._input(Feed(value), value.type)

    def _input(self, feed: Feed, type: TensorType) -> Value:
        if feed not in self.feeds:
            self.feeds.append(feed)
            self._builder.input(type)
        return self._builder.inputs[self.feeds.index(feed)]
