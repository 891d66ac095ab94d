"""What a kernel stores, over a domain of rows and columns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, Term
from fusionbackend.executors.triton.codegen.values import Guards, Values
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.prims.views import replaced
from fusionbackend.lowering.symbolic.arithmetic import delinearize, linearize, mod
from fusionbackend.lowering.symbolic.sizes import Shape, Size, index_symbol, product
from fusionbackend.lowering.symbolic.strides import dense_strides, extent, memory_order

# Any narrower, and the loads of a piece are not vectors. Wider ones can each have their own programs.
_FOLDED_WIDTHS = range(8, 128, 8)


class Domain(NamedTuple):
    rows: Size
    columns: Size


@dataclass(frozen=True)
class Store:
    """`mode` is "store", "atomic_add", "strip" for a sum over the rows that a program visits,
    "sole_add" where every other update of the element is zero, or "once" for what all rows compute alike.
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


def transposing_order(root: Node, placement: Placement) -> tuple[int, ...] | None:
    """If it copies a float8 matrix into the other layout, the order in which the numbers come.

    It visits them in that order, so that one kernel can make a matrix and store it both ways.
    """
    value = root.output
    if root.prim is not P.copy or value.dtype not in FLOAT8 or value.rank != 2:
        return None
    given = memory_order(value.shape, placement.natural[root.inputs[0]])
    return None if given == memory_order(value.shape, root.params["strides"]) else given


class Body(Values):
    # Whether the pieces of a cat may be read at one coordinate for all, without guards.
    folds_cats = True

    def __init__(self, placement: Placement, domain: Domain, looped: bool = False) -> None:
        super().__init__(placement)
        self.domain = domain
        self.looped = looped
        self.stores: list[Store] = []
        self.extents[domain.rows * domain.columns] = None
        self._row = 0 if domain.rows == 1 else index_symbol(ROW, domain.rows)
        self._column = 0 if domain.columns == 1 else index_symbol(COLUMN, domain.columns)

    def narrow_to(self, start: int, end: int) -> None:
        """Take these columns alone, which the column's coordinate then counts from their start."""
        self._column = index_symbol(COLUMN, end - start) + start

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
            target = self.indexed(root.output, indices, at, ())
            addition = "sole_add" if updates.dtype in LOW_PRECISION else "atomic_add"
            mode = addition if root.params["accumulate"] else "store"
            self._store(root.output, target, self.value_at(updates, at), mode)
        else:
            order = transposing_order(root, self.placement)
            strides = dense_strides(root.output.shape, order) if order else self.strides(root.output)
            at = self._spread(root.output, strides)
            for value in root.outputs:
                self._store(value, at, self.computed(value, at, ()))

    def add_slice(
        self, buffer: Value, layout: Strided, piece: Value, order: Shape, casts: Sequence[torch.dtype]
    ) -> None:
        """Store `piece` in a part of a buffer. It is visited as if it had the strides `order`."""
        at = self._spread(piece, order)
        term = functools.reduce(self.terms.convert, casts, self.value_at(piece, at))
        self.extents[extent(buffer.shape, self.strides(buffer))] = None
        offset = linearize(at, layout.strides) + layout.offset
        self.stores.append(Store(buffer, offset, term, "store", self.terms.index(offset)))

    def overwritable(self) -> dict[Value, list[Value]]:
        """For each result, the buffers that it may replace, which are read only where it is written."""
        offsets: dict[Value, set[Size]] = {}
        for buffer, offset in self.loads:
            offsets.setdefault(buffer, set()).add(offset)
        result = {}
        for store in self.stores:
            if old := self.placement.updates.get(store.buffer):
                if not (self.looped and store.address.on_columns):  # A later pass may read the row again.
                    result[store.buffer] = [old] if offsets.get(old, set()) <= {store.offset} else []
            elif store.address.on_columns and self._follows_all_reads(store):
                result[store.buffer] = [buffer for buffer in offsets if offsets[buffer] == {store.offset}]
        return result

    def _cat(self, node: Node, at: Shape, guards: Guards, dim: int) -> Term:
        """Pieces that are made of the same elements, as RoPE's halves are, share the loads of those."""
        if not (self.folds_cats and _has_twin_pieces(node, self.placement)):
            return super()._cat(node, at, guards, dim)
        width = node.inputs[0].shape[dim]
        inner = replaced(at, dim, mod(at[dim], width))
        result, *others = (self.value_at(piece, inner, guards) for piece in node.inputs)
        for position, term in enumerate(others, 1):
            result = self.select([self.is_nonnegative(at[dim] - position * width)], term, result)
        return result

    def _follows_all_reads(self, store: Store) -> bool:
        # With one store, no thread writes before all that read the element are done with it.
        return self._has_last_pass_to_itself(store) if self.looped else len(self.stores) == 1

    def _has_last_pass_to_itself(self, store: Store) -> bool:
        """Whether it is all that happens along the row after the last reduction."""
        others = [each for each in self.stores if each is not store]
        is_last = store.value.level >= max(1, *(each.value.level for each in self.stores))
        return is_last and not any(each.address.on_columns for each in others)

    def _spread(self, value: Value, strides: Shape) -> Shape:
        """Coordinates that cover `value` in memory order, by rows alone if it has one element a row."""
        whole = value.numel == self.domain.rows * self.domain.columns
        index = self._row * self.domain.columns + self._column if whole else self._row
        return _coordinates(value, [(index, memory_order(value.shape, strides))])

    def _store(self, buffer: Value, at: Shape, term: Term, mode: str = "store") -> None:
        offset = linearize(at, self.strides(buffer))
        self.stores.append(Store(buffer, offset, term, mode, self.terms.index(offset)))
        self.in_registers[buffer] = term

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
            peak = self.finite(terms.make("amax", [x], x.dtype, "ignoring NaN"))
            results = [peak, terms.make("sum", [terms.pointwise("exp_below", [x, peak], x.dtype)], x.dtype)]
        for value, term in zip(root.outputs, results):
            self._store(value, _coordinates(value, [(self._row, kept)]), term)


def _has_twin_pieces(cat: Node, placement: Placement) -> bool:
    """Whether its pieces are a few vectors wide, and elementwise work on the same values."""
    first, *others = cat.inputs
    if first.shape[cat.params["dim"]] not in _FOLDED_WIDTHS or any(x.shape != first.shape for x in others):
        return False
    return all(_operands(x, placement) == _operands(first, placement) for x in others)


def _operands(value: Value, placement: Placement) -> set[Value]:
    """Where the elementwise work that makes a value starts, except for constants."""
    seen, pending, found = set(), [value], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value.node and value not in placement.buffers and value.node.prim.kind is Kind.POINTWISE:
            pending += value.node.inputs
        elif P.constant_value(value) is None:
            found.add(value)
    return found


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
