"""Turns a materialised attention mask back into flags and lengths, and repeated heads into grouped ones."""

import functools
import operator
from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import base_of, chain_to, unstretched
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient, maximum
from fusionbackend.lowering.symbolic.sizes import Shape, Size, index_symbol
from fusionbackend.lowering.transforms.assumptions import assume_none
from fusionbackend.lowering.transforms.attention.masks import HIDDEN, MaskProof, laid_out, prove_mask

# What a check may not compute: it would be slow, or would draw other numbers than the program.
_NOT_IN_CHECKS = (P.matmul, P.attention, P.convolution, P.seed, P.foreign, P.wait, P.call, P.branch)


def rewrite_attention(program: Program, context: Context) -> Program:
    """Where nothing may be assumed, a mask that depends on the inputs' contents is left as it is."""
    if not any(node.prim is P.attention for node in program.nodes):
        return program
    rewriter = _Rewriter(program, context.may_assume)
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
    def __init__(self, program: Program, may_assume: bool) -> None:
        super().__init__(program)
        self._may_assume = may_assume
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
        params = dict(node.params)
        grouped_k, grouped_v = _without_repeats(k), _without_repeats(v)
        if grouped_k and grouped_v and grouped_k.shape[1] == grouped_v.shape[1]:
            k, v = grouped_k, grouped_v
        if params["extras"] == ("bias",) and takes_flags:
            key = (node.inputs[3], (*q.shape[:3], k.shape[2]))
            if key not in self._proofs:
                self._proofs[key] = prove_mask(*key)
            proof = self._proofs[key]
            lengths = None if proof is None else self._key_lengths(proof, key[1])
            if proof is not None and lengths is not None:
                extras = lengths
                params["extras"] = ("key_lengths",) * len(lengths)
                params |= {"causal": params["causal"] or proof.causal, "window": proof.window}
            elif is_alternative and not self._assume_no_empty_row(node.inputs[3]):
                return None
        return self.builder.apply(P.attention, [q, k, v, *extras], params)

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
        flags = (table if expected else ~table for table, (_, expected) in zip(tables, proof.key_flags))
        shown = functools.reduce(operator.and_, flags)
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


def _without_repeats(x: Value) -> Value | None:
    """If each run of neighbouring heads is one head stretched, the tensor of those heads."""
    top, views = chain_to(x, P.reshape, P.restate, P.permute, P.narrow)
    if (stretch := top.made_by(P.broadcast)) is None:
        return None
    source, views = stretch.inputs[0], [*reversed(views), stretch]
    stretched: list[Size] = [new for old, new in zip(source.shape, stretch.output.shape) if old == 1 != new]
    for repeats in stretched:
        heads = exact_quotient(x.shape[1], repeats)
        if heads is None:
            continue
        shape = P.replaced(x.shape, 1, heads)
        axes = [index_symbol(name, size) for name, size in zip("bhsd", shape)]
        at = P.replaced(tuple(axes), 1, axes[1] * repeats + index_symbol("repeat", repeats))
        for view in views:
            assert isinstance(view.prim, P.View)
            at = view.prim.source_coordinates(view.inputs[0].shape, at, **view.params)
        if grouped := laid_out(source, at, axes, shape):
            return grouped
    return None
