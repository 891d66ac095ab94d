"""Activation checkpoints, which Dynamo hands over as calls of a nested graph."""

import operator
from collections.abc import Collection
from typing import Any

from torch import fx
from torch.utils import checkpoint as torch_checkpoint

from fusionbackend.lowering import torch_internals


def with_checkpoints_opened(module: fx.GraphModule, keep_closed: Collection[int]) -> fx.Graph:
    """A copy of the graph with each checkpoint's nodes in place of its call, numbered in `meta`.

    One that stays closed becomes a call of torch's own checkpoint, since Dynamo's form keeps
    every activation when it is run eagerly.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    count = 0
    for node in module.graph.nodes:
        if node.target is operator.getitem and isinstance(copies.get(node.args[0]), tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
            continue
        if not torch_internals.is_checkpoint(node.target):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        count += 1
        body = module.get_submodule(node.args[0].target)
        assert isinstance(body, fx.GraphModule)
        if count in keep_closed or not _can_open(node, body):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target, copies[node].kwargs = checkpoint, {}
            copies[node].meta["closed_checkpoint"] = count
            continue
        arguments = fx.node.map_arg(node.args[1:], copies.__getitem__)
        inner: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
        outer = set(inner)
        copies[node] = graph.graph_copy(body.graph, inner)
        for original, copy in inner.items():
            if original not in outer:
                copy.meta["checkpoint"] = count
    return graph


def _can_open(call: fx.Node, body: fx.GraphModule) -> bool:
    self_contained = not any(node.op in ("get_attr", "call_module") for node in body.graph.nodes)
    unpacked = all(user.target is operator.getitem for user in call.users)
    return self_contained and unpacked and torch_internals.checkpoint_context(body) is None


def checkpoint(body: fx.GraphModule, *args: Any) -> Any:
    context = torch_internals.checkpoint_context(body) or torch_checkpoint.noop_context_fn
    return torch_checkpoint.checkpoint(body, *args, use_reentrant=False, context_fn=context)
