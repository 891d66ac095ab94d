"""Numbers that come out of tensors, by `item` and `tolist`."""

import operator

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.splitter.facts import example_of


def item(tensor: torch.Tensor) -> torch.Tensor:
    """A float that changes between calls travels in a 0-d tensor on the host."""
    return tensor.detach().to("cpu", torch.float64, copy=True).reshape(())


def carry_floats(graph: fx.Graph) -> None:
    """Put a node that makes such a tensor before each `item` that gives a float from data."""
    for node in graph.find_nodes(op="call_method", target="item"):
        source, number = node.all_input_nodes[0], example_of(node)
        # Dynamo gives no example of the elements that `tolist` takes.
        pending = [source]
        while example_of(pending[-1]) is None and pending[-1].target is operator.getitem:
            pending.append(pending[-1].all_input_nodes[0])
        for element, whole in reversed(list(zip(pending, pending[1:]))):
            element.meta["example_value"] = example_of(whole)[element.args[1]]
        symbol = torch_internals.symbol_behind(number) if isinstance(number, torch.SymFloat) else None
        if symbol is not None and symbol in torch_internals.sizes_found_by(node):
            with graph.inserting_before(node):
                carrier = graph.call_function(item, (source,))
            node.meta["unbacked_bindings"] = None
            carrier.meta = node.meta | {"example_value": item(example_of(source)), "carries": symbol.name}
