"""An `autograd.Function` or a hook as forward's plain nodes, and then one node that attaches its backward."""

from __future__ import annotations

import dataclasses
import linecache
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.recording.as_eager.eager_forms import function_for
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.checkpoints import Checkpoint
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.origins import origin_of


@dataclass(frozen=True)
class AttachBackward:
    """Takes a function's results, its inputs and what it saved, and returns the results with its backward."""

    # It takes the cotangents and the saved values. Equal ones share a recording.
    backward: fx.GraphModule = field(compare=False)
    code: object
    # For each of its cotangents, the position of the result. None if it has no use for one.
    cotangents: tuple[int | None, ...]
    constant_results: tuple[int, ...] = ()
    # For each saved value that is a result, the position of that.
    saved_results: tuple[int | None, ...] = ()
    # The saved values that went through `save_for_backward`.
    checked: tuple[int, ...] = ()
    # Whether it saves a value that forward computed, and that has no history.
    has_constants: bool = False
    is_recorded: bool = False
    __name__ = "apply"

    def __call__(self, results: Sequence[Tensor], inputs: Sequence[Any], saved: Sequence[Any]) -> Any:
        return _Function.apply(self, results, saved, *inputs)

    @property
    def recorded_form(self) -> AttachBackward:
        return dataclasses.replace(self, is_recorded=True)

    def gradients(self, cotangents: Sequence[Any], saved: Sequence[Any]) -> Any:
        run = InEagerForms(self.backward).run if self.is_recorded else self.backward
        return run(
            *(None if position is None else cotangents[position] for position in self.cotangents), *saved
        )


class InEagerForms(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return function_for(target)(*args, **kwargs)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: AttachBackward, results: Any, saved: Any, *inputs: Any) -> Any:
        outputs = tuple(result.detach() for result in results)
        saved = [
            x if position is None else outputs[position] for x, position in zip(saved, call.saved_results)
        ]
        ctx.save_for_backward(*(saved[position] for position in call.checked))
        ctx.call, ctx.unchecked = call, [None if i in call.checked else x for i, x in enumerate(saved)]
        ctx.mark_non_differentiable(*(outputs[position] for position in call.constant_results))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        checked = dict(zip(ctx.call.checked, ctx.saved_tensors))
        gradients = ctx.call.gradients(cotangents, [checked.get(i, x) for i, x in enumerate(ctx.unchecked)])
        return None, None, None, *(gradients if isinstance(gradients, tuple | list) else [gradients])


