"""Which pool each buffer of a subgraph comes from, so that graphs reserve little more than the peak."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.cudagraphs import pools
from fusionbackend.cudagraphs.pools import Source

# Less is not worth waiting for the GPU, as giving memory back does.
_SMALLEST_ARENA = 64 << 20
# For the gaps between buffers.
_SPARE = 1.03


class Places(NamedTuple):
    temporaries: Source
    results: Source


class Homes:
    """Forward and its backward passes share one. The allocator joins free blocks only within a segment, so
    their buffers are cut from a single one, the arena. The first step, which shows its size, uses no pool.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        # Results outlive a step, and would move the other buffers' addresses.
        self._results, self._arena = pools.shared(device, "results"), pools.shared(device, "activations")
        self._gradients = self._arena
        self._last_gradient: Callable[[], Any] = lambda: None
        self._tried: set[tuple[int, ...]] = set()
        self._is_trial, self._is_reserved = True, False
        # The bytes that the arena needs with the gradients in it, and without them.
        self._needs = [0, 0]

    def expect(self, with_gradients: int, without: int) -> None:
        self._needs = list(map(max, self._needs, (with_gradients, without)))

    def for_forward(self, sizes: tuple[int, ...]) -> Places:
        # Gradients that outlive their step could not reuse the memory of its activations anyway.
        if self._gradients is self._arena and self._last_gradient() is not None:
            self._gradients = pools.shared(self._device, "gradients")
        self._is_trial = sizes not in self._tried
        self._tried.add(sizes)
        if not (self._is_trial or self._is_reserved):
            self._is_reserved = True
            self._reserve(self._needs[self._gradients is not self._arena])
        return self._places(self._results)

    def for_backward(self) -> Places:
        return self._places(self._gradients)

    def note_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        if gradients and self._gradients is self._arena:
            self._last_gradient = weakref.ref(gradients[-1].untyped_storage())

    def _places(self, results: Source) -> Places:
        return Places(Source(), Source()) if self._is_trial else Places(self._arena, results)

    def _reserve(self, size: int) -> None:
        if size >= _SMALLEST_ARENA:
            torch.cuda.empty_cache()
            with contextlib.suppress(torch.OutOfMemoryError):
                self._arena.call(
                    lambda: torch.empty(int(size * _SPARE), dtype=torch.uint8, device=self._device)
                )
