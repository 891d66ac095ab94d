"""Attention that cuDNN accepts and gets wrong, and that not every supported torch keeps from it."""

import functools
from collections.abc import Sequence

import torch

_LARGEST_GRID = 65535
_TILE = 128


@functools.cache
def is_blackwell(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (10, 11, 12)


def known_fault(query_shape: Sequence[int], device: torch.device, version: int) -> str | None:
    """`version` is cuDNN's own, such as 91900."""
    batch, heads, queries, _ = query_shape
    if max(batch, heads) > _LARGEST_GRID:
        return f"it takes at most {_LARGEST_GRID} batch entries or heads"
    # pytorch/pytorch#193893
    if queries == 1 and 91900 <= version < 92600 and is_blackwell(device):
        return "on Blackwell, versions 9.19 to 9.25 give wrong results for one query"
    return None


def backward_needs_lengths(queries: int, keys: int) -> bool:
    """Without them, the unused part of a tile scores zero, which overflows if real scores are very negative.

    See pytorch/pytorch#196678 and NVIDIA/cudnn-frontend#1072.
    """
    return queries == 1 or keys % _TILE == _TILE // 2
