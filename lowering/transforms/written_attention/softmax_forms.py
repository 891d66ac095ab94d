"""Recognises softmax, logsumexp and dropout in the primitives that they lower to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Primitive, Value
from fusionbackend.lowering.ir.matching import Uses, operand_of, unstretched


class Softmax(NamedTuple):
    probabilities: Value
    # Whether a row of nothing but -inf gives zeros.
    is_safe: bool


class Dropout(NamedTuple):
    # The `uniform` node.
    draw: Node
    probability: float


def _readers(uses: Uses, value: Value, prim: Primitive) -> list[Node]:
    return [node for node in uses[value] if node.prim is prim]


def softmax_from(stats: Node, uses: Uses) -> Softmax | None:
    (logits,), (peak, total) = stats.inputs, stats.outputs
    for power in _readers(uses, logits, P.exp_below):
        for node in _readers(uses, power.output, P.mul):
            divisor = operand_of(unstretched(node.inputs[1]), P.reciprocal)
            is_shifted_by_peak = unstretched(power.inputs[1]) is peak
            if divisor and is_shifted_by_peak and (divisor is total or _is_one_for_zero(divisor, total)):
                return Softmax(node.output, divisor is not total)
    return None


def _is_one_for_zero(divisor: Value, total: Value) -> bool:
    choice = divisor.made_by(P.where)
    test = choice and choice.inputs[0].made_by(P.eq)
    if not choice or not test or test.inputs[0] is not total or choice.inputs[2] is not total:
        return False
    return P.constant_value(test.inputs[1]) == 0 and P.constant_value(choice.inputs[1]) == 1


def logsumexps_beside(stats: Node, uses: Uses) -> Iterator[Node]:
    """The last node of each `log(sum(exp(logits - shift))) + shift` over the same rows."""
    steps = [P.exp, P.sum, P.log, P.add]
    for shifted in _readers(uses, stats.inputs[0], P.sub):
        nodes, shift = [shifted], unstretched(shifted.inputs[1])
        for prim in steps:
            nodes += _readers(uses, nodes[-1].output, prim)[:1]
        is_whole = [node.prim for node in nodes[1:]] == steps and nodes[-1].inputs[1] is shift
        if is_whole and nodes[2].params == stats.params and _is_finite_maximum(shift, stats):
            yield nodes[-1]


def _is_finite_maximum(shift: Value, stats: Node) -> bool:
    """Whether it is the maximum of each row, or zero where that is infinite."""
    choice = shift.made_by(P.where)
    test = choice and choice.inputs[0].made_by(P.eq)
    if not choice or not test or operand_of(test.inputs[0], P.abs) is not choice.inputs[2]:
        return False
    top = operand_of(choice.inputs[2], P.stop_gradient)
    largest = top.made_by(P.amax) if top else None
    if not largest or (largest.inputs, largest.params) != (stats.inputs, stats.params):
        return False
    return P.constant_value(test.inputs[1]) == math.inf and P.constant_value(choice.inputs[1]) == 0


def dropout_by(factor: Value, uses: Uses) -> Dropout | None:
    """The dropout that a product with `factor` is, if nothing else reads its random numbers."""
    choice = uses.sole(factor, P.where)
    keep = choice and uses.sole(choice.inputs[0], P.ge)
    draw = keep and uses.sole(keep.inputs[0], P.uniform)
    if not choice or not keep or not draw:
        return None
    share, scale, dropped = map(P.constant_value, (keep.inputs[1], *choice.inputs[1:]))
    if not (isinstance(share, float) and isinstance(scale, float) and dropped == 0 and scale >= 1):
        return None
    # Both numbers have been rounded to float32.
    keeps_the_mean = math.isclose(1 / scale, 1 - share, abs_tol=2e-7)
    return Dropout(draw, share) if 0 <= share < 1 and keeps_the_mean else None
