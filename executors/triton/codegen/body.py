"""Builds a kernel's terms: what each value is at given coordinates of a domain of rows and columns."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, Term, Terms
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import (
    delinearize,
    floor_div,
    linearize,
    mod,
    row_major_strides,
    within,
)
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, index_symbol, product
from fusionbackend.lowering.symbolic.strides import extent, memory_order

# The conditions under which a value is wanted. Where one fails, its coordinates may be out of range.
Guards = tuple[Term, ...]


class Domain(NamedTuple):
    rows: Size
    columns: Size


@dataclass(frozen=True)
class Store:
    """`mode` is "store", "atomic_add", "strip" for a sum over the rows that a program visits, or
    "sole_add" where every other update of the element is zero.
    """

    buffer: Value
    offset: Size
    value: Term
    mode: str
    # A term that depends on whatever the offset does.
    address: Term


def reduced_order(node: Node, placement: Placement) -> tuple[list[int], list[int]]:
    """A reduction's kept and reduced dimensions, each from outermost to innermost."""
    source = node.inputs[0]
    order = memory_order(source.shape, placement.natural[source])
    dims = node.params["dims"]
    return [dim for dim in order if dim not in dims], [dim for dim in order if dim in dims]


def own_domain(root: Node, placement: Placement) -> Domain | None:
    """The domain that a reduction dictates. Elementwise work fits any domain of its size."""
    if root.prim is P.strip_sums:
        return Domain(*root.inputs[0].shape)
    if root.prim.kind is not Kind.REDUCTION or placement.unrolled_length(root) is not None:
        return None
    shape = root.inputs[0].shape
    return Domain(*(product(shape[dim] for dim in dims) for dims in reduced_order(root, placement)))


def iterated(root: Node) -> Value:
    """The value whose elements an elementwise root visits."""
    return root.inputs[1] if root.prim is P.scatter else root.output


