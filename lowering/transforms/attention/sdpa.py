"""Gives a masked `scaled_dot_product_attention` to a kernel that needs no matrix for the mask.

A mask that flags and lengths can say goes to a library that takes those, and any other to our own kernel.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import base_of, unstretched
from fusionbackend.lowering.transforms.assumptions import assume_none
from fusionbackend.lowering.transforms.attention.flags import Flagger
from fusionbackend.lowering.transforms.attention.grouping import grouped
from fusionbackend.lowering.transforms.attention.hiding import may_hide
from fusionbackend.lowering.transforms.attention.masks import HIDDEN
from fusionbackend.lowering.transforms.attention.scoring import Scorer

# The output, and three values that only its backward reads.
_RESULTS = 4


def rewrite_attention(program: Program, context: Context) -> Program:
    if not any(node.prim is P.attention for node in program.nodes):
        return program
    rewriter = _Rewriter(program, context)
    choices = (node for node in program.nodes if node.prim is P.either)
    alternatives = {base_of(node.inputs[1]).node for node in choices}
    chosen: set[Node | None] = set()

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node.prim is P.attention and (results := rewriter.attention(node, node in alternatives)):
            chosen.add(node)
            return results
        return [operands[base_of(node.inputs[1]).node in chosen]] if node.prim is P.either else None

    return rewriter.run(rule)


class _Rewriter(Rewriter):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program)
        self._may_assume = context.may_assume
        self._scorer, self._flagger = Scorer(self.builder, context), Flagger(self.builder, context)
        self._streams = itertools.count(1 + _last_stream(program))

    def attention(self, node: Node, is_alternative: bool) -> Sequence[Value] | None:
        """None if an alternative to eager's matmuls might not be as accurate as they are."""
        operands, params = [self.values[operand] for operand in node.inputs], node.params
        if "query_lengths" not in params["extras"]:
            return self._attend(operands, params, is_alternative)
        results = self._attend(operands[:-1], params | {"extras": params["extras"][:-1]}, is_alternative)
        call = results[0].made_by(P.attention) if results else None
        return P.up_to_lengths(call, call.inputs, operands[-1]) if call else results

    def _attend(
        self, operands: Sequence[Value], params: dict[str, Any], is_alternative: bool
    ) -> Sequence[Value] | None:
        q, k, v, *extras = operands
        # Kernels apply their flags before the scale, which would undo them if it is not positive.
        takes_flags = P.has_positive_scale(params)
        # Matmuls work in float32. The fused kernels round more, but far less than a projection has already.
        if is_alternative and not (takes_flags and all(map(self._flagger.is_costly, (q, k)))):
            return None
        k, v = grouped(k, v)
        if not extras:
            return self.builder.apply(P.attention, [q, k, v], params)
        is_ours = self._scorer.suits(q.type, k.type, v.type)
        if takes_flags and (results := self._flagger.attend([q, k, v], extras[0], params, is_ours)):
            return results
        # Ours gains by what it skips, and would store a learned bias's gradient whole, as the libraries do.
        if is_ours and may_hide(extras[0]) and not self._scorer.is_active(extras[0]):
            return [self._scored(q, k, v, extras[0], **params)] * _RESULTS
        if is_alternative and not self._assume_no_empty_row(extras[0]):
            return None
        return self.builder.apply(P.attention, [q, k, v, *extras], params)

    def _scored(
        self,
        q: Value,
        k: Value,
        v: Value,
        bias: Value,
        dropout: float,
        causal: bool,
        scale: float | None,
        **_: object,
    ) -> Value:
        def change(products: Value) -> Value:
            factor = P.scale_for(q, scale)
            scores = P.widen(products) * factor + P.widen(P.broadcast_to(bias, products.shape))
            is_past = P.le(P.positions(scores, 3), P.positions(scores, 2))
            return P.where(is_past, scores, -torch.inf) if causal else scores

        seed = self.builder.apply(P.seed, (), {"device": q.device})[0] if dropout else None
        stream = next(self._streams) if dropout else 0
        return self._scorer.attend(
            q, k, v, change, dropout=dropout, seed=seed, stream=stream, is_safe=True, needs_peak=False
        ).out

    def _assume_no_empty_row(self, bias: Value) -> bool:
        """The kernels differ on a query that sees no key. False if that is not worth checking."""
        if not self._may_assume or self._flagger.is_costly(bias) or bias.dtype not in LOW_PRECISION:
            return False
        source = unstretched(bias)
        assume_none("mask", P.le(P.amax(P.widen(source), dims=(source.rank - 1,)), HIDDEN))
        return True


def _last_stream(program: Program) -> int:
    """Each draw from a program's seed has a stream of its own."""
    streams = (node.params["stream"] for node in program.nodes if node.prim is P.uniform)
    return max(
        [*streams, *(_last_stream(body) for node in program.nodes for body in node.programs)], default=-1
    )
