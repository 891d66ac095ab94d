"""Captures and launches CUDA graphs through the driver.

`torch.cuda.CUDAGraph` also takes over the random generator. That breaks other threads' draws during a
capture, and every later draw if a capture fails. These graphs never draw.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fusionbackend.cudagraphs import pools
from fusionbackend.cudagraphs.memsets import replace_memsets
from fusionbackend.executors.runtime import cuda_driver
from fusionbackend.executors.runtime.cuda_driver import checked

_lock = threading.Lock()


@functools.cache
def _place_of_capture(device: int, stream: int) -> tuple[torch.cuda.Stream, pools.Pool]:
    """A private stream for the graphs that will run on `stream`, and memory for its cuBLAS workspaces."""
    driver = cuda_driver.api()
    (handle,) = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(handle), device), pools.Pool(device, lend=False)


def _make_cublas_workspaces(side: torch.cuda.Stream) -> None:
    """Torch keeps those for good, and one that it made during a capture would pin that scratch memory."""
    with torch.cuda.stream(side):
        x = torch.empty(8, 8, device=side.device)
        torch.addmm(x[0], x @ x, x)


class Graph:
    def __init__(self, launches: Callable[[], object], device: int, stream: int) -> None:
        """Record the kernels that `launches` starts. None of them runs."""
        driver = cuda_driver.api()
        captured: list[Any] = []

        def record(side: torch.cuda.Stream) -> None:
            # Lets cuBLAS and the allocator call the driver meanwhile, on this thread and on others.
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            with torch.cuda.stream(side):
                checked(driver.cuStreamBeginCapture(side.cuda_stream, relaxed))
                try:
                    launches()
                finally:
                    captured.extend(checked(driver.cuStreamEndCapture(side.cuda_stream)))

        try:
            with _lock, cuda_driver.context_of(device):
                side, lasting = _place_of_capture(device, stream)
                lasting.call(_make_cublas_workspaces, side)
                # The graphs of one stream run in turn and leave nothing in this memory, so they share it.
                self._scratch = pools.shared(device, f"scratch of stream {stream}", lend=False)
                self._scratch.call(record, side)
                replace_memsets(captured[0], device)
                (ready,) = checked(driver.cuGraphInstantiate(captured[0], 0))
        finally:
            for graph in captured:
                driver.cuGraphDestroy(graph)
        self._device = device
        self._launch = functools.partial(driver.cuGraphLaunch, ready, driver.CUstream(stream))
        weakref.finalize(self, driver.cuGraphExecDestroy, ready).atexit = False

    def launch(self) -> None:
        if (outcome := self._launch())[0]:
            cuda_driver.retry_in_context(outcome, self._device, self._launch)
