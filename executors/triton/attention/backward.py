"""The two backward kernels. Each sum has one owner, so there are no atomics and results repeat bit for bit.

The kernel for the queries runs first, and leaves in scratch what the one for the keys needs of each query.
"""

import torch

from fusionbackend.executors.triton.attention.printer import LOG2E, AttentionPrinter, Variant
from fusionbackend.executors.triton.attention.scores import factored
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import Term, at_hand, reachable
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.prims.scored import TILE
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, row_major_strides
from fusionbackend.lowering.symbolic.sizes import Size

# No program owns more queries than this. Scratch is padded to it, and so is read without a mask.
_MOST_ROWS = 128


def scratch_layout(node: Node) -> Strided:
    *outer, queries = node.outputs[-1].shape
    shape = (*outer, ceil_div(queries, _MOST_ROWS) * _MOST_ROWS)
    return Strided(shape, row_major_strides(shape))


class _BackwardPrinter(AttentionPrinter):
    @property
    def _statistics(self) -> list[str]:
        """A huge peak would absorb the logarithm of the total, so it is kept apart unless it is moderate."""
        return ["row_sum", "log_total"] + ["peak"] * (not self.is_moderate)

    @property
    def _factor(self) -> float:
        """That of the products' cotangent, if it can wait until the sums are done."""
        first, second = (factored(self.gradients(variant)[0]) for variant in (self.full, self.mixed))
        return first[1] if first[0] and second[0] and first[1] == second[1] else 1.0

    def _own_shares(self) -> dict[int, Value]:
        """The learned tensors that this kernel sums for, by their place among the gradient's results."""
        shares = enumerate(self.node.outputs[3:-1], 1)
        return {
            i: x for i, x in shares if (x.shape[2] == 1 != x.shape[3] and self.queries != 1) == self.owns_keys
        }

    def _in_scratch(self, statistic: str, positions: str) -> str:
        at = (self.b, self.h, self._statistics.index(statistic), 0)
        return f"{self.pointer(self.node.outputs[-1], at)} + {positions}"

    def _weights(self, variant: Variant, spread: str) -> None:
        scores = self.tile_of(variant.score)
        if self.is_moderate:
            exponent = f"{scores}, {variant.factor * LOG2E}"
        else:
            exponent = f"tl.fma({scores}, {variant.factor}, -peak{spread}), {LOG2E}"
        self.line(f"weights = fb.exp2(tl.fma({exponent}, -log_total{spread}))")

    def _cotangents(self, variant: Variant, spread: str, shares: dict[int, Value]) -> str:
        """Print the cotangent of the scores and the learned tensors' shares. Returns that of the products."""
        self.line(f"g_scores = weights * ({self.kept('g_weights', variant)} - row_sum{spread})")
        gradients = self.gradients(variant)
        for position, share in shares.items():
            if share.shape[2:] == (self.queries, self.keys):
                address = f"{self.pointer(share, self.at)} + 0 * x + 0 * r"
                mask = self.mask_argument(at_hand(self.terms, "g_scores"))
                self.line(f"tl.store({address}, {self.tile_of(gradients[position])}{mask})")
            else:
                self.line(
                    f"share{position} += tl.sum({self._within_edge(self._wide(gradients[position]))}, 1)"
                )
        rest = factored(gradients[0])[0] if self._factor != 1 else None
        return self._within_edge(rest or gradients[0])

    def _wide(self, share: Term) -> Term:
        """It is rounded once it has been summed."""
        return self.terms.convert(share.args[0] if share.op == "convert" else share, torch.float32)

    def _within_edge(self, gradient: Term) -> str:
        """Past the edge the cotangent is zero, but what multiplies it may be anything."""
        name = self.tile_of(gradient)
        may_be_wild = any(term.op in ("load", "index") for term in reachable([gradient]))
        # Descriptors give zeros there, where a slope may be infinite.
        may_be_wild |= self.has_descriptors and at_hand(self.terms, "products") in reachable([gradient])
        # With so few rows to a program, the end of the last tile's scratch is never written.
        may_be_wild |= self.owns_keys and self.tiling.rows < TILE
        return f"tl.where(column_mask, {name}, 0.0)" if self.masks_columns and may_be_wild else name

    def _start_shares(self, shares: dict[int, Value]) -> dict[int, Value]:
        summed = {i: share for i, share in shares.items() if share.shape[2:] != (self.queries, self.keys)}
        for position in summed:
            self.line(f"share{position} = tl.zeros([{self.tiling.rows}], tl.float32)")
        return summed


