"""One compiled form of a subgraph. Its programs are derived only for the passes that the cache lacks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.compiling.cached_passes import CachedPass, Derived, cached_pass
from fusionbackend.compiling.compilation import Compilation
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import stored_values
from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering.autodiff.passes import Passes, Rewrites, without_gradients
from fusionbackend.lowering.autodiff.saving import draws
from fusionbackend.lowering.frontend.recording import TensorMeta
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.ir import Program, TensorType
from fusionbackend.lowering.ir.fingerprint import fingerprint
from fusionbackend.lowering.modes import KernelSettings
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import densified
from fusionbackend.lowering.transforms.attention import rewrite_attention
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.runtime.autograd import Backward, Differentiable
from fusionbackend.runtime.expectations import SavedCheck


@dataclass
class Source:
    """What the forms of a subgraph are made from."""

    lowered: Lowered
    compilation: Compilation
    report: SubgraphReport
    settings: KernelSettings
    # The positions of the inputs and results that may be overwritten before backward.
    volatile_inputs: Sequence[int] = ()
    volatile_results: Sequence[int] = ()

    @property
    def strides(self) -> list[Shape]:
        return [meta.strides for meta in self.lowered.inputs]

    @functools.cached_property
    def key(self) -> str:
        lowered = self.lowered
        inputs = [(meta.strides, meta.requires_grad) for meta in lowered.inputs]
        context = (lowered.result_strides, lowered.write_backs, lowered.is_backward)
        return fingerprint(lowered.program, inputs, *context, self.volatile_inputs, self.volatile_results)


@dataclass
class ForwardSummary:
    """What is known of a form once its forward has been derived."""

    forward_fingerprint: str
    # The results that have a gradient path.
    differentiable: list[int]
    # The saved values, as `Passes` numbers them, and which of them are the subgraph's own inputs.
    saved: list[int]
    saved_inputs: list[int]
    saved_types: list[TensorType]
    saved_bytes: int
    # The devices whose generators forward draws from.
    random_devices: list[torch.device]
    has_guard: bool
    guard_is_on_gpu: bool
    guard_reads_inputs: bool


class CompiledProgram:
    facts: ForwardSummary

    def __init__(self, source: Source, prefix: str = "") -> None:
        """`prefix` starts the names of its passes. Only the form without one assumes anything of masks."""
        self._source = source
        self._prefix = prefix
        self._saved: list[int] | None = None
        lowered = source.lowered
        self._result_count = len(lowered.result_strides)
        compiled = self._compile(f"{self._prefix}forward", "", self._derive_forward)
        self.facts, self._saved = compiled.facts, compiled.facts.saved
        self._is_cached = compiled.report.cached
        self._saved_strides = compiled.plan.output_strides[self._result_count :]
        written = {write.input for write in lowered.write_backs}
        read_only = [position for position in range(len(lowered.inputs)) if position not in written]
        self._forward, self._replayer = compiled.load(read_only, self._result_count)
        self._differentiable = None
        if self.facts.differentiable:
            facts = self.facts
            saved = SavedCheck(
                facts.saved_types, self._saved_strides, facts.saved_inputs, lowered.program.symbols
            )
            self._differentiable = Differentiable(
                lowered, facts.differentiable, saved, self._compile_backward, self._compile_gradient_form
            )

    def __call__(self, arguments: list[Any], outputs: list[Any] | None = None) -> Sequence[torch.Tensor]:
        """`outputs` are those of an earlier `guess`."""
        outputs = self.guess(arguments) if outputs is None else outputs
        return self._differentiable.attach(arguments, outputs) if self._differentiable else outputs

    def guess(self, arguments: list[Any]) -> list[Any]:
        """Run forward, unknown to autograd."""
        return self._forward(list(arguments))

    def compile_guard(self) -> PassFunction | None:
        def derive() -> Derived:
            guard = self._programs[1]
            assert guard
            return Derived(guard, self._source.strides)

        return self._compile("mask_check", "", derive).load_plainly() if self.facts.has_guard else None

    def _compile(self, name: str, detail: str, derive: Callable[[], Derived]) -> CachedPass:
        source = self._source
        return cached_pass(
            source.compilation, source.report, source.settings, name, f"{source.key} {detail}", derive
        )

    @functools.cached_property
    def _programs(self) -> tuple[Program, Program | None]:
        """The program to differentiate, and the guard of what it assumes."""
        lowered = self._source.lowered
        if lowered.is_backward:
            return lowered.program, None
        program, guard = rewrite_attention(lowered.program, not self._prefix)
        return program, guard and without_gradients(guard)

    @functools.cached_property
    def _passes(self) -> Passes:
        source = self._source
        lowered = dataclasses.replace(source.lowered, program=self._programs[0])
        fusers = [executor for executor in source.compilation.executors if executor.fuses]
        # Without fusion, joining the siblings' cotangents costs a copy and its memory.
        rewrites = Rewrites(merge=bool(fusers), chunk=not fusers or fusers[0].takes_chunks)
        return Passes(
            lowered, stored_values, rewrites, source.volatile_inputs, source.volatile_results, self._saved
        )

    @functools.cached_property
    def _matching_passes(self) -> Passes:
        if self._is_cached and fingerprint(self._passes.forward) != self.facts.forward_fingerprint:
            raise FusionBackendError("a cached forward differs from the one derived now; delete the cache")
        return self._passes

    def _derive_forward(self) -> Derived:
        passes, guard = self._passes, self._programs[1]
        saved = passes.forward.outputs[self._result_count :]
        facts = ForwardSummary(
            fingerprint(passes.forward),
            passes.differentiable,
            passes.saved_numbers,
            [position for position, value in enumerate(saved) if value.node is None],
            [value.type for value in saved],
            sum(value.likely_bytes for value in saved if value.node),
            list({node.output.device: None for node in passes.forward.nodes if draws(node)}),
            has_guard=guard is not None,
            guard_is_on_gpu=guard is not None and guard.outputs[0].device.type == "cuda",
            guard_reads_inputs=guard is not None
            and any(x.node is None for n in guard.nodes for x in n.inputs),
        )
        # A write that autograd sees has to be its own `copy_`.
        writes = self._source.lowered.write_backs
        updates = {write.result: write.input for write in writes if write.result not in passes.differentiable}
        return Derived(passes.forward, self._source.strides, facts, updates)

    def _compile_backward(self, cotangents: dict[int, Shape]) -> Backward:
        """For the results in `cotangents`, which holds the strides of each one's."""
        strides = [*self._saved_strides, *cotangents.values()]

        def derive() -> Derived:
            program, places = self._matching_passes.backward(list(cotangents))
            return Derived(program, strides, places)

        detail = repr((self._saved, strides, list(cotangents)))
        compiled = self._compile(f"{self._prefix}backward", detail, derive)
        foreign = [*self.facts.saved_inputs, *range(len(self._saved_strides), len(strides))]
        if self._replayer is None:
            return Backward(compiled.load_plainly(), compiled.facts)
        return Backward(compiled.load(foreign, len(compiled.plan.outputs), self._replayer)[0], compiled.facts)

    def _compile_gradient_form(self, cotangents: dict[int, Shape], with_history: Sequence[bool]) -> Backward:
        """Backward as a subgraph of its own. `with_history` says which cotangents require grad."""
        source = self._source
        program, positions = self._matching_passes.differentiable_backward(list(cotangents))
        stand_ins = [meta.strides for meta in source.lowered.inputs if meta.requires_grad]
        strides: list[Any] = [*stand_ins, *self._saved_strides, *cotangents.values()]
        flags = [True] * len(stand_ins) + [False] * len(self._saved_strides) + list(with_history)
        inputs = list(map(TensorMeta, (value.type for value in program.inputs), strides, flags))
        results = [densified(x.shape, source.strides[i]) for x, i in zip(program.outputs, positions)]
        lowered = Lowered(program, inputs, results, outputs=[], write_backs=[], is_backward=True)
        form = CompiledProgram(
            Source(lowered, source.compilation, source.report, source.settings), f"{self._prefix}gradient_"
        )

        def run(arguments: list[Any]) -> list[Any]:
            with torch.no_grad():
                return list(form(arguments))

        places = {position: place for place, position in enumerate(positions)}
        return Backward(run, [places.get(position) for position in range(len(source.lowered.inputs))])
