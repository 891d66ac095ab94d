"""The subgraphs of a Dynamo graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.frontend.eager_saving import EagerUse
from fusionbackend.lowering.frontend.stepping import NodesFailed
from fusionbackend.lowering.frontend.subgraph import lower_subgraph
from fusionbackend.lowering.ir import Scope
from fusionbackend.lowering.modes import KernelSettings, Mode
from fusionbackend.lowering.prims.foreign import Callee
from fusionbackend.lowering.recording.flex_attention import HasKernel, guard_sizes
from fusionbackend.lowering.recording.records import TensorMeta
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter import stitching
from fusionbackend.splitter.analysis import Analysis, Shared
from fusionbackend.splitter.checkpoints import Checkpoint
from fusionbackend.splitter.facts import Fallback, Memory, example_of
from fusionbackend.splitter.partition import partition
from fusionbackend.splitter.preparing.complex_pairs import as_pairs, has_complex
from fusionbackend.splitter.preparing.data_assignments import restore_assignments
from fusionbackend.splitter.preparing.numbers import carry_floats
from fusionbackend.splitter.preparing.opening import opened
from fusionbackend.splitter.preparing.subclasses import has_wrappers, unwrapped
from fusionbackend.splitter.preparing.vmaps import close_vmaps
from fusionbackend.splitter.stitching import Runner, Subgraph
from fusionbackend.splitter.symbols import symbols_in
from fusionbackend.splitter.weight import heaviest, ops_in, work_of

# Makes a rewritten graph's function take and give what the graph did before.
Border = Callable[[Callable[..., Any]], Callable[..., Any]]
# Each restates a whole graph or none of it. In that case each op on such a tensor falls back.
_TO_PLAIN_TENSORS = [(has_wrappers, unwrapped), (has_complex, as_pairs)]


class Split:
    def __init__(
        self, module: torch.nn.Module, graph: fx.Graph, analysis: Analysis, borders: Sequence[Border]
    ) -> None:
        self._borders = borders
        self._module = module
        self._graph = graph
        self._analysis = analysis
        while True:
            self._cut()
            failures = self._lower()
            if not failures:
                break
            for node, cause in failures.items():
                analysis.facts[node].fall_back(cause)

    def _cut(self) -> None:
        """Torch's own checkpoint runs the subgraphs of one that holds a fallback, and frees what they save.

        It could not follow a selective policy through them, and would repeat collectives that other ranks may
        not. In those cases each subgraph is a checkpoint by itself.
        """
        analysis = self._analysis
        broken, communicating = set[Any](), set[Any]()
        for node, facts in analysis.facts.items():
            calls = facts.step.recording.foreign_calls if facts.step.recording else []
            broken.add(facts.fallback and node.meta.get("checkpoint"))
            communicating.add(
                any(x.callee is Callee.COLLECTIVE for x in calls) and node.meta.get("checkpoint")
            )
        may_rerun = analysis.entry_mode.grad_enabled
        apart = {each for each in broken - communicating if each and not each.is_selective and may_rerun}
        for node, facts in analysis.facts.items():
            if node.meta.get("checkpoint") in apart:
                facts.step.scope = Scope()
        self.subgraphs: list[Subgraph] = []
        symbols = tuple(analysis.sources.integers)
        for nodes in partition(analysis.facts, apart):
            inside = nodes[0].meta.get("checkpoint")
            self.subgraphs.append(self._bordered(nodes, symbols, inside if inside in apart else None))
            symbols += self.subgraphs[-1].found

    def _bordered(
        self, nodes: list[fx.Node], symbols: tuple[str, ...], rerun_by: Checkpoint | None
    ) -> Subgraph:
        analysis, sources, inside = self._analysis, self._analysis.sources, set(nodes)
        used = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        names = {name for node in used if node in analysis.scalars for name in symbols_in(example_of(node))}

        def is_needed_outside(node: fx.Node) -> bool:
            users = (user for user in node.users if user not in inside and node not in analysis.scalars)
            return "carries" in node.meta or any(
                user in analysis.facts or user.op == "output" for user in users
            )

        return Subgraph(
            nodes,
            inputs=[node for node in used if node not in analysis.scalars],
            floats=[name for name, node in sources.floats.items() if name in names and node not in inside],
            symbols=symbols,
            outputs=list(filter(is_needed_outside, nodes)),
            found=tuple(name for node in nodes for name in sources.finders.get(node, ())),
            fallbacks=[
                dataclasses.replace(fallback, work=work_of(self._module, [node]))
                for node in nodes
                if (fallback := analysis.facts[node].fallback)
            ],
            settings=KernelSettings.under(analysis.facts[node].mode for node in nodes),
            rerun_by=rerun_by,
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
                # The others are the graphs of nested calls.
                subgraph.inputs = [node for node in subgraph.inputs if node in first_seen]
                inputs = {node: first_seen[node] for node in subgraph.inputs}
                steps = [fact.step for fact in facts]
                try:
                    lowered = lower_subgraph(
                        inputs, subgraph.floats, subgraph.symbols, steps, subgraph.outputs
                    )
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

    def failed_regions(self) -> set[object]:
        """The repeated regions that fall back, and whose ops would do better one by one."""
        facts = self._analysis.facts
        return {node.meta["region"] for node in facts if "region" in node.meta and facts[node].fallback}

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

    def size_of(self, subgraph: Subgraph) -> tuple[int, int]:
        """The number of its ops, and their work."""
        return len(ops_in(self._module, subgraph.nodes)), work_of(self._module, subgraph.nodes)

    def modes_of(self, subgraph: Subgraph) -> dict[fx.Node, Mode]:
        return {node: self._analysis.facts[node].mode for node in subgraph.nodes}

    def eager_runner(self, subgraph: Subgraph) -> Runner:
        return stitching.eager_runner(self._module, self._analysis, subgraph)

    def stitch(self, runners: Sequence[Runner]) -> Callable[..., Any]:
        """The whole graph as one function, given a runner for each subgraph."""
        run = stitching.stitch(
            self._module, self._graph, self._analysis, list(zip(self.subgraphs, runners, strict=True))
        )
        return functools.reduce(lambda inner, around: around(inner), reversed(self._borders), run)


def split_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], forced_out: Set[str], has_kernel: HasKernel
) -> Split:
    """`forced_out` names ops that are to fall back even if they lower."""
    fake_mode = torch_internals.fake_mode_of([example_of(node) for node in module.graph.nodes])
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    for each in graphs:
        guard_sizes(each)
    rewrites = [rewrite for applies, rewrite in _TO_PLAIN_TENSORS if any(map(applies, graphs))]
    unshared: set[object] = set()
    while True:
        # Those rewrites do not look into nested graphs.
        root, graph = opened(module, None if rewrites else unshared)
        restore_assignments(graph)
        _attach_examples(graph, example_inputs)
        if not rewrites:
            close_vmaps(root, graph)
        carry_floats(graph)
        borders, refusals = [], []
        for rewrite in rewrites:
            try:
                graph, border = rewrite(graph, fake_mode)
                borders.append(border)
            except Unsupported as cause:
                refusals.append(cause.detail)
        analysis = Analysis(root, graph, Shared(graph, fake_mode, forced_out, has_kernel))
        for facts in analysis.facts.values():
            if refusals and facts.fallback and facts.fallback.reason is Reason.UNSUPPORTED_TENSOR:
                detail = f"{facts.fallback.detail}, and cannot be taken apart: {refusals[0]}"
                facts.fallback = dataclasses.replace(facts.fallback, detail=detail)
        split = Split(root, graph, analysis, borders)
        if not (failed := split.failed_regions()):
            return split
        unshared |= failed


def _attach_examples(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    """Dynamo's fake inputs have lived through the graph; the given ones tell how they started."""
    for node, given in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        example = node.meta.setdefault("example_value", given)
        if not isinstance(given, (torch.Tensor, int, float, *SYMBOLIC)):
            node.meta["object"] = given
        if isinstance(example, torch.Tensor) and example.requires_grad and not given.requires_grad:
            node.meta["example_value"] = example.detach()
