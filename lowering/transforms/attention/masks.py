"""Proves what an attention mask is from the expression that computes it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Origin, Primitive, Value
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.prims.elements import ElementWalker
from fusionbackend.lowering.symbolic.arithmetic import comparison_margin, linear_form, nonnegative, within
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, as_atom, symbols_of
from fusionbackend.lowering.transforms.attention.regions import coordinates_in, score_axes

# What eager's cuDNN path puts in place of False in a boolean mask, or a little more.
HIDDEN = -60000.0
# Float32 scores this large are 64 apart, so no softmax that means anything has them.
_BEYOND_ANY_SCORE = -(2.0**29)
# In float32, adding a number up to this size changes a softmax by less than low precision rounds it.
MERE_SHIFT = 2.0**16
_DEEPEST = 60


@dataclass(frozen=True)
class Element:
    """One element of a tensor whose contents are not known."""

    value: Value
    at: Shape


@dataclass(frozen=True)
class _Flag:
    element: Element
    expected: bool


@dataclass(frozen=True)
class _Equal:
    first: Element
    second: Element


# An index expression stands for the condition that it is not negative.
_Condition = Expr | _Flag | _Equal


@dataclass(frozen=True)
class _Choice:
    """`held` where all the conditions hold, and `otherwise` elsewhere. Without conditions, a constant."""

    conditions: tuple[_Condition, ...]
    held: Any
    otherwise: Any

    def forms(self) -> list[_Choice]:
        """Itself, and the same choice under the opposite condition if that can be stated."""
        if len(self.conditions) != 1 or isinstance(self.conditions[0], _Equal):
            return [self]
        (only,) = self.conditions
        opposite = _Flag(only.element, not only.expected) if isinstance(only, _Flag) else -only - 1  # type: ignore[operator]
        return [self, _Choice((opposite,), self.otherwise, self.held)]  # type: ignore[arg-type]


_Known = _Choice | Expr | Element


def _constant(value: Any) -> _Choice:
    return _Choice((), value, value)


def _as_index(known: _Known) -> Size | None:
    if isinstance(known, _Choice):
        return known.held if not known.conditions and type(known.held) is int else None
    return known if isinstance(known, Expr) else None


class _Unreadable(Exception):
    """The value that is being read is to count as a tensor whose contents are not known."""


class _Reader(ElementWalker[_Known]):
    _depth = 0

    def visit(self, value: Value, at: Shape, guards: Any) -> _Known:
        if value.node and self._depth < _DEEPEST and value.node.prim is not P.revalue:
            self._depth += 1
            try:
                return self.computed(value, at, guards)
            except _Unreadable:
                pass
            finally:
                self._depth -= 1
        element = Element(value, at)
        return _Choice((_Flag(element, True),), True, False) if value.dtype is torch.bool else element

    def number(self, value: float | Expr, dtype: torch.dtype) -> _Known:
        if isinstance(value, Expr) and dtype is not torch.int64:
            raise _Unreadable
        return value if isinstance(value, Expr) else _constant(value)

    def pointwise(self, node: Node, operands: list[_Known]) -> _Known:
        known = operands[0] if node.prim in (P.stop_gradient, P.overwrite) else _pointwise(node, operands)
        if known is None:
            raise _Unreadable
        return known

    def coordinate(self, index: _Known, size: Size, guards: Any) -> Size:
        position = _as_index(index)
        if position is None or not within(position, size):
            raise _Unreadable
        return position

    def other(self, *_: Any, **__: Any) -> NoReturn:
        raise _Unreadable

    is_nonnegative = select = other


def _pointwise(node: Node, operands: list[_Known]) -> _Known | None:
    first = operands[0]
    if node.prim is P.where and isinstance(first, _Choice) and not first.conditions:
        return operands[1 if first.held else 2]
    if len(operands) == 2 and any(isinstance(operand, Expr) for operand in operands):
        return _on_indices(node.prim.name, *map(_as_index, operands))
    if node.prim is P.eq and isinstance(first, Element) and isinstance(operands[1], Element):
        is_exact = not first.value.dtype.is_floating_point
        if is_exact and first == operands[1]:
            return _constant(True)
        return _Choice((_Equal(first, operands[1]),), True, False) if is_exact else None
    choices = [operand for operand in operands if isinstance(operand, _Choice)]
    return _combined(node, choices) if len(choices) == len(operands) else None


def _on_indices(op: str, a: Size | None, b: Size | None) -> _Known | None:
    if a is None or b is None:
        return None
    if op in ("add", "sub"):
        index = a + b if op == "add" else a - b
        return _constant(index) if isinstance(index, int) else index
    margin = comparison_margin(op, a, b)
    if margin is None:
        return None
    if nonnegative(margin) or nonnegative(-margin - 1):
        return _constant(nonnegative(margin))
    assert isinstance(margin, Expr)
    return _Choice((margin,), True, False)


def _combined(node: Node, choices: Sequence[_Choice]) -> _Choice | None:
    """An op of choices is a choice if it singles out the one case in which all their conditions hold."""

    def result(numbers: Sequence[Any]) -> Any:
        tensors = [torch.tensor(n, dtype=x.dtype, device="cpu") for n, x in zip(numbers, node.inputs)]
        return node.prim.reference(*tensors, **node.params).item()

    if node.prim in (P.trunc_div, P.fmod, P.pow):  # These can raise.
        return None
    for forms in itertools.product(*(choice.forms() for choice in choices)):
        outcomes = ((form.held, form.otherwise) if form.conditions else (form.held,) for form in forms)
        held, *others = map(result, itertools.product(*outcomes))
        if all(other == held for other in others):
            return _constant(held)
        if all(other == others[0] for other in others):
            conditions = dict.fromkeys(condition for form in forms for condition in form.conditions)
            return _Choice(tuple(conditions), held, others[0])
    return None


@dataclass
class MaskProof:
    """A mask as a conjunction. A query sees a key if every part allows it."""

    # The coordinates that elements are given in: batch, head, query and key.
    axes: tuple[Expr, ...]
    causal: bool
    # With `causal`, a query sees only this many keys: its own position and those before it.
    window: int | None
    # Elements that depend only on the batch entry and the key, with the value that shows the key.
    key_flags: list[tuple[Element, bool]]
    # Likewise; a query sees the keys whose element equals that of its own position.
    segments: list[Element]
    # The bias of a hidden key.
    fill: float

    @property
    def elements(self) -> list[Element]:
        return [element for element, _ in self.key_flags] + self.segments


def prove_mask(bias: Value, shape: Shape) -> MaskProof | None:
    """What an additive `bias` amounts to, for scores of `shape`, if it only hides keys."""
    axes = score_axes(shape)
    known = _Reader().value_at(bias, coordinates_in(bias, axes))
    if not isinstance(known, _Choice):
        return None
    for form in known.forms():
        if form.held == 0 and (not form.conditions or form.otherwise <= level_of(bias)):
            return _classify(form, axes, shape)
    return None


def shows_a_key_in_every_row(mask: Value) -> bool:
    """Whether each query provably sees its own position, counted from either end, or else the first key."""
    batch, head, query, _ = score_axes(mask.shape)
    for key in (query, query + mask.shape[3] - mask.shape[2], 0):
        if within(key, mask.shape[3]):
            known = _Reader().value_at(mask, coordinates_in(mask, (batch, head, query, key)))
            if known == _constant(True):
                return True
    return False


def shows_a_prefix(flag: Element, expected: bool, key: Expr) -> bool:
    """Whether it shows the keys up to some bound, as `arange(n) <= position` does for any position."""
    node = flag.value.node
    if node is None or node.prim not in (P.lt, P.le, P.gt, P.ge):
        return False
    lower, upper = (_Reader().value_at(operand, flag.at) for operand in node.inputs)
    if (node.prim in (P.lt, P.le)) != expected:
        lower, upper = upper, lower
    if not (isinstance(lower, Expr) and isinstance(upper, Element)):
        return False
    return not any("k" in symbols_of(index) for index in (lower - key, *upper.at))


def hiding_level(dtype: torch.dtype, origin: Origin | None = None) -> float:
    """A finite bias above this is no mask, since a large enough score outweighs it."""
    if origin and origin.op == "scaled_dot_product_attention":  # The user's mask was boolean.
        return HIDDEN
    return max(_BEYOND_ANY_SCORE, torch.finfo(dtype).min)


def before_padding(bias: Value, *through: Primitive | Kind) -> Value:
    """What a bias is made from by these. Torch may have padded it, to align its rows."""
    source = base_of(bias, *through)
    padding = source.made_by(P.splice)
    return base_of(padding.inputs[1], *through) if padding else source


def level_of(bias: Value) -> float:
    choice = before_padding(bias, Kind.VIEW, P.stop_gradient).made_by(P.where)
    return hiding_level(bias.dtype, choice.origin if choice else None)


def _classify(form: _Choice, axes: tuple[Expr, ...], shape: Shape) -> MaskProof | None:
    _, _, query, key = axes
    proof = MaskProof(axes, False, None, [], [], form.otherwise)
    for condition in form.conditions:
        if isinstance(condition, _Flag) and _is_of_keys(condition.element):
            proof.key_flags.append((condition.element, condition.expected))
        elif isinstance(condition, _Equal) and (segment := _segment(condition, query, key, shape)):
            proof.segments.append(segment)
        elif condition == query - key:
            proof.causal = True
        elif isinstance(condition, Expr) and isinstance(reach := condition + query - key, int) and reach >= 0:
            proof.window = min(reach + 1, proof.window or reach + 1)
        else:
            return None
    # Only then does every query see its own position, so that no row is empty.
    return proof if proof.window is None or (proof.causal and shape[2] == shape[3]) else None


def _is_of_keys(element: Element) -> bool:
    return not any(symbols_of(coordinate) & {"h", "q"} for coordinate in element.at)


def _segment(equal: _Equal, query: Expr, key: Expr, shape: Shape) -> Element | None:
    for ours, theirs in ((equal.first, equal.second), (equal.second, equal.first)):
        mirrored = tuple(c - key + query if "k" in symbols_of(c) else c for c in ours.at)
        if shape[2] == shape[3] and _is_of_keys(ours) and theirs == Element(ours.value, mirrored):
            return ours
    return None


def by_key(proof: MaskProof, shape: Shape) -> list[Value] | None:
    """Each of its elements as a tensor of `shape`, which is (batch, key), if views can give them all."""
    tables = [table for x in proof.elements if (table := laid_out(x.value, x.at, proof.axes[::3], shape))]
    return tables if len(tables) == len(proof.elements) else None


def laid_out(value: Value, at: Shape, axes: Sequence[Expr], shape: Shape) -> Value | None:
    """The tensor of `shape` that holds `value[at]` at each point of `axes`, if a view can give it."""
    dim_of_axis: dict[int, int] = {}
    atoms = [as_atom(axis) for axis in axes]
    for dim, coordinate in enumerate(at):
        steps, start = linear_form(coordinate)
        if not steps:
            value = P.narrow(value, dim, start, 1)
            continue
        (atom, step), *others = steps.items()
        if others or step != 1 or atom not in atoms or atoms.index(atom) in dim_of_axis:
            return None
        dim_of_axis[atoms.index(atom)] = dim
        value = P.narrow(value, dim, start, shape[atoms.index(atom)])
    ordered = P.move_dims(value, first=[dim_of_axis[axis] for axis in sorted(dim_of_axis)])
    compact = tuple(size if axis in dim_of_axis else 1 for axis, size in enumerate(shape))
    return P.broadcast_to(P.reshape(ordered, shape=compact), shape)
