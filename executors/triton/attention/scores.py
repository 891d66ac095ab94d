"""The terms for one element of an attention's programs."""

import math
from collections.abc import Mapping, Sequence

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.terms import Term, reachable
from fusionbackend.executors.triton.codegen.values import Guards, Values
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program, Value
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient, floor_div
from fusionbackend.lowering.symbolic.sizes import Shape, Size, as_atom

# Scores that no larger number has gone into can be taken to base 2 without overflow or lost digits.
_MODERATE = 1e4


class TileReader(Values):
    """A table with one element for each block of positions is read once for a tile that lies in one block."""

    def __init__(self, placement: Placement, tiles: Mapping[Size, tuple[Size, int]]) -> None:
        """`tiles` gives, for the row and the column, the number of the tile that holds it and its side."""
        super().__init__(placement)
        self._tiles = tiles

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        return super().visit(value, tuple(map(self._by_tile, at)), guards)

    def _by_tile(self, index: Size) -> Size:
        atom = as_atom(index)
        if atom and atom.op == "//" and atom.args[0] in self._tiles:
            tile, side = self._tiles[atom.args[0]]
            if (tiles_in_block := exact_quotient(atom.args[1], side)) is not None:
                return floor_div(tile, tiles_in_block)
        return index


class ScoreTerms(Values):
    """Its inputs are terms that the kernel has at hand, or operands of the node.

    Unlike other kernels it gathers constant factors, since the scores never round to low precision.
    """

    def __init__(self, outer: Values, is_full: bool, dtype: torch.dtype) -> None:
        super().__init__(outer.placement)
        self.terms, self.extents = outer.terms, outer.extents
        self._outer, self._is_full = outer, is_full
        self._given: Mapping[Value, Term | Value] = {}
        self._tanh = {torch.bfloat16: "rough_tanh", torch.float16: "quick_tanh"}.get(dtype, "tanh")

    def results(self, program: Program, given: Sequence[Term | Value], at: Shape) -> list[Term]:
        self._given = dict(zip(program.inputs, given, strict=True))
        return [self.value_at(value, at) for value in program.outputs]

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value.made_by(P.in_mixed_tiles) and self._is_full:
            return self.terms.constant(0, value.dtype)
        if value.node:
            return self.computed(value, at, guards)
        given = self._given[value]
        return given if isinstance(given, Term) else self._outer.value_at(given, at, guards)

    def pointwise(self, node: Node, operands: list[Term]) -> Term:
        terms, dtype = self.terms, node.output.dtype
        if isinstance(node.prim, P.GradientMarker):
            return operands[0]
        if node.prim is P.convert and _number(operands[0]) == 0:
            return terms.constant(0, dtype)
        if dtype is not torch.float32:
            return super().pointwise(node, operands)
        numbers = list(map(_number, operands))
        if node.prim is P.tanh:
            return terms.make(self._tanh, operands, dtype)
        if node.prim is P.add and 0 in numbers:
            return operands[1 - numbers.index(0)]
        if node.prim is P.div and (divisor := numbers[1]) and _is_tame(1 / divisor):
            return self._product(operands[0], terms.constant(1 / divisor, dtype))
        return self._product(*operands) if node.prim is P.mul else super().pointwise(node, operands)

    def _product(self, a: Term, b: Term) -> Term:
        """With any constant factor outermost, where the kernel can merge it into one of its own."""
        (a_rest, a_factor), (b_rest, b_factor) = factored(a), factored(b)
        if not _is_tame(factor := a_factor * b_factor):
            return self.terms.pointwise("mul", [a, b], a.dtype)
        rest = (
            self.terms.pointwise("mul", [a_rest, b_rest], a.dtype) if a_rest and b_rest else a_rest or b_rest
        )
        constant = self.terms.constant(factor, a.dtype)
        if rest is None or factor == 1:
            return rest or constant
        return self.terms.pointwise("mul", [rest, constant], a.dtype)


def _number(term: Term) -> float | None:
    return term.data if term.op == "constant" else None


def _is_tame(factor: float) -> bool:
    return 1e-9 < abs(factor) < 1e9


def factored(term: Term) -> tuple[Term | None, float]:
    """A term as a product with a number. A constant has no other part."""
    if term.op == "constant":
        return None, term.data
    if term.op == "mul" and term.args[1].op == "constant":
        return term.args[0], term.args[1].data
    return term, 1.0


def positively_factored(term: Term) -> tuple[Term, float]:
    rest, factor = factored(term)
    return (rest, factor) if rest and factor > 0 and _is_tame(factor) else (term, 1.0)


def conjuncts(condition: Term) -> list[Term]:
    """One select for each is faster than one for all."""
    if condition.op == "bitwise_and":
        return list(dict.fromkeys(part for operand in condition.args for part in conjuncts(operand)))
    return [] if _number(condition) is True else [condition]


def is_moderate(score: Term) -> bool:
    """Whether no mask can have gone into it, as far as its expression tells."""
    huge: set[Term] = set()
    from_products: set[Term] = set()
    for term in reachable([score]):
        if term.op == "tile" or not from_products.isdisjoint(term.args):
            from_products.add(term)
        is_scaling = term.op == "mul" and any(x in from_products and x not in huge for x in term.args)
        if term.dtype.is_floating_point and not (is_scaling or term.op.endswith("tanh")):
            is_large = _MODERATE < abs(_number(term) or 0) < math.inf
            if is_large or term.op == "load" or not huge.isdisjoint(term.args):
                huge.add(term)
    return score not in huge
