"""Makes one node of each `vmap`. Recording it gives the ATen calls on the whole batch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.trees import leaves
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.origins import is_in_place, op_name
from fusionbackend.splitter.preparing.functions import InEagerForms


def vmap(body: fx.GraphModule, *args: Any) -> Any:
    return body(*args)


def _recorded(body: fx.GraphModule, *args: Any) -> Any:
    with torch_internals.without_vmap_loops():
        return InEagerForms(body).run(*args)


vars(vmap)["recorded_form"] = _recorded


def close_vmaps(root: torch.nn.Module, graph: fx.Graph) -> None:
    if torch_internals.transforms_active():
        return
    for number, stretch in enumerate(list(_outermost_stretches(graph))):
        inside: dict[fx.Node, None] = {}
        for node in stretch:
            is_about_sizes = (
                isinstance(example_of(node), SYMBOLIC) or node.target in torch_internals.ASSERTIONS
            )
            stays = node.op.startswith("call_") and (
                not is_about_sizes or any(x in inside for x in node.all_input_nodes)
            )
            inside |= {node: None} if stays else {}
        results = [node for node in inside if any(user not in inside for user in node.users)]
        if all(_can_move(node, inside, stretch[-1]) for node in inside) and _are_plain(results):
            _replace(root, f"vmap_{number}", inside, results)


def _outermost_stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The nodes from where a transform starts to where it ends."""
    depth, stretch = 0, []
    for node in graph.nodes:
        name = op_name(node)
        depth += name in torch_internals.REGION_OPENERS
        if depth or name == torch_internals.VMAP_SETUP:
            stretch.append(node)
        if depth and name in torch_internals.REGION_CLOSERS and not (depth := depth - 1):
            yield stretch
            stretch = []


def _can_move(node: fx.Node, inside: dict[fx.Node, None], last: fx.Node) -> bool:
    """Whether its recording would show all that it does."""
    if node.meta.get("checkpoint") != last.meta.get("checkpoint") or torch_internals.sizes_found_by(node):
        return False
    if op_name(node) in torch_internals.VMAP_CALLS or node.target in torch_internals.ASSERTIONS:
        return True
    if is_in_place(node):
        return node.all_input_nodes[0] in inside and "out" not in node.kwargs
    is_special = (
        node.op == "call_module"
        or torch_internals.higher_order_name(node.target)
        or hasattr(node.target, "recorded_form")
        or node.target is torch_internals.data_attribute
    )
    values = leaves(example_of(node), object)
    return not is_special and all(isinstance(x, (torch.Tensor, int, float, *SYMBOLIC)) for x in values)


def _are_plain(results: Sequence[fx.Node]) -> bool:
    examples = [example_of(node) for node in results]
    tensors = [x for x in examples if not isinstance(x, SYMBOLIC)]
    return bool(tensors) and all(map(torch_internals.is_plain_tensor, tensors))


def _replace(
    root: torch.nn.Module, name: str, inside: dict[fx.Node, None], results: Sequence[fx.Node]
) -> None:
    *_, last = inside
    graph, body = last.graph, fx.Graph()
    inputs = list({x: None for node in inside for x in node.all_input_nodes if x not in inside})
    copies = {node: body.placeholder(f"given_{position}") for position, node in enumerate(inputs)}
    for given, placeholder in copies.items():
        placeholder.meta["example_value"] = example_of(given)
    for node in inside:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in results))
    setattr(root, name, fx.GraphModule({}, body))
    with graph.inserting_before(last):
        call = graph.call_function(vmap, (graph.get_attr(name), *inputs))
        call.meta = results[-1].meta | {"example_value": tuple(map(example_of, results))}
        for position, result in enumerate(results):
            item = graph.call_function(operator.getitem, (call, position))
            item.meta = dict(result.meta)
            result.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(inside):
        graph.erase_node(node)
