"""Calls of `nested_compile_region`, which torch cannot differentiate outside its own compiler."""

import operator
from typing import Any

from torch import fx

from fusionbackend.lowering import torch_internals


def with_regions_inlined(module: fx.GraphModule) -> fx.GraphModule:
    """The module, or a copy with each region's nodes in place of its call, in nested graphs too."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    if not any(torch_internals.is_nested_region(node.target) for graph in graphs for node in graph.nodes):
        return module
    graph, attributes = fx.Graph(), dict[str, Any]()
    graph.output(_copy_nodes(module, graph, {}, attributes))
    inlined = fx.GraphModule(attributes, graph)
    inlined.meta = module.meta
    return inlined


def _copy_nodes(
    module: fx.GraphModule, graph: fx.Graph, copies: dict[fx.Node, Any], attributes: dict[str, Any]
) -> Any:
    """Add the module's nodes that `copies` lacks to `graph`, and return what the module returns."""
    *nodes, output = module.graph.nodes
    for node in nodes:
        if node in copies:
            continue
        if node.target is operator.getitem and isinstance(copies.get(node.args[0]), tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif torch_internals.is_nested_region(node.target):
            body: Any = module.get_submodule(node.args[0].target)
            arguments = fx.node.map_arg(node.args[2:], copies.__getitem__)
            given = dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
            copies[node] = _copy_nodes(body, graph, given, attributes)
        elif node.op not in ("get_attr", "call_module"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif not any(torch_internals.is_nested_region(u.target) and u.args[0] is node for u in node.users):
            found = operator.attrgetter(node.target)(module)
            name = f"attribute_{len(attributes)}"
            attributes[name] = with_regions_inlined(found) if isinstance(found, fx.GraphModule) else found
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = name
    return fx.node.map_arg(output.args[0], copies.__getitem__)
