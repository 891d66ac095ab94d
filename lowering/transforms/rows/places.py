"""Works out which rows a set holds, and moves tensors between all rows and a list of those."""

import functools
from collections.abc import Callable, Mapping

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Copier, Value
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.transforms.rows.dims import with_rows
from fusionbackend.lowering.transforms.rows.sets import (
    Attended,
    Both,
    Either,
    Embedded,
    Marked,
    Routed,
    Rows,
    RowSet,
    root_of,
)
from fusionbackend.lowering.transforms.rows.visibility import Visibility, last_of


def _flat(x: Value) -> Value:
    return P.reshape(x, shape=(x.numel,))


def _stored(x: Value) -> Value:
    """Many kernels read it, and none should work it out again."""
    return x if x.made_by(P.copy) else P.copy(x, strides=(1,))


def _count(flags: Value) -> Value:
    return P.sum(P.convert(flags, torch.int64), dims=(0,))


def _by_sequence(flags: Value, shape: Shape, is_turned: bool) -> Value:
    return P.transpose(P.restated_as(flags, shape[::-1])) if is_turned else P.restated_as(flags, shape)


def _by_row(flags: Value, like: Value) -> Value:
    return P.reshape(flags, shape=flags.shape + (1,) * (like.rank - 1))


def _as_scattered(result: Value, table: Value, is_kept: Value, targets: Value) -> Value:
    """`result` takes its gradient from a scatter of the kept rows, and that is a gather too."""
    if not table.dtype.is_floating_point or table.builder.values_only:
        return result
    kept = P.where(_by_row(is_kept, table), table, 0)
    return P.revalue(
        P.stop_gradient(result), P.scatter(P.full_like(result, 0), kept, targets, accumulate=False)
    )


class Flags:
    """For each row, whether it is in a set. No set is empty: a mask of nothing stands for all rows."""

    def __init__(self, copies: Copier, visibility: Visibility) -> None:
        self._copies, self._visibility = copies, visibility
        # Gives the copy of a value that is not early.
        self.whole: Callable[[Value], Value] = copies.__getitem__
        self.of = functools.cache(lambda rows: _stored(self._of(rows)))

    def count(self, rows: RowSet) -> Value:
        return _count(self.of(rows))

    def _of(self, rows: RowSet) -> Value:
        if isinstance(rows, Marked):
            marks = self._copies[rows.marks]
            matrix = P.reshape(marks, shape=(exact_quotient(marks.numel, rows.width), rows.width))
            flags = _flat(P.ne(P.amax(P.convert(P.ne(matrix, 0), torch.int32), dims=(1,)), 0))
            flags = ~flags if rows.by_zeros else flags
            return flags | P.eq(_count(flags), 0)
        first = self.of(rows.first)
        if isinstance(rows, Embedded):
            return _put_in(first, rows, False)
        if isinstance(rows, Routed):
            repeated = _flat(
                P.broadcast_to(P.reshape(first, shape=(*first.shape, 1)), (*first.shape, rows.repeats))
            )
            return P.gather(repeated, self.whole(rows.order)) if rows.order else repeated
        if isinstance(rows, Attended):
            closed = self._visibility.closed(_by_sequence(first, rows.shape, rows.is_turned), self._copies)
            return _flat(P.transpose(closed) if rows.is_turned else closed)
        second = P.restated_as(self.of(rows.second), first.shape)
        assert isinstance(rows, Both | Either)
        if isinstance(rows, Either):
            return first | second
        return first & (second | P.eq(_count(first & second), 0))


def _put_in(part: Value, rows: Embedded, fill: float) -> Value:
    dim, start, size, step = rows.cut
    update = P.restated_as(part, P.replaced(rows.shape, dim, size))
    return _flat(P.splice(P.full_like(part, fill, rows.shape), update, dim=dim, start=start, step=step))


