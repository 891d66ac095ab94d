"""What a generated matmul stores for each tile of its sums."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain, Store
from fusionbackend.executors.triton.codegen.terms import COLUMN, Term, at_hand, reachable
from fusionbackend.executors.triton.codegen.values import Guards
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.executors.triton.products.tiles import LARGE, PAIRED
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import linearize, mod
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, index_symbol

# The variables that hold the sums of a product, and of a short one that is added to it.
SUMS = ("sums", "short_sums")


class ProductBody(Body):
    """It computes matmuls too, whose sums are rounded where the library would round them."""

    # Whether each element that is at hand is read only by the thread that has it.
    is_local = True
    folds_cats = False  # A guard is what proves that a read stays within the tile.

    def finish(self, node: Node, at: Shape, sums: Term) -> None:
        for addend in node.inputs[2:] if node.prim is P.matmul else ():
            added = self.terms.convert(self.value_at(addend, at), torch.float32)
            sums = self.terms.pointwise("add", [sums, added], torch.float32)
        self.nodes[node] = None
        self._store(node.output, at, self.terms.convert(sums, node.output.dtype))

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value in self.in_registers:
            latest = next(store for store in reversed(self.stores) if store.buffer is value)
            self.is_local &= linearize(at, self.strides(value)) == latest.offset
        return super().visit(value, at, guards)


class Segments(NamedTuple):
    """How many times the product, and the work after it, span the width that their tiles are laid over."""

    of_product: int
    of_work: int


class Epilogue(ProductBody):
    """Its domain is the products', or a corner of that."""

    def __init__(
        self, placement: Placement, domain: Domain, products: Sequence[Product], roots: Sequence[Node]
    ) -> None:
        super().__init__(placement, domain)
        self.products, self.tile, self.width, self.segments = products, LARGE, domain.columns, Segments(1, 1)
        # What is stored after the tile has been read back, and the buffers that stand in for products.
        self.later: list[Store] = []
        self.homes: dict[Value, Value] = {}
        for product, name in zip(products, SUMS):
            at = (self._column, self._row) if product.is_turned else (self._row, self._column)
            self.finish(product.node, at, at_hand(self.terms, name))
        for root in roots:
            self.add_root(root)

    def keep(self, is_needed: Callable[[Value], bool]) -> None:
        self.stores = [store for store in self.stores if is_needed(store.buffer)]


class ReadBackEpilogue(Epilogue):
    """A program stores a tile, and reads it back from the cache.

    So the work can read any element of the tile, as RoPE does. If the product is twice as wide as the work,
    as before a gate, or half as wide, the two are cut into `segments`, and a program takes a tile of each.
    """

    def __init__(
        self, placement: Placement, products: Sequence[Product], roots: Sequence[Node], columns: Size
    ) -> None:
        super().__init__(placement, whole := Domain(*products[0].out.layout.shape), products, [])
        self.tile, self.width = PAIRED, min(columns, whole.columns, key=hint)
        self.segments = Segments(hint(whole.columns) // hint(self.width), hint(columns) // hint(self.width))
        self.in_registers.clear()
        self.domain, self._column, first = (
            Domain(whole.rows, columns),
            index_symbol(COLUMN, columns),
            len(self.stores),
        )
        self.extents[whole.rows * columns] = None
        for root in roots:
            self.add_root(root)
        self.domain, self.later, self.stores = whole, self.stores[first:], self.stores[:first]
        self.is_local &= all(map(self._stays_in_tile, reachable(store.value for store in self.later)))
        self.is_local &= all(self._has_a_strip_for_each_tile(x) for x in self.later if x.mode == "strip")

    def keep(self, is_needed: Callable[[Value], bool]) -> None:
        """A product that nothing else needs waits in the buffer of a result, which then overwrites it."""
        self.later = [store for store in self.later if is_needed(store.buffer)]
        read = {term.data[:2] for term in reachable(x.value for x in self.later) if term.op == "load"}
        self.stores = [x for x in self.stores if is_needed(x.buffer) or x.buffer in dict(read)]
        for product in (x for x in self.stores[-1:] if not is_needed(x.buffer) and self.segments == (1, 1)):
            is_read_in_place = {at for buffer, at in read if buffer is product.buffer} == {product.offset}
            alike = (
                x for x in self.later if (x.offset, x.buffer.dtype) == (product.offset, product.buffer.dtype)
            )
            if is_read_in_place and (home := next(alike, None)):
                self.homes[product.buffer] = home.buffer

    def _has_a_strip_for_each_tile(self, store: Store) -> bool:
        (rows, columns), is_dense = self.domain, self.products[0].node.prim is P.matmul
        fits = isinstance(rows, int) and rows <= self.tile.rows * hint(store.buffer.shape[0])
        return fits and is_dense and self.segments == (1, 1) and self.strides(store.buffer) == (columns, 1)

    def _stays_in_tile(self, term: Term) -> bool:
        matrices = {product.out.buffer: product.out for product in self.products}
        if term.op != "load" or term.data[0] not in matrices:
            return term.op != "tile"
        (buffer, offset, guard_count), width = term.data, self.width
        shift = offset - linearize((self._row, self._column), matrices[buffer].layout.strides)
        if shift == 0 and self.segments.of_work == 1:
            return True
        if not isinstance(shift, int) or not isinstance(width, int):
            return False

        def stays_below(limit: int, index: Size, end: int) -> bool:
            """Whether the shifted index, which is below `end` before, lies between zero and the limit."""
            guards = (x for x in term.args[:guard_count] if x.op in ("below", "at_least"))
            bounds = [(x.op, x.data[1]) for x in guards if x.data[0] == index]
            low = max((n for op, n in bounds if op == "at_least" and isinstance(n, int)), default=0)
            high = min((n for op, n in bounds if op == "below" and isinstance(n, int)), default=end)
            return low + shift >= 0 and high + shift <= limit

        if shift % width == 0:
            return stays_below(width * self.segments.of_product, self._column, width * self.segments.of_work)
        heads = (size for size in range(2, PAIRED.columns + 1) if PAIRED.columns % size == width % size == 0)
        return self.segments == (1, 1) and any(stays_below(n, mod(self._column, n), n) for n in heads)
