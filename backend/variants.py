"""The compiled forms of one subgraph, and the check that picks one for a call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.autograd import Differentiable
from fusionbackend.compilation import Compilation
from fusionbackend.executors import stored_values
from fusionbackend.lowering.attention_rewrite import rewrite_attention
from fusionbackend.lowering.ir import Program
from fusionbackend.lowering.passes import Passes, without_gradients
from fusionbackend.report import SubgraphReport
from fusionbackend.splitter import Subgraph

Run = Callable[[list[Any]], Sequence[torch.Tensor]]


class Variants:
    """The first form takes attention masks to be right-padded and unpacked, if a guard agrees.

    The general form, which makes no such assumption, is compiled when a call first needs it.
    """

    def __init__(self, subgraph: Subgraph, compilation: Compilation, report: SubgraphReport) -> None:
        assert subgraph.lowered
        self._subgraph = subgraph
        self._lowered = subgraph.lowered
        self._compilation = compilation
        self._report = report
        self._strides = [meta.strides for meta in self._lowered.inputs]
        program, guard = rewrite_attention(self._lowered.program, guarded=True)
        self._first, report.saved_bytes = self._compile(program, "")
        self._guard = self._compile_guard(guard) if guard else None

    def __call__(self, arguments: list[Any]) -> Sequence[torch.Tensor]:
        holds = self._guard is None or self._guard(arguments)
        return (self._first if holds else self._general)(arguments)

    @functools.cached_property
    def _general(self) -> Run:
        program, _ = rewrite_attention(self._lowered.program, guarded=False)
        return self._compile(program, "general_")[0]

    def _compile(self, program: Program, prefix: str) -> tuple[Run, int]:
        """The function, and the bytes that it saves for backward."""
        lowered = dataclasses.replace(self._lowered, program=program)
        volatile = [lowered.outputs[position] for position in self._subgraph.volatile_outputs]
        volatile_results = [output.position for output in volatile if not output.is_input]
        passes = Passes(lowered, stored_values, self._subgraph.volatile_inputs, volatile_results)

        def compile_pass(name: str, *rest: Any) -> Any:
            return self._compilation.compile(self._report, prefix + name, *rest)

        forward = compile_pass("forward", passes.forward, self._strides)
        saved = passes.forward.outputs[len(lowered.result_strides) :]
        run = Differentiable(lowered, passes, forward, compile_pass) if passes.differentiable else forward.run
        return run, sum(value.likely_bytes for value in saved if value.node)

    def _compile_guard(self, guard: Program) -> Callable[[list[Any]], bool]:
        guard = without_gradients(guard)
        run = self._compilation.compile(self._report, "mask_check", guard, self._strides).run
        inputs, on_gpu = len(guard.inputs), guard.outputs[0].device.type == "cuda"

        def holds(arguments: list[Any]) -> bool:
            # Reading the answer waits for the GPU, which the capture of a CUDA graph forbids.
            return (
                not (on_gpu and torch.cuda.is_current_stream_capturing())
                and not run(list(arguments))[0].item()
            )

        if any(operand.node is None for node in guard.nodes for operand in node.inputs):
            return holds
        # A mask that is made from positions alone needs checking only once for each set of sizes.
        by_sizes = functools.lru_cache(maxsize=4096)(lambda *sizes: holds([None] * inputs + list(sizes)))
        return lambda arguments: by_sizes(*arguments[inputs:])
