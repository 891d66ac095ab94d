"""Runs the check of what a pass assumes about its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering.transforms.assumptions import Check


class CheckSummary(NamedTuple):
    name: str
    input_count: int
    is_on_gpu: bool
    # If not, the sizes alone decide its answer.
    reads_inputs: bool

    @staticmethod
    def of(check: Check | None) -> CheckSummary | None:
        if check is None:
            return None
        name, program = check
        (count,) = program.outputs
        reads_inputs = count.node is None or any(
            x.node is None for node in program.nodes for x in node.inputs
        )
        return CheckSummary(name, len(program.inputs), count.device.type == "cuda", reads_inputs)


class CompiledCheck:
    def __init__(self, run: PassFunction, summary: CheckSummary) -> None:
        self._run = run
        self.summary = summary
        self._holds_for_sizes = functools.lru_cache(maxsize=4096)(
            lambda *sizes: self._launch([None] * summary.input_count + list(sizes))()
        )

    def start(self, arguments: list[Any]) -> bool | Callable[[], bool]:
        """Whether the assumptions hold, or else a function that waits for the GPU to say."""
        # Reading the answer waits for the GPU, which the capture of a CUDA graph forbids.
        if self.summary.is_on_gpu and torch.cuda.is_current_stream_capturing():
            return False
        if not self.summary.reads_inputs:
            return self._holds_for_sizes(*arguments[self.summary.input_count :])
        answer = self._launch(list(arguments))
        return answer if self.summary.is_on_gpu else answer()

    def holds(self, arguments: list[Any]) -> bool:
        answer = self.start(arguments)
        return answer if isinstance(answer, bool) else answer()

    def _launch(self, arguments: list[Any]) -> Callable[[], bool]:
        (violations,) = self._run(arguments)
        count = read_later(violations)
        return lambda: not count()


def read_later(tensor: torch.Tensor) -> Callable[[], Any]:
    """Start a copy to the host. The function waits for that alone, and gives the numbers."""
    if not tensor.is_cuda:
        return tensor.tolist
    on_host = tensor.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Any:
        arrived.synchronize()
        return on_host.tolist()

    return read
