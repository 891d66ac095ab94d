"""Finds the small inputs whose addresses change, as a new batch's does. A graph reads copies of those."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusionbackend.executors.runtime.plan import Plan
from fusionbackend.lowering.symbolic.strides import is_dense

_LARGEST_BYTES = 1 << 20


class MovingInputs:
    """An input counts as moving from the first call in which it lies in other memory than at first."""

    def __init__(self, plan: Plan, positions: Collection[int], arguments: Sequence[Any]) -> None:
        self._moved: list[int] = []
        # A new batch may get the address of the last by chance, but only once that has been freed.
        self._unmoved = {
            i: (arguments[i].data_ptr(), weakref.ref(arguments[i].untyped_storage()))
            for i in positions
            if _may_be_copied(plan, i, arguments[i])
        }

    def positions(self, arguments: Sequence[Any]) -> list[int]:
        unmoved = self._unmoved
        moved = [
            i for i, (at, storage) in unmoved.items() if arguments[i].data_ptr() != at or storage() is None
        ]
        if moved:
            # Another thread may be reading both.
            self._moved = sorted({*self._moved, *moved})
            self._unmoved = {i: unmoved[i] for i in unmoved.keys() - moved}
        return self._moved


def _may_be_copied(plan: Plan, position: int, tensor: torch.Tensor) -> bool:
    # A copy has the planned strides only if those leave no gaps, whatever the sizes.
    planned = plan.buffers.get(plan.inputs[position])
    if planned is None or not is_dense(planned.shape, planned.strides):
        return False
    is_small = tensor.device == plan.gpu and tensor.nbytes <= _LARGEST_BYTES
    return is_small and not isinstance(tensor, torch.nn.Parameter)
