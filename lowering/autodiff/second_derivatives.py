"""A backward pass as a program that can itself be differentiated, for `create_graph=True`.

It holds the forward's nodes again, but only as paths for gradients. Values come from what forward saved.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.saving import is_repeatable
from fusionbackend.lowering.autodiff.vjp import active_values, differentiate
from fusionbackend.lowering.ir import Builder, Program, Value


def gradient_program(
    source: Program,
    sources: Sequence[Value],
    seeded: Sequence[Value],
    simplified: Mapping[Value, Value],
    forward: Builder,
    saved: Sequence[Value],
    wanted: Collection[Value],
) -> tuple[Program, list[Value]]:
    """The program, and the `wanted` sources that its outputs are the gradients of.

    It takes a stand-in for each of `sources`, whose values it never reads, then the saved values, and then
    a cotangent for each of `seeded`. `simplified` maps the source's values to the equal ones in `forward`.
    """
    builder = Builder()
    values = {value: builder.input(value.type) for value in sources}
    known = {value: builder.input(value.type) for value in saved}
    for node in forward.nodes:
        if is_repeatable(node) and all(operand in known for operand in node.inputs):
            kept = {value: known[value] for value in node.outputs if value in known}
            builder.replay(node, known)
            known.update(kept)
    active = active_values(source.nodes, sources)

    def give_value(value: Value) -> None:
        actual = known.get(simplified[value]) or (
            None if value.node else P.uninitialised(builder, value.type)
        )
        if actual:
            is_on_path = value in active or (value.node and not active.isdisjoint(value.node.outputs))
            values[value] = P.equate(actual, values[value]) if is_on_path else actual

    for value in source.inputs:
        give_value(value)
    for node in source.nodes:
        builder.replay(node, values)
        for value in node.outputs:
            give_value(value)

    adjoint = differentiate(source, sources, seeded, {value: value for value in simplified})
    results = {value: builder.input(value.type) for value in adjoint.program.inputs[: len(seeded)]}
    results.update((stand_in, values[value]) for stand_in, value in adjoint.residuals.items())
    for node in adjoint.program.nodes:
        builder.replay(node, results)
    reached = {
        value: results[x] for value, x in zip(adjoint.reached, adjoint.program.outputs) if value in wanted
    }
    # A gradient that is constant has a derivative of zeros.
    outputs = [P.overwrite(gradient, values[value]) for value, gradient in reached.items()]
    return builder.finish(outputs, source.symbols), list(reached)
