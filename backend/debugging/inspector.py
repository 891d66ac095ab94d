"""One subgraph's nodes as things to run alone: for repros, and to find the op at which a fault starts."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.debugging import accuracy
from fusionbackend.debugging.excerpt import Excerpt, excerpt_of, require_source
from fusionbackend.debugging.repro_writer import write_repro
from fusionbackend.executors import Region
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.trees import map_leaves
from fusionbackend.options import Options
from fusionbackend.splitter import Split, Subgraph, origin_of
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.symbols import scalar_value

Values = dict[fx.Node, Any]


class Inspector:
    def __init__(self, split: Split, subgraph: Subgraph, name: str, options: Options) -> None:
        self.nodes = subgraph.nodes
        self._subgraph = subgraph
        self._symbols = subgraph.symbols
        self._modes = split.modes_of(subgraph)
        self._name = name
        self._options = options

    def examples(self) -> Values:
        return {other: example_of(other) for node in self.nodes for other in (node, *node.all_input_nodes)}

    def values_at_start(self, arguments: Sequence[Any]) -> Values:
        """Real inputs and numbers, and Dynamo's examples for the rest."""
        subgraph = self._subgraph
        scalars = arguments[len(subgraph.inputs) :]
        floats = {name: x.item() for name, x in zip(subgraph.floats, scalars)}
        symbols = dict(zip(self._symbols, scalars[len(subgraph.floats) :])) | floats
        values = self.examples() | dict(zip(subgraph.inputs, arguments))
        numbers = (node for node in values if node not in self._modes and node not in subgraph.inputs)
        return values | {node: scalar_value(values[node], symbols) for node in numbers}

    def real_values(self, arguments: Sequence[Any]) -> Values:
        """Every node's result in eager, without its history. The arguments are left alone."""
        require_source(self.nodes)
        values = self.values_at_start(accuracy.writable_copies(arguments))
        with mode_restored(), accuracy.random_state_kept(arguments):
            for node, mode in self._modes.items():
                mode.switch_from(Mode.current())
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                call = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                values[node] = call(*args, **kwargs)
        return map_leaves(
            values, lambda x: x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
        )

    def nodes_of(self, region: Region) -> list[fx.Node]:
        origins = {node.origin for node in region.nodes}
        return [node for node in self.nodes if origin_of(node) in origins and not self._is_item(node)]

    def write_repro(self, detail: str, nodes: Sequence[fx.Node], values: Values) -> str:
        return str(write_repro(self._name + detail, excerpt_of(nodes, self._modes, values), self._options))

    def first_wrong_alone(
        self, nodes: Sequence[fx.Node], values: Values, backward: bool, backend: Callable[..., Any]
    ) -> tuple[fx.Node, accuracy.Difference] | None:
        """The first node, in the order of the pass, that is wrong when it is compiled by itself."""
        for node, excerpt in self._distinct(list(reversed(nodes)) if backward else nodes, values):
            function, inputs = excerpt.load(), excerpt.inputs
            if accuracy.is_random(function, inputs):
                continue
            cotangents = accuracy.cotangents_for(function, inputs) if backward else None
            compiled = torch.compile(function, backend=backend, dynamic=False)
            difference = accuracy.worst(accuracy.compare(compiled, function, inputs, cotangents))
            if difference and difference.is_fault:
                return node, difference
        return None

    def _distinct(self, nodes: Sequence[fx.Node], values: Values) -> Iterator[tuple[fx.Node, Excerpt]]:
        seen = set()
        for node in (node for node in nodes if not self._is_item(node)):
            excerpt = excerpt_of([node], self._modes, values)
            layouts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in excerpt.inputs]
            key = (tuple(line.partition("  # ")[0] for line in excerpt.source.splitlines()), *layouts)
            if key not in seen:
                seen.add(key)
                yield node, excerpt

    def _is_item(self, node: fx.Node) -> bool:
        source = node.args[0] if node.target is operator.getitem else None
        return isinstance(source, fx.Node) and isinstance(example_of(source), tuple | list)
