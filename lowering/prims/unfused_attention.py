"""The results of attention nodes from ordinary primitives, which store every score."""

from collections.abc import Sequence

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Builder, Copier, Node, Value
from fusionbackend.lowering.prims.scored import TILE, Operands, divisor, row_sums, summed_to
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, floor_div
from fusionbackend.lowering.symbolic.sizes import Size


def counted_by_sums(node: Node, given: Sequence[Value], builder: Builder) -> Value:
    """The result of a `tile_counts` for these operands."""
    visible, plain = Copier(builder, keeps_origins=False).inline(node.params["mask"], given)
    counted = P.convert(visible, torch.int32) + P.convert(plain, torch.int32)
    outer, tiles = counted.shape[:2], [ceil_div(size, TILE) for size in counted.shape[2:]]
    for dim, count in zip((2, 3), tiles):
        counted = P.pad(counted, dim, 0, count * TILE - counted.shape[dim], 0)
    squares = P.reshape(counted, shape=(*outer, tiles[0], TILE, tiles[1], TILE))
    return P.reshape(P.sum(squares, dims=(3, 5)), shape=(*outer, *tiles))


def written_out(node: Node, given: Sequence[Value]) -> list[Value]:
    """A node's results for these operands."""
    params, is_backward = node.params, node.prim is P.scored_attention_backward
    named, read = Operands.of(given, params["extras"], is_backward)
    q, k, v = (_for_each_head(P.widen(named[name]), named["q"].shape[1]) for name in "qkv")
    inputs = [_product(q, P.transpose(k)), *read]
    scores, visible, kept = Copier(q.builder, keeps_origins=False).inline(params["score"], inputs)
    scores = P.where(visible, scores, -torch.inf)
    if is_backward:
        peak, total = named["peak"], named["total"]
    else:
        sinks = [P.broadcast_to(named["sinks"], (*q.shape[:3], 1))] if "sinks" in named else []
        peak, total = P.peak_and_total(P.cat(scores, *sinks, dim=3) if sinks else scores, (3,))
    weights = P.exp_below(scores, peak) / divisor(total, params["is_safe"])
    if not is_backward:
        return [P.convert(_product(weights * kept, v), node.output.dtype), peak, total]
    g = P.widen(named["cotangent"])
    g_scores = weights * (_product(g, P.transpose(v)) * kept - row_sums(g, named["out"], named))
    g_products, *shares = Copier(q.builder, keeps_origins=False).inline(
        params["gradient"], [g_scores, *inputs]
    )
    sums = _sums_for_operands(g_products, weights * kept, g, q, k)
    results = [summed_to(x, like) for x, like in zip([*sums, *shares], node.outputs)]
    return [*results, peak]  # Nothing reads the scratch.


def flagged_gradients(node: Node, given: Sequence[Value]) -> list[Value]:
    """The results of an `attention_backward` without bias and dropout."""
    g, (q, k, v, *extras), params = P.widen(given[0]), given[-len(P.attended(node)) :], node.params
    lengths = [x for name, x in zip(params["extras"], extras) if name == "key_lengths"]
    q, k, v = (_for_each_head(P.widen(x), q.shape[1]) for x in (q, k, v))
    scores = _product(q, P.transpose(k)) * params["scale"]
    query, key = P.positions(scores, 2), P.positions(scores, 3)
    hidden = [P.ge(key, P.convert(P.reshape(x, shape=(*x.shape, 1, 1, 1)), key.dtype)) for x in lengths]
    hidden += [P.gt(key, query)] if params["causal"] else []
    hidden += [P.le(key, query - params["window"])] if params["window"] else []
    for condition in hidden:
        scores = P.where(condition, -torch.inf, scores)
    peak, total = P.peak_and_total(scores, (3,))
    weights, g_weights = P.exp_below(scores, peak) / total, _product(g, P.transpose(v))
    g_products = weights * (g_weights - P.sum(weights * g_weights, dims=(3,))) * params["scale"]
    sums = _sums_for_operands(g_products, weights, g, q, k)
    return [summed_to(x, like) for x, like in zip(sums, node.outputs)]


def _sums_for_operands(g_products: Value, weights: Value, g: Value, q: Value, k: Value) -> list[Value]:
    return [_product(g_products, k), _product(P.transpose(g_products), q), _product(P.transpose(weights), g)]


def _product(a: Value, b: Value) -> Value:
    batch, heads = a.shape[:2]
    product = P.matmul(*(P.reshape(x, shape=(batch * heads, *x.shape[2:])) for x in (a, b)))
    return P.reshape(product, shape=(batch, heads, *product.shape[1:]))


def _for_each_head(x: Value, heads: Size) -> Value:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    apart = P.reshape(x, shape=(batch, groups, 1, *rest))
    repeated = P.broadcast_to(apart, (batch, groups, floor_div(heads, groups), *rest))
    return P.restated_as(repeated, (batch, heads, *rest))
