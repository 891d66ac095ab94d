"""Takes the masks off changed scores, so that a kernel can skip what they hide."""

import functools
import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.transforms.attention.masks import before_padding, hiding_level

_SAME_VALUES = (P.convert, P.copy, P.stop_gradient, P.overwrite)
# How far up a bias is searched for a number that hides.
_DEEPEST = 12


@dataclass
class Hiding:
    """What the masks do together."""

    # An entry counts where all of these hold. In a row that has no such entry, all may count.
    shown: list[Value] = field(default_factory=list)
    # The numbers that masks of known content hide with.
    fills: set[float] = field(default_factory=set)
    # Biases of unknown content, which hide wherever they are at or below their level.
    biases: list[tuple[Value, float]] = field(default_factory=list)


class Unmasking:
    """`changed` is made from `products` by pointwise nodes, whose results are the `dependent` values."""

    def __init__(
        self, products: Value, dependent: Container[Value], is_active: Callable[[Value], bool]
    ) -> None:
        self._dependent, self._is_active = dependent, is_active
        self._wide = {products: products}
        self.hiding = Hiding()

    def split(self, changed: Value) -> tuple[Value, Value]:
        """The scores of the shown entries, and those of all entries as the user's masks leave them.

        The first have no rounding to low precision. The second round where they mask, which is what makes a
        hidden row uniform.
        """
        chain: list[tuple[Node, int]] = []
        while (position := self._way_up(changed)) is not None:
            assert changed.node
            chain.append((changed.node, position))
            changed = changed.node.inputs[position]
        plain = self._widened(changed)
        exact = P.convert(plain, changed.dtype)
        # Where a mask lies too deep to be taken off, only the scores themselves tell which rows it empties.
        can_unmask = not _has_hiding_number(changed, self._dependent)
        for node, position in reversed(chain):
            operands = [exact if i == position else x for i, x in enumerate(node.inputs)]
            exact = node.prim(*operands, **node.params)
            plain = self._without_mask(node, position, plain) if can_unmask else P.widen(exact)
        return P.convert(plain, torch.float32), P.convert(exact, torch.float32)

    def _way_up(self, value: Value) -> int | None:
        """The operand that holds the scores, if the node may be a mask or can lie between two."""
        node = value.node
        positions = [i for i, x in enumerate(node.inputs) if x in self._dependent] if node else []
        if node is None or len(positions) != 1 or not node.inputs[positions[0]].dtype.is_floating_point:
            return None
        (position,) = positions
        if node.prim is P.convert:
            # The first casts are no part of any mask, and their rounding is left out.
            return position if self._way_up(node.inputs[0]) is not None else None
        is_fill = node.prim is P.where and _hides(P.constant_value(node.inputs[3 - position]), node)
        return position if is_fill or node.prim is P.add or _is_floor(node, position) else None

    def _without_mask(self, node: Node, position: int, plain: Value) -> Value:
        if node.prim is P.where:
            self.hiding.shown.append(node.inputs[0] if position == 1 else ~node.inputs[0])
            self.hiding.fills.add(P.constant_value(node.inputs[3 - position]))
        elif node.prim is P.add:
            for term in self._terms_left(node.inputs[1 - position], _DEEPEST):
                plain = plain + P.convert(term, plain.dtype)
        elif node.prim is P.maximum:
            self.hiding.fills.add(P.constant_value(node.inputs[1 - position]))
            plain = P.maximum(plain, P.convert(node.inputs[1 - position], plain.dtype))
        return plain

    def _terms_left(self, bias: Value, depth: int) -> list[Value]:
        """What a bias adds to the shown entries."""
        fills: set[float] = set()
        if not self._is_active(bias) and (shown := _shown_by(bias, fills, _DEEPEST)):
            self.hiding.shown.append(shown)
            self.hiding.fills |= fills
            return []
        source = base_of(bias, P.broadcast, P.convert)
        if depth and (parts := source.made_by(P.add)) and _has_hiding_number(source):
            stretched = (P.broadcast_to(part, bias.shape) for part in parts.inputs)
            return [term for part in stretched for term in self._terms_left(part, depth - 1)]
        if self._is_active(bias) or not may_hide(bias):
            return [bias]
        self.hiding.biases.append((bias, hiding_level(source.dtype)))
        return [P.in_mixed_tiles(bias)]

    def _widened(self, value: Value) -> Value:
        if value not in self._dependent:
            return P.widen(value)
        if value not in self._wide:
            node = value.node
            assert node
            operands = list(map(self._widened, node.inputs))
            is_cast = node.prim is P.convert
            params = {"dtype": compute_dtype(value.dtype)} if is_cast else node.params
            self._wide[value] = node.prim(*operands, **params)
        return self._wide[value]


def may_hide(bias: Value) -> bool:
    """Whether a bias is made with a number that hides, or else is given, so that it could hold one."""
    origin = before_padding(bias, Kind.VIEW, *_SAME_VALUES)
    return (origin.node is None and origin.rank > 1) or _has_hiding_number(bias)


def all_of(conditions: list[Value]) -> Value:
    return functools.reduce(operator.and_, conditions)


def _hides(number: object, user: Node) -> bool:
    return isinstance(number, float) and number <= hiding_level(user.output.dtype, user.origin)


def _is_floor(node: Node, position: int) -> bool:
    """Some models raise a sum of masks back to the lowest finite number."""
    return node.prim is P.maximum and _hides(P.constant_value(node.inputs[1 - position]), node)


def _shown_by(bias: Value, fills: set[float], depth: int) -> Value | None:
    """Where a bias is zero, if it hides every other entry. The numbers that it does so with join `fills`."""
    node = bias.node
    if P.constant_value(bias) == 0:
        return P.full(bias.builder, True, bias.type.with_dtype(torch.bool))
    if node is None or not depth:
        return None

    def shown_by(operand: Value) -> Value | None:
        if not _hides(number := P.constant_value(operand), node):
            return _shown_by(operand, fills, depth - 1)
        fills.add(number)
        return P.full(bias.builder, False, operand.type.with_dtype(torch.bool))

    if node.prim is P.where:
        condition, (a, b) = node.inputs[0], map(shown_by, node.inputs[1:])
        if a and b and P.constant_value(b) is False:
            return condition & a
        if a and b and P.constant_value(a) is False:
            return ~condition & b
        return a and b and P.where(condition, a, b)
    if node.prim in _SAME_VALUES:
        return shown_by(node.inputs[0])
    if node.prim.kind is Kind.VIEW or node.prim is P.splice:
        parts = [part for part in map(shown_by, node.inputs) if part]
        return (
            bias.builder.apply(node.prim, parts, node.params)[0] if len(parts) == len(node.inputs) else None
        )
    return None


def _has_hiding_number(value: Value, scores: Container[Value] = ()) -> bool:
    """Whether a huge constant went into a value. The search goes up without limit through the `scores`."""
    pending, seen = [(value, _DEEPEST)], {value}
    while pending:
        value, depth = pending.pop()
        node = value.node
        if node is None or node.prim.kind is Kind.LIBRARY or not value.dtype.is_floating_point:
            continue
        numbers = (P.constant_value(operand) for operand in node.inputs)
        if any(isinstance(number, float) and _hides(-abs(number), node) for number in numbers):
            return True
        fresh = [operand for operand in node.inputs if operand not in seen] if depth else []
        seen.update(fresh)
        pending += ((operand, depth - (operand not in scores)) for operand in fresh)
    return False
