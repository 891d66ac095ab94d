"""Pools of torch's allocator in which the same buffers get the same addresses at every step.

In the default pool, whatever else the program allocates would move them.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fusionbackend.lowering import torch_internals

T = TypeVar("T")


def has_caching_allocator() -> bool:
    """Any other would hand a workspace back to the driver while a graph still uses it."""
    is_off = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0")
    return not is_off and torch.cuda.get_allocator_backend() == "native"


def _destroy(holder: list[torch.cuda.MemPool], device: int) -> None:
    """Torch aborts if a pool's destructor frees it while another is in use, so that is not the last owner."""
    pool_id = holder[0].id
    torch_internals.retain_pool(device, pool_id)
    holder.clear()
    torch_internals.release_pool(device, pool_id)


class Source:
    """Where memory comes from. This one is the allocator's default pool."""

    def call_if_room(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


class Pool(Source):
    def __init__(self, device: int, lend: bool = True) -> None:
        """With `lend`, the rest of the program may use the pool's free memory once all other is taken."""
        self._device = device
        # Torch lets one thread at a time use a pool.
        self._lock = threading.Lock()
        with torch.cuda.device(device):
            self._holder = [torch.cuda.MemPool(use_on_oom=lend)]
        weakref.finalize(self, _destroy, self._holder, device).atexit = False

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, whose allocations come from the pool."""
        with self._lock, torch.cuda.use_mem_pool(self._holder[0], self._device):
            return function(*arguments)

    def call_if_room(self, function: Callable[..., T], *arguments: Any) -> T:
        """Inside a pool the allocator cannot give cached memory back, so the second try is outside."""
        try:
            return self.call(function, *arguments)
        except torch.OutOfMemoryError:
            pass
        return function(*arguments)


_shared: weakref.WeakValueDictionary[tuple[int, str], Pool] = weakref.WeakValueDictionary()


def shared(device: int, purpose: str, lend: bool = True) -> Pool:
    """One pool for all passes, which lasts as long as any of them holds it."""
    if (pool := _shared.get((device, purpose))) is None:
        pool = _shared[device, purpose] = Pool(device, lend)
    return pool
