"""Gives gradients their buffers. Slices of one result stay slices, as the gradients of `cat` do in eager."""

from __future__ import annotations

from collections.abc import Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.matching import chain_to, viewed_as
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import dense_strides, same_layout, tile_exactly


def own_buffer(value: Value, strides: Shape | None = None) -> Value:
    if value.node:
        value.builder.enter(value.node)
    return P.copy(value, strides=row_major_strides(value.shape) if strides is None else strides)


def gradient_buffers(gradients: Sequence[tuple[Value, Shape]]) -> list[Value]:
    """Each value with the given strides, in memory that overlaps no other's."""
    chains = [_chain_from_slice(value) for value, _ in gradients]
    groups: dict[object, list[int]] = {}
    for position, chain in enumerate(chains):
        if chain:
            key = (chain[0].inputs[0], chain[0].params["dim"], gradients[position][0].dtype)
            groups.setdefault(key, []).append(position)
    shared: dict[int, Value] = {}
    for group in groups.values():
        if _cover_once([chains[position][0] for position in group]):
            shared.update(zip(group, _slices_of_one_buffer([(chains[i], gradients[i][1]) for i in group])))
    return [shared.get(position) or own_buffer(*pair) for position, pair in enumerate(gradients)]


def _chain_from_slice(value: Value) -> list[Node]:
    """A slice, and the views and at most one cast that lead from it to `value`."""
    source, chain = chain_to(value, P.permute, P.reshape, P.convert)
    cut = source.made_by(P.narrow)
    if cut is None or sum(node.prim is P.convert for node in chain) > 1:
        return []
    return [cut, *chain] if cut.params["step"] == 1 and isinstance(cut.params["start"], int) else []


def _cover_once(cuts: Sequence[Node]) -> bool:
    length = cuts[0].inputs[0].shape[cuts[0].params["dim"]]
    return tile_exactly(((cut.params["start"], cut.params["size"]) for cut in cuts), length)


def _slices_of_one_buffer(members: Sequence[tuple[list[Node], Shape]]) -> list[Value]:
    """Nothing, unless each member then has its strides."""
    first = members[0][0]
    source, dim = first[0].inputs[0], first[0].params["dim"]
    strides = dense_strides(source.shape, [dim, *(other for other in range(source.rank) if other != dim)])
    whole = own_buffer(P.convert(source, first[-1].output.dtype), strides)
    results = []
    for chain, wanted in members:
        views = [node for node in chain if isinstance(node.prim, P.View)]
        layout = P.viewed(P.Strided(whole.shape, strides), views)
        if layout is None or not same_layout(layout.shape, layout.strides, wanted):
            return []
        results.append(viewed_as(whole, views))
    return results
