"""The compiled forms of one subgraph, and the check that picks one for a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.runtime.compiled_program import CompiledProgram, Source
from fusionbackend.splitter import Subgraph

# Waits for the answer of a check that has been started.
Verdict = Callable[[], bool]


class Speculation:
    """The first form takes attention masks to be right-padded and unpacked, if a guard agrees.

    The general form, which makes no such assumption, is compiled when a call first needs it.
    """

    def __init__(self, subgraph: Subgraph, compilation: Compilation, report: SubgraphReport) -> None:
        lowered = subgraph.lowered
        assert lowered
        volatile = [lowered.outputs[position] for position in subgraph.volatile_outputs]
        volatile_results = [output.position for output in volatile if not output.is_input]
        self._source = Source(
            lowered, compilation, report, subgraph.settings, subgraph.volatile_inputs, volatile_results
        )
        self._first = CompiledProgram(self._source)
        # A forward that changes none of its inputs can start on a guess, and keep the GPU busy.
        self._may_guess = self._first.facts.guard_is_on_gpu and not lowered.write_backs
        report.saved_bytes = self._first.facts.saved_bytes
        self._check = self._first.compile_guard()
        self._inputs = len(lowered.inputs)
        self._held_last_time = False
        self._holds_for_sizes = functools.lru_cache(maxsize=4096)(
            lambda *sizes: self._start_check([None] * self._inputs + list(sizes))()
        )

    def __call__(self, arguments: list[Any]) -> Sequence[torch.Tensor]:
        first = self._first
        if self._check is None:
            return first(arguments)
        # Reading the answer waits for the GPU, which the capture of a CUDA graph forbids.
        if first.facts.guard_is_on_gpu and torch.cuda.is_current_stream_capturing():
            return self._general(arguments)
        if not first.facts.guard_reads_inputs:
            return (first if self._holds_for_sizes(*arguments[self._inputs :]) else self._general)(arguments)
        holds = self._start_check(arguments)
        if not (self._held_last_time and self._may_guess):
            self._held_last_time = holds()
            return (first if self._held_last_time else self._general)(arguments)
        states = [generator.get_state() for generator in self._generators]
        outputs = first.guess(arguments)
        self._held_last_time = holds()
        if self._held_last_time:
            return first(arguments, outputs)
        del outputs
        # A checkpoint repeats the call from the same state, and must get the same numbers.
        for generator, state in zip(self._generators, states):
            generator.set_state(state)
        return self._general(arguments)

    @functools.cached_property
    def _generators(self) -> list[torch.Generator]:
        return [
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            for device in self._first.facts.random_devices
        ]

    @functools.cached_property
    def _general(self) -> CompiledProgram:
        return CompiledProgram(self._source, "general_")

    def _start_check(self, arguments: list[Any]) -> Verdict:
        assert self._check
        (violations,) = self._check(list(arguments))
        if not violations.is_cuda:
            return lambda: not violations.item()
        on_host = violations.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(violations.device).record_event()

        def holds() -> bool:
            arrived.synchronize()
            return not on_host.item()

        return holds
