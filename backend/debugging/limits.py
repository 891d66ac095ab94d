"""Measures what a device reaches at best: the bytes of a large copy, and the FLOPs of a large matmul."""

import functools
import math
import timeit
from collections.abc import Callable

import torch

from fusionbackend.executors.tuning.timing import microseconds
from fusionbackend.lowering import torch_internals

# The bytes to copy, which no cache holds, and the side of the matrices.
_ON_GPU, _ON_CPU = (256 << 20, 4096), (16 << 20, 256)


def _rate(amount: int, prepare: Callable[[], Callable[[], object]], device: torch.device) -> float:
    """Training goes on without a limit if there is no room to measure it."""
    try:
        # A selective checkpoint or a counter of FLOPs would take these ops for the model's.
        with torch_internals.autocast_disabled(), torch_internals.without_dispatch_modes():
            if device.type == "cuda":
                return 1e6 * amount / microseconds(prepare(), device)
            return amount / min(timeit.repeat(prepare(), number=1, repeat=3))
    except torch.OutOfMemoryError:
        return math.inf


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    size, _ = _ON_GPU if device.type == "cuda" else _ON_CPU

    def prepare() -> Callable[[], object]:
        source, target = torch.ones((2, size // 4), dtype=torch.float32, device=device)
        return lambda: target.copy_(source)

    return _rate(2 * size, prepare, device)


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Under the script's own setting for TF32."""
    if dtype.itemsize == 1:  # `mm` takes no float8, which tensor cores multiply at twice the rate.
        return 2 * flops_per_second(device, torch.bfloat16)
    _, side = _ON_GPU if device.type == "cuda" else _ON_CPU

    def prepare() -> Callable[[], object]:
        # Constant numbers draw less power, so the card would run at a higher clock than it does for a model.
        drawn = torch.randn((3, side, side), dtype=dtype, device=device, generator=torch.Generator(device))
        return lambda: torch.mm(drawn[0], drawn[1].T, out=drawn[2])

    return _rate(2 * side**3, prepare, device)
