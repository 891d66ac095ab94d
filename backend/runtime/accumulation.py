"""Finds the gradients that backward may add into an existing `.grad` without anybody noticing."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import torch_internals

# Adding a smaller gradient costs less than finding out whether that can be left out.
LEAST_BYTES = 256 << 10


def earlier_gradients(edges: Sequence[tuple[Any, int]], positions: Sequence[int]) -> dict[int, Tensor]:
    """For some of the inputs at these positions, given the edges of autograd's graph for all inputs."""
    found: dict[int, Tensor] = {}
    for position in () if torch.is_anomaly_enabled() else positions:
        node = edges[position][0]
        leaf = getattr(node, "variable", None)
        if leaf is not None and leaf.grad is not None and _can_be_added_to(leaf) and _only_adds(node, leaf):
            found[position] = leaf.grad
    return found if len({x.data_ptr() for x in found.values()}) == len(found) else {}


def _can_be_added_to(leaf: Tensor) -> bool:
    earlier = leaf.grad
    assert earlier is not None
    if not torch_internals.is_plain_tensor(earlier) or earlier.requires_grad or earlier.is_inference():
        return False
    return (earlier.dtype, earlier.shape, earlier.stride()) == (leaf.dtype, leaf.shape, leaf.stride())


def _only_adds(node: Any, leaf: Tensor) -> bool:
    """Whether autograd will add this call's gradient to `.grad`, and show it to no hook."""
    return torch_internals.will_accumulate(node) and not torch_internals.has_gradient_hooks(leaf, node)


def finish_adding(gradients: list[Tensor | None], earlier: Mapping[int, Tensor]) -> None:
    """`gradients` holds the sums, and gets in their place what autograd is to add after them."""
    for position, target in earlier.items():
        if (total := gradients[position]) is not None:
            if total.data_ptr() != target.data_ptr():
                target.copy_(total)
            gradients[position] = _nothing(target.shape, target.dtype, target.device)


@functools.cache
def _nothing(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Adding it takes no kernel. Unlike None, it makes autograd order its streams and run the later hooks."""
    return torch.zeros(shape, dtype=dtype, device=device, layout=torch.sparse_coo)
