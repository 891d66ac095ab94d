"""What is particular to DTensors among the tensor subclasses. Their placements stay torch's to decide."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def holds_state(tensor: Any) -> bool:
    """Whether its placement keeps a tensor for the next op, as a sharded embedding's keeps its mask."""
    return is_dtensor(tensor) and any(hasattr(placement, "mask_buffer") for placement in tensor.placements)


def placed(tensor: Any, placements: Sequence[Any]) -> Tensor:
    """The local part of a gradient once it has these placements."""
    from torch.distributed.tensor import Replicate

    # Each rank holds an equal share of a whole value, which takes no communication.
    shared = [
        dim
        for dim, (old, new) in enumerate(zip(tensor.placements, placements))
        if new != old and new.is_partial()
    ]
    whole = tuple(Replicate() if dim in shared else placement for dim, placement in enumerate(placements))
    local = (
        tensor if whole == tuple(tensor.placements) else tensor.redistribute(placements=whole)
    ).to_local()
    ranks = math.prod(tensor.device_mesh.size(dim) for dim in shared if placements[dim].is_partial("sum"))
    return local / ranks if ranks > 1 else local


def has_local_gradients(results: Sequence[tuple[Any, Any]], operands: Sequence[tuple[Any, Any]]) -> bool:
    """Whether differentiating an op's local work gives each gradient in the placement that eager gives it.

    Each pair is a tensor and its gradient in eager. The op makes no collective in either direction.
    """
    if not all(is_dtensor(x) for pair in (*results, *operands) for x in pair):
        return False
    from torch.distributed.tensor import Partial, Replicate

    def of_gradient(placement: Any) -> Any:
        """Where ranks compute different values, each has its own term of a replicated operand's gradient."""
        return {Replicate(): Partial(), Partial(): Replicate()}.get(
            placement, None if placement.is_partial() else placement
        )

    for dim in range(results[0][0].device_mesh.ndim):
        pairs = [(x.placements[dim], gradient.placements[dim]) for x, gradient in (*results, *operands)]
        is_repeated = all(x == Replicate() == gradient for x, gradient in pairs)
        if not (is_repeated or all(of_gradient(x) == gradient for x, gradient in pairs)):
            return False
    return True
