"""Puts the nodes of nested graphs in place of their calls, where nothing is lost by that."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.splitter.checkpoints import Checkpoint, checkpoint
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.preparing import functions


def call_region(body: fx.GraphModule, *args: Any) -> Any:
    """A `nested_compile_region`, in a form that autograd can differentiate."""
    return body(*args)


def opened(module: fx.GraphModule, unshared: Collection[object] | None) -> tuple[torch.nn.Module, fx.Graph]:
    """A copy of the graph, and what holds its attributes.

    A region that is called more than once stays a call, unless it is among the `unshared`, or that is None.
    """
    opener = _Opener(_Common(module, unshared))
    opener.graph.output(opener.copy(module, None, None))
    functions.hoist_hooks(opener.graph)
    return opener.root, opener.graph


class _Common:
    """What the copies of all the graphs in a module share."""

    def __init__(self, module: fx.GraphModule, unshared: Collection[object] | None) -> None:
        self.regions = {
            node: _identity(_attribute(each, node.all_input_nodes[0]))
            for each in module.modules()
            if isinstance(each, fx.GraphModule)
            for node in each.graph.nodes
            if torch_internals.higher_order_name(node.target) == "invoke_subgraph"
        }
        calls = Counter(self.regions.values())
        self.shared = {
            region
            for region, count in calls.items()
            if count > 1 and unshared is not None and region not in unshared
        }
        self.checkpoints = 0
        self._bodies: dict[object, fx.GraphModule] = {}

    def body(self, module: fx.GraphModule, key: object) -> fx.GraphModule:
        """A graph that stays nested, with those inside it opened."""
        if key not in self._bodies:
            self._bodies[key] = module
            if any(torch_internals.higher_order_name(node.target) for node in module.graph.nodes):
                opener = _Opener(self)
                opener.graph.output(opener.copy(module, None, None))
                functions.hoist_hooks(opener.graph)
                self._bodies[key] = fx.GraphModule(opener.root, opener.graph)
                self._bodies[key].meta = module.meta
        return self._bodies[key]


class _Opener:
    def __init__(self, common: _Common) -> None:
        self.root, self.graph = torch.nn.Module(), fx.Graph()
        self._common = common
        self._attributes = 0

    def copy(self, module: fx.GraphModule, arguments: Sequence[Any] | None, inside: Checkpoint | None) -> Any:
        """Add a module's nodes, and return what it returns. Without `arguments` its inputs become ours."""
        *nodes, output = module.graph.nodes
        copies: dict[fx.Node, Any] = {}
        # Where Dynamo moves a hook, it may leave an input behind its first use.
        inputs = [node for node in nodes if node.op == "placeholder"]
        given = [self.graph.node_copy(node) for node in inputs] if arguments is None else arguments
        copies.update(zip(inputs, given, strict=True))
        for node in (node for node in nodes if node not in copies and not _is_unused_result(node)):
            if node.target is operator.getitem and isinstance(copies.get(node.args[0]), tuple | list):
                copies[node] = copies[node.args[0]][node.args[1]]
            elif node.op == "get_attr" and isinstance(found := _attribute(module, node), fx.GraphModule):
                copies[node] = found
            elif (results := self._open(node, copies, inside)) is not None:
                copies[node] = results
            else:
                copies[node] = self._copy_node(module, node, copies, inside)
        return fx.node.map_arg(output.args[0], copies.__getitem__)

    def _open(self, node: fx.Node, copies: dict[fx.Node, Any], inside: Checkpoint | None) -> Any:
        """The results of a higher-order op, or None if it stays a call."""
        name = torch_internals.higher_order_name(node.target)
        if name not in (
            "tag_activation_checkpoint",
            "invoke_subgraph",
            "autograd_function_apply",
            "register_hook",
        ):
            return None
        args: Any = fx.node.map_arg(node.args, copies.__getitem__)
        if name == "register_hook":
            return functions.hooked(self.graph, node, args, inside)
        if name == "invoke_subgraph":
            # A selective checkpoint decides for each op.
            is_shared = self._common.regions[node] in self._common.shared and not (
                inside and inside.is_selective
            )
            return None if is_shared else self.copy(args[0], args[2:], inside)
        if name == "tag_activation_checkpoint":
            self._common.checkpoints += 1
            own = Checkpoint.of(args[0], self._common.checkpoints)
            return own and self.copy(args[0], args[1:], inside or own)
        if not functions.can_open(node, args[0], args[2:]):
            return None
        results, saved = self.copy(args[0], args[2:], inside)
        results, replaced = functions.with_backward(self.graph, node, args, results, saved, inside)
        copies.update(
            {key: replaced[x] for key, x in copies.items() if isinstance(x, fx.Node) and x in replaced}
        )
        return results

    def _copy_node(
        self, module: fx.GraphModule, node: fx.Node, copies: dict[fx.Node, Any], inside: Checkpoint | None
    ) -> fx.Node:
        name = torch_internals.higher_order_name(node.target)

        def argument(given: fx.Node) -> Any:
            if not isinstance(body := copies[given], fx.GraphModule):
                return body
            key = self._common.regions.get(node, body)
            return self.graph.get_attr(self._hold(self._common.body(body, key)))

        copy = self.graph.node_copy(node, argument)
        copy.meta["checkpoint"] = inside
        if node.op in ("get_attr", "call_module"):
            copy.target = self._hold(_attribute(module, node))
        elif name == "invoke_subgraph":
            copy.meta["region"] = self._common.regions[node]
            copy.target, copy.args = call_region, (copy.args[0], *copy.args[2:])
        elif (
            name == "tag_activation_checkpoint"
        ):  # Dynamo's form keeps every activation when it is run eagerly.
            copy.target, copy.kwargs = checkpoint, {}
        return copy

    def _hold(self, value: Any) -> str:
        self._attributes += 1
        setattr(self.root, name := f"attribute_{self._attributes}", value)
        return name


def _is_unused_result(node: fx.Node) -> bool:
    """Dynamo in torch 2.10 may pick a result that a repeated region does not have."""
    if node.target is not operator.getitem or node.users or not isinstance(source := node.args[0], fx.Node):
        return False
    return torch_internals.higher_order_name(source.target) == "invoke_subgraph"


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _identity(region: fx.GraphModule) -> object:
    """Dynamo does not always notice that it has traced the same region before."""
    examples = map(example_of, region.graph.find_nodes(op="placeholder"))
    return functions.text_of(region), *(
        str((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x) for x in examples
    )
