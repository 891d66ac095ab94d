"""Captures and launches CUDA graphs through the runtime that torch has loaded.

`torch.cuda.CUDAGraph` also takes over the random generator. That breaks other threads' draws during a
capture, and every later draw if a capture fails. These graphs never draw.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from fusionbackend.cudagraphs.lanes import LANES, Slot
from fusionbackend.cudagraphs.pools import Pool

# Calls its argument with each step's number before it launches the step on the stream that it gets back.
Launches = Callable[[Callable[[int], int]], object]

_NON_BLOCKING = 1
# Lets cuBLAS and the allocator call the driver meanwhile, on this thread and on others.
_RELAXED = 2
_OUT_OF_MEMORY = 2
_lock = threading.Lock()


@functools.cache
def runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}")
    library.cudaGraphLaunch.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        runtime().cudaGetLastError()  # Torch would otherwise blame its next call.
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {runtime().cudaGetErrorString(status).decode()}")


@functools.cache
def _place_of_capture(device: int, stream: int) -> tuple[list[torch.cuda.Stream], Pool]:
    """Private streams, and memory for libraries' workspaces, for the graphs that will run on `stream`.

    Those graphs run one after another and leave nothing in that memory, so they can all share it.
    """
    handles = [ctypes.c_void_p() for _ in range(LANES)]
    for handle in handles:
        _check(runtime().cudaStreamCreateWithFlags(ctypes.byref(handle), _NON_BLOCKING))
    return [torch.cuda.ExternalStream(handle.value, device) for handle in handles], Pool(device, lend=False)


def _launch_in_lanes(launches: Launches, slots: Sequence[Slot], streams: Sequence[torch.cuda.Stream]) -> None:
    finished: list[torch.cuda.Event] = []

    def begin_step(index: int) -> int:
        if index:
            finished.append(streams[slots[index - 1].lane].record_event())
        stream = streams[slots[index].lane]
        for earlier in slots[index].after:
            stream.wait_event(finished[earlier])
        torch.cuda.set_stream(stream)
        return stream.cuda_stream

    forks = [streams[lane] for lane in {slot.lane for slot in slots} - {0}]
    for fork in forks:
        fork.wait_stream(streams[0])
    launches(begin_step)
    for fork in forks:
        streams[0].wait_stream(fork)


class Graph:
    def __init__(self, launches: Launches, slots: Sequence[Slot], device: int, stream: int) -> None:
        """Record the kernels that `launches` starts. None of them runs."""
        library, graph, ready = runtime(), ctypes.c_void_p(), ctypes.c_void_p()

        def record(streams: Sequence[torch.cuda.Stream]) -> None:
            handle = ctypes.c_void_p(streams[0].cuda_stream)
            with torch.cuda.stream(streams[0]):
                _check(library.cudaStreamBeginCapture(handle, _RELAXED))
                try:
                    _launch_in_lanes(launches, slots, streams)
                except BaseException:
                    library.cudaStreamEndCapture(handle, ctypes.byref(graph))
                    library.cudaGetLastError()
                    raise
                _check(library.cudaStreamEndCapture(handle, ctypes.byref(graph)))

        try:
            with _lock:
                streams, scratch = _place_of_capture(device, stream)
                scratch.call(record, streams)
            _check(library.cudaGraphInstantiateWithFlags(ctypes.byref(ready), graph, ctypes.c_uint64(0)))
        finally:
            if graph:
                library.cudaGraphDestroy(graph)
        self._launch = functools.partial(library.cudaGraphLaunch, ready, stream)
        weakref.finalize(self, library.cudaGraphExecDestroy, ready).atexit = False

    def launch(self) -> None:
        if status := self._launch():
            _check(status)
