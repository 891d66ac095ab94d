"""Gives the allocator's idle memory back before a call that is larger than all before it.

The blocks that smaller calls have left cannot serve it, so reserved memory would grow to the sum of all.
"""

import operator
from collections.abc import Sequence

import torch

# Giving memory back waits for the GPU, which a program that saves less is not worth.
LEAST_SAVED_BYTES = 64 << 20
_LEAST_IDLE_SHARE = 0.1


class LargestSizes:
    def __init__(self, device: torch.device, count: int) -> None:
        self._device, self._sizes = device, [0] * count

    def make_room(self, arguments: Sequence[int]) -> None:
        """The sizes are the last arguments."""
        sizes = arguments[-len(self._sizes) :]
        if any(map(operator.gt, sizes, self._sizes)) and not torch.cuda.is_current_stream_capturing():
            self._sizes = list(map(max, sizes, self._sizes))
            used, reserved = (
                torch.cuda.memory_allocated(self._device),
                torch.cuda.memory_reserved(self._device),
            )
            if reserved - used > _LEAST_IDLE_SHARE * reserved:
                torch.cuda.empty_cache()
