"""Dynamo writes an assignment to `.data` as `set_`, which loses the gradients of the earlier uses."""

import torch
from torch import fx

from fusionbackend.lowering import torch_internals


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def restore_assignments(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if torch_internals.ends_data_assignment(node.target):
            (assignment,) = node.all_input_nodes
            assignment.target = assign_data
            graph.erase_node(node)
