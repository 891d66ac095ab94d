"""Traces recorded nodes in turn, and the nested graphs that they call."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.frontend.aliases import TracedTensor
from fusionbackend.lowering.frontend.tracer import Tracer
from fusionbackend.lowering.ir import Builder, Program, Value
from fusionbackend.lowering.recording.records import Body, Nested, RecordedNode, Slot
from fusionbackend.lowering.trees import map_leaves
from fusionbackend.lowering.unsupported import Unsupported


class NodesFailed(Exception):
    """Nodes that lower on their own do not lower among their neighbours."""

    def __init__(self, causes: Mapping[Any, Unsupported]) -> None:
        super().__init__()
        self.causes = causes


# The program of each body, and how a caller gets the operands that follow the body's own.
_Programs = dict[Body, tuple[Program, list[Callable[[Tracer], Value]]]]


def trace_steps(
    steps: Sequence[RecordedNode], traced: dict[Hashable, Any], tracer: Tracer, programs: _Programs
) -> None:
    failures: dict[Hashable, Unsupported] = {}
    for scope, group in itertools.groupby(steps, lambda step: step.scope):
        with tracer.nested(scope) if scope.name else contextlib.nullcontext():
            for step in group:
                tracer.builder.origin = step.origin
                try:
                    traced[step.name] = _trace(step, [traced[x] for x in step.arguments], tracer, programs)
                except Unsupported as cause:
                    # Going on finds the other failures in the same pass.
                    failures[step.name] = cause
                    traced[step.name] = _stand_in(step, tracer)
                if step.carries:
                    tracer.floats[step.carries] = traced[step.name]
    if failures:
        raise NodesFailed(failures)


def _trace(step: RecordedNode, arguments: Sequence[Any], tracer: Tracer, programs: _Programs) -> Any:
    if step.nested:
        return _call(step.nested, arguments, tracer, programs)
    return tracer.run(step.recording, arguments, step.kept) if step.recording else arguments[0][step.index]


def _call(nested: Nested, arguments: Sequence[TracedTensor], tracer: Tracer, programs: _Programs) -> Any:
    for body in nested.bodies:
        if body not in programs:
            programs[body] = _lower_body(body, programs)
    operands = [tracer.read(tensor.alias) for tensor in arguments]
    tracer.saved_by_eager += [(x.alias.storage, x.alias.storage.value) for x in arguments]
    bodies = [programs[body][0] for body in nested.bodies]
    extras = [[get(tracer) for get in programs[body][1]] for body in nested.bodies]
    if len(bodies) == 1:
        results = tracer.builder.apply(P.call, operands + extras[0], {"body": bodies[0], "is_repeated": True})
    else:
        if nested.test is None:
            test = P.reshape(P.convert(operands.pop(0), torch.bool), shape=())
        else:
            test = P.eq(P.constant(tracer.builder, nested.test, torch.int64, torch.device("cpu")), 0)
        count = len(operands)
        unread = [[Value(value.type, Builder()) for value in each] for each in extras]
        then = dataclasses.replace(bodies[0], inputs=bodies[0].inputs + unread[1])
        inputs = bodies[1].inputs
        otherwise = dataclasses.replace(bodies[1], inputs=inputs[:count] + unread[0] + inputs[count:])
        operands = [test, *operands, *extras[0], *extras[1]]
        results = tracer.builder.apply(P.branch, operands, {"then": then, "otherwise": otherwise})
    return tuple(
        tracer.fresh(value if meta.requires_grad else P.stop_gradient(value), meta)
        for value, meta in zip(results, nested.results, strict=True)
    )


def _lower_body(body: Body, programs: _Programs) -> tuple[Program, list[Callable[[Tracer], Value]]]:
    borrowed: list[Callable[[Tracer], Value]] = []
    tracer = Tracer(borrowed=borrowed)
    traced: dict[Hashable, Any] = {name: tracer.input(meta) for name, meta in body.inputs.items()}
    try:
        trace_steps(body.steps, traced, tracer, programs)
    except NodesFailed as failed:
        raise next(iter(failed.causes.values())) from None
    return tracer.builder.finish(tracer.read(traced[name].alias) for name in body.outputs), borrowed


def _stand_in(step: RecordedNode, tracer: Tracer) -> Any:
    """The results of a step as a later subgraph would get them."""
    if step.nested:
        return tuple(map(tracer.input, step.nested.results))
    assert step.recording
    metas = step.recording.final_metas
    return map_leaves(step.recording.result, lambda x: tracer.input(metas[x]) if isinstance(x, Slot) else x)
