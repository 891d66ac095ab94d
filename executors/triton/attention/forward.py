"""The forward kernel: an online softmax over the listed tiles."""

import torch

from fusionbackend.executors.triton.attention.printer import LOG2E, AttentionPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource

_LOWEST = torch.finfo(torch.float32).min


class ForwardPrinter(AttentionPrinter):
    def print(self, name: str) -> KernelSource:
        named, (out, peak, total), line = self.named, self.node.outputs, self.line
        # Moderate scores are kept in base 2, which saves a multiplication for each.
        unit = LOG2E if self.is_moderate else 1.0

        def power(exponent: str) -> str:
            return f"fb.exp2({exponent})" if self.is_moderate else f"fb.exp2(({exponent}) * {LOG2E})"

        line("program = tl.program_id(0).to(INDEX)")
        programs = self.start("program", named["query_lists"])
        self.load("q", named["q"], self.h, is_own=True)
        line(f"peak = tl.full([{self.tiling.rows}], {_LOWEST}, tl.float32)")
        line(f"total = tl.zeros([{self.tiling.rows}], tl.float32)")
        line(f"sums = {self.accumulator(out)}")
        for variant, when in self.steps(self.g, k=named["k"], v=named["v"]):
            self.start_loads(variant)
            line("products = fb.dot(q, k.T)")
            line(f"scores = {self.tile_of(variant.score)}")
            self.hide("scores", 'float("-inf")', variant, when)
            factor = variant.factor * unit
            line(f"top = tl.maximum(peak, tl.max(scores, 1) * {factor})")
            line(f"weights = {power(f'tl.fma(scores, {factor}, -top[:, None])')}")
            line(f"fading = {power('peak - top')}")
            line("peak, total = top, tl.fma(total, fading, tl.sum(weights, 1))")
            line(
                f"sums = fb.dot_onto({self.kept('weights', variant)}.to(v.dtype), v, sums * fading[:, None])"
            )
        line("share = 1.0")
        if "sinks" in named:
            line(f"sinks = {self.by_row(named['sinks'], self.h)} * {unit}")
            line("top = tl.maximum(peak, sinks)")
            line(f"share = {power('peak - top')}")
            line(f"peak, total = top, tl.fma(total, share, {power('sinks - top')})")
        share = (
            "tl.where(total == 0, 0.0, share / total)" if self.node.params["is_safe"] else "(share / total)"
        )
        self.store(out, self.h, f"sums * {share}[:, None]")
        line(self.by_row(peak, self.h, f"tl.where(total == 0, {_LOWEST}, peak * {1 / unit})"))
        line(self.by_row(total, self.h, "total"))
        return self.finish(name, programs)
