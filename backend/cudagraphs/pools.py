"""Pools of torch's allocator in which the same buffers get the same addresses at every step.

In the default pool, whatever else the program allocates would move them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# Torch lets one thread at a time use a pool, and aborts if any pool is destroyed meanwhile.
_in_use = threading.Lock()
_retired: list[torch.cuda.MemPool] = []


def _retire(pool: list[torch.cuda.MemPool]) -> None:
    _retired.append(pool.pop())
    if _in_use.acquire(blocking=False):
        _release()


def _release() -> None:
    try:
        if _retired and not torch.cuda.is_current_stream_capturing():
            _retired.clear()
    finally:
        _in_use.release()


class Pool:
    """A context in which this thread allocates from the pool."""

    def __init__(self, device: int, lend: bool = True) -> None:
        """With `lend`, the rest of the program may use the pool's free memory once all other is taken."""
        self._device = device
        with torch.cuda.device(device):
            self._pool = [torch.cuda.MemPool(use_on_oom=lend)]
        weakref.finalize(self, _retire, self._pool).atexit = False

    def __enter__(self) -> None:
        _in_use.acquire()
        try:
            self._context = torch.cuda.use_mem_pool(self._pool[0], self._device)
            self._context.__enter__()
        except BaseException:
            _release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._context.__exit__(None, None, None)
        finally:
            del self._context
            _release()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Inside a pool the allocator cannot give cached memory back, so the second try is outside."""
        try:
            with self:
                return function(*arguments)
        except torch.OutOfMemoryError:
            pass
        return function(*arguments)


_shared: weakref.WeakValueDictionary[tuple[int, str], Pool] = weakref.WeakValueDictionary()


def shared(device: int, purpose: str) -> Pool:
    """One pool for all passes, which lasts as long as any of them holds it."""
    if (pool := _shared.get((device, purpose))) is None:
        pool = _shared[device, purpose] = Pool(device)
    return pool
