"""Builds the term for a value at any coordinates, down to loads from buffers."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.terms import Term, Terms
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims.elements import ElementWalker
from fusionbackend.lowering.prims.windows import Axes
from fusionbackend.lowering.symbolic.arithmetic import (
    floor_div,
    linearize,
    mod,
    nonnegative,
    row_major_strides,
)
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, product
from fusionbackend.lowering.symbolic.strides import extent

Guards = tuple[Term, ...]


class Values(ElementWalker[Term]):
    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement
        self.terms = Terms()
        self.loads: dict[tuple[Value, Size], None] = {}
        self.nodes: dict[Node, None] = {}
        # Every index stays below the largest of these.
        self.extents: dict[Size, None] = {}
        # The buffers whose element the kernel has at hand, at the only coordinates where it is read.
        self.in_registers: dict[Value, Term] = {}

    def strides(self, buffer: Value) -> Shape:
        strides = self.placement.buffers[buffer]
        assert strides is not None
        self.extents[extent(buffer.shape, strides)] = None
        return strides

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value not in self.placement.buffers:
            assert value.node
            self.nodes[value.node] = None
            return self.computed(value, at, guards)
        if value in self.in_registers:
            return self.in_registers[value]
        offset = linearize(at, self.strides(value))
        self.loads[value, offset] = None
        return self.terms.make("load", guards, value.dtype, (value, offset, len(guards)), [offset])

    def number(self, value: float | Expr, dtype: torch.dtype) -> Term:
        if isinstance(value, Expr):
            return self.terms.convert(self.terms.index(value), dtype)
        return self.terms.constant(value, dtype)

    def pointwise(self, node: Node, operands: list[Term]) -> Term:
        return self.terms.pointwise(node.prim.name, operands, node.output.dtype)

    def is_nonnegative(self, index: Size) -> Term:
        return self.terms.is_nonnegative(index)

    def select(self, conditions: Sequence[Term], a: Term, b: Term) -> Term:
        return self.terms.select(self._combined("bitwise_and", conditions), a, b)

    def coordinate(self, index: Term, size: Size, guards: Guards) -> Size:
        return self.terms.coordinate(index, size, guards)

    def looked_up(self, table: Value, at: Shape, guards: Guards) -> Term:
        return self.terms.after_checks(self.value_at(table, at, guards), at)

    def other(self, value: Value, at: Shape, guards: Guards) -> Term:
        """A reduction that is short enough to write out."""
        node = value.node
        assert node
        source, dims = node.inputs[0], node.params["dims"]
        choices = [range(size) if dim in dims else [at[dim]] for dim, size in enumerate(source.shape)]  # type: ignore[arg-type]
        items = [self.value_at(source, each, guards) for each in itertools.product(*choices)]
        if node.prim is not P.softmax_stats:
            return self._combined({"sum": "add", "amax": "maximum", "amin": "minimum"}[node.prim.name], items)
        peak = self.finite(self._combined("maximum", items))
        total = self._combined("add", [self.terms.pointwise("exp_below", [x, peak], x.dtype) for x in items])
        return peak if value is node.output else total

    def finite(self, peak: Term) -> Term:
        floor = self.terms.constant(torch.finfo(peak.dtype).min, peak.dtype)
        return self.terms.pointwise("maximum", [peak, floor], peak.dtype)

    def _combined(self, op: str, operands: Sequence[Term]) -> Term:
        return functools.reduce(lambda a, b: self.terms.pointwise(op, [a, b], a.dtype), operands)

    def _iota(self, node: Node, at: Shape, guards: Guards, **_: object) -> Term:
        self.extents[node.output.shape[0]] = None
        return self.terms.index(at[0])

    def _uniform(self, node: Node, at: Shape, guards: Guards, shape: Shape, stream: int) -> Term:
        self.extents[product(shape)] = None
        index = linearize(at, row_major_strides(shape))
        data = (floor_div(index, 4), mod(index, 4), stream)
        return self.terms.make("uniform", [self.value_at(node.inputs[0], ())], torch.float32, data, [index])

    def _inside(self, x: Value, at: Shape, guards: Guards, *margins: Size) -> tuple[Term, Guards]:
        """Whether `x` has these coordinates and no margin is negative, and the guards for reading there."""
        tests = [*at, *(size - 1 - index for size, index in zip(x.shape, at)), *margins]
        conditions = [self.is_nonnegative(test) for test in tests if not nonnegative(test)]
        holds = self._combined("bitwise_and", conditions or [self.terms.constant(True, torch.bool)])
        return holds, tuple(dict.fromkeys([*guards, *conditions]))

    def _taps(self, x: Value, at: Shape, guards: Guards, axes: Axes) -> Iterator[tuple[Term, Term]]:
        """For each tap of a window, whether it lies in the image, and its element."""
        leading, sides = at[: -len(axes)], at[-len(axes) :]
        for tap in P.taps_of(axes):
            source = (
                *leading,
                *(i * step + k - padding for i, k, (_, step, padding) in zip(sides, tap, axes)),
            )
            is_inside, within = self._inside(x, source, guards)
            yield is_inside, self.value_at(x, source, within)

    def _largest_tap(self, node: Node, at: Shape, guards: Guards, axes: Axes, **_: object) -> Term:
        terms, flag = self.terms, functools.partial(self.terms.pointwise, dtype=torch.bool)
        best, chosen = terms.constant(-math.inf, node.inputs[0].dtype), terms.constant(0, torch.int8)
        for tap, (is_inside, x) in reversed(list(enumerate(self._taps(node.inputs[0], at, guards, axes)))):
            wins = [is_inside]
            if best.op != "constant":
                wins += [flag("eq", [best, best]), flag("bitwise_not", [flag("lt", [x, best])])]
            best, chosen = (
                self.select(wins, x, best),
                self.select(wins, terms.constant(tap, torch.int8), chosen),
            )
        return chosen

    def _if_chosen(self, chosen: Sequence[Value], at: Shape, guards: Guards, tap: Size) -> list[Term]:
        number = self.terms.convert(self.terms.index(tap), torch.int8)
        return [
            self.terms.pointwise("eq", [self.value_at(x, at, guards), number], torch.bool) for x in chosen
        ]

    def _window_sum(self, node: Node, at: Shape, guards: Guards, axes: Axes, **_: object) -> Term:
        (x, *chosen), zero = node.inputs, self.terms.constant(0, node.output.dtype)
        items = [
            self.select([is_inside, *self._if_chosen(chosen, at, guards, tap)], element, zero)
            for tap, (is_inside, element) in enumerate(self._taps(x, at, guards, axes))
        ]
        return self._combined("add", items)

    def _window_spread(self, node: Node, at: Shape, guards: Guards, axes: Axes, **_: object) -> Term:
        (g, *chosen), zero, items = node.inputs, self.terms.constant(0, node.output.dtype), []
        widths, steps, paddings = zip(*axes)
        padded = [index + padding for index, padding in zip(at[-len(axes) :], paddings)]
        for back in itertools.product(*(range(-(-width // step)) for width, step in zip(widths, steps))):
            window = (*at[: -len(axes)], *(floor_div(i, step) - k for i, k, step in zip(padded, back, steps)))
            tap = tuple(mod(i, step) + k * step for i, k, step in zip(padded, back, steps))
            counts, within = self._inside(
                g, window, guards, *(width - 1 - k for width, k in zip(widths, tap))
            )
            is_chosen = self._if_chosen(chosen, window, within, linearize(tap, row_major_strides(widths)))
            items.append(self.select([counts, *is_chosen], self.value_at(g, window, within), zero))
        return self._combined("add", items)

    def _transfer(self, node: Node, at: Shape, guards: Guards, **_: object) -> Term:
        (scalar,) = node.inputs
        self.loads[scalar, 0] = None
        passed = torch.float64 if scalar.dtype.is_floating_point else torch.int64
        return self.terms.convert(self.terms.make("host", (), passed, scalar), scalar.dtype)
