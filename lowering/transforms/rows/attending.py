"""Attention on a list of rows, in which the sequences lie one after another as packed documents do."""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.sizes import hint
from fusionbackend.lowering.transforms.attention.hiding import all_of
from fusionbackend.lowering.transforms.attention.masks import MaskProof, by_key, prove_mask
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.rows.places import Lists
from fusionbackend.lowering.transforms.rows.sets import Attended, Rows

# On longer sequences cuDNN's faster kernels make up for spreading the rows out again.
_LONGEST = 2048
# Swaps the list, which stands in for the batch, with the positions.
_TURN = (2, 1, 0, 3)


def suits_list(node: Node, rows: Rows) -> bool:
    is_closed = isinstance(rows.members, Attended) and rows.dims == (0, 2)
    is_plain = not node.params["dropout"] and P.has_positive_scale(node.params)
    return is_closed and is_plain and hint(node.output.shape[2]) <= _LONGEST


def attend_on_list(
    node: Node, operands: Sequence[Value], rows: Rows, lists: Lists, scorer: Scorer
) -> Value | None:
    """Query, key and value are listed, and so is the result. None if attention should take all rows."""
    q, k, v = (P.permute(x, dims=_TURN) for x in operands[:3])
    (batch, heads, length, _), (places, in_use) = node.inputs[0].shape, lists.places(rows)
    if not scorer.suits(q.type, k.type, v.type):
        return None
    bias, is_ragged = None, not isinstance(length, int)
    for mask in operands[3:]:
        if (proof := prove_mask(mask, (batch, heads, length, length))) is None:
            return None
        if (tables := by_key(proof, (batch, length))) is None:
            return None
        bias, is_ragged = _bias(proof, tables, places, in_use), is_ragged or bool(proof.key_flags)
    if not is_ragged:  # Few rows are then left out, and the library needs no padding.
        return None
    # The spare slots are a sequence of their own.
    own = P.eq(*_pairs(P.where(in_use, P.trunc_div(places, P.full_like(places, length)), -1)))
    own = own & _is_past(places) if node.params["causal"] else own
    scale = P.scale_for(q, node.params["scale"])

    def change(products: Value) -> Value:
        scores = P.widen(products) * scale
        return P.where(own, scores if bias is None else scores + bias, -torch.inf)

    return P.permute(scorer.attend(q, k, v, change, is_safe=True, needs_peak=False).out, dims=_TURN)


def _bias(proof: MaskProof, tables: Sequence[Value], places: Value, in_use: Value) -> Value | None:
    listed = [P.gather(P.reshape(table, shape=(table.numel,)), places) for table in tables]
    flags = ((x if expected else ~x) | ~in_use for x, (_, expected) in zip(listed, proof.key_flags))
    shown = [_pairs(x)[1] for x in flags] + [P.eq(*_pairs(x)) for x in listed[len(proof.key_flags) :]]
    if proof.causal:
        shown.append(_is_past(places))
    if proof.window:
        shown.append(P.lt(P.sub(*_pairs(places)), proof.window))
    if not shown:
        return None
    visible = all_of(shown)
    return P.where(visible, P.full(visible.builder, 0, visible.type.with_dtype(torch.float32)), proof.fill)


def _is_past(places: Value) -> Value:
    """A list keeps the order of its rows."""
    return P.ge(*_pairs(P.positions(places, 0)))


def _pairs(x: Value) -> tuple[Value, Value]:
    """By query and by key."""
    return P.reshape(x, shape=(1, 1, x.numel, 1)), P.reshape(x, shape=(1, 1, 1, x.numel))
