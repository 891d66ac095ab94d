"""Times GPU work on made-up data, for autotuning."""

import statistics
from collections.abc import Callable

import torch

from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import FLOAT8
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import extent

_REPEATS = 15
# More than any card's L2 cache. Clearing it also lets the host get ahead of the GPU.
_FLUSH_BYTES = 128 << 20


def sample_of(value: Value, strides: Shape) -> torch.Tensor:
    """Numbers near 1, which are in most functions' domains. Torch's own generator is left alone."""
    memory = torch.ones(hint(extent(value.shape, strides)), dtype=value.dtype, device=value.device)
    if value.dtype.is_floating_point and value.dtype not in FLOAT8:
        memory.uniform_(0.5, 1.5, generator=torch.Generator(value.device).manual_seed(0))
    return memory.as_strided(list(map(hint, value.shape)), list(map(hint, strides)))


def microseconds(launch: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
        launch()
        for start, end in pairs:
            flush.zero_()
            start.record()
            launch()
            end.record()
        pairs[-1][1].synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
