"""Gives attention the operands that cuDNN needs for lengths and dropout, and few distinct shapes.

A plan takes about a second to build and serves one shape. A symbolic length is therefore padded to a
power of two, and the true one passed as data, so that cuDNN skips the padding.
"""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, TensorType, Value
from fusionbackend.lowering.ir.matching import unstretched
from fusionbackend.lowering.prims.cudnn_faults import backward_needs_lengths
from fusionbackend.lowering.symbolic.arithmetic import power_of_two
from fusionbackend.lowering.symbolic.sizes import Expr, Size

SMALLEST_BUCKET = 128


def _bucket(length: Size) -> Size:
    return power_of_two(length, SMALLEST_BUCKET) if isinstance(length, Expr) else length


def _padded(x: Value, *dims: int) -> Value:
    for dim in dims:
        if isinstance(x.shape[dim], Expr):
            x = P.pad(x, dim, 0, _bucket(x.shape[dim]) - x.shape[dim])
    return x


def _padded_bias(bias: Value) -> Value:
    shape = (*bias.shape[:-2], *map(_bucket, bias.shape[-2:]))
    return P.broadcast_to(_padded(unstretched(bias), bias.rank - 2, bias.rank - 1), shape)


def _needs_lengths(node: Node, queries: Size, keys: Size) -> bool:
    if isinstance(queries, Expr) or isinstance(keys, Expr):
        return True
    return node.prim is P.attention_backward and backward_needs_lengths(queries, keys)


def with_lengths(node: Node, operands: Sequence[Value]) -> list[Value]:
    first = len(operands) - len(P.attended(node))
    state, (q, k, v, *rest) = list(operands[:first]), operands[first:]
    extras = dict(zip(node.params["extras"], rest))
    reach = extras.pop("query_lengths", None)
    reach = None if "bias" in extras else reach
    if reach or "key_lengths" in extras or _needs_lengths(node, q.shape[2], k.shape[2]):
        per_entry = TensorType(q.shape[:1], torch.int32, q.device)
        keys = extras.setdefault("key_lengths", P.full(q.builder, k.shape[2], per_entry))
        if reach and node.params["causal"]:  # No key is then left without a query.
            extras["key_lengths"] = P.minimum(keys, reach)
        extras["query_lengths"] = reach or P.full(q.builder, q.shape[2], per_entry)
    if "bias" in extras:
        extras["bias"] = _padded_bias(extras["bias"])
    if node.prim is P.attention and node.params["dropout"]:
        # A call that drew a seed of its own could not be part of a CUDA graph.
        extras["seed"] = P.reshape(q.builder.apply(P.seed, (), {"device": q.device})[0], shape=(1,))
    state[:2] = (_padded(x, 2) for x in state[:2])
    padded = [*state, *(_padded(x, 2) for x in (q, k, v)), *extras.values()]
    results = q.builder.apply(node.prim, padded, {**node.params, "extras": tuple(extras)})
    first_result, *others = (
        x if x.type.opaque else _trimmed(x, old) for x, old in zip(results, node.outputs)
    )
    return [_zeros_past(first_result, reach) if reach else first_result, *others]


def _zeros_past(by_query: Value, lengths: Value) -> Value:
    """cuDNN need not write those rows."""
    ends = P.reshape(P.convert(lengths, torch.int64), shape=(*lengths.shape, 1, 1, 1))
    return P.where(P.lt(P.positions(by_query, 2), ends), by_query, 0)


def _trimmed(result: Value, like: Value) -> Value:
    for dim in (2, 3):
        result = P.narrow(result, dim, 0, like.shape[dim])
    return result
