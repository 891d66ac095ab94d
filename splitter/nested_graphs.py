"""Calls whose graphs stay nested: the branches of `cond`, and a `nested_compile_region` that is repeated."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.recording.records import Body, Nested, TensorMeta, meta_of
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.facts import Fallback, NodeFacts, example_of
from fusionbackend.splitter.preparing.opening import call_region

if TYPE_CHECKING:
    from fusionbackend.splitter.analysis import Analysis

# Gives the body of a graph attribute for these inputs, and its results.
BodyMaker = Callable[[fx.Node, Sequence[TensorMeta]], tuple[Body, list[TensorMeta]]]


class InnerFallback(Unsupported):
    """An op in a nested graph takes the whole call with it. The report names that op."""

    def __init__(self, inner: Fallback) -> None:
        super().__init__(f"{inner.detail}, so the nested graph around it runs in eager", inner.reason)
        self.fallback = dataclasses.replace(inner, detail=self.detail)


def is_nested_call(node: fx.Node) -> bool:
    return node.target is call_region or torch_internals.higher_order_name(node.target) == "cond"


def nested_call(
    node: fx.Node, facts: NodeFacts, module: torch.nn.Module, table: ScalarTable, make: BodyMaker
) -> Nested:
    args: Any = node.args
    test, attributes, operands = (
        (None, args[:1], args[1:]) if node.target is call_region else (args[0], args[1:3], args[3])
    )
    if not all(user.target is operator.getitem for user in node.users):
        raise Unsupported("its tuple of results is used whole")
    for attribute in attributes:
        _refuse_other_sizes(getattr(module, attribute.target).graph, operands)
    metas = [facts.argument_metas[x] for x in operands if x in facts.argument_metas]
    bodies, results = zip(*(make(attribute, metas) for attribute in attributes))
    if test is None:
        return Nested(bodies, results[0])
    merged = [meta_of(example, table) for example in example_of(node)]
    if any([meta.type for meta in each] != [meta.type for meta in merged] for each in results):
        raise Unsupported("the results of its branches differ in size", Reason.DATA_DEPENDENT)
    is_tensor = test in facts.argument_metas
    return Nested(
        bodies,
        merged,
        None if is_tensor else table.violation(example_of(test) if isinstance(test, fx.Node) else test),
    )


def _refuse_other_sizes(graph: fx.Graph, operands: Sequence[Any]) -> None:
    """The numbers inside a body are those of the call that Dynamo traced it for."""
    for inner, outer in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
        ours, given = example_of(inner), example_of(outer) if isinstance(outer, fx.Node) else outer
        if isinstance(ours, SYMBOLIC) and str(ours) != str(given):
            raise Unsupported("is called with other sizes than it was traced for", Reason.HIGHER_ORDER_OP)


def body_of(
    graph: fx.Graph, analysis: Analysis, inputs: Sequence[TensorMeta]
) -> tuple[Body, list[TensorMeta]]:
    """Raise `Unsupported` unless the graph is a function of its inputs and nothing else."""
    for node, facts in analysis.facts.items():
        calls = facts.step.recording.foreign_calls if facts.step.recording else []
        if facts.fallback:
            raise InnerFallback(facts.fallback)
        acts = any(call.has_effect for call in calls) or torch_internals.sizes_found_by(node)
        if acts or any(memory.is_input for memory in facts.writes):
            cause = Unsupported("has an effect outside its graph", Reason.HIGHER_ORDER_OP)
            raise InnerFallback(Fallback.of(cause, facts.step.origin))
    outputs: Any = graph.output_node().args[0]
    results = [found for output in outputs if (found := analysis.tensor(output))]
    memories = {result.memory for result in results if not result.memory.is_input}
    metas = [result.meta for result in results if isinstance(result.meta, TensorMeta)]
    if not len(outputs) == len(memories) == len(metas) > 0 or analysis.exit_mode != analysis.entry_mode:
        raise Unsupported("its graph returns something other than new tensors", Reason.HIGHER_ORDER_OP)
    tensors = filter(analysis.tensor, graph.find_nodes(op="placeholder"))
    return Body(
        dict(zip(tensors, inputs, strict=True)), [facts.step for facts in analysis.facts.values()], outputs
    ), metas