class QueriesPrinter(_BackwardPrinter):
    def print(self, name: str) -> KernelSource:
        named, line, shares = self.named, self.line, self._own_shares()
        line("program = tl.program_id(0).to(INDEX)")
        programs = self.start("program", named["query_lists"])
        self.load("g_out", named["cotangent"], self.h, is_own=True)
        self.load("out", named["out"], self.h, is_own=True)
        self._print_statistics()
        self.load("q", named["q"], self.h, is_own=True)
        line(f"sums = {self.accumulator(named['q'])}")
        summed = self._start_shares(shares)
        for variant, when in self.steps(self.g, k=named["k"], v=named["v"]):
            self.start_loads(variant)
            line("products, g_weights = fb.dot(q, k.T), fb.dot(g_out, v.T)")
            self._weights(variant, "[:, None]")
            self.hide("weights", "0.0", variant, when)
            line(f"sums = fb.dot_onto({self._cotangents(variant, '[:, None]', shares)}.to(k.dtype), k, sums)")
        self.store(self.node.outputs[0], self.h, f"sums * {self._factor}")
        for position, share in summed.items():
            line(self.by_row(share, self.h, f"share{position}"))
        return self.finish(name, programs)

    def _print_statistics(self) -> None:
        named, line = self.named, self.line
        line("row_sum = tl.sum(g_out.to(tl.float32) * out.to(tl.float32), 1)")
        if "log_cotangent" in named:
            line(f"row_sum -= {self.by_row(named['log_cotangent'], self.h)}")
        line(f"peak, total = {self.by_row(named['peak'], self.h)}, {self.by_row(named['total'], self.h)}")
        logarithm = f"tl.fma(peak, {LOG2E}, tl.log2(total))" if self.is_moderate else "tl.log2(total)"
        empty = "inf" if self.node.params["is_safe"] else "nan"
        line(f'log_total = tl.where(total == 0, float("{empty}"), {logarithm})')
        for statistic in self._statistics:
            inside = f"tl.where(rows < {self.index(self.rows)}, {statistic}, 0.0)"
            line(
                f"tl.store({self._in_scratch(statistic, 'rows')}, {inside if self.masks_rows else statistic})"
            )


class KeysPrinter(_BackwardPrinter):
    owns_keys = True

    def print(self, name: str, is_split: bool) -> KernelSource:
        self.line("program = tl.program_id(0).to(INDEX)")
        programs: Size = self.start("program // 2" if is_split else "program", self.named["key_lists"])
        if not is_split:
            self._print_sums(of_keys=True, of_values=True)
            return self.finish(name, programs)
        with self.block("if program % 2"):
            self._print_sums(of_keys=False, of_values=True)
        with self.block("else"):
            self._print_sums(of_keys=True, of_values=False)
        return self.finish(name, 2 * programs)

    def _print_sums(self, of_keys: bool, of_values: bool) -> None:
        named, line, shares = self.named, self.line, self._own_shares() if of_keys else {}
        self.load("k", named["k"], self.key_head, is_own=True)
        self.load("v", named["v"], self.key_head, is_own=True)
        line(f"key_sums, value_sums = {self.accumulator(named['k'])}, {self.accumulator(named['v'])}")
        summed = self._start_shares(shares)
        for variant, when in self.steps(self.h, q=named["q"], g_out=named["cotangent"]):
            for statistic in self._statistics:
                line(f"{statistic} = tl.load({self._in_scratch(statistic, 'columns')})")
            self.start_loads(variant)
            line("products, g_weights = fb.dot(k, q.T), fb.dot(v, g_out.T)")
            self._weights(variant, "[None, :]")
            self.hide("weights", "0.0", variant, when)
            if of_values:
                kept = self.kept("weights", variant)
                line(f"value_sums = fb.dot_onto({kept}.to(q.dtype), g_out, value_sums)")
            if of_keys:
                cotangent = self._cotangents(variant, "[None, :]", shares)
                line(f"key_sums = fb.dot_onto({cotangent}.to(q.dtype), q, key_sums)")
        if of_keys:
            self.store(self.node.outputs[1], self.g, f"key_sums * {self._factor}")
        if of_values:
            self.store(self.node.outputs[2], self.g, "value_sums")
        for position, share in summed.items():
            line(self.by_row(share, self.g, f"share{position}", dim=3))
