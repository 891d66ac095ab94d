"""Rounds the input and the weight of each chosen layer, before gradients are derived.

The matmul still reads wide matrices, restored from the float8 ones, so other rewrites still apply to it.
Scopes decide what backward keeps: the scales, and outside checkpoints the input's float8 copy. It rounds the
weight again, unless that may have changed by then.
"""

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Recompute, Value, rewrite
from fusionbackend.lowering.ir.matching import chain_to, viewed_as
from fusionbackend.lowering.transforms.float8.scaling import rounded, shared_dims, stretch_for


def round_layers(program: Program, context: Context) -> Program:
    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if not P.rounding_of(node):
            return None
        x, weight, *bias = operands
        factors = _restored(node, 0, x, x), _restored(node, 1, weight, _before_cast(weight))
        x.builder.enter(node)
        return [P.matmul(*factors, *bias, **node.params)]

    return rewrite(program, rule) if any(map(P.rounding_of, program.nodes)) else program


def _before_cast(weight: Value) -> Value:
    """Under autocast, so that no bfloat16 copy of it is made."""
    source, steps = chain_to(weight, P.permute, P.convert, P.stop_gradient)
    if join := source.made_by(P.cat):
        pieces = list(map(_before_cast, join.inputs))
        source = P.cat(*pieces, **join.params) if len({x.dtype for x in pieces}) == 1 else source
    turns = [step for step in steps if step.prim is P.permute]
    return viewed_as(source, turns) if source.dtype is torch.float32 else weight


def _restored(layer: Node, position: int, factor: Value, source: Value) -> Value:
    """The factor as float8 holds `source`, with its own gradient."""
    builder, rounding, own = factor.builder, P.rounding_of(layer), layer.scope
    assert rounding
    kept, again = (own._replace(recompute=policy) for policy in (Recompute.NONE, Recompute.ALL))
    dtype = rounding.dtype_of(position)
    builder.scope = kept
    stretch = stretch_for(source, shared_dims(rounding, position), dtype)
    P.reciprocal(stretch)  # The scale is kept too, and `rounded` shares this node.
    builder.scope = again if own.spares_memory else own if position else kept
    scaled = rounded(source, stretch, dtype)
    builder.scope = again
    return P.revalue(P.stop_gradient(scaled.restored(factor.dtype)), factor)
