"""One compiled form of a subgraph. Its programs are derived only for the passes that the cache lacks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.autograd import Backward, Differentiable
from fusionbackend.compilation import Compilation, Derived, ReadyPass
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import stored_values
from fusionbackend.executors.plan import PassFunction
from fusionbackend.lowering.attention_rewrite import rewrite_attention
from fusionbackend.lowering.fingerprint import fingerprint
from fusionbackend.lowering.ir import Program
from fusionbackend.lowering.passes import Passes, without_gradients
from fusionbackend.lowering.sizes import Shape
from fusionbackend.report import SubgraphReport
from fusionbackend.splitter import Subgraph


class Source:
    """What the forms of a subgraph are made from."""

    def __init__(self, subgraph: Subgraph, compilation: Compilation, report: SubgraphReport) -> None:
        assert subgraph.lowered
        lowered = self.lowered = subgraph.lowered
        self.compilation = compilation
        self.report = report
        self.strides = [meta.strides for meta in lowered.inputs]
        self.volatile_inputs = subgraph.volatile_inputs
        volatile = [lowered.outputs[position] for position in subgraph.volatile_outputs]
        self.volatile_results = [output.position for output in volatile if not output.is_input]
        self.key = fingerprint(
            lowered.program,
            [(meta.strides, meta.requires_grad) for meta in lowered.inputs],
            lowered.result_strides,
            lowered.write_backs,
            self.volatile_inputs,
            self.volatile_results,
        )


@dataclass
class Facts:
    """What is known of a form once its forward has been derived."""

    forward_fingerprint: str
    # The results that have a gradient path.
    differentiable: list[int]
    # The saved values, as `Passes` numbers them, and which of them are the subgraph's own inputs.
    saved: list[int]
    saved_inputs: list[int]
    saved_bytes: int
    has_guard: bool
    guard_is_on_gpu: bool
    guard_reads_inputs: bool


class Form:
    facts: Facts

    def __init__(self, source: Source, guarded: bool) -> None:
        self._source = source
        self._guarded = guarded
        self._prefix = "" if guarded else "general_"
        self._saved: list[int] | None = None
        lowered = source.lowered
        self._result_count = len(lowered.result_strides)
        compiled = self._compile(f"{self._prefix}forward", "", self._derive_forward)
        self.facts, self._saved = compiled.facts, compiled.facts.saved
        self._is_cached = compiled.report.cached
        self._saved_strides = compiled.plan.output_strides[self._result_count :]
        self._forward, self._replayer = compiled.load(range(len(lowered.inputs)), self._result_count)
        self._differentiable = None
        if self.facts.differentiable:
            self._differentiable = Differentiable(lowered, self.facts.differentiable, self._compile_backward)

    def __call__(self, arguments: list[Any], outputs: list[Any] | None = None) -> Sequence[torch.Tensor]:
        """`outputs` are those of an earlier `guess`."""
        outputs = self._forward(list(arguments)) if outputs is None else outputs
        return self._differentiable.attach(arguments, outputs) if self._differentiable else outputs

    def guess(self, arguments: list[Any]) -> list[Any]:
        """Run forward, unknown to autograd."""
        return self._forward(list(arguments))

    def compile_guard(self) -> PassFunction | None:
        def derive() -> Derived:
            guard = self._programs[1]
            assert guard
            return Derived(without_gradients(guard), self._source.strides)

        return self._compile("mask_check", "", derive).load_plainly() if self.facts.has_guard else None

    def _compile(self, name: str, detail: str, derive: Callable[[], Derived]) -> ReadyPass:
        source = self._source
        return source.compilation.compile(source.report, name, f"{source.key} {detail}", derive)

    @functools.cached_property
    def _programs(self) -> tuple[Program, Program | None]:
        return rewrite_attention(self._source.lowered.program, self._guarded)

    @functools.cached_property
    def _passes(self) -> Passes:
        source = self._source
        lowered = dataclasses.replace(source.lowered, program=self._programs[0])
        return Passes(lowered, stored_values, source.volatile_inputs, source.volatile_results, self._saved)

    def _derive_forward(self) -> Derived:
        passes, guard = self._passes, self._programs[1]
        saved = passes.forward.outputs[self._result_count :]
        guard = guard and without_gradients(guard)
        facts = Facts(
            fingerprint(passes.forward),
            passes.differentiable,
            passes.saved_numbers,
            [position for position, value in enumerate(saved) if value.node is None],
            sum(value.likely_bytes for value in saved if value.node),
            has_guard=guard is not None,
            guard_is_on_gpu=guard is not None and guard.outputs[0].device.type == "cuda",
            guard_reads_inputs=guard is not None
            and any(x.node is None for n in guard.nodes for x in n.inputs),
        )
        return Derived(passes.forward, self._source.strides, facts)

    def _compile_backward(self, cotangents: dict[int, Shape], private: list[int]) -> Backward:
        """For the results in `cotangents`, which holds the strides of each one's."""
        strides = [*self._saved_strides, *cotangents.values()]

        def derive() -> Derived:
            if self._is_cached and fingerprint(self._passes.forward) != self.facts.forward_fingerprint:
                raise FusionBackendError(
                    "a cached forward differs from the one derived now; delete the cache"
                )
            program, places = self._passes.backward(list(cotangents), private)
            return Derived(program, strides, places)

        detail = repr((self._saved, strides, list(cotangents), private))
        compiled = self._compile(f"{self._prefix}backward", detail, derive)
        foreign = [*self.facts.saved_inputs, *range(len(self._saved_strides), len(strides))]
        if self._replayer is None:
            return Backward(compiled.load_plainly(), compiled.facts)
        return Backward(compiled.load(foreign, len(compiled.plan.outputs), self._replayer)[0], compiled.facts)
