"""What the three attention kernels share: their place in the grid, their loops and their scores."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.attention.scores import (
    ScoreTerms,
    TileReader,
    conjuncts,
    is_moderate,
    positively_factored,
)
from fusionbackend.executors.triton.attention.tiles import Tiling, padded
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, Term, at_hand, reachable
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.prims.scored import TILE
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, floor_div, linearize
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, index_symbol, terms_of
from fusionbackend.lowering.symbolic.strides import extent

LOG2E = math.log2(math.e)
# A limit on registers that suits plain scores would make the compiler spill those of longer programs.
_MOST_TERMS_UNDER_A_LIMIT = 24


class Variant(NamedTuple):
    """The score's terms for one kind of tile. The changed score is `score * factor`."""

    reader: ScoreTerms
    score: Term
    factor: float
    conditions: list[Term]
    kept: Term


class AttentionPrinter(ExpressionPrinter):
    """A program owns some rows `x` of batch entry `b` and head `h`, and steps over columns `r`.

    Rows are queries and columns keys, or the other way round if it `owns_keys`. Then `g` is the head of the
    keys, and `h` runs over the heads that share them, or over one of the node's `parts` of those.
    """

    owns_keys = False

    def __init__(
        self, node: Node, placement: Placement, tiling: Tiling, scratch: Mapping[Value, Strided] | None = None
    ) -> None:
        self.node, self.tiling = node, tiling
        self._placement, self._scratch = placement, scratch or {}
        self.named, self._read = P.scored_operands(node)
        self.batch, self.heads, self.queries, _ = self.named["q"].shape
        keys: Value = node.outputs[1] if self.owns_keys else self.named["k"]
        _, self.key_heads, self.keys, _ = keys.shape
        self.group = floor_div(self.heads, self.key_heads)
        self.rows: Size = self.keys if self.owns_keys else self.queries
        self.columns: Size = self.queries if self.owns_keys else self.keys
        self.b, self.h = index_symbol("b", self.batch), index_symbol("h", self.heads)
        self.g = index_symbol("g", self.key_heads)
        self.key_head = floor_div(self.g, node.params.get("parts", 1)) if self.owns_keys else self.g
        self.x, self.r = index_symbol(ROW, self.rows), index_symbol(COLUMN, self.columns)
        self.at = (self.b, self.h, *((self.r, self.x) if self.owns_keys else (self.x, self.r)))
        self._tile = index_symbol("tile", ceil_div(self.rows, tiling.rows))
        column_tile = index_symbol("column_tile", ceil_div(self.columns, TILE))
        self._memory = TileReader(placement, {self.x: (self._tile, tiling.rows), self.r: (column_tile, TILE)})
        masks_rows = exact_quotient(self.rows, tiling.rows) is None
        super().__init__(self._memory.terms, masks_rows, exact_quotient(self.columns, TILE) is None)
        self._memory.extents.update({self.rows: None, self.columns: None})
        self.full, self.mixed = self._variant(is_full=True), self._variant(is_full=False)
        self.is_moderate = is_moderate(self.mixed.score)
        self._term_count = 0
        self._described: set[str] = set()

    def _variant(self, is_full: bool) -> Variant:
        reader = ScoreTerms(self._memory, is_full, self.named["q"].dtype)
        given = [at_hand(self.terms, "products"), *self._read]
        score, visible, kept = reader.results(self.node.params["score"], given, self.at)
        return Variant(reader, *positively_factored(score), conjuncts(visible), kept)

    def gradients(self, variant: Variant) -> list[Term]:
        given = [at_hand(self.terms, "g_scores"), at_hand(self.terms, "products"), *self._read]
        return variant.reader.results(self.node.params["gradient"], given, self.at)

    def term(self, term: Term) -> str:
        needed = reachable([term], self.names)
        self.names.update((tile, tile.data) for tile in needed if tile.op == "tile")
        self._term_count += sum(each.on_rows and each.on_columns for each in needed)
        self.define(needed)
        return self.names[term]

    def finish(self, name: str, programs: Size) -> KernelSource:
        is_light = self._term_count <= _MOST_TERMS_UNDER_A_LIMIT and self.is_moderate
        registers = self.tiling.registers if is_light else None
        extents = [*self._memory.extents, programs]
        return self.source(name, programs, extents, self.tiling.warps, True, self.tiling.stages, registers)

    def start(self, program: str, lists: Value) -> Size:
        """Find the program's rows and its list of tiles. Returns the number of programs."""
        rows, heads = self.tiling.rows, self.key_heads if self.owns_keys else self.heads
        tiles = ceil_div(self.rows, rows)
        head_count, tile_count = self.grouped(heads), self.grouped(tiles)
        self.line(f"{'g' if self.owns_keys else 'h'} = {program} % {head_count}")
        self.line(f"b = {program} // {head_count} // {tile_count}")
        # Under a causal mask the longest lists come first, so that no long one is left for the end.
        place = f"{program} // {head_count} % {tile_count}"
        self.line(f"tile = {place if self.owns_keys else f'{tile_count} - 1 - {place}'}")
        if not self.owns_keys:
            self.line(f"g = h // {self.grouped(self.group)}")
        self.line(f"rows = tile * {rows} + tl.arange(0, {rows})")
        self.line(f"{ROW} = rows[:, None]")
        self.line(f"row_mask = {ROW} < {self.index(self.rows)}")
        list_row = floor_div(self._tile, max(TILE // rows, 1))
        self.line(
            f"listed = {self.pointer(lists, (self.b, self.g if self.owns_keys else self.h, list_row, 0))}"
        )
        self.line("full, seen = tl.load(listed), tl.load(listed + 1)")
        return self.batch * heads * tiles

    def steps(self, head: Size, **operands: Value) -> Iterator[tuple[Variant, str | None]]:
        """Print the loops, which load the `operands`. For each it yields the scores, and when to mask."""
        for name, value in operands.items():
            self._describe(name, value)
        parts = TILE // self.tiling.step
        repeats = self.grouped(parts * (self.group if self.owns_keys else 1))
        differ = (self.full.score, self.full.factor) != (self.mixed.score, self.mixed.factor)
        loops: Sequence[tuple[str, str, Variant, str | None]]
        if self.tiling.has_two_loops or differ:
            loops = [("0", "full", self.full, None), ("full", "seen", self.mixed, "")]
        else:
            loops = [("0", "seen", self.mixed, f"start >= full * {repeats}")]
        for first, last, variant, when in loops:
            # Loading the next position a step ahead lets Triton start on that tile's operands.
            self.line(f"ahead = tl.load(listed + 2 + {first})")
            # Unless it is told to, Triton loads ahead only the operands of products.
            reads = (x for x in reachable([variant.score]) if x.op == "load" and x.on_rows and x.on_columns)
            stages = ", num_stages=STAGES" * any(reads)
            with self.loop(f"tl.range({first} * {repeats}, {last} * {repeats}{stages})"):
                part = f" + start % {parts} * {self.tiling.step}" if parts > 1 else ""
                self.line("column_tile = ahead.to(INDEX)")
                self.line(f"first = column_tile * {TILE}{part}")
                self.line(f"columns = first + tl.arange(0, {self.tiling.step})")
                self.line(f"ahead = tl.load(listed + 2 + (start + 1) // {repeats})")
                self.line(f"{COLUMN} = columns[None, :]")
                self.line(f"column_mask = {COLUMN} < {self.index(self.columns)}")
                if self.owns_keys:
                    group = self.grouped(self.group)
                    self.line(f"h = g * {group} + start // {parts} % {group}")
                for name, value in operands.items():
                    self._load_step(name, value, head)
                yield variant, when

    def _describe(self, name: str, value: Value) -> None:
        _, (shape, strides, start) = self.layout(value)
        steps = [start, *(stride for stride, length in zip(strides[:3], shape) if length != 1)]
        is_aligned = all(factor % 8 == 0 for step in steps for _, factor in terms_of(step))
        if not (self.tiling.has_descriptors and is_aligned and strides[3] == 1 and 0 not in steps[1:]):
            return
        self.has_descriptors = True
        self._described.add(name)
        apart = [8 if length == 1 else stride for stride, length in zip(strides[1:3], shape[1:3])]
        sizes, spacing = (", ".join(map(self.index, each)) for each in (shape[1:], (*apart, 1)))
        first, block = self.pointer(value, (self.b, 0, 0, 0)), [1, self.tiling.step, padded(hint(shape[3]))]
        with self.block("if DESCRIPTORS"):
            self.line(f"{name}_tiles = tl.make_tensor_descriptor({first}, [{sizes}], [{spacing}], {block})")

    def _load_step(self, name: str, value: Value, head: Size) -> None:
        if name not in self._described:
            self.load(name, value, head, is_own=False)
            return
        with self.block("if DESCRIPTORS"):
            self.line(f"{name} = fb.tile({name}_tiles, {self.index(head)}, first)")
        with self.block("else"):
            self.load(name, value, head, is_own=False)

    def start_loads(self, variant: Variant) -> None:
        """What the score reads can be on its way while the products are made."""
        for term in reachable([variant.score, variant.kept], self.names):
            if term.op == "load" and not term.args:
                self.term(term)

    def hide(self, name: str, fill: str, variant: Variant, when: str | None) -> None:
        if when is None or not (variant.conditions or self.masks_columns):
            return
        with self.block(f"if {when}") if when else contextlib.nullcontext():
            for condition in ["column_mask"] * self.masks_columns + list(map(self.term, variant.conditions)):
                self.line(f"{name} = tl.where({condition}, {name}, {fill})")

    def tile_of(self, term: Term) -> str:
        """A score that ignores the products may be a mere row or number."""
        name, shape = self.term(term), f"[{self.tiling.rows}, {self.tiling.step}]"
        is_whole = any(each.op == "tile" for each in reachable([term]))
        return name if is_whole else f"({name} + tl.zeros({shape}, tl.float32))"

    def kept(self, name: str, variant: Variant) -> str:
        is_whole = variant.kept.op == "constant" and variant.kept.data == 1
        return name if is_whole else f"({name} * {self.term(variant.kept)})"

    def layout(self, value: Value) -> tuple[Value, Strided]:
        placement = self._placement
        if value in self._scratch:
            buffer, layout = value, self._scratch[value]
        elif value in placement.buffers:
            buffer, layout = value, Strided(value.shape, placement.buffers[value] or ())
        else:
            buffer, layout = placement.views[value]
        self._memory.extents[layout.offset + extent(layout.shape, layout.strides)] = None
        return buffer, layout

    def pointer(self, value: Value, at: Shape) -> str:
        buffer, (shape, strides, start) = self.layout(value)
        at = tuple(0 if size == 1 else index for size, index in zip(shape, at))
        return self.address(buffer, start + linearize(at, strides))

    def _channels(self, value: Value, head: Size, positions: str) -> tuple[str, list[str]]:
        """The addresses of some positions' channels, and the mask for those that pad a head."""
        _, (shape, strides, start) = self.layout(value)
        for size in (start, *(stride for stride, length in zip(strides[:3], shape) if length != 1)):
            self.note_alignment(size)
        width = padded(hint(shape[3]))
        channels = f"tl.arange(0, {width})[None, :]"
        first = self.pointer(value, (self.b, head, 0, 0))
        apart = channels if strides[3] == 1 else f"{channels} * {self.grouped(strides[3])}"
        address = f"{first} + {apart} + {positions} * {self.grouped(strides[2])}"
        return address, [f"({channels} < {shape[3]})"] * (width != shape[3])

    def load(self, name: str, value: Value, head: Size, is_own: bool) -> None:
        """Positions past the end repeat the last one, which needs no mask."""
        positions, length = ("rows", self.rows) if is_own else ("columns", self.columns)
        if self.masks_rows if is_own else self.masks_columns:
            positions = f"tl.minimum({positions}, {self.index(length - 1)})"
        address, masks = self._channels(value, head, f"{positions}[:, None]")
        self.line(f"{name} = tl.load({address}{f', mask={masks[0]}, other=0.0' if masks else ''})")

    def store(self, value: Value, head: Size, tile: str) -> None:
        address, masks = self._channels(value, head, ROW)
        masks += ["row_mask"] * self.masks_rows
        self.line(f"tl.store({address}, {tile}{', mask=' * bool(masks)}{' & '.join(masks)})")

    def by_row(self, value: Value, head: Size, stored: str | None = None, dim: int = 2) -> str:
        """The load of one number for each row, or its store."""
        step = self.layout(value)[1].strides[dim] if value.shape[dim] != 1 else 0
        address = f"{self.pointer(value, (self.b, head, 0, 0))} + rows * {self.grouped(step)}"
        mask = f", mask=rows < {self.index(self.rows)}" * self.masks_rows
        return f"tl.store({address}, {stored}{mask})" if stored else f"tl.load({address}{mask})"

    def accumulator(self, like: Value) -> str:
        return f"tl.zeros([{self.tiling.rows}, {padded(hint(like.shape[3]))}], tl.float32)"
