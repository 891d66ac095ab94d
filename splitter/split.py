"""The subgraphs of a Dynamo graph, and the module that calls them in turn."""

import dataclasses
import operator
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.frontend.eager_saving import EagerUse
from fusionbackend.lowering.frontend.recording import TensorMeta
from fusionbackend.lowering.frontend.subgraph import Lowered, NodesFailed, lower_subgraph
from fusionbackend.lowering.modes import KernelSettings, Mode, mode_restored
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.analysis import Analysis, Fallback, Memory, example_of
from fusionbackend.splitter.checkpoints import with_checkpoints_opened
from fusionbackend.splitter.data_assignments import restore_assignments
from fusionbackend.splitter.partition import partition
from fusionbackend.splitter.preparing.complex_pairs import with_complex_as_pairs
from fusionbackend.splitter.regions import with_regions_inlined
from fusionbackend.splitter.symbols import scalar_node, symbols_in
from fusionbackend.splitter.weight import heaviest

Runner = Callable[..., Sequence[Any]]


@dataclass
class Subgraph:
    """It is called with its `inputs`, a 0-d tensor for each of its `floats`, and the graph's symbols."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    floats: list[str]
    outputs: list[fx.Node]
    fallbacks: list[Fallback]
    settings: KernelSettings
    # None for a fallback subgraph.
    lowered: Lowered | None = None
    # Positions of the inputs and outputs that a later subgraph, or the user, may overwrite before backward.
    volatile_inputs: list[int] = field(default_factory=list)
    volatile_outputs: list[int] = field(default_factory=list)


class Split:
    def __init__(self, module: fx.GraphModule, graph: fx.Graph, analysis: Analysis) -> None:
        self._module = module
        self._graph = graph
        self._analysis = analysis
        self.symbols = tuple(analysis.sources.integers)
        while True:
            self.subgraphs = [self._bordered(nodes) for nodes in partition(analysis.facts)]
            failures = self._lower()
            if not failures:
                break
            for node, cause in failures.items():
                analysis.facts[node].fallback = Fallback.of(cause, analysis.facts[node].step.origin)

    def _bordered(self, nodes: list[fx.Node]) -> Subgraph:
        analysis, inside = self._analysis, set(nodes)
        used = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        names = {name for node in used if node in analysis.scalars for name in symbols_in(example_of(node))}

        def is_needed_outside(node: fx.Node) -> bool:
            return any(
                user not in inside and (user in analysis.facts or user.op == "output") for user in node.users
            )

        return Subgraph(
            nodes,
            inputs=[node for node in used if node not in analysis.scalars],
            floats=[name for name in analysis.sources.floats if name in names],
            outputs=list(filter(is_needed_outside, nodes)),
            fallbacks=[fallback for node in nodes if (fallback := analysis.facts[node].fallback)],
            settings=KernelSettings.under(analysis.facts[node].mode for node in nodes),
        )

    def _lower(self) -> dict[fx.Node, Unsupported]:
        """Lower each supported subgraph, and return the nodes that keep one from it."""
        analysis = self._analysis
        failures: dict[fx.Node, Unsupported] = {}
        written_later: set[Memory] = set()
        for subgraph in reversed(self.subgraphs):
            facts = [analysis.facts[node] for node in subgraph.nodes]
            if not subgraph.fallbacks:
                first_seen: dict[fx.Node, TensorMeta] = {}
                for fact in reversed(facts):
                    first_seen.update(fact.argument_metas)
                inputs = {node: first_seen[node] for node in subgraph.inputs}
                steps = [fact.step for fact in facts]
                try:
                    lowered = lower_subgraph(inputs, subgraph.floats, self.symbols, steps, subgraph.outputs)
                except NodesFailed as failed:
                    failures.update(failed.causes)
                    continue
                subgraph.lowered = lowered
                subgraph.volatile_inputs = self._volatile(
                    subgraph.inputs, lowered.eager_use_of_inputs, written_later
                )
                subgraph.volatile_outputs = self._volatile(
                    subgraph.outputs, lowered.eager_use_of_outputs, written_later
                )
            written_later.update(memory for fact in facts for memory in fact.writes)
        return failures

    def _volatile(self, nodes: Sequence[fx.Node], use: EagerUse, written_later: Set[Memory]) -> list[int]:
        """Backward may read an activation where eager reads a result computed from it.

        That is how a loss keeps no second copy of its logits. Autograd raises if the user writes to one.
        """

        def is_volatile(position: int, node: fx.Node) -> bool:
            memory, example = self._analysis.memory_of(node), example_of(node)
            if memory in written_later:
                return True
            if position in use.saved or not (memory.is_input or memory.is_output):
                return False
            is_activation = getattr(example, "requires_grad", False) and not memory.is_parameter
            return position in use.copied or not is_activation

        return [position for position, node in enumerate(nodes) if is_volatile(position, node)]

    def broken_checkpoints(self) -> dict[int, Fallback | None]:
        """The opened checkpoints that do not lie in one supported subgraph, with a fallback from inside."""
        homes: dict[int, Subgraph] = {}
        broken: dict[int, Fallback | None] = {}
        for subgraph in self.subgraphs:
            for fact in map(self._analysis.facts.__getitem__, subgraph.nodes):
                number = fact.step.checkpoint
                if number and (subgraph.fallbacks or homes.setdefault(number, subgraph) is not subgraph):
                    broken[number] = broken.get(number) or fact.fallback
        return broken

    def heavy_fallback(self, among: Callable[[fx.Node], bool] = lambda _: True) -> Fallback | None:
        """The costliest fallback, if much of the graph's work falls back without the user having asked."""
        facts = self._analysis.facts
        causes = {
            node: fact.fallback
            for node, fact in facts.items()
            if fact.fallback and fact.fallback.reason is not Reason.FORCED and among(node)
        }
        node = heaviest(self._module, facts, causes)
        return None if node is None else causes[node]

    def modes_of(self, subgraph: Subgraph) -> dict[fx.Node, Mode]:
        return {node: self._analysis.facts[node].mode for node in subgraph.nodes}

    def eager_runner(self, subgraph: Subgraph) -> Runner:
        """Runs a subgraph's own nodes, each in the grad mode and autocast state that it had."""
        analysis = self._analysis
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in subgraph.inputs}
        carriers = {name: graph.placeholder(f"float_{name}") for name in subgraph.floats}
        symbols = {name: graph.placeholder(f"symbol_{name}") for name in self.symbols}
        symbols |= {name: graph.call_method("item", (carrier,)) for name, carrier in carriers.items()}
        mode, switches = analysis.entry_mode, False
        for node in subgraph.nodes:
            if analysis.facts[node].mode != mode:
                graph.call_function(_as_function(analysis.facts[node].mode.switch_from, mode))
                mode, switches = analysis.facts[node].mode, True
            for argument in node.all_input_nodes:
                if argument not in copies:
                    copies[argument] = scalar_node(graph, example_of(argument), symbols)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in subgraph.outputs])
        run = fx.GraphModule(self._module, graph).forward

        def run_and_restore(*args: Any) -> Sequence[Any]:
            with mode_restored():
                return run(*args)

        return run_and_restore if switches else run

    def stitch(self, runners: Sequence[Runner]) -> Callable[..., Any]:
        """The whole graph as one function, given a runner for each subgraph."""
        analysis, sources = self._analysis, self._analysis.sources
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {}
        for node in self._graph.nodes:
            if node.op == "placeholder":
                copies[node] = graph.placeholder(node.name)
            elif node.op == "get_attr":
                copies[node] = graph.get_attr(node.target)
        symbols = {
            name: graph.call_method(method, (copies[node], *args)) if method else copies[node]
            for name, (node, method, args) in sources.integers.items()
        }
        for subgraph, runner in zip(self.subgraphs, runners, strict=True):
            inputs = [*subgraph.inputs, *(sources.floats[name] for name in subgraph.floats)]
            call = graph.call_function(
                _as_function(runner), (*(copies[n] for n in inputs), *symbols.values())
            )
            for position, node in enumerate(subgraph.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, position))
        if analysis.exit_mode != analysis.entry_mode:
            graph.call_function(_as_function(analysis.exit_mode.switch_from, analysis.entry_mode))
        (output,) = self._graph.find_nodes(op="output")
        for node in output.all_input_nodes:
            if node not in copies:
                for name in symbols_in(example_of(node)) - set(symbols):
                    symbols[name] = graph.call_method("item", (copies[sources.floats[name]],))
                copies[node] = scalar_node(graph, example_of(node), symbols)
        graph.output(fx.node.map_arg(output.args[0], copies.__getitem__))
        return fx.GraphModule(self._module, graph).forward


