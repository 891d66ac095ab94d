"""Makes a `scored_attention` node from scores that are changed and masked by ordinary nodes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import extend_active
from fusionbackend.lowering.ir import Builder, Context, Kind, TensorType, Value, require
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.prims.scored import LARGEST_HEAD, TILE
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.transforms.attention.grouping import grouped
from fusionbackend.lowering.transforms.attention.hiding import Hiding, Unmasking, all_of
from fusionbackend.lowering.transforms.attention.masks import MERE_SHIFT, shows_a_key_in_every_row
from fusionbackend.lowering.transforms.attention.programs import cut_mask, cut_programs
from fusionbackend.lowering.transforms.attention.regions import PairwiseRegion, first_along


class Attended(NamedTuple):
    # (batch, head, query, channel), in the dtype of the values.
    out: Value
    # (batch, head, query, 1) in float32, as `softmax_stats` gives them for the changed scores and the sinks.
    peak: Value
    total: Value


class Scorer:
    """One serves a whole rewrite, so that layers share what is worked out from a mask."""

    def __init__(self, builder: Builder, context: Context) -> None:
        self._builder, self._context = builder, context
        self._regions: dict[Shape, PairwiseRegion] = {}
        self._counts: dict[tuple[Value, Value], Value] = {}
        self._active = set(itertools.compress(builder.inputs, context.needs_gradient))
        self._nodes_seen = 0

    def suits(self, q: TensorType, k: TensorType, v: TensorType, spares_memory: bool = False) -> bool:
        """Tensor cores gain little in float32, so there the kernel is only a way to spare memory."""
        has_dtype = q.dtype in (*LOW_PRECISION, *[torch.float32] * spares_memory) and q.dtype == v.dtype
        has_heads = all(isinstance(x.shape[3], int) and x.shape[3] <= LARGEST_HEAD for x in (q, v))
        fills_a_tile = not isinstance(q.shape[2], int) or q.shape[2] >= TILE
        fit = q.shape[::3] == k.shape[::3] and k.shape[:3] == v.shape[:3] and 0 not in (*q.shape, *v.shape)
        return has_dtype and has_heads and fills_a_tile and fit and self._context.scores_attention(q.device)

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        change: Callable[[Value], Value],
        sinks: Value | None = None,
        dropout: float = 0.0,
        seed: Value | None = None,
        stream: int = 0,
        is_safe: bool = False,
        needs_peak: bool = True,
    ) -> Attended:
        """`change` makes the softmax's operand from the products of queries and keys, by pointwise nodes.

        Without `needs_peak`, which sinks need, a row that sees no key may have its scores shifted.
        """
        shape, start = (*q.shape[:3], k.shape[2]), len(self._builder.nodes)
        products = P.uninitialised(self._builder, TensorType(shape, torch.float32, q.device))
        region = self._regions.setdefault(shape, PairwiseRegion(shape))
        changed = change(P.convert(products, q.dtype))
        unmasking = Unmasking(products, self._made_from(products, start), self.is_active)
        plain, exact = unmasking.split(changed)
        scores, visible, is_plain = _masked(plain, exact, unmasking.hiding, region, is_safe, needs_peak)
        kept = _kept(seed, stream, dropout, shape) if seed and dropout else P.full_like(products, 1)
        dependent = self._made_from(products, start)
        read, params = cut_programs(products, (scores, visible, kept), dependent, self.is_active, region)
        if (visible, is_plain) not in self._counts:
            tables, mask = cut_mask(visible, is_plain, region)
            (self._counts[visible, is_plain],) = self._builder.apply(P.tile_counts, tables, {"mask": mask})
        extras = {"tiles": self._counts[visible, is_plain]}
        if sinks:
            padded = P.reshape(sinks, shape=(1,) * (4 - sinks.rank) + sinks.shape)
            extras["sinks"] = P.convert(padded, torch.float32)
        params |= {"extras": tuple(extras), "is_safe": is_safe}
        operands = [q, *grouped(k, v), *extras.values(), *read]
        return Attended(*self._builder.apply(P.scored_attention, operands, params))

    def _made_from(self, products: Value, start: int) -> set[Value]:
        dependent = {products}
        for node in self._builder.nodes[start:]:
            if not dependent.isdisjoint(node.inputs):
                require(node.prim.kind is Kind.POINTWISE, f"{node.prim} does not change each score by itself")
                dependent.update(node.outputs)
        return dependent

    def is_active(self, value: Value) -> bool:
        """Whether it has a gradient path to an input."""
        extend_active(self._active, self._builder.nodes[self._nodes_seen :])
        self._nodes_seen = len(self._builder.nodes)
        return value in self._active


def _masked(
    plain: Value, exact: Value, hiding: Hiding, region: PairwiseRegion, is_safe: bool, needs_peak: bool
) -> tuple[Value, Value, Value]:
    """The scores, where they count, and where the `in_mixed_tiles` values in them are zero.

    A row is blind if its masks hide every key. Eager then spreads it over the hidden keys, or gives NaN.
    """
    shown = [P.full(plain.builder, True, plain.type.with_dtype(torch.bool)), *hiding.shown]
    visible = all_of(shown + [~P.le(bias, level) for bias, level in hiding.biases])
    is_plain = all_of(shown + [P.eq(bias, 0) for bias, _ in hiding.biases])
    # Only an entry well above a bias's level outweighs those at it.
    clear = all_of(shown + [P.gt(bias, level / 2) for bias, level in hiding.biases])
    gives_zeros = is_safe and not hiding.biases and hiding.fills <= {-torch.inf}
    if gives_zeros or shows_a_key_in_every_row(clear):
        return plain, visible, is_plain
    clear = first_along(clear, region.alike_along(clear))
    blind = P.eq(P.amax(P.convert(clear, torch.int32), dims=(3,)), 0)
    is_shift = len(hiding.shown) == len(hiding.fills) == 1 and min(hiding.fills) >= -MERE_SHIFT
    if is_shift and not (needs_peak or hiding.biases):
        return plain, visible | blind, visible | blind
    return P.where(P.in_mixed_tiles(blind), exact, plain), visible | blind, is_plain & ~blind


def _kept(seed: Value, stream: int, dropout: float, shape: Shape) -> Value:
    """Dropout's factors. Philox for each score would take longer than the attention itself.

    So each query draws two words and each key one, and a score mixes them. Within a row or a column the
    results are independent.
    """
    *outer, queries, keys = shape
    halves = P.uniform(seed, shape=(2, *outer, 2 * queries + keys), stream=stream)
    high, low = (P.convert(P.narrow(halves, 0, half, 1) * 2.0**16, torch.int32) for half in (0, 1))
    words = (high - 2**15) * 2**16 + low
    flip, factor = (
        P.reshape(P.narrow(words, 3, start, queries), shape=(*outer, queries, 1)) for start in (0, queries)
    )
    of_key = P.reshape(P.narrow(words, 3, 2 * queries, keys), shape=(*outer, 1, keys))
    mixed = P.bitwise_xor(of_key, flip) * (factor | 1)
    like = P.full(seed.builder, 0, TensorType(shape, torch.float32, seed.device))
    if dropout == 1:
        return like
    threshold = min(round(dropout * 2**32) - 2**31, 2**31 - 1)
    return P.where(P.ge(mixed, threshold), 1 / (1 - dropout), like)
