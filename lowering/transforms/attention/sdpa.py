"""Gives a masked `scaled_dot_product_attention` to a kernel that needs no matrix for the mask.

A mask that flags and lengths can say goes to a library that takes those, and any other to our own kernel.
"""

import itertools
from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, TensorType, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import base_of, unstretched
from fusionbackend.lowering.symbolic.arithmetic import maximum
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.transforms.assumptions import assume_none
from fusionbackend.lowering.transforms.attention.grouping import grouped
from fusionbackend.lowering.transforms.attention.hiding import all_of, may_hide
from fusionbackend.lowering.transforms.attention.masks import HIDDEN, MaskProof, laid_out, prove_mask
from fusionbackend.lowering.transforms.attention.scoring import Scorer

# What a check may not compute: it would be slow, or would draw other numbers than the program.
_NOT_IN_CHECKS = (P.matmul, P.attention, P.convolution, P.seed, P.foreign, P.wait, P.call, P.branch)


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
        self._may_assume, self._takes_flags = context.may_assume, context.takes_flags
        self._scorer = Scorer(self.builder, context)
        self._streams = itertools.count(1 + _last_stream(program))
        self._proofs: dict[tuple[Value, Shape], MaskProof | None] = {}
        self._costly: set[Value] = set()
        has_found_sizes = False
        for node in program.nodes:
            # A check runs first, and so cannot know a size that the program finds.
            has_found_sizes = has_found_sizes or bool(node.prim.found_sizes(node))
            if has_found_sizes or node.prim in _NOT_IN_CHECKS or not self._costly.isdisjoint(node.inputs):
                self._costly.update(node.outputs)

    def attention(self, node: Node, is_alternative: bool) -> Sequence[Value] | None:
        """None if an alternative to eager's matmuls might not be as accurate as they are."""
        # Kernels apply their flags before the scale, which would undo them if it is not positive.
        takes_flags = node.params["scale"] is None or node.params["scale"] > 0
        # Matmuls work in float32. The fused kernels round more, but far less than a projection has already.
        if is_alternative and not (takes_flags and self._costly.issuperset(node.inputs[:2])):
            return None
        q, k, v, *extras = (self.values[operand] for operand in node.inputs)
        k, v = grouped(k, v)
        if not extras:
            return self.builder.apply(P.attention, [q, k, v], node.params)
        is_ours = self._scorer.suits(q.type, k.type, v.type)
        if takes_flags and (results := self._by_flags(node, [q, k, v], is_ours)):
            return results
        # Ours gains by what it skips, and would store a learned bias's gradient whole, as the libraries do.
        if is_ours and may_hide(extras[0]) and not self._scorer.is_active(extras[0]):
            return [self._scored(q, k, v, extras[0], **node.params)] * len(node.outputs)
        if is_alternative and not self._assume_no_empty_row(node.inputs[3]):
            return None
        return self.builder.apply(P.attention, [q, k, v, *extras], node.params)

    def _by_flags(self, node: Node, operands: list[Value], is_ours: bool) -> Sequence[Value] | None:
        q, k, _ = operands
        key = (node.inputs[3], (*q.shape[:3], k.shape[2]))
        if key not in self._proofs:
            self._proofs[key] = prove_mask(*key)
        if (proof := self._proofs[key]) is None:
            return None
        extras = ("key_lengths",) * bool(proof.key_flags)
        flags = {"extras": extras, "causal": node.params["causal"] or proof.causal, "window": proof.window}
        params = node.params | flags
        if is_ours and (extras or proof.window):  # Torch's kernels would turn these back into a matrix.
            stand_ins = [
                P.full(self.builder, 1, TensorType(q.shape[:1], torch.int32, q.device)) for _ in extras
            ]
            trial = self.builder.apply(P.attention, operands + stand_ins, params)[0].node
            if not (trial and self._takes_flags(trial)):
                return None
        lengths = self._key_lengths(proof, key[1])
        return None if lengths is None else self.builder.apply(P.attention, operands + lengths, params)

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
            factor = hint(q.shape[3]) ** -0.5 if scale is None else scale
            scores = P.widen(products) * factor + P.widen(P.broadcast_to(bias, products.shape))
            is_past = P.le(P.positions(scores, 3), P.positions(scores, 2))
            return P.where(is_past, scores, -torch.inf) if causal else scores

        seed = self.builder.apply(P.seed, (), {"device": q.device})[0] if dropout else None
        stream = next(self._streams) if dropout else 0
        return self._scorer.attend(
            q, k, v, change, dropout=dropout, seed=seed, stream=stream, is_safe=True, needs_peak=False
        ).out

    def _key_lengths(self, proof: MaskProof, shape: Shape) -> list[Value] | None:
        """The operand, if any, that stands in for the mask's data. None if the mask has to stay."""
        elements = [element for element, _ in proof.key_flags] + proof.segments
        if elements and not (self._may_assume and self._costly.isdisjoint(x.value for x in elements)):
            return None
        by_key = (laid_out(self.values[x.value], x.at, proof.axes[::3], shape[::3]) for x in elements)
        tables = [table for table in by_key if table]
        if len(tables) < len(elements):
            return None
        for segments in tables[len(proof.key_flags) :]:
            assume_none("mask", P.ne(segments, P.narrow(segments, 1, 0, 1)))
        if not proof.key_flags:
            return []
        shown = all_of([x if expected else ~x for x, (_, expected) in zip(tables, proof.key_flags)])
        lengths = P.sum(P.convert(shown, torch.int64), dims=(1,))
        # What eager gives for a query that sees no key depends on its kernel, so that is left to it.
        shortest = maximum(shape[2] - proof.window + 1, 1) if proof.window else 1
        assume_none("mask", P.ne(shown, P.lt(P.positions(shown, 1), lengths)) | P.lt(lengths, shortest))
        return [P.reshape(P.convert(lengths, torch.int32), shape=shape[:1])]

    def _assume_no_empty_row(self, bias: Value) -> bool:
        """The kernels differ on a query that sees no key. False if that is not worth checking."""
        if not self._may_assume or bias in self._costly or bias.dtype not in LOW_PRECISION:
            return False
        source = unstretched(self.values[bias])
        assume_none("mask", P.le(P.amax(P.widen(source), dims=(source.rank - 1,)), HIDDEN))
        return True


def _last_stream(program: Program) -> int:
    """Each draw from a program's seed has a stream of its own."""
    streams = (node.params["stream"] for node in program.nodes if node.prim is P.uniform)
    return max(
        [*streams, *(_last_stream(body) for node in program.nodes for body in node.programs)], default=-1
    )