def _as_function(target: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """FX can only call plain functions."""

    def run(*args: Any) -> Any:
        return target(*bound, *args)

    return run


@with_complex_as_pairs
def split_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], forced_out: Set[str] = frozenset()
) -> Split:
    """`forced_out` names ops that are to fall back even if they lower."""
    module = with_regions_inlined(module)
    fake_mode = torch_internals.fake_mode_of([example_of(node) for node in module.graph.nodes])
    closed: dict[int, Fallback | None] = {}
    while True:
        graph = with_checkpoints_opened(module, closed)
        restore_assignments(graph)
        _attach_examples(graph, example_inputs)
        analysis = Analysis(module, graph, fake_mode, forced_out)
        for node, fact in analysis.facts.items():
            if inner := closed.get(node.meta.get("closed_checkpoint", 0)):
                detail = f"{inner.detail}, so the activation checkpoint around it runs in eager"
                fact.fallback = dataclasses.replace(inner, detail=detail)
        split = Split(module, graph, analysis)
        broken = split.broken_checkpoints()
        if not broken:
            return split
        closed |= broken


def _attach_examples(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    """Dynamo's fake inputs have lived through the graph; the given ones tell how they started."""
    for node, given in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        example = node.meta.setdefault("example_value", given)
        if isinstance(example, torch.Tensor) and example.requires_grad and not given.requires_grad:
            node.meta["example_value"] = example.detach()
