"""The GPU's streams and memory."""

import torch
from torch._C._dynamo import guards as _guards

# Where `torch.cuda.synchronize` looks for the function that waits. Only builds for CUDA have it.
SYNCHRONIZE = (torch._C, "_cuda_synchronize")

# Several times cheaper to call than `torch.empty_strided`.
empty_on_current_gpu = _guards._empty_strided_cuda  # type: ignore[attr-defined]


def current_raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def retain_pool(device: int, pool_id: tuple[int, int]) -> None:
    """Count one more owner of a memory pool."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool_id)
    torch._C._cuda_endAllocateToPool(device, pool_id)


def release_pool(device: int, pool_id: tuple[int, int]) -> None:
    """Count one fewer. With none left, its memory is freed as the default pool's is."""
    torch._C._cuda_releasePool(device, pool_id)


# The profiler's name for the kernel of `stall_gpu` holds this.
STALL_KERNEL = "spin_kernel"


def stall_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)