def can_open(call: fx.Node, forward: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """An input that is marked dirty takes its new history by a new name, so it must have no other."""
    if "saved_for_backward_idx" not in call.kwargs:  # Before torch 2.11 it has another form.
        return False
    given = dict(zip(forward.graph.find_nodes(op="placeholder"), inputs))
    results: Any = forward.graph.output_node().args[0]
    dirty: Any = call.kwargs.get("dirty_idx", ())
    return all(_has_one_name(given.get(results[0][position])) for position in dirty)


def _has_one_name(node: fx.Node | None) -> bool:
    if node is None or node.op == "placeholder":
        return False
    memory = torch_internals.memory_identity(example_of(node))
    others = (x for x in (*node.users, *node.all_input_nodes) if _is_tensor(x))
    return all(torch_internals.memory_identity(example_of(x)) != memory for x in others)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(example_of(value), Tensor)


def with_backward(
    graph: fx.Graph, call: fx.Node, args: Any, results: Any, saved: Any, inside: Checkpoint | None
) -> tuple[Any, dict[fx.Node, fx.Node]]:
    """The results with the function's backward, and for each input that is marked dirty, its result."""
    _, backward, *inputs = args
    is_single, options = isinstance(results, fx.Node), dict[str, Any](call.kwargs)
    results = [results] if is_single else list(results)
    # Dynamo adds some saved values to the results.
    wanted = {user.args[1] for user in call.users if user.users} | set(options.get("dirty_idx", ()))
    given = [
        position
        for position, (result, cotangent) in enumerate(
            zip(results, backward.graph.find_nodes(op="placeholder"))
        )
        if _is_tensor(result) and (is_single or position in wanted or cotangent.users)
    ]
    tensors = [results[position] for position in given]
    constants = (x for x in saved if _is_tensor(x) and x not in tensors and x not in inputs)
    target = AttachBackward(
        _following_grad_mode(backward),
        text_of(backward),
        tuple(given.index(i) if i in given else None for i in range(len(results))),
        tuple(given.index(i) for i in options["non_differentiable_idx"] if i in given),
        tuple(tensors.index(x) if x in tensors and x not in inputs else None for x in saved),
        tuple(i for i in options["saved_for_backward_idx"] if _is_tensor(saved[i])),
        any(example_of(x).is_floating_point() for x in constants),
    )
    items = dict(zip(given, _attach(graph, call, target, tensors, inputs, saved, inside)))
    # Torch 2.11 writes a hook as a function, and would run a tensor's hooks in the reverse order.
    if list(items) == [0] and ".register_hook(" in _line_of(call) and tensors[0].target == "view_as":
        items[0].meta["is_hooked"] = True
        items[0].all_input_nodes[0].update_arg(0, tensors[0].all_input_nodes)
        graph.erase_node(tensors[0])
    replaced = {results[position]: items[position] for position in options.get("dirty_idx", ())}
    return items[0] if is_single else [items.get(i, result) for i, result in enumerate(results)], replaced


def _line_of(node: fx.Node) -> str:
    origin = origin_of(node)
    return linecache.getline(origin.file, origin.line)


def hooked(graph: fx.Graph, call: fx.Node, args: Any, inside: Checkpoint | None) -> fx.Node:
    tensor, hook, *captured = args
    count = len(captured)
    target = AttachBackward(hook, text_of(hook), (0,), (), (None,) * count, has_constants=bool(count))
    (result,) = _attach(graph, call, target, [tensor], [tensor], captured, inside)
    result.meta["is_hooked"] = True
    return result


def hoist_hooks(graph: fx.Graph) -> None:
    """Move each hook before all uses of its tensor, since it sees their gradients too.

    So a tensor's last hook comes first, and backward meets them in the order of their registration.
    """
    hooks = [node for node in graph.nodes if node.meta.get("is_hooked")]
    places = {node: index for index, node in enumerate(graph.nodes)} if hooks else {}
    for item in hooks:
        (call,) = item.all_input_nodes
        given, *captured = call.all_input_nodes
        tensor = given
        while tensor.meta.get("is_hooked"):
            tensor = tensor.all_input_nodes[0].all_input_nodes[0]
        first = min(tensor.users, key=places.__getitem__)
        is_late = any(places[x] >= places[first] for x in captured)
        if first is not call and (is_late or torch_internals.was_written(example_of(tensor))):
            raise Unsupported(
                "has a hook that cannot be moved to its tensor's first use", Reason.OWN_BACKWARD
            )
        item.replace_all_uses_with(given)
        tensor.replace_all_uses_with(item)
        call.replace_input_with(item if given is tensor else given, tensor)
        if first is not call:
            first.prepend(call)
            call.append(item)
            call.meta["checkpoint"] = item.meta["checkpoint"] = tensor.meta.get("checkpoint")
            places[call] = places[item] = places[first] - 1


def _attach(
    graph: fx.Graph,
    call: fx.Node,
    target: AttachBackward,
    results: Sequence[fx.Node],
    inputs: Sequence[Any],
    saved: Sequence[Any],
    inside: Checkpoint | None,
) -> list[fx.Node]:
    examples = tuple(
        x.detach().requires_grad_(x.is_floating_point() and position not in target.constant_results)
        for position, x in enumerate(map(example_of, results))
    )
    node = graph.call_function(target, (list(results), list(inputs), list(saved)))
    items = [graph.call_function(operator.getitem, (node, position)) for position in range(len(results))]
    for each, example in zip((node, *items), (examples, *examples)):
        each.meta = call.meta | {"example_value": example, "checkpoint": inside, "unbacked_bindings": None}
    return items


def _following_grad_mode(backward: fx.GraphModule) -> fx.GraphModule:
    """Dynamo turns gradients off around a backward, which would make its derivative zero."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(backward.graph, {}))
    switches = graph.find_nodes(op="call_function", target=torch_internals.SET_GRAD_ENABLED)
    for node in switches[:1] + switches[1:][-1:]:
        graph.erase_node(node)
    return fx.GraphModule(backward, graph)


def text_of(module: fx.GraphModule) -> object:
    """Equal for graphs that do the same, whatever their nodes are called."""
    numbers = {node: range(index) for index, node in enumerate(module.graph.nodes)}
    if any(node.op in ("get_attr", "call_module") for node in numbers):
        return module
    calls = (node for node in numbers if node.op != "placeholder")
    return len(numbers), *((x.target, repr(fx.node.map_arg((x.args, x.kwargs), numbers.get))) for x in calls)
