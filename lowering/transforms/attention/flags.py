"""Gives attention to a library that takes its mask as flags and lengths, where those say the same."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Context, Copier, Node, Program, Rewriter, TensorType, Value
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.prims.attention_kernels import WRITTEN_OUT
from fusionbackend.lowering.symbolic.arithmetic import maximum
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.transforms.assumptions import assume_none
from fusionbackend.lowering.transforms.attention.hiding import all_of
from fusionbackend.lowering.transforms.attention.masks import MaskProof, laid_out, prove_mask

# What a check may not compute: it would be slow, or would draw other numbers than the program.
_NOT_IN_CHECKS = (
    *(P.matmul, P.attention, P.scored_attention, P.convolution),
    *(P.seed, P.foreign, P.wait, P.call, P.branch),
)


class Flagger:
    """One serves a whole rewrite, so that layers share the proof of a mask."""

    def __init__(self, builder: Builder, context: Context) -> None:
        self._builder, self._context = builder, context
        self._proofs: dict[tuple[Value, Shape], MaskProof | None] = {}
        self._costly: set[Value] = set()
        self._nodes_seen, self._has_found_sizes = 0, False

    def is_costly(self, value: Value) -> bool:
        """Whether a check may not read it. A check runs first, so it cannot know a size that is found."""
        for node in self._builder.nodes[self._nodes_seen :]:
            self._has_found_sizes |= bool(node.prim.found_sizes(node))
            is_slow = node.prim in _NOT_IN_CHECKS or not self._costly.isdisjoint(node.inputs)
            if self._has_found_sizes or is_slow:
                self._costly.update(node.outputs)
        self._nodes_seen = len(self._builder.nodes)
        return value in self._costly

    def attend(
        self, operands: list[Value], bias: Value, params: dict[str, Any], has_rival: bool
    ) -> Sequence[Value] | None:
        """`has_rival` says that our own kernel would beat torch's, which turn flags back into a matrix."""
        q, k, _ = operands
        key = (bias, (*q.shape[:3], k.shape[2]))
        if key not in self._proofs:
            self._proofs[key] = prove_mask(*key)
        if (proof := self._proofs[key]) is None:
            return None
        extras = ("key_lengths",) * bool(proof.key_flags)
        params = params | {
            "extras": extras,
            "causal": params["causal"] or proof.causal,
            "window": proof.window,
        }
        if has_rival and (extras or proof.window or params["kernel"] == WRITTEN_OUT):
            lengths_type = TensorType(q.shape[:1], torch.int32, q.device)
            stand_ins = [P.full(self._builder, 1, lengths_type) for _ in extras]
            trial = self._builder.apply(P.attention, operands + stand_ins, params)[0].node
            if not (trial and self._context.takes_flags(trial)):
                return None
        lengths = self._key_lengths(proof, key[1])
        return None if lengths is None else self._builder.apply(P.attention, operands + lengths, params)

    def _key_lengths(self, proof: MaskProof, shape: Shape) -> list[Value] | None:
        """The operand, if any, that stands in for the mask's data. None if the mask has to stay."""
        elements = [element for element, _ in proof.key_flags] + proof.segments
        if elements and (not self._context.may_assume or any(self.is_costly(x.value) for x in elements)):
            return None
        by_key = (laid_out(x.value, x.at, proof.axes[::3], shape[::3]) for x in elements)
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


def flag_plain_scores(program: Program, context: Context) -> Program:
    """A `scored_attention` that only scales and masks is faster in a library, if its lengths are fixed."""
    if not any(node.prim is P.scored_attention for node in program.nodes):
        return program
    uses, rewriter = Uses(program), Rewriter(program)
    flagger = Flagger(rewriter.builder, context)

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node.prim is not P.scored_attention or not (scale := _plain_scale(node, uses)):
            return None
        q, k, v, _tiles, *read = operands
        score = node.params["score"]
        products = P.uninitialised(q.builder, score.inputs[0].type)
        _, visible, _ = Copier(q.builder, keeps_origins=False).inline(score, [products, *read])
        bias = P.where(visible, P.full_like(products, 0), -torch.inf)
        params = {"kernel": WRITTEN_OUT, "dropout": 0.0, "causal": False, "scale": scale}
        results = flagger.attend([q, k, v], bias, params, has_rival=True)
        return results and [results[0]] * len(node.outputs)

    return rewriter.run(rule)


def _plain_scale(node: Node, uses: Uses) -> float | None:
    """The factor of the products, if a node only scales and masks, and only its output is read."""
    (scores, _, kept), (products, *_) = node.params["score"].outputs, node.params["score"].inputs
    is_fixed = all(isinstance(size, int) for size in products.shape[2:])
    if not is_fixed or node.params["extras"] != ("tiles",) or P.constant_value(kept) != 1:
        return None
    if any(uses[statistic] or statistic in uses.returned for statistic in node.outputs[1:]):
        return None
    scale = 1.0
    while scores is not products:
        step = scores.made_by(P.mul) or scores.made_by(P.div)
        if step is None:
            return None
        position = int(step.prim is P.mul and P.constant_value(step.inputs[0]) is not None)
        factor = P.constant_value(step.inputs[1 - position])
        if not isinstance(factor, int | float) or not 0 < factor < torch.inf:
            return None
        scale, scores = scale * factor if step.prim is P.mul else scale / factor, step.inputs[position]
    return scale
