"""Gives attention to a library that takes its mask as flags and lengths, where those say the same."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Context, Copier, Node, Program, Rewriter, TensorType, Value
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.prims.attention_kernels import DOCUMENTS, WRITTEN_OUT
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, maximum, power_of_two
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.transforms.assumptions import assume_none
from fusionbackend.lowering.transforms.attention.hiding import all_of
from fusionbackend.lowering.transforms.attention.masks import (
    MERE_SHIFT,
    MaskProof,
    by_key,
    laid_out,
    prove_mask,
    shows_a_prefix,
)

# What a check may not compute: it would be slow, or would draw other numbers than the program.
_NOT_IN_CHECKS = (
    *(P.matmul, P.attention, P.scored_attention, P.convolution),
    *(P.seed, P.foreign, P.wait, P.call, P.branch),
)
# On packed documents cuDNN gains nothing over our own kernels up to this head size. Measured on an H200.
_LARGEST_HEAD_WITHOUT_GAIN = 128
# A ragged batch has room for one document for this many tokens. Each costs time, even if it stays empty.
_TOKENS_FOR_A_DOCUMENT = 64
_FEWEST_DOCUMENTS = 32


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
        flags = {"causal": params["causal"] or proof.causal, "window": proof.window}
        if proof.segments and not self._context.may_assume:
            return self._in_documents(operands, proof, params | flags)
        extras = ("key_lengths",) * bool(proof.key_flags)
        params = params | {"extras": extras} | flags
        if has_rival and (extras or proof.window or params["kernel"] == WRITTEN_OUT):
            stand_in = P.full(self._builder, 1, TensorType(q.shape[:1], torch.int32, q.device))
            if not self._is_taken(operands + [stand_in] * len(extras), params):
                return None
        if results := _on_prefixes(operands, proof, params):
            return results
        lengths = self._key_lengths(proof, key[1])
        return None if lengths is None else self._builder.apply(P.attention, operands + lengths, params)

    def _is_taken(self, operands: list[Value], params: dict[str, Any]) -> bool:
        trial = self._builder.apply(P.attention, operands, params)[0].node
        return bool(trial and self._context.takes_flags(trial))

    def _in_documents(
        self, operands: list[Value], proof: MaskProof, params: dict[str, Any]
    ) -> Sequence[Value] | None:
        q, (element, *others) = operands[0], proof.segments
        is_plain = not (others or proof.key_flags or params["dropout"] or params["kernel"] == WRITTEN_OUT)
        is_faster = hint(q.shape[3]) > _LARGEST_HEAD_WITHOUT_GAIN and hint(q.shape[2]) > 1
        if not (self._context.may_bound and is_plain and is_faster) or self.is_costly(element.value):
            return None
        if (segments := laid_out(element.value, element.at, proof.axes[::3], q.shape[:3:2])) is None:
            return None
        extras, broken = _documents(P.convert(segments, torch.int64))
        # Torch's kernels take documents only as a bias, and these lay their results out as cuDNN needs.
        params = params | {"extras": DOCUMENTS, "kernel": "efficient" if q.device.type == "cuda" else "cpu"}
        if not self._is_taken(operands + extras, params):
            return None
        for wrong in broken:
            assume_none("documents", wrong)
        return self._builder.apply(P.attention, operands + extras, params)

    def _key_lengths(self, proof: MaskProof, shape: Shape) -> list[Value] | None:
        """The operand, if any, that stands in for the mask's data. None if the mask has to stay."""
        elements = proof.elements
        if elements and (not self._context.may_assume or any(self.is_costly(x.value) for x in elements)):
            return None
        if (tables := by_key(proof, shape[::3])) is None:
            return None
        for segments in tables[len(proof.key_flags) :]:
            assume_none("mask", P.ne(segments, P.narrow(segments, 1, 0, 1)))
        if not proof.key_flags:
            return []
        shown = _shown(tables, proof)
        lengths = P.sum(P.convert(shown, torch.int64), dims=(1,))
        # What eager gives for a query that sees no key depends on its kernel, so that is left to it.
        shortest = maximum(shape[2] - proof.window + 1, 1) if proof.window else 1
        assume_none("mask", P.ne(shown, P.lt(P.positions(shown, 1), lengths)) | P.lt(lengths, shortest))
        return [P.reshape(P.convert(lengths, torch.int32), shape=shape[:1])]


def _shown(tables: list[Value], proof: MaskProof) -> Value:
    return all_of([x if expected else ~x for x, (_, expected) in zip(tables, proof.key_flags)])


def _on_prefixes(operands: list[Value], proof: MaskProof, params: dict[str, Any]) -> Sequence[Value] | None:
    """Attention that needs no check, since its mask shows a prefix of the keys whatever the data.

    No kernel is given an empty prefix. Eager then gives zeros if the mask hides with -inf, and attends to
    all keys if it only shifts their scores. For other numbers that depends on its kernel.
    """
    q, k, _ = operands
    # For more queries, clearing the result would cost more than the check does.
    gives_zeros = proof.fill == -torch.inf and q.shape[2] == 1
    if not (gives_zeros or proof.fill >= -MERE_SHIFT) or params["kernel"] == WRITTEN_OUT:
        return None
    if proof.causal or proof.segments or not proof.key_flags:
        return None
    if not all(shows_a_prefix(*flag, proof.axes[3]) for flag in proof.key_flags):
        return None
    if (tables := by_key(proof, (q.shape[0], k.shape[2]))) is None:
        return None
    counts = P.reshape(P.sum(P.convert(_shown(tables, proof), torch.int64), dims=(1,)), shape=q.shape[:1])
    is_blind = P.eq(counts, 0)
    lengths = P.convert(P.where(is_blind, P.full_like(counts, k.shape[2]), counts), torch.int32)
    out, *state = q.builder.apply(P.attention, [*operands, lengths], params)
    if gives_zeros:
        out = P.where(P.reshape(is_blind, shape=(q.shape[0], 1, 1, 1)), P.full_like(out, 0), out)
    return [out, *state]


def _documents(segments: Value) -> tuple[list[Value], list[Value]]:
    """The runs of equal numbers in the rows, and where those are too many or a number may come back."""
    length, tokens = segments.shape[1], segments.numel
    room = power_of_two(ceil_div(tokens, _TOKENS_FOR_A_DOCUMENT), _FEWEST_DOCUMENTS)
    before, after = (P.narrow(segments, 1, start, length - 1) for start in (0, 1))
    is_first = P.reshape(P.pad(P.ne(before, after), 1, 1, 0, True), shape=(tokens,))
    firsts = P.convert(is_first, torch.int64)
    # All other tokens write to a spare place.
    places = P.where(is_first, P.minimum(P.cumsum(firsts, dim=0) - 1, room + 1), room + 1)
    positions = P.positions(firsts, 0)
    starts = P.scatter(P.full_like(positions, tokens, (room + 2,)), positions, places, accumulate=False)
    lengths = P.convert(P.narrow(starts, 0, 1, room) - P.narrow(starts, 0, 0, room), torch.int32)
    return [P.narrow(starts, 0, 0, room + 1), lengths], [
        P.gt(before, after),
        P.gt(P.sum(firsts, dims=(0,)), room),
    ]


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
