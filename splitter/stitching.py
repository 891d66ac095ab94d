"""The functions that run a split graph: one for a subgraph in eager, and one that calls all in turn."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.modes import KernelSettings, mode_restored
from fusionbackend.splitter.analysis import Analysis
from fusionbackend.splitter.checkpoints import Checkpoint, checkpoint
from fusionbackend.splitter.facts import Fallback, example_of
from fusionbackend.splitter.symbols import scalar_node, symbols_in

Runner = Callable[..., Sequence[Any]]
# A node of the graph, or the name of a symbol.
_Key = fx.Node | str


@dataclass
class Subgraph:
    """It is called with its `inputs`, a 0-d tensor for each of its `floats`, and its `symbols`.

    It returns its `outputs`, and then the sizes that it has `found` in its data.
    """

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    floats: list[str]
    symbols: tuple[str, ...]
    outputs: list[fx.Node]
    found: tuple[str, ...]
    fallbacks: list[Fallback]
    settings: KernelSettings
    # The activation checkpoint that runs it again in backward, together with its neighbours.
    rerun_by: Checkpoint | None
    # None for a fallback subgraph.
    lowered: Lowered | None = None
    # Positions of the inputs and outputs that a later subgraph, or the user, may overwrite before backward.
    volatile_inputs: list[int] = field(default_factory=list)
    volatile_outputs: list[int] = field(default_factory=list)


def eager_runner(module: torch.nn.Module, analysis: Analysis, subgraph: Subgraph) -> Runner:
    """Runs a subgraph's own nodes, each in the grad mode and autocast state that it had."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in subgraph.inputs}
    carriers = {name: graph.placeholder(f"float_{name}") for name in subgraph.floats}
    symbols = {name: graph.placeholder(f"symbol_{name}") for name in subgraph.symbols}
    symbols |= {name: graph.call_method("item", (carrier,)) for name, carrier in carriers.items()}
    mode, switches = analysis.entry_mode, False
    for node in subgraph.nodes:
        if analysis.facts[node].mode != mode:
            graph.call_function(_as_function(analysis.facts[node].mode.switch_from, mode))
            mode, switches = analysis.facts[node].mode, True
        for argument in (x for x in node.all_input_nodes if x not in copies):
            is_number = argument in analysis.scalars
            copies[argument] = (
                scalar_node(graph, example_of(argument), symbols) if is_number else graph.node_copy(argument)
            )
        copies[node] = graph.node_copy(node, copies.__getitem__)
        for name, read in analysis.sources.finders.get(node, {}).items():
            symbols[name] = graph.call_function(_as_function(read), (copies[node],))
        if "carries" in node.meta:
            symbols[node.meta["carries"]] = graph.call_method("item", (copies[node],))
    graph.output([*(copies[node] for node in subgraph.outputs), *(symbols[name] for name in subgraph.found)])
    run = fx.GraphModule(module, graph).forward

    def run_and_restore(*args: Any) -> Sequence[Any]:
        with mode_restored():
            return run(*args)

    return run_and_restore if switches else run


@dataclass
class _Call:
    run: Runner
    takes: list[_Key]
    gives: list[_Key]

    def add_to(self, graph: fx.Graph, values: dict[_Key, Any]) -> None:
        call = graph.call_function(_as_function(self.run), tuple(values[key] for key in self.takes))
        values.update(
            (key, graph.call_function(operator.getitem, (call, i))) for i, key in enumerate(self.gives)
        )


def _checkpointed(calls: Sequence[_Call]) -> _Call:
    gives = [key for call in calls for key in call.gives]
    takes = list({key: None for call in calls for key in call.takes if key not in gives})
    graph = fx.Graph()
    values: dict[_Key, Any] = {key: graph.placeholder(f"given_{i}") for i, key in enumerate(takes)}
    for call in calls:
        call.add_to(graph, values)
    graph.output([values[key] for key in gives])
    return _Call(_as_function(checkpoint, fx.GraphModule({}, graph).forward), takes, gives)


def stitch(
    module: torch.nn.Module, whole: fx.Graph, analysis: Analysis, parts: Sequence[tuple[Subgraph, Runner]]
) -> Callable[..., Any]:
    sources, graph = analysis.sources, fx.Graph()
    values: dict[Any, Any] = {
        node: graph.placeholder(node.name) for node in whole.find_nodes(op="placeholder")
    }
    values |= {node: graph.get_attr(str(node.target)) for node in whole.find_nodes(op="get_attr")}
    for name, (node, method, args) in sources.integers.items():
        values[name] = graph.call_method(method, (values[node], *args)) if method else values[node]
    for rerun_by, group in itertools.groupby(parts, lambda part: part[0].rerun_by):
        calls = [
            _Call(
                run,
                [*x.inputs, *map(sources.floats.__getitem__, x.floats), *x.symbols],
                [*x.outputs, *x.found],
            )
            for x, run in group
        ]
        for call in [_checkpointed(calls)] if rerun_by else calls:
            call.add_to(graph, values)
    if analysis.exit_mode != analysis.entry_mode:
        graph.call_function(_as_function(analysis.exit_mode.switch_from, analysis.entry_mode))
    output = whole.output_node()
    for node in (node for node in output.all_input_nodes if node not in values):
        for name in symbols_in(example_of(node)) - set(values):
            values[name] = graph.call_method("item", (values[sources.floats[name]],))
        values[node] = scalar_node(graph, example_of(node), values)
    graph.output(fx.node.map_arg(output.args[0], values.__getitem__))
    whole_module = fx.GraphModule(module, graph)
    # An optimizer's tensors are attributes, and a module finds its parameters and buffers slowly.
    for named in (whole_module.named_parameters, whole_module.named_buffers):
        vars(whole_module).update(named(recurse=False, remove_duplicate=False))
    return whole_module.forward


def _as_function(target: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """FX can only call plain functions."""

    def run(*args: Any) -> Any:
        return target(*bound, *args)

    return run
