"""Attention whose scores are changed and masked by small programs.

Query, key and value are (batch, head, position, channel); key and value may have fewer heads. `extras` names
the operands that follow them, and the rest are the tensors that the programs read.

- "sinks" holds one more logit for each row of the softmax, which has no value.
- "tiles" summarises the mask, as `tile_counts` does. An executor may put `tile_lists` in its place.

`score` takes the products of queries and keys, (batch, head, query, key) in float32, and the tensors that it
reads. It returns the changed scores, whether each is visible, and dropout's factor for each probability.
`gradient` takes the cotangent of the changed scores and then the same inputs. It returns the cotangent of
the products and each element's share in that of the `learned` tensors. Both programs only map coordinates.

The results are the output, and the peak and total of each row as `softmax_stats` defines them. A row with
a total of zero gives zeros if `is_safe`, and NaN otherwise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import (
    Kind,
    Node,
    Primal,
    Primitive,
    Program,
    TensorType,
    Value,
    require,
)
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, floor_div
from fusionbackend.lowering.symbolic.sizes import Shape

# Masks are summarised in squares of this many queries and keys.
TILE = 64
FULL_TILE = 2 * TILE * TILE
# The sums of a larger head do not fit in a kernel's registers.
LARGEST_HEAD = 256
# A backward's operands start with these.
STATE = ("cotangent", "out", "peak", "total")


class Operands(NamedTuple):
    named: dict[str, Any]
    read: Sequence[Any]

    @staticmethod
    def of(operands: Sequence[Any], extras: Sequence[str], is_backward: bool) -> "Operands":
        names = (*STATE * is_backward, "q", "k", "v", *extras)
        return Operands(dict(zip(names, operands)), operands[len(names) :])

    @property
    def scores_shape(self) -> Shape:
        return (*self.named["q"].shape[:3], self.named["k"].shape[2])


def scored_operands(node: Node) -> Operands:
    return Operands.of(node.inputs, node.params["extras"], node.prim is scored_attention_backward)


class ScoredAttention(Primitive):
    kind = Kind.LIBRARY
    holds_programs = True

    def infer(self, *given: TensorType, extras: Sequence[str], score: Program, **_: Any) -> list[TensorType]:
        q, k, v = given[:3]
        require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "the operands are not 4-d")
        fits = (q.dtype, q.shape[::3]) == (k.dtype, k.shape[::3]) and (k.dtype, k.shape[:3]) == (
            v.dtype,
            v.shape[:3],
        )
        require(fits, "the operands do not fit")
        operands = Operands.of(given, extras, is_backward=False)
        products = TensorType(operands.scores_shape, torch.float32, q.device)
        require([x.type for x in score.inputs] == [products, *operands.read], "the score reads other tensors")
        rows = products.with_shape((*q.shape[:3], 1))
        return [q.with_shape((*q.shape[:3], v.shape[3])), rows, rows]

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        named, read = scored_operands(node)
        sources = [named[name] for name in ("q", "k", "v", "sinks") if name in named]
        return sources + [read[position] for position in node.params["learned"]], node.outputs[::2]

    def vjp(
        self, primal: Primal, g: Value | None, _: None, g_total: Value | None, **params: Any
    ) -> list[Value | None]:
        extras, (out, peak, total) = params["extras"], primal.outputs
        named, read = Operands.of(primal.inputs, extras, is_backward=False)
        g = g or P.full_like(out, 0)
        if g_total:  # As the cotangent of the logarithm, it joins each row's sum of `g * out`.
            named["log_cotangent"], extras = g_total * total, (*extras, "log_cotangent")
        operands = [g, *primal.outputs, *named.values(), *read]
        q, k, v, *shares, _scratch = g.builder.apply(
            scored_attention_backward, operands, params | {"extras": extras}
        )
        gradients: list[Value | None] = [q, k, v, *[None] * (len(primal.inputs) - 3)]
        for position, share in zip(params["learned"], shares):
            gradients[position - len(read)] = summed_to(share, read[position])
        if sinks := named.get("sinks"):
            weight = P.exp_below(sinks, peak) / divisor(total, params["is_safe"])
            gradients[3 + extras.index("sinks")] = summed_to(-weight * row_sums(g, out, named), sinks)
        return gradients


class ScoredAttentionBackward(Primitive):
    """It gives the gradients of query, key and value, partial sums for the learned tensors, and scratch.

    With `parts`, each head of the keys and values gets that many neighbouring heads of partial sums.
    """

    kind = Kind.LIBRARY
    holds_programs = True

    def infer(
        self, *given: TensorType, extras: Sequence[str], learned: Sequence[int], parts: int = 1, **_: Any
    ) -> list[TensorType]:
        named, read = Operands.of(given, extras, is_backward=True)
        q, k, v = (named[name] for name in "qkv")
        scratch = TensorType((*q.shape[:2], 3, q.shape[2]), torch.float32, q.device, opaque=True)
        sums = (x.with_shape(P.replaced(x.shape, 1, x.shape[1] * parts)) for x in (k, v))
        return [q, *sums, *(_share_type(read[position], q, k) for position in learned), scratch]


def _share_type(learned: TensorType, q: TensorType, k: TensorType) -> TensorType:
    """What a kernel that owns some queries or some keys can add up without sharing a sum with another."""
    _, heads, queries, keys = learned.shape
    if keys == 1:
        return TensorType((*q.shape[:3], 1), torch.float32, q.device)
    if queries == 1 and (heads == 1 or q.shape[1] == k.shape[1]):
        return TensorType((*k.shape[:2], 1, keys), torch.float32, q.device)
    return learned.with_shape((*q.shape[:3], keys))


class TileCounts(Primitive):
    """For each tile, its visible entries and its plain ones, counted together: from 0 to `FULL_TILE`.

    `mask` takes the operands and returns both as booleans. A plain entry is visible, and every
    `in_mixed_tiles` value is zero at it.
    """

    kind = Kind.LIBRARY
    holds_programs = True

    def infer(self, *given: TensorType, mask: Program) -> TensorType:
        require([x.type for x in mask.inputs] == list(given), "the mask reads other tensors")
        *outer, queries, keys = mask.outputs[0].shape
        tiles = (*outer, ceil_div(queries, TILE), ceil_div(keys, TILE))
        return TensorType(tiles, torch.int32, mask.outputs[0].device)


class TileLists(Primitive):
    """For each `merged` rows of `tile_counts`: how many tiles are full, and how many are not empty.

    Then follow the positions of the full, the mixed and the empty tiles, and a zero.
    """

    kind = Kind.LIBRARY

    def infer(self, counts: TensorType, merged: int) -> TensorType:
        *outer, rows, columns = counts.shape
        return counts.with_shape((*outer, ceil_div(rows, merged), columns + 3))

    def reference(self, counts: torch.Tensor, merged: int) -> torch.Tensor:
        padded = torch.nn.functional.pad(counts, (0, 0, 0, -counts.shape[2] % merged))
        sums = padded.unflatten(2, (-1, merged)).sum(3)
        kinds = (sums < merged * FULL_TILE).int() + (sums == 0)
        full, seen = ((kinds <= kind).sum(3, keepdim=True) for kind in (0, 1))
        return torch.cat([full, seen, kinds.argsort(dim=3, stable=True), torch.zeros_like(full)], 3).int()


scored_attention = ScoredAttention("scored_attention")
scored_attention_backward = ScoredAttentionBackward("scored_attention_backward")
SCORED_ATTENTION = (scored_attention, scored_attention_backward)
tile_counts = TileCounts("tile_counts")
tile_lists = TileLists("tile_lists")


def row_sums(g: Value, out: Value, named: dict[str, Value]) -> Value:
    """What the derivative of a softmax takes off each cotangent of a row."""
    sums = P.sum(P.widen(g) * P.widen(out), dims=(3,))
    return sums - named["log_cotangent"] if "log_cotangent" in named else sums


def divisor(total: Value, is_safe: bool) -> Value:
    return P.where(P.eq(total, 0), 1, total) if is_safe else total


def summed_to(x: Value, like: Value) -> Value:
    """The sum over the dimensions that `like` lacks, and over the heads that share one of its own."""
    wide, (batch, heads, *rest), groups = P.widen(x), x.shape, like.shape[1]
    if groups not in (1, heads):
        apart = P.restated_as(wide, (batch, groups, floor_div(heads, groups), *rest))
        wide = P.reshape(P.sum(apart, dims=(2,)), shape=(batch, groups, *rest))
    dims = tuple(dim for dim, size in enumerate(like.shape) if size == 1)
    return P.convert(P.sum(wide, dims=dims) if dims else wide, like.dtype)
