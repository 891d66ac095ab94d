"""A backward pass as a program that can itself be differentiated, for `create_graph=True`.

It holds the forward's nodes again, but only as paths for gradients. Values come from what forward saved.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.passes import Passes
from fusionbackend.lowering.autodiff.vjp import Way, active_values, differentiate
from fusionbackend.lowering.ir import Builder, Node, Program, Value
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.ir.rewriting import Copier, rewrite
from fusionbackend.lowering.prims.attention_kernels import WRITTEN_OUT
from fusionbackend.lowering.prims.unfused_attention import flagged_gradients, written_out
from fusionbackend.lowering.unsupported import Unsupported


def gradient_program(
    passes: Passes, seeded: Sequence[int], wanted: Collection[int]
) -> tuple[Program, list[int]]:
    """Like `Passes.backward`, but it first takes a stand-in for each input that needs a gradient.

    It never reads the values of those.
    """
    source, builder = passes.source, Builder()
    paths = Copier(builder)
    paths.add_inputs(passes.sources)
    _retrace(passes, paths, _from_saved(passes, builder))
    results = [source.outputs[position] for position in seeded]
    adjoint = differentiate(source, passes.sources, results, way=Way.LONG)
    cotangents = [builder.input(value.type) for value in results]
    residuals = [paths[value] for value in adjoint.residuals.values()]
    backward = rewrite(adjoint.program, _differentiable_form)
    gradients = dict(zip(adjoint.reached, Copier(builder).inline(backward, cotangents + residuals)))
    reached = {i: value for i, value in enumerate(source.inputs) if value in gradients and i in wanted}
    # A gradient that is constant has a derivative of zeros.
    outputs = [P.overwrite(gradients[value], paths[value]) for value in reached.values()]
    return builder.finish(outputs, passes.symbols), list(reached)


def _differentiable_form(node: Node, operands: list[Value]) -> list[Value] | None:
    """Eager can differentiate the backward of attention that is written out, so ours is written out too."""
    if node.prim is P.attention_backward and node.params["kernel"] == WRITTEN_OUT:
        return flagged_gradients(node, operands)
    return written_out(node, operands) if node.prim is P.scored_attention_backward else None


def _from_saved(passes: Passes, builder: Builder) -> Mapping[Value, Value]:
    """Inputs for the saved values, and a copy of each forward value that follows from those."""
    copier = Copier(builder)
    copier.add_inputs(passes.saved)
    known = copier.values
    for node in passes.builder.nodes:
        if node.prim.is_repeatable(node) and all(operand in known for operand in node.inputs):
            kept = {value: known[value] for value in node.outputs if value in known}
            copier.add(node)
            known.update(kept)
    return known


def _retrace(passes: Passes, paths: Copier, known: Mapping[Value, Value]) -> None:
    """Copy the source's nodes for their gradient paths, and give each result its `known` value."""
    source, values = passes.source, paths.values
    active = active_values(source.nodes, passes.sources)

    def give_value(value: Value) -> None:
        actual = known.get(passes.simplified[value])
        if actual is None and value.node is None:
            actual = P.uninitialised(paths.builder, value.type)
        if actual:
            is_on_path = value in active or (value.node and not active.isdisjoint(value.node.outputs))
            values[value] = P.equate(actual, values[value]) if is_on_path else actual

    for value in source.inputs:
        give_value(value)
    for node in source.nodes:
        if node.params.get("once") and not active.isdisjoint(node.outputs):
            raise Unsupported(
                f"the backward of {format_origin(node.origin)} cannot be differentiated when compiled"
            )
        if node.has_effect:
            values.update((value, P.uninitialised(paths.builder, value.type)) for value in node.outputs)
        else:
            paths.add(node)
        for value in node.outputs:
            give_value(value)
