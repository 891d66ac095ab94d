"""Follows one element of a value up through the nodes that make it. Kernels and mask proofs both do this."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.prims.views import View, replaced
from fusionbackend.lowering.symbolic.arithmetic import floor_div, mod, nonnegative, within
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size

# What a subclass knows an element as.
T = TypeVar("T")


class ElementWalker(abc.ABC, Generic[T]):
    """An element is wanted only where its `guards` hold. Elsewhere `at` may be out of range."""

    def __init__(self) -> None:
        self._memo: dict[tuple[Value, Shape, tuple[T, ...]], T] = {}

    def value_at(self, value: Value, at: Shape, guards: tuple[T, ...] = ()) -> T:
        if guards and all(map(within, at, value.shape)):
            guards = ()
        key = (value, at, guards)
        if key not in self._memo:
            self._memo[key] = self.visit(value, at, guards)
        return self._memo[key]

    @abc.abstractmethod
    def visit(self, value: Value, at: Shape, guards: tuple[T, ...]) -> T:
        """An element as the walk ends at it, or else as `computed` gives it."""

    @abc.abstractmethod
    def number(self, value: float | Expr, dtype: torch.dtype) -> T:
        """A constant, a size or a coordinate."""

    @abc.abstractmethod
    def pointwise(self, node: Node, operands: list[T]) -> T: ...

    @abc.abstractmethod
    def is_nonnegative(self, index: Size) -> T:
        """A condition on the coordinates that no proof decides."""

    @abc.abstractmethod
    def select(self, conditions: Sequence[T], a: T, b: T) -> T:
        """`a` where all the conditions hold."""

    @abc.abstractmethod
    def coordinate(self, index: T, size: Size, guards: tuple[T, ...]) -> Size:
        """An index from data as a coordinate below `size`."""

    @abc.abstractmethod
    def other(self, value: Value, at: Shape, guards: tuple[T, ...]) -> T:
        """An element of a primitive that does not map coordinates, such as a reduction."""

    def looked_up(self, table: Value, at: Shape, guards: tuple[T, ...]) -> T:
        return self.value_at(table, at, guards)

    def computed(self, value: Value, at: Shape, guards: tuple[T, ...]) -> T:
        node = value.node
        assert node
        prim, params = node.prim, node.params
        if isinstance(prim, View):
            source = node.inputs[0]
            return self.value_at(source, prim.source_coordinates(source.shape, at, **params), guards)
        if prim.kind is Kind.POINTWISE:
            return self.pointwise(node, [self.value_at(x, at, guards) for x in node.inputs])
        rule = getattr(self, f"_{prim.name}", None)
        return rule(node, at, guards, **params) if rule else self.other(value, at, guards)

    def indexed(self, table: Value, indices: Sequence[Value], at: Shape, guards: tuple[T, ...]) -> Shape:
        """The coordinates in `table` that a gather reads, or a scatter writes, for its element `at`."""
        rank = indices[0].rank
        chosen = (
            self.coordinate(self.value_at(index, at[:rank], guards), size, guards)
            for index, size in zip(indices, table.shape)
        )
        return (*chosen, *at[rank:])

    def _constant(self, node: Node, at: Shape, guards: Any, value: float | Expr, **_: Any) -> T:
        return self.number(value, node.output.dtype)

    def _iota(self, node: Node, at: Shape, guards: Any, **_: Any) -> T:
        return self.number(at[0], torch.int64)

    def _copy(self, node: Node, at: Shape, guards: Any, **_: Any) -> T:
        return self.value_at(node.inputs[0], at, guards)

    def _flip(self, node: Node, at: Shape, guards: Any, dims: Sequence[int]) -> T:
        shape = node.output.shape
        mirrored = tuple(shape[dim] - 1 - index if dim in dims else index for dim, index in enumerate(at))
        return self.value_at(node.inputs[0], mirrored, guards)

    def _gather(self, node: Node, at: Shape, guards: Any) -> T:
        table, *indices = node.inputs
        return self.looked_up(table, self.indexed(table, indices, at, guards), guards)

    def _pick(self, node: Node, at: Shape, guards: Any, dim: int) -> T:
        x, index = node.inputs
        chosen = self.coordinate(self.value_at(index, at, guards), x.shape[dim], guards)
        return self.looked_up(x, replaced(at, dim, chosen), guards)

    def _piece(
        self, piece: Value, at: Shape, guards: Any, dim: int, start: Size, step: Size = 1
    ) -> tuple[list[T], T] | None:
        """The conditions for the coordinates to fall in a piece that is laid in at `start`, and its value."""
        shifted = at[dim] - start
        tests = [shifted, piece.shape[dim] * step - 1 - shifted, -mod(shifted, step)]
        if any(not nonnegative(test) and nonnegative(-test - 1) for test in tests):
            return None
        conditions = [self.is_nonnegative(test) for test in tests if not nonnegative(test)]
        inner = replaced(at, dim, floor_div(shifted, step))
        return conditions, self.value_at(piece, inner, tuple(dict.fromkeys([*guards, *conditions])))

    def _cat(self, node: Node, at: Shape, guards: Any, dim: int) -> T:
        start: Size = 0
        result = None
        for piece in node.inputs:
            if found := self._piece(piece, at, guards, dim, start):
                result = found[1] if result is None or not found[0] else self.select(*found, result)
            start = start + piece.shape[dim]
        return self.number(0, node.output.dtype) if result is None else result

    def _splice(self, node: Node, at: Shape, guards: Any, dim: int, start: Size, step: Size) -> T:
        base, update = node.inputs
        found = self._piece(update, at, guards, dim, start, step)
        if found and not found[0]:
            return found[1]
        rest = self.value_at(base, at, guards)
        return self.select(*found, rest) if found else rest
