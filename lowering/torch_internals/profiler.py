"""The profiler's events, and its turns."""

import gc
from collections.abc import Callable, Iterator, MutableSet
from typing import Any, NamedTuple

import torch

from fusionbackend.lowering.torch_internals.dynamo import without_dynamo


def profiler_range(name: str) -> Any:
    """The profiler links kernels to such a range, as it does to an op and not to a `record_function`."""
    return torch._C._profiler._RecordFunctionFast(name)


class ProfilerEvent(NamedTuple):
    name: str
    # In nanoseconds.
    start: int
    end: int
    # The index of the GPU that ran it, or None on the host.
    gpu: int | None = None
    thread: int = 0
    number: int = 0
    # The number of the op that has launched it.
    launcher: int = 0
    is_annotation: bool = False
    # Whether autograd saw it with gradients on.
    has_grad: bool = False
    # Only for a matmul.
    flops: int = 0
    dtype: torch.dtype | None = None


_PROFILED_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_PROFILED_DTYPES = {
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def profiler_events(profiler: Any) -> Iterator[ProfilerEvent]:
    """The GPU's work and the host's ops. Torch's own list is a tree of all events, which is slow to build."""
    for x in profiler.kineto_results.events():
        is_gpu, is_annotation = x.device_type() == torch.autograd.DeviceType.CUDA, x.is_user_annotation()
        launcher = x.linked_correlation_id()
        # The others repeat an annotation on the GPU, or are an op's calls of the driver.
        if not (is_annotation if is_gpu else launcher):
            where = x.device_index() if is_gpu else None, x.start_thread_id()
            links = x.correlation_id(), launcher, is_annotation, x.sequence_nr() >= 0
            dtype = (
                _PROFILED_DTYPES.get(x.dtypes()[0]) if x.flops() and x.name() in _PROFILED_MATMULS else None
            )
            yield ProfilerEvent(
                x.name(), x.start_ns(), x.end_ns(), *where, *links, x.flops() if dtype else 0, dtype
            )


def is_profiler_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def follow_profilers(warming_up: MutableSet[object], make_way: Callable[[], None]) -> None:
    """Torch runs one profiler at a time. `make_way` is called before each gets ready to trace."""
    profile: Any = torch.autograd.profiler.profile
    prepare, start = profile._prepare_trace, profile._start_trace
    # Torch keeps no record of one that is warming up already.
    older = (x for x in gc.get_referrers(profile) if type(x) is profile and getattr(x, "entered", False))
    warming_up |= {x for x in older if not x.profiling_start_time_ns}

    def prepared(self: Any) -> None:
        make_way()
        prepare(self)
        warming_up.add(self)

    def started(self: Any) -> None:
        warming_up.discard(self)
        start(self)

    profile._prepare_trace, profile._start_trace = map(without_dynamo, (prepared, started))