class Lists:
    """A list has room for all rows of its set. Spare slots repeat its first row, and so hold real numbers."""

    def __init__(self, flags: Flags, lengths: Mapping[RowSet, Size]) -> None:
        self._flags, self._lengths = flags, lengths
        self._indices = functools.cache(lambda rows: tuple(map(_stored, self._indices_of(rows))))
        self.lengths_of_sequences = functools.cache(self._lengths_of_sequences)

    def _indices_of(self, rows: RowSet) -> tuple[Value, Value, Value]:
        """The row in each slot, whether each slot is in use, and the slot of each row that has one."""
        builder = self._flags.of(root_of(rows)).builder
        if isinstance(rows, Embedded):
            places, in_use, slots = self._indices(rows.first)
            numbers = P.reshape(P.positions(self._flags.of(rows), 0), shape=rows.shape)
            return P.gather(_flat(P.narrow(numbers, *rows.cut)), places), in_use, _put_in(slots, rows, 0)
        flags, length = self._flags.of(rows), self.length(rows)
        slots = P.where(flags, P.cumsum(P.convert(flags, torch.int64), dim=0) - 1, 0)
        # The other rows write to a spare place.
        room = P.full_like(slots, 0, (length + 1,))
        listed = P.scatter(room, P.positions(flags, 0), P.where(flags, slots, length), accumulate=False)
        in_use = P.lt(P.iota(builder, length, flags.device), self._flags.count(rows))
        return P.where(in_use, P.narrow(listed, 0, 0, length), P.narrow(listed, 0, 0, 1)), in_use, slots

    def length(self, rows: RowSet) -> Size:
        if rows in self._lengths:
            return self._lengths[rows]
        assert isinstance(rows, Embedded | Routed)
        return self.length(rows.first) * (rows.repeats if isinstance(rows, Routed) else 1)

    def ends(self, ends: Value, rows: Rows) -> Value:
        """Where groups of rows end in the list, which keeps their order."""
        before = P.pad(P.cumsum(P.convert(self._flags.of(rows.members), torch.int64), dim=0), 0, 1, 0)
        return P.convert(P.gather(before, P.convert(ends, torch.int64)), ends.dtype)

    def places(self, rows: Rows) -> tuple[Value, Value]:
        """The row in each slot, and whether the slot is in use."""
        places, in_use, _ = self._indices(rows.members)
        return places, in_use

    def _lengths_of_sequences(self, rows: Rows, shape: Shape) -> Value:
        """How far the rows reach in each sequence of a batch. Libraries want at least one in each."""
        live = _by_sequence(self._flags.of(rows.members), shape, is_turned=rows.dims == (2, 0))
        return _flat(P.convert(last_of(live, 0) + 1, torch.int32))

    def listed(self, x: Value, rows: Rows) -> Value:
        (places, _, slots), flags = self._indices(rows.members), self._flags.of(rows.members)
        table = self._table(x, rows, flags.shape[0])
        result = _as_scattered(P.gather(table, places), table, flags, slots)
        return self._untabled(result, with_rows(x.shape, rows.dims, places.shape[0]), rows)

    def spread(self, x: Value, rows: Rows, shape: Shape) -> Value:
        """All rows, with zeros in those that are not listed."""
        (places, in_use, slots), flags = self._indices(rows.members), self._flags.of(rows.members)
        table = self._table(x, rows, places.shape[0])
        result = P.gather(table, slots)
        result = _as_scattered(P.where(_by_row(flags, result), result, 0), table, in_use, places)
        return self._untabled(result, shape, rows)

    def without_repeats(self, x: Value, rows: Rows) -> Value:
        """Zeros in the spare slots, which then add nothing to a sum."""
        in_use = self._indices(rows.members)[1]
        return P.where(P.reshape(in_use, shape=with_rows((1,) * x.rank, rows.dims, in_use.shape[0])), x, 0)

    @staticmethod
    def _table(x: Value, rows: Rows, count: Size) -> Value:
        moved = P.move_dims(x, first=rows.dims)
        return P.restated_as(moved, (count, *moved.shape[len(rows.dims) :]))

    @staticmethod
    def _untabled(table: Value, shape: Shape, rows: Rows) -> Value:
        order = (*rows.dims, *(dim for dim in range(len(shape)) if dim not in rows.dims))
        moved = P.restated_as(table, tuple(shape[dim] for dim in order))
        return P.permute(moved, dims=P.inverse_permutation(order))
