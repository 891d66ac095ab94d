"""The loop of a program over its tiles, and the epilogue that reads a tile back from memory."""

import contextlib
from collections.abc import Iterator, Sequence

from fusionbackend.executors.triton.codegen.body import Store
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, reachable
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.skeleton import SkeletonPrinter
from fusionbackend.executors.triton.products.tiles import PARTS
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, minimum
from fusionbackend.lowering.symbolic.sizes import Size

_ZEROS_AT_ONCE = 1024


class TilePrinter(SkeletonPrinter):
    """Its user sets `first` for the program's first tile, and `top` and `end` for the rows of each."""

    body: Epilogue

    def __init__(self, body: Epilogue) -> None:
        super().__init__(body, body.tile)
        self.masks_columns = exact_quotient(body.width, body.tile.columns) is None
        self.across = ceil_div(body.width, body.tile.columns)
        self._sums = {x: f"column_sums{i}" for i, x in enumerate(body.later) if x.mode == "strip"}
        for store in self._sums:
            self._clear_spare_strips(store)

    def address(self, buffer: Value, offset: Size) -> str:
        return super().address(self.body.homes.get(buffer, buffer), offset)

    def spread_over(self, name: str, tiles: Size, processors: int) -> KernelSource:
        return self.finished(name, minimum(tiles, processors * self.tile.at_once))

    @contextlib.contextmanager
    def tiles_up_to(self, count: str, is_multiplied: bool = True) -> Iterator[None]:
        # As one loop, a tile's first loads start before the epilogue of the last. A barrier rules that out.
        flatten = ", flatten=True" * (is_multiplied and not self.body.later)
        with self.block(f"for tile in tl.range(first, {count}, tl.num_programs(0){flatten})"):
            yield

    @contextlib.contextmanager
    def tile_at(self, place: str, in_each_part: Sequence[str] = ()) -> Iterator[None]:
        """`place` counts the tiles across. The caller adds the products to `whole`."""
        body, width = self.body, self.index(self.body.width)
        is_cut = body.segments.of_product > 1
        self.line(f"place = {place}")
        segments = self.block(f"for segment in range({body.segments.of_product})")
        with segments if is_cut else contextlib.nullcontext():
            self.line(f"side = place * {self.tile.columns}" + f" + segment * {width}" * is_cut)
            self.start_sums()
            yield
            self.start_rows("top", "end")
            self.print_epilogue(PARTS, in_each_part, f"(segment + 1) * {width}" if is_cut else None)
        if body.later:
            self._read_back()

    def _read_back(self) -> None:
        body, line, (rows, columns, *_) = self.body, self.line, self.tile
        height, width = rows // PARTS, self.index(body.width)
        for name in self._sums.values():
            line(f"{name} = tl.zeros([{height}, {columns}], tl.float32)")
        line("tl.debug_barrier()")
        # A loop that is not written out would have to keep the shapes that the coordinates have had.
        with self.block(f"for part in tl.static_range({PARTS * body.segments.of_work})"):
            self.start_rows(f"top + part % {PARTS} * {height}", "end", height)
            line(f"{COLUMN} = place * {columns} + tl.arange(0, {columns})[None, :].to(INDEX)")
            line(f"column_mask = {COLUMN} < {width}")
            if body.segments.of_work > 1:
                line(f"{COLUMN} += part // {PARTS} * {width}")
            self._print_part()
        for store, name in self._sums.items():
            address = f"{self.address(store.buffer, store.offset)} + top // {rows} * ({width})"
            line(f"tl.store({address}, tl.sum({name}, 0, keep_dims=True){self.mask_argument(store.address)})")

    def _print_part(self) -> None:
        stores, homes = self.body.later, self.body.homes.values()
        self.define(reachable(store.value for store in stores))
        for store in sorted(stores, key=lambda store: store.buffer in homes):
            value = self.names[store.value]
            if store.mode == "strip":
                self.line(f"{self._sums[store]} += tl.where(row_mask, {value}, 0.0)")
                continue
            if store.buffer in homes and len(stores) > 1:
                self.line("tl.debug_barrier()")  # Another thread may still have to read the product.
            self.print_store(store)

    def _clear_spare_strips(self, store: Store) -> None:
        """Each row of tiles fills one."""
        (rows, columns), end = self.body.domain, self.index(store.buffer.numel)
        used = self.grouped(ceil_div(rows, self.tile.rows) * columns)
        first = f"{used} + tl.program_id(0) * {_ZEROS_AT_ONCE}"
        with self.loop(f"range({first}, {end}, tl.num_programs(0) * {_ZEROS_AT_ONCE})"):
            places = self.fresh(f"start + tl.arange(0, {_ZEROS_AT_ONCE})")
            self.line(f"tl.store({self.address(store.buffer, 0)} + {places}, 0.0, {places} < {end})")
