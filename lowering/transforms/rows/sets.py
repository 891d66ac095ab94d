"""Sets of rows, as terms. Which rows a set holds is known only when a program is called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.sizes import Shape, Size


@dataclass(frozen=True)
class Marked:
    """Where a tensor is not zero, or else where it is. With `width`, each row has that many elements."""

    marks: Value
    by_zeros: bool = False
    width: Size = 1


@dataclass(frozen=True)
class Both:
    first: RowSet
    second: RowSet


@dataclass(frozen=True)
class Either:
    first: RowSet
    second: RowSet


@dataclass(frozen=True)
class Attended:
    """`first`, and every key that a query of the set sees in any attention over sequences of this shape."""

    first: RowSet
    shape: Shape
    # Whether the rows are numbered by position first.
    is_turned: bool


@dataclass(frozen=True)
class Embedded:
    """`first` is a set of a slice of the rows, which have this `shape`. Both list them in one order."""

    first: RowSet
    shape: Shape
    # The dimension, start, size and step of the slice.
    cut: tuple[int, Size, Size, Size]


@dataclass(frozen=True)
class Routed:
    """Each row of `first` several times, as for its experts. They lie in this `order`, or side by side."""

    first: RowSet
    repeats: Size
    order: Value | None


RowSet: TypeAlias = Marked | Both | Either | Attended | Embedded | Routed
# The dimensions that number a tensor's rows, from the slowest. None has size 1.
Dims: TypeAlias = tuple[int, ...]
# What is known of one tensor, for each way to see rows in it. Of an empty one nothing is known.
Known: TypeAlias = dict[Dims, RowSet]


class Rows(NamedTuple):
    dims: Dims
    members: RowSet


def root_of(rows: RowSet) -> RowSet:
    """The set whose length gives this one's."""
    return root_of(rows.first) if isinstance(rows, Embedded | Routed) else rows


def parts_of(rows: RowSet) -> Iterator[RowSet]:
    yield rows
    if not isinstance(rows, Marked):
        yield from parts_of(rows.first)
    if isinstance(rows, Both | Either):
        yield from parts_of(rows.second)


def contains(a: RowSet, b: RowSet) -> bool:
    """An intersection that turns out empty stands for its first part, so the second need not contain it."""
    if a == b or (isinstance(b, Both) and contains(a, b.first)):
        return True
    if isinstance(b, Either):
        return contains(a, b.first) and contains(a, b.second)
    is_in_second = isinstance(a, Either) and contains(a.second, b)
    return is_in_second or (isinstance(a, Either | Attended) and contains(a.first, b))


def union(facts: Iterable[Known]) -> Known:
    joined, *others = facts
    for other in others:
        pairs = ((dims, joined[dims], other[dims]) for dims in joined if dims in other)
        joined = {
            dims: a if contains(a, b) else b if contains(b, a) else Either(a, b) for dims, a, b in pairs
        }
    return joined


def intersection(a: Known, b: Known) -> Known:
    shared = (dims for dims in a if dims in b and b[dims] not in _factors(a[dims]))
    return b | a | {dims: Both(a[dims], b[dims]) for dims in shared}


def _factors(rows: RowSet) -> list[RowSet]:
    return [*_factors(rows.first), rows.second] if isinstance(rows, Both) else [rows]


def attended(rows: RowSet, shape: Shape, is_turned: bool) -> RowSet:
    is_closed = isinstance(rows, Attended) and (rows.shape, rows.is_turned) == (shape, is_turned)
    return rows if is_closed else Attended(rows, shape, is_turned)