class Body:
    def __init__(self, placement: Placement, domain: Domain, looped: bool = False) -> None:
        self.placement = placement
        self.domain = domain
        self.looped = looped
        self.terms = Terms()
        self.stores: list[Store] = []
        self.loads: dict[tuple[Value, Size], None] = {}
        self.nodes: dict[Node, None] = {}
        # Every index stays below the largest of these.
        self.extents: dict[Size, None] = {domain.rows * domain.columns: None}
        self._row = 0 if domain.rows == 1 else index_symbol(ROW, domain.rows)
        self._column = 0 if domain.columns == 1 else index_symbol(COLUMN, domain.columns)
        self._in_registers: dict[Value, Term] = {}
        self._memo: dict[tuple[Value, Shape, Guards], Term] = {}

    def add_root(self, root: Node) -> None:
        """Compute a root's buffers. Later roots read them from registers, so must use its coordinates."""
        self.nodes[root] = None
        if root.prim is P.strip_sums:
            term = self.value_at(root.inputs[0], (self._row, self._column))
            self._store(root.output, (0, self._column), term, "strip")
        elif own_domain(root, self.placement):
            self._add_row_reduction(root)
        elif root.prim is P.scatter:
            _, updates, *indices = root.inputs
            at = self._spread(updates, self.placement.natural[updates])
            target = self._indexed(root.output, indices, at, ())
            addition = "sole_add" if updates.dtype in LOW_PRECISION else "atomic_add"
            mode = addition if root.params["accumulate"] else "store"
            self._store(root.output, target, self.value_at(updates, at), mode)
        else:
            at = self._spread(root.output, self._strides(root.output))
            for value in root.outputs:
                self._store(value, at, self._compute(value, root, at, ()))

    def overwritable(self) -> dict[Value, list[Value]]:
        """For each result, the buffers that it may replace, which are read only where it is written."""
        offsets: dict[Value, set[Size]] = {}
        for buffer, offset in self.loads:
            offsets.setdefault(buffer, set()).add(offset)
        result = {}
        for store in self.stores:
            if self.looped and store.address.on_columns:  # A later pass over the row may read it again.
                continue
            if store.buffer in self.placement.updates:
                old = self.placement.updates[store.buffer]
                result[store.buffer] = [old] if offsets.get(old, set()) <= {store.offset} else []
            elif len(self.stores) == 1 and store.address.on_columns:
                # With one store, no thread writes before all that read the element are done with it.
                result[store.buffer] = [buffer for buffer in offsets if offsets[buffer] == {store.offset}]
        return result

    def value_at(self, value: Value, at: Shape, guards: Guards = ()) -> Term:
        if guards and all(map(within, at, value.shape)):
            guards = ()
        key = (value, at, guards)
        if key not in self._memo:
            if value in self.placement.buffers:
                self._memo[key] = self._in_registers.get(value) or self._load(value, at, guards)
            else:
                assert value.node
                self.nodes[value.node] = None
                self._memo[key] = self._compute(value, value.node, at, guards)
        return self._memo[key]

    def _strides(self, buffer: Value) -> Shape:
        strides = self.placement.buffers[buffer]
        assert strides is not None
        self.extents[extent(buffer.shape, strides)] = None
        return strides

    def _spread(self, value: Value, strides: Shape) -> Shape:
        """Coordinates that cover `value` in memory order, by rows alone if it has one element a row."""
        whole = value.numel == self.domain.rows * self.domain.columns
        index = self._row * self.domain.columns + self._column if whole else self._row
        return _coordinates(value, [(index, memory_order(value.shape, strides))])

    def _store(self, buffer: Value, at: Shape, term: Term, mode: str = "store") -> None:
        offset = linearize(at, self._strides(buffer))
        self.stores.append(Store(buffer, offset, term, mode, self.terms.index(offset)))
        self._in_registers[buffer] = term

    def _load(self, buffer: Value, at: Shape, guards: Guards) -> Term:
        offset = linearize(at, self._strides(buffer))
        self.loads[buffer, offset] = None
        return self.terms.make("load", guards, buffer.dtype, (buffer, offset, len(guards)), [offset])

    def _add_row_reduction(self, root: Node) -> None:
        terms, source = self.terms, root.inputs[0]
        kept, reduced = reduced_order(root, self.placement)
        x = self.value_at(source, _coordinates(source, [(self._row, kept), (self._column, reduced)]))
        wide = terms.convert(x, _accumulator_dtype(root))
        if root.prim is not P.softmax_stats:
            results = [terms.convert(terms.make(root.prim.name, [wide], wide.dtype), x.dtype)]
        elif self.looped:
            pair = terms.make("softmax_stats", [x], x.dtype)
            results = [terms.make("item", [pair], x.dtype, position) for position in range(2)]
        else:
            peak = self._finite(terms.make("amax", [x], x.dtype, "ignoring NaN"))
            results = [peak, terms.make("sum", [terms.pointwise("exp_below", [x, peak], x.dtype)], x.dtype)]
        for value, term in zip(root.outputs, results):
            self._store(value, _coordinates(value, [(self._row, kept)]), term)

    def _finite(self, peak: Term) -> Term:
        floor = self.terms.constant(torch.finfo(peak.dtype).min, peak.dtype)
        return self.terms.pointwise("maximum", [peak, floor], peak.dtype)

    def _compute(self, value: Value, node: Node, at: Shape, guards: Guards) -> Term:
        prim, terms, params = node.prim, self.terms, node.params
        if isinstance(prim, P.View):
            source = node.inputs[0]
            return self.value_at(source, prim.source_coordinates(source.shape, at, **params), guards)
        if prim.kind is Kind.POINTWISE:
            return terms.pointwise(
                prim.name, [self.value_at(x, at, guards) for x in node.inputs], value.dtype
            )
        if prim.kind is Kind.REDUCTION:
            return self._unrolled(node, at, guards)[node.outputs.index(value)]
        return getattr(self, f"_{prim.name}")(node, at, guards, **params)

    def _unrolled(self, node: Node, at: Shape, guards: Guards) -> list[Term]:
        source, dims = node.inputs[0], node.params["dims"]
        choices = [range(size) if dim in dims else [at[dim]] for dim, size in enumerate(source.shape)]  # type: ignore[arg-type]
        items = [self.value_at(source, each, guards) for each in itertools.product(*choices)]

        def combine(op: str, operands: list[Term]) -> Term:
            return functools.reduce(lambda a, b: self.terms.pointwise(op, [a, b], a.dtype), operands)

        if node.prim is not P.softmax_stats:
            return [combine({"sum": "add", "amax": "maximum", "amin": "minimum"}[node.prim.name], items)]
        peak = self._finite(combine("maximum", items))
        return [peak, combine("add", [self.terms.pointwise("exp_below", [x, peak], x.dtype) for x in items])]

    def _constant(self, node: Node, at: Shape, guards: Guards, value: float | Expr, **_: object) -> Term:
        if isinstance(value, Expr):
            return self.terms.convert(self.terms.index(value), node.output.dtype)
        return self.terms.constant(value, node.output.dtype)

    def _iota(self, node: Node, at: Shape, guards: Guards, size: Size, **_: object) -> Term:
        self.extents[size] = None
        return self.terms.index(at[0])

    def _uniform(self, node: Node, at: Shape, guards: Guards, shape: Shape, stream: int) -> Term:
        self.extents[product(shape)] = None
        index = linearize(at, row_major_strides(shape))
        data = (floor_div(index, 4), mod(index, 4), stream)
        return self.terms.make("uniform", [self.value_at(node.inputs[0], ())], torch.float32, data, [index])

    def _transfer(self, node: Node, at: Shape, guards: Guards, **_: object) -> Term:
        (scalar,) = node.inputs
        self.loads[scalar, 0] = None
        passed = torch.float64 if scalar.dtype.is_floating_point else torch.int64
        return self.terms.convert(self.terms.make("host", (), passed, scalar), scalar.dtype)

    def _copy(self, node: Node, at: Shape, guards: Guards, **_: object) -> Term:
        return self.value_at(node.inputs[0], at, guards)

    def _flip(self, node: Node, at: Shape, guards: Guards, dims: Sequence[int]) -> Term:
        shape = node.output.shape
        mirrored = tuple(shape[dim] - 1 - index if dim in dims else index for dim, index in enumerate(at))
        return self.value_at(node.inputs[0], mirrored, guards)

    def _piece(
        self, piece: Value, at: Shape, guards: Guards, dim: int, start: Size, step: Size = 1
    ) -> tuple[Term, Term] | None:
        """Whether the coordinates fall in a piece that is laid in at `start`, and its value there."""
        terms, shifted = self.terms, at[dim] - start
        tests = [shifted, piece.shape[dim] * step - 1 - shifted, -mod(shifted, step)]
        conditions = [terms.is_nonnegative(test) for test in tests]
        if any(condition.op == "constant" and not condition.data for condition in conditions):
            return None
        conditions = [condition for condition in conditions if condition.op != "constant"]
        inner = P.replaced(at, dim, floor_div(shifted, step))
        value = self.value_at(piece, inner, tuple(dict.fromkeys([*guards, *conditions])))
        inside = conditions[0] if conditions else terms.constant(True, torch.bool)
        for condition in conditions[1:]:
            inside = terms.pointwise("bitwise_and", [inside, condition], torch.bool)
        return inside, value

    def _cat(self, node: Node, at: Shape, guards: Guards, dim: int) -> Term:
        start: Size = 0
        result = None
        for piece in node.inputs:
            if found := self._piece(piece, at, guards, dim, start):
                result = self.terms.select(*found, result) if result else found[1]
            start = start + piece.shape[dim]
        return result or self.terms.constant(0, node.output.dtype)

    def _splice(self, node: Node, at: Shape, guards: Guards, dim: int, start: Size, step: Size) -> Term:
        base, update = node.inputs
        found = self._piece(update, at, guards, dim, start, step)
        if found and found[0].op == "constant":
            return found[1]
        rest = self.value_at(base, at, guards)
        return self.terms.select(*found, rest) if found else rest

    def _indexed(self, table: Value, indices: Sequence[Value], at: Shape, guards: Guards) -> Shape:
        rank = indices[0].rank
        chosen = (
            self.terms.coordinate(self.value_at(index, at[:rank], guards), size, guards)
            for index, size in zip(indices, table.shape)
        )
        return (*chosen, *at[rank:])

    def _gather(self, node: Node, at: Shape, guards: Guards) -> Term:
        table, *indices = node.inputs
        return self._checked_value(table, self._indexed(table, indices, at, guards), guards)

    def _pick(self, node: Node, at: Shape, guards: Guards, dim: int) -> Term:
        x, index = node.inputs
        chosen = self.terms.coordinate(self.value_at(index, at, guards), x.shape[dim], guards)
        return self._checked_value(x, P.replaced(at, dim, chosen), guards)

    def _checked_value(self, table: Value, at: Shape, guards: Guards) -> Term:
        return self.terms.after_checks(self.value_at(table, at, guards), at)


def _coordinates(value: Value, parts: Sequence[tuple[Size, Sequence[int]]]) -> Shape:
    """Each part is an index that runs over some dimensions. The other coordinates are 0."""
    at: list[Size] = [0] * value.rank
    for index, dims in parts:
        for dim, coordinate in zip(dims, delinearize(index, tuple(value.shape[dim] for dim in dims))):
            at[dim] = coordinate
    return tuple(at)


def _accumulator_dtype(root: Node) -> torch.dtype:
    """Triton reduces 32-bit and 64-bit types."""
    dtype = root.output.dtype
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
