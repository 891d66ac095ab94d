"""Reads an index as a formula of a permutation's elements, such as `order // 8`."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.prims.elements import ElementWalker
from fusionbackend.lowering.symbolic.arithmetic import comparison_margin, floor_div, mod, nonnegative, within
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, index_symbol

# A truth is 0 or 1, and None is what is not known.
_Known: TypeAlias = Size | None
_DEEPEST = 40
_TYPES = (torch.bool, torch.int32, torch.int64)


class _Unreadable(Exception):
    pass


def inverse_of(permutation: Value) -> Value:
    if made := _inverted(permutation):
        return made
    places = P.positions(permutation, 0)
    return P.scatter(P.full_like(places, 0), places, permutation, accumulate=False)


def _inverted(value: Value) -> Value | None:
    """The permutation whose inverse this is."""
    node = value.made_by(P.scatter)
    if node is None or node.params["accumulate"] or not node.inputs[1].made_by(P.iota):
        return None
    return node.inputs[2] if node.inputs[2].shape == value.shape and is_permutation(node.inputs[2]) else None


def are_inverses(a: Value, b: Value) -> bool:
    return _inverted(a) is b or _inverted(b) is a


def is_permutation(value: Value) -> bool:
    if sort := value.made_by(P.order):
        return value.rank == 1 and value.shape == sort.inputs[0].shape
    return value.rank == 1 and _inverted(value) is not None


class Positions(ElementWalker[_Known]):
    """Follows the element of some indices at `at`. There, the `permutation` that it finds is `place`."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.at = tuple(0 if size == 1 else index_symbol(f"i{dim}", size) for dim, size in enumerate(shape))
        self.place = index_symbol("p", shape[0])
        self.permutation: Value | None = None
        self._count, self._depth = shape[0], 0

    def visit(self, value: Value, at: Shape, guards: Any) -> _Known:
        if value.node is None or value.dtype not in _TYPES or self._depth > _DEEPEST:
            return None
        if is_permutation(value):
            if at != self.at[:1] or value.shape != (self._count,) or self.permutation not in (None, value):
                return None
            self.permutation = value
            return self.place
        if value.node.prim.kind is Kind.MOVEMENT and value.node.prim not in (P.gather, P.copy):
            return None
        self._depth += 1
        try:
            known = self.computed(value, at, guards)
        except _Unreadable:
            return None
        finally:
            self._depth -= 1
        fits = known is None or value.dtype is not torch.int32 or within(known, 2**31)
        return known if fits else None

    def number(self, value: Any, dtype: torch.dtype) -> _Known:
        return value if isinstance(value, Expr) else int(value)

    def pointwise(self, node: Node, operands: list[_Known]) -> _Known:
        first, *others = operands
        if isinstance(node.prim, P.GradientMarker):
            return first
        if node.prim is P.convert:
            return first if node.output.dtype is not torch.bool else None
        if node.prim is P.where:
            return others[0] if first == 1 else others[1] if first == 0 else None
        if node.prim is P.bitwise_and and 0 in operands:
            return 0
        if len(others) != 1 or first is None or others[0] is None:
            return None
        if node.output.dtype is torch.bool:
            return _compared(node.prim.name, first, others[0])
        return _combined(node.prim.name, first, others[0])

    def coordinate(self, index: _Known, size: Size, guards: Any) -> Size:
        if index is None or not within(index, size):
            raise _Unreadable
        return index

    def other(self, *_: Any, **__: Any) -> NoReturn:
        raise _Unreadable

    is_nonnegative = select = other


def _compared(op: str, a: Size, b: Size) -> _Known:
    if op in ("eq", "ne"):
        is_decided = a == b or nonnegative(a - b - 1) or nonnegative(b - a - 1)
        return int((a == b) == (op == "eq")) if is_decided else None
    margin = comparison_margin(op, a, b)
    return None if margin is None else 1 if nonnegative(margin) else 0 if nonnegative(-margin - 1) else None


def _combined(op: str, a: Size, b: Size) -> _Known:
    rules: dict[str, Callable[[Size, Size], Size]] = {"add": operator.add, "sub": operator.sub}
    if not (isinstance(b, Expr) and b.is_index) and nonnegative(a) and nonnegative(b - 1):
        rules |= {"trunc_div": floor_div, "fmod": mod}
    return rules[op](a, b) if op in rules else None
