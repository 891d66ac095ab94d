"""Distances between the rows of matrices."""

from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.reductions import root, vector_norm
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.prims.matrices import times
from fusionbackend.lowering.unsupported import Unsupported


def _lengths(call: Call, differences: Value, p: float) -> Value:
    lengths = vector_norm(call, differences, p, -1)
    if p not in (0, float("inf")):
        return lengths
    # Unlike a norm, a distance gives each of the largest differences the whole gradient.
    sizes = P.abs(differences)
    largest = P.sum(P.where(P.eq(sizes, lengths), sizes, 0), dims=(sizes.rank - 1,))
    return P.overwrite(lengths, largest) if p == 0 else P.revalue(P.stop_gradient(lengths), largest)


def _batched(call: Call, *matrices: Value) -> list[Value]:
    if any(x.dtype != call.out.dtype or x.shape[-1] == 0 for x in matrices):
        raise Unsupported("mixes dtypes, or has rows without elements")
    return [P.broadcast_to(P.widen(x), call.out.shape[:-2] + x.shape[-2:]) for x in matrices]


@lowers(aten._cdist_forward.default)
def cdist(call: Call, a: Value, b: Value, p: float, mode: Any) -> Value:
    """Torch's kernel never holds every difference in memory. Only the gradient is written in those."""
    value = P.look_up("_cdist_forward", [a, b], call.out, static(p), mode)
    a, b = _batched(call, a, b)
    down = P.reshape(a, shape=(*a.shape[:-1], 1, a.shape[-1]))
    across = P.reshape(b, shape=(*b.shape[:-2], 1, *b.shape[-2:]))
    return P.revalue(value, P.reshape(call.cast(_lengths(call, down - across, p)), shape=value.shape))


@lowers(aten._euclidean_dist.default)
def distances_by_product(call: Call, a: Value, b: Value) -> Value:
    a, b = _batched(call, a, b)
    squares_of_a, squares_of_b = (P.sum(x * x, dims=(x.rank - 1,)) for x in (a, b))
    return root(P.maximum(squares_of_a + P.transpose(squares_of_b) - 2 * times(a, P.transpose(b)), 0))


@lowers(aten._pdist_forward.default)
def pdist(call: Call, x: Value, p: float = 2) -> Value:
    value = P.look_up("pdist", [x], call.out, static(p))
    (x,), count = _batched(call, x), call.out.shape[0]
    params = {"count": count, "device": x.device, "upper": True, "bounds": (x.shape[0], x.shape[0], 1)}
    (pairs,) = call.builder.apply(P.triangle, (), params)
    first, second = (P.gather(x, P.reshape(P.narrow(pairs, 0, row, 1), shape=(count,))) for row in (0, 1))
    return P.revalue(value, P.reshape(call.cast(_lengths(call, first - second, p)), shape=value.shape))
