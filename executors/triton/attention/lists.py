"""Turns the counts of a mask's tiles into the lists that the kernels step through."""

from collections.abc import Sequence

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.attention.tiles import Tilings, parts_of_group
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, reachable
from fusionbackend.executors.triton.codegen.values import Values
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims.scored import FULL_TILE, TILE, Operands, summed_to
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, delinearize, floor_div, linearize
from fusionbackend.lowering.symbolic.sizes import Size, hint, index_symbol, product

_BLOCK = 256


def with_lists(node: Node, given: Sequence[Value], tilings: Tilings, processors: int) -> Sequence[Value]:
    """Layers with one mask share its lists, since equal nodes are made once."""
    is_backward = node.prim is P.scored_attention_backward
    named, read = Operands.of(given, node.params["extras"], is_backward)
    counts, by_query = named.pop("tiles"), tilings.queries if is_backward else tilings.forward
    lists = {"query_lists": P.tile_lists(counts, merged=max(by_query.rows // TILE, 1))}
    params = {"parts": _parts(node, tilings, processors)} if is_backward else {}
    if is_backward:
        by_key = P.transpose(_for_each_group(counts, named["k"].shape[1] * params["parts"]))
        lists["key_lists"] = P.tile_lists(by_key, merged=max(tilings.keys.rows // TILE, 1))
    extras = (*(name for name in node.params["extras"] if name != "tiles"), *lists)
    operands = [*named.values(), *lists.values(), *read]
    results = counts.builder.apply(node.prim, operands, node.params | params | {"extras": extras})
    return [x if x.shape == like.shape else summed_to(x, like) for x, like in zip(results, node.outputs)]


def _parts(node: Node, tilings: Tilings, processors: int) -> int:
    (batch, groups, keys, _), heads = node.outputs[1].shape, node.output.shape[1]
    if node.params["learned"] or not (isinstance(heads, int) and isinstance(groups, int)):
        return 1
    programs = hint(batch * groups * ceil_div(keys, tilings.keys.rows))
    return parts_of_group(heads // groups, programs, tilings, processors)


def _for_each_group(counts: Value, groups: Size) -> Value:
    """Heads that share their keys share one list. A tile is full or empty only if it is for all of them."""
    batch, heads, *tiles = counts.shape
    if heads in (1, groups):
        return counts
    apart = P.restated_as(counts, (batch, groups, floor_div(heads, groups), *tiles))
    least, most = P.amin(apart, dims=(2,)), P.amax(apart, dims=(2,))
    return P.reshape(P.where(P.eq(least, 0), P.minimum(most, 1), least), shape=(batch, groups, *tiles))


class ListsPrinter(ExpressionPrinter):
    """One program for each list. It counts the kinds of tiles, and then puts each tile in its place."""

    def __init__(self, node: Node, placement: Placement) -> None:
        self._memory = Values(placement)
        super().__init__(self._memory.terms, masks_rows=False, masks_columns=True)
        self._node = node

    def print(self, name: str) -> KernelSource:
        (counts,), lists, merged = self._node.inputs, self._node.output, self._node.params["merged"]
        programs, columns = product(lists.shape[:3]), counts.shape[3]
        *outer, row = at = delinearize(index_symbol("program", programs), lists.shape[:3])
        parts = []
        for index in (row * merged + part for part in range(merged)):
            inside = self.terms.is_nonnegative(counts.shape[2] - 1 - index)
            count = self._memory.value_at(counts, (*outer, index, index_symbol(COLUMN, columns)), (inside,))
            parts.append(self.terms.select(inside, count, self.terms.constant(0, count.dtype)))
        self.line("program = tl.program_id(0).to(INDEX)")
        self.line(f"listed = {self.address(lists, linearize((*at, 0), self._memory.strides(lists)))}")
        self.line("full, seen = 0, 0")
        for places in (False, True):
            if places:
                self.line("tl.store(listed, full)")
                self.line("tl.store(listed + 1, seen)")
                self.line(f"tl.store(listed + {self.index(columns + 2)}, 0)")
                self.line("next_full, next_mixed, next_empty = 0, full, seen")
            with self.loop(f"tl.range(0, {self.index(columns)}, {_BLOCK})"):
                self.line(f"{COLUMN} = start + tl.arange(0, {_BLOCK})")
                self.line(f"column_mask = {COLUMN} < {self.index(columns)}")
                self.define(reachable(parts, self.names))
                self.line(f"count = {' + '.join(self.names[part] for part in parts)}")
                self.line(f"is_full = column_mask & (count == {merged * FULL_TILE})")
                self.line("is_seen = column_mask & (count > 0)")
                if places:
                    self._place("is_full", "next_full")
                    self._place("is_seen & ~is_full", "next_mixed")
                    self._place("column_mask & ~is_seen", "next_empty")
                else:
                    self.line("full += tl.sum(is_full.to(tl.int32))")
                    self.line("seen += tl.sum(is_seen.to(tl.int32))")
        return self.source(name, programs, self._memory.extents, warps=1, vectorised=False, stages=None)

    def _place(self, condition: str, counter: str) -> None:
        chosen = self.fresh(f"({condition}).to(tl.int32)")
        self.line(f"tl.store(listed + 1 + {counter} + tl.cumsum({chosen}), {COLUMN}, mask={chosen} != 0)")
        self.line(f"{counter} += tl.sum({chosen})")
