"""The kernel that summarises a mask, with one program for each tile."""

import functools

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.attention.scores import ScoreTerms, TileReader
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, ROW, Term, reachable
from fusionbackend.lowering.ir import Node
from fusionbackend.lowering.prims.scored import FULL_TILE, TILE
from fusionbackend.lowering.symbolic.arithmetic import delinearize, exact_quotient, linearize
from fusionbackend.lowering.symbolic.sizes import index_symbol, product

_WARPS = 2


class CountsPrinter(ExpressionPrinter):
    """A tile that a table of blocks decides, as a `BlockMask` does most, costs one look at that table."""

    def __init__(self, node: Node, placement: Placement) -> None:
        self._node = node
        *_, self._rows, self._columns = shape = node.params["mask"].outputs[0].shape
        self._tile = tuple(map(index_symbol, ("b", "h", "tile", "column_tile"), node.output.shape))
        x, r = index_symbol(ROW, self._rows), index_symbol(COLUMN, self._columns)
        self._memory = TileReader(placement, {x: (self._tile[2], TILE), r: (self._tile[3], TILE)})
        super().__init__(self._memory.terms, *(exact_quotient(size, TILE) is None for size in shape[2:]))
        reader = ScoreTerms(self._memory, is_full=False, dtype=torch.float32)
        self._visible, self._plain = reader.results(node.params["mask"], node.inputs, (*self._tile[:2], x, r))

    def print(self, name: str) -> KernelSource:
        counts, line = self._node.output, self.line
        programs = product(counts.shape)
        line("program = tl.program_id(0).to(INDEX)")
        for symbol, index in zip(self._tile, delinearize(index_symbol("program", programs), counts.shape)):
            line(f"{self.index(symbol)} = {self._tensor(index)}")
        row, column = (self.grouped(tile * TILE) for tile in self._tile[2:])
        line(f"{ROW} = {row} + tl.arange(0, {TILE})[:, None].to(INDEX)")
        line(f"{COLUMN} = {column} + tl.arange(0, {TILE})[None, :].to(INDEX)")
        line(f"row_mask = {ROW} < {self.index(self._rows)}")
        line(f"column_mask = {COLUMN} < {self.index(self._columns)}")
        room = (size - (tile + 1) * TILE for size, tile in zip((self._rows, self._columns), self._tile[2:]))
        is_full = self._all(self._bound(self._plain, unknown=False), *map(self.terms.is_nonnegative, room))
        line(f"count = tl.where({self._term(is_full)}, {FULL_TILE}, 0)")
        with self.block(f"if {self._term(self._bound(self._visible, unknown=True))} & (count == 0)"):
            entries = " + ".join(f"{self._term(x)}.to(tl.int32)" for x in (self._visible, self._plain))
            line(f"count = tl.sum(tl.where(row_mask & column_mask, {entries}, 0))")
        line(f"tl.store({self.address(counts, linearize(self._tile, self._memory.strides(counts)))}, count)")
        extents = [*self._memory.extents, self._rows, self._columns]
        return self.source(name, programs, extents, _WARPS, vectorised=True, stages=None)

    def _term(self, term: Term) -> str:
        self.define(reachable([term], self.names))
        return self.names[term]

    def _all(self, *conditions: Term) -> Term:
        return functools.reduce(lambda *pair: self.terms.make("bitwise_and", pair, torch.bool), conditions)

    def _bound(self, condition: Term, unknown: bool) -> Term:
        """One answer for the tile, with `unknown` in place of each part that varies within it."""
        if not (condition.on_rows or condition.on_columns):
            return condition
        if condition.op in ("bitwise_and", "bitwise_or"):
            return self.terms.make(
                condition.op, (self._bound(x, unknown) for x in condition.args), torch.bool
            )
        return self.terms.constant(unknown, torch.bool)
