"""Takes what a forward works out from a given mask alone out of it, so that other graphs can share that."""

from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.gradient_buffers import own_buffer
from fusionbackend.lowering.autodiff.saving import draws
from fusionbackend.lowering.ir import Builder, Copier, Kind, Node, Program, Value
from fusionbackend.lowering.ir.fingerprint import fingerprint
from fusionbackend.lowering.ir.nodes import ancestry


class MaskSummary(NamedTuple):
    # That of the mask among the forward's inputs.
    position: int
    # It takes the mask, and returns contiguous tensors. Forward takes those after its other inputs.
    program: Program
    # The same for any layer that would work out the same.
    key: str


def split_off_summary(forward: Program, result_count: int) -> tuple[Program, MaskSummary | None]:
    masks = {node: _mask_behind(node) for node in forward.nodes if node.prim is P.tile_counts}
    mask = next(filter(None, masks.values()), None)
    if mask is None or forward.found_symbols:
        return forward, None
    steps = ancestry([node for node in masks if masks[node] is mask], ())
    shared = [x for node in steps if node.prim.kind in (Kind.REDUCTION, Kind.LIBRARY) for x in node.outputs]
    saved = (x for x in forward.outputs[result_count:] if x not in forward.outputs[:result_count])
    shared += (x for x in saved if (copy := x.made_by(P.copy)) and copy.inputs[0] is mask)

    def summary(keeps_origins: bool) -> Program:
        copier = Copier(Builder(values_only=True), keeps_origins)
        copier.add_inputs([mask])
        return copier.builder.finish([own_buffer(copier[x]) for x in shared], forward.symbols)

    rest = Copier(Builder(values_only=True))
    rest.add_inputs([*forward.inputs, *shared])
    for node in forward.nodes:
        if not (node.outputs and node.output in rest.values):
            rest.add(node)
    return (
        rest.builder.finish(map(rest.values.__getitem__, forward.outputs), forward.symbols),
        MaskSummary(forward.inputs.index(mask), summary(True), fingerprint(summary(False))),
    )


def _mask_behind(counts: Node) -> Value | None:
    """The one input that the counts come from, if it is a matrix. Anything smaller is quick to summarise."""
    steps = ancestry([counts], ())
    inputs = {x for node in steps for x in node.inputs if x.node is None}
    if len(inputs) != 1 or any(draws(node) or node.has_effect or node.prim is P.foreign for node in steps):
        return None
    (mask,) = inputs
    return mask if mask.shape[-2:] == counts.params["mask"].outputs[0].shape[2:] else None
