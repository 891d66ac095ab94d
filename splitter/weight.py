"""Estimates the work of a graph's nodes, and whether so much falls back that Inductor should have it."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.trees import leaves

# An op's cost is the bytes that it moves in eager, and this many more for its launch.
_LAUNCH_BYTES = 16 << 10
# Below this, nobody would notice the gain next to the time of a second compile.
_LEAST_HEAVY_BYTES = 4 << 20
_HEAVY_SHARE = 1 / 3


def heaviest(
    module: torch.nn.Module, nodes: Iterable[fx.Node], in_eager: Iterable[fx.Node]
) -> fx.Node | None:
    """The costliest of the nodes that run `in_eager`, if together those are a heavy part of all `nodes`."""
    costs = {node: _weight(module, node) for node in in_eager}
    if not costs:
        return None
    share = sum(costs.values())
    whole = share + sum(_weight(module, node) for node in nodes if node not in costs)
    return (
        max(costs, key=costs.__getitem__) if share >= max(_LEAST_HEAVY_BYTES, _HEAVY_SHARE * whole) else None
    )


def work_of(module: torch.nn.Module, nodes: Iterable[fx.Node]) -> int:
    """The bytes that they move in eager, at the sizes of compile time."""
    return sum(map(_cost, ops_in(module, nodes)))


def ops_in(module: torch.nn.Module, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The calls among the nodes, with those of a nested graph in place of the call that runs it."""
    ops = []
    for node in (node for node in nodes if node.op.startswith("call_")):
        holders = [x for x in node.all_input_nodes if x.op == "get_attr"] + [node] * (
            node.op == "call_module"
        )
        attributes = (operator.attrgetter(str(x.target))(module) for x in holders)
        bodies = [each for each in attributes if isinstance(each, fx.GraphModule)]
        if bodies and not torch_internals.is_flex_attention(node.target):
            ops += [inner for body in bodies for inner in ops_in(body, body.graph.nodes)]
        else:
            ops.append(node)
    return ops


def _weight(module: torch.nn.Module, node: fx.Node) -> float:
    """In eager, flex attention stores every score, so it is heavy at any size."""
    is_flex = any(torch_internals.is_flex_attention(op.target) for op in ops_in(module, [node]))
    return float("inf") if is_flex else work_of(module, [node])


def _cost(node: fx.Node) -> int:
    sources = [each.meta.get("example_value") for each in node.all_input_nodes]
    if node.target is operator.getitem and sources and isinstance(sources[0], tuple | list):
        return 0  # Reading the whole list for each item would take quadratic time.
    read, written = _by_memory(sources), _by_memory([node.meta.get("example_value")])
    is_view = written.keys() <= read.keys() and not str(node.target).endswith("_")
    return 0 if is_view else _LAUNCH_BYTES + sum(read.values()) + sum(written.values())


def _by_memory(examples: Iterable[Any]) -> Mapping[int, int]:
    """The bytes of the tensors among some examples."""
    return {
        torch_internals.memory_identity(x): (torch_internals.seen_value(x.numel()) or 0) * x.element_size()
        for x in leaves(list(examples), torch.Tensor)
    }
