"""The ops that `flex_attention` is recorded as, around those of its `score_mod` and `mask_mod`.

Torch's own matmuls and slices would put guards on the sizes that Dynamo does not have.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, lowers
from fusionbackend.lowering.ir import Kind, Value
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.unsupported import Unsupported

_library = torch.library.Library("fusionbackend", "FRAGMENT")


def _define(schema: str, result: Callable[..., Tensor]) -> OpOverload:
    name = _library.define(schema)
    _library.impl(name, result, "Meta")
    return getattr(torch.ops.fusionbackend, name).default


products = _define(
    "flex_products(Tensor q, Tensor k) -> Tensor", lambda q, k: q.new_empty(*q.shape[:3], k.shape[2])
)
weighted_values = _define(
    "flex_weighted_values(Tensor weights, Tensor v, SymInt[] strides) -> Tensor",
    lambda weights, v, strides: v.new_empty_strided((*weights.shape[:3], v.shape[3]), strides),
)
changed_one_by_one = _define(
    "flex_changed_one_by_one(Tensor changed, Tensor scores) -> Tensor", lambda x, _: torch.empty_like(x)
)
log_totals = _define("flex_log_totals(Tensor scores) -> Tensor", lambda x: x.new_empty(x.shape[:3]))
in_listed_blocks = _define(
    "flex_in_listed_blocks(Tensor counts, Tensor indices, SymInt[] shape, int[] block) -> Tensor",
    lambda counts, indices, shape, block: counts.new_empty(shape, dtype=torch.bool),
)


def _for_each_head(x: Value, batch: Size, heads: Size) -> Value:
    """Keys or values as one matrix for each head of the queries."""
    own_batch, own_heads, *matrix = x.shape
    x = P.reshape(x, shape=(own_batch, own_heads, 1, *matrix))
    x = P.broadcast_to(x, (batch, own_heads, floor_div(heads, own_heads), *matrix))
    return P.reshape(x, shape=(batch * heads, *matrix))


def _as_matrices(x: Value) -> Value:
    return P.reshape(x, shape=(x.shape[0] * x.shape[1], *x.shape[2:]))


@lowers(products)
def _products(call: Call, q: Value, k: Value) -> Value:
    keys = _for_each_head(k, *q.shape[:2])
    return P.reshape(P.matmul(_as_matrices(q), P.transpose(keys)), shape=call.out.shape)


@lowers(weighted_values)
def _weighted_values(call: Call, weights: Value, v: Value, strides: Any) -> Value:
    values = _for_each_head(v, *weights.shape[:2])
    return P.reshape(P.matmul(_as_matrices(weights), values), shape=call.out.shape)


@lowers(changed_one_by_one)
def _changed_one_by_one(call: Call, changed: Value, scores: Value) -> Value:
    """`changed`, if a kernel can compute each element from its own score."""
    scores = base_of(scores, P.reshape, P.restate)
    later = itertools.takewhile(lambda node: node is not scores.node, reversed(call.builder.nodes))
    by_elements = {scores}
    others: set[Value] = set()
    for node in reversed(list(later)):
        is_elementwise = node.prim.kind is Kind.POINTWISE or node.prim in (P.reshape, P.restate, P.permute)
        if not others.isdisjoint(node.inputs):
            others.update(node.outputs)
        elif not by_elements.isdisjoint(node.inputs):
            (by_elements if is_elementwise else others).update(node.outputs)
    if changed not in by_elements:
        raise Unsupported("would store every score, since its score_mod is not elementwise in the score")
    return changed


@lowers(log_totals)
def _log_totals(call: Call, scores: Value) -> Value:
    """The builder shares the statistics with the softmax. A row that sees no key passes no gradient on."""
    peak, total = P.peak_and_total(scores, (3,))
    is_empty = P.eq(total, 0)
    return P.where(is_empty, -math.inf, peak + P.log(P.where(is_empty, 1, total)))


@lowers(in_listed_blocks)
def _in_listed_blocks(call: Call, counts: Value, indices: Value, shape: Any, block: Sequence[int]) -> Value:
    batch, heads, queries, keys = call.out.shape
    (rows, height), (columns, width) = map(_cut, (queries, keys), block)
    lists = (batch, heads, rows)
    counts = _corner(P.reshape(counts, shape=(*counts.shape, 1)), lists)
    indices = call.cast(_corner(indices, lists), torch.int64)
    is_used = P.lt(P.positions(indices, 3), call.cast(counts, torch.int64))
    # Entries past the count may hold anything. They mark a spare column.
    marked = P.where(is_used & P.ge(indices, 0) & P.lt(indices, columns), indices, columns)
    blank = P.full_like(is_used, False, (*lists, columns + 1))
    table = P.scatter(blank, P.full_like(is_used, True), *P.coordinates_along(marked, 3), accumulate=False)
    table = P.reshape(P.narrow(table, 3, 0, columns), shape=(*lists, 1, columns, 1))
    elements = P.broadcast_to(table, (*lists, height, columns, width))
    return _corner(P.reshape(elements, shape=(batch, heads, rows * height, columns * width)), call.out.shape)


def _cut(length: Size, block: int) -> tuple[Size, Size]:
    """How many blocks cover a length, and how long each is. The default block is far too long to stretch."""
    if block >= (length if isinstance(length, int) else 1 << 30):
        return 1, length
    return floor_div(length + block - 1, block), block


def _corner(x: Value, shape: Shape) -> Value:
    for dim, size in enumerate(shape):
        x = P.narrow(x, dim, 0, size)
    return x
