"""Finds the part of an expression over queries and keys that an attention kernel computes for itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.prims.elements import ElementWalker
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, index_symbol, symbols_of

Axes = frozenset[str]

_MAPS = (Kind.SOURCE, Kind.VIEW, Kind.POINTWISE)
_MOVES = (P.gather, P.pick, P.flip, P.splice, P.copy, P.cat)
_DEEPEST = 60
# Stands among the axes of an element that is too slow to work out for each head of each layer.
_COSTLY = "costly"


def score_axes(shape: Shape) -> tuple[Expr, ...]:
    """Coordinates for batch, head, query and key."""
    return tuple(index_symbol(name, size) for name, size in zip("bhqk", shape, strict=True))


def coordinates_in(value: Value, axes: Shape) -> Shape:
    """Those of a value that is broadcast against the scores."""
    return tuple(0 if size == 1 else axis for size, axis in zip(value.shape, axes[4 - value.rank :]))


def first_along(value: Value, dims: Iterable[int]) -> Value:
    for dim in dims:
        value = P.narrow(value, dim, 0, 1)
    return value


class PairwiseRegion(ElementWalker[Axes]):
    """It holds what varies with both query and key, and what follows from positions alone.

    All else is small or costly, so the kernel reads it from memory. An element is known as the axes that it
    varies along.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._axes = score_axes(shape)
        self._inside: set[Value] = set()
        self._positional: dict[Value, bool] = {}
        self._indices: dict[str, Axes] = {}
        self._depth = 0

    def add(self, value: Value) -> Axes:
        return self.value_at(value, coordinates_in(value, self._axes))

    def alike_along(self, *values: Value) -> list[int]:
        """Those of the batch and head dimensions along which no value varies."""
        axes = frozenset().union(*map(self.add, values))
        return [dim for dim, name in enumerate("bh") if name not in axes]

    def reads(self, roots: Iterable[Value]) -> list[Value]:
        """The values at the region's border."""
        pending = list(roots)
        seen = {root: False for root in pending if _COSTLY in self.add(root) and root.dtype.is_floating_point}
        while pending:
            if (value := pending.pop()) not in seen:
                seen[value] = value in self._inside or self._is_positional(value)
                pending += value.node.inputs if value.node and seen[value] else ()
        return [value for value, is_inside in seen.items() if not is_inside]

    def _is_positional(self, value: Value, depth: int = 0) -> bool:
        if value not in self._positional:
            node = value.node
            self._positional[value] = (
                node is not None
                and node.prim.kind in _MAPS
                and depth < _DEEPEST
                and all(self._is_positional(operand, depth + 1) for operand in node.inputs)
            )
        return self._positional[value]

    def visit(self, value: Value, at: Shape, guards: Any) -> Axes:
        node, names = value.node, {name for index in at for name in symbols_of(index)}
        maps = node is not None and (node.prim.kind in _MAPS or node.prim in _MOVES)
        is_free = node is not None and (node.prim.kind is Kind.VIEW or node.prim is P.in_mixed_tiles)
        is_wanted = is_free or names >= {"q", "k"}
        if not (maps and self._depth < _DEEPEST and (is_wanted or self._is_positional(value))):
            return self._axes_of(at)
        self._inside.add(value)
        self._depth += 1
        axes = self.computed(value, at, guards)
        self._depth -= 1
        return axes

    def _axes_of(self, indices: Iterable[Size]) -> Axes:
        names = (name for index in indices for name in symbols_of(index))
        return frozenset().union(*(self._indices.get(name, {name}) for name in names))

    def number(self, value: Any, dtype: Any) -> Axes:
        return frozenset() if isinstance(value, int | float) else self._axes_of([value])

    def pointwise(self, node: Node, operands: list[Axes]) -> Axes:
        axes = frozenset().union(*operands)
        # Distances that are put into buckets, as for T5's bias. FlexAttention promises to store no matrix.
        rounds = (
            node.prim is P.convert
            and node.inputs[0].dtype.is_floating_point
            and node.output.dtype is torch.int64
        )
        return (
            axes | {_COSTLY} if rounds and axes >= {"q", "k"} and node.origin.op != "flex_attention" else axes
        )

    def is_nonnegative(self, index: Size) -> Axes:
        return self._axes_of([index])

    def select(self, conditions: Sequence[Axes], a: Axes, b: Axes) -> Axes:
        return a.union(b, *conditions)

    def coordinate(self, index: Axes, size: Size, guards: Any) -> Size:
        name = f"j{len(self._indices)}"
        self._indices[name] = index
        return index_symbol(name, size)

    def other(self, value: Value, at: Shape, guards: Any) -> Axes:
        return self._axes_of(at)
