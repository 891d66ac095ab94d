"""What a step of a pass computes and for whom, so that a profile can judge its time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from fusionbackend.executors.costs import products_of
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Origin, Update, Value
from fusionbackend.lowering.prims.foreign import Callee
from fusionbackend.lowering.prims.solvers import Solver
from fusionbackend.lowering.symbolic.sizes import Size, hint, product, total

if TYPE_CHECKING:
    from fusionbackend.executors.interface import Region

_THIN = (P.thin_product, P.partial_products)
_CONVOLUTIONS = (P.convolution, P.convolution_backward)
_DEPTHWISE = (P.depthwise, P.depthwise_sums)
_READ_IN_FULL = (Kind.REDUCTION, Kind.SCATTER, Kind.LIBRARY)
# The place of `transposed` among a convolution's settings.
_TRANSPOSED = 3


class Work(NamedTuple):
    origin: Origin = Origin()
    kind: str = "other"
    # Both are 0 if the work is not known, as in a custom op, or if it depends on a mask's contents.
    moved_bytes: Size = 0
    flops: Size = 0
    # That of the factors, if it multiplies matrices.
    dtype: torch.dtype | None = None


def work_of(region: Region, stored: Sequence[Value]) -> Work:
    """`stored` are the results that reach memory."""
    kinds = {node: kind for node in region.roots if (kind := _kind_of(node))}
    moved_bytes = _read_bytes(region) + total(_written_bytes(value, region.reads) for value in stored)
    if not kinds:
        return Work(_leading_origin(region.nodes), "elementwise", moved_bytes)
    counts = {node: _flops(node) for node in kinds}
    leader = max(kinds, key=lambda node: 0 if (count := counts[node]) is None else hint(count))
    known = [count for count in counts.values() if count is not None]
    if len(known) < len(counts):
        return Work(leader.origin, kinds[leader])
    factor = leader.inputs[leader.prim is P.write_rows]
    return Work(leader.origin, kinds[leader], moved_bytes, total(known), factor.dtype)


def _bytes(value: Value) -> Size:
    return value.numel * value.dtype.itemsize


def _read_bytes(region: Region) -> Size:
    """No more of a buffer is read than the region has elements, as when it picks one from each row."""
    whole = (x for root in region.roots if root.prim.kind in _READ_IN_FULL for x in root.inputs)
    reach = max((x.numel for x in (*whole, *(root.output for root in region.roots))), key=hint)
    return total(min(x.numel, reach, key=hint) * x.dtype.itemsize for x in region.reads)


def _written_bytes(value: Value, reads: Collection[Value]) -> Size:
    """An update in place neither reads nor writes the rest of its base."""
    node = value.node
    if node is None or not isinstance(node.prim, Update) or node.inputs[0] not in reads:
        return _bytes(value)
    return min(_bytes(value), _bytes(node.inputs[-1]), key=hint) - _bytes(value)


def _leading_origin(nodes: Sequence[Node]) -> Origin:
    """A fused kernel may span modules. It goes to the one with the most nodes, and to its last line."""
    origins = [node.origin for node in nodes if node.prim.kind not in (Kind.VIEW, Kind.SOURCE)]
    origins = origins or [node.origin for node in nodes]
    ((module, _),) = Counter(origin.module for origin in origins).most_common(1)
    return next(origin for origin in reversed(origins) if origin.module == module)


def _kind_of(node: Node) -> str | None:
    """None for what only moves memory."""
    if node.prim in P.ATTENTION or node.prim in P.SCORED_ATTENTION:
        return "attention"
    if node.prim in (*_CONVOLUTIONS, *_DEPTHWISE):
        return "convolution"
    if node.prim is P.wait or (node.prim is P.foreign and node.params["call"].callee is Callee.COLLECTIVE):
        return "communication"
    if node.prim in (P.foreign, P.routine, P.branch) or isinstance(node.prim, Solver):
        return "other"
    return "matmul" if _flops(node) != 0 else None


def _flops(node: Node) -> Size | None:
    if node.prim in (P.foreign, P.wait, P.routine, P.branch, *P.SCORED_ATTENTION) or isinstance(
        node.prim, Solver
    ):
        return None
    if node.prim in P.ATTENTION:
        return _attention_flops(node)
    if node.prim in _CONVOLUTIONS:
        y, x, weight = (node.output, *node.inputs[:2]) if node.prim is P.convolution else node.inputs
        return 2 * (x if node.params["settings"][_TRANSPOSED] else y).numel * product(weight.shape[1:])
    if node.prim in _THIN:
        return 2 * node.inputs[0].numel * node.output.shape[-1]
    return 0 if node.prim is P.write_rows and len(node.inputs) == 2 else 2 * products_of(node)


def _attention_flops(node: Node) -> Size | None:
    """Dynamic lengths are padded for cuDNN, which gets the true ones as constants."""
    query, key, _, *rest = P.attended(node)
    extras = dict(zip(node.params["extras"], rest))
    lengths = [
        P.constant_value(extras[name]) if name in extras else x.shape[2]
        for name, x in (("query_lengths", query), ("key_lengths", key))
    ]
    if node.params["window"] is not None or "document_starts" in extras or None in lengths:
        return None
    matmuls = 2 if node.prim is P.attention else 5
    return product([*query.shape[:2], *lengths, query.shape[3], matmuls, 1 if node.params["causal"] else 2])
