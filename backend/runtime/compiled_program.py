"""A subgraph's forward pass and its backward passes. Only those that the cache lacks are derived."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.compiling.cached_passes import CachedPass, Derived, cached_fact, cached_pass
from fusionbackend.compiling.compilation import Compilation
from fusionbackend.compiling.derivation import Derivation, derive
from fusionbackend.compiling.float8 import float8_request
from fusionbackend.compiling.missed_paths import Miss, missed_paths, unskipped_rows
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import Executor
from fusionbackend.executors.runtime import growth
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.passes import Border
from fusionbackend.lowering.autodiff.saving import draws
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.ir import Program, TensorType
from fusionbackend.lowering.ir.fingerprint import fingerprint
from fusionbackend.lowering.ir.stages import Float8Request, Watcher
from fusionbackend.lowering.modes import KernelSettings
from fusionbackend.lowering.recording.records import TensorMeta
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import densified
from fusionbackend.lowering.transforms.assumptions import Check
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.runtime.assumptions import CheckSummary, CompiledCheck
from fusionbackend.runtime.autograd import Differentiable
from fusionbackend.runtime.backward import Backward, Backwards, EarlyCounts, RowCounters, Variant
from fusionbackend.runtime.expectations import SavedCheck
from fusionbackend.runtime.live_rows import RowChoice
from fusionbackend.runtime.summaries import SharedSummary, SummaryUse


@dataclass
class Source:
    """What a subgraph's programs are made from."""

    lowered: Lowered
    compilation: Compilation
    report: SubgraphReport
    settings: KernelSettings
    # The positions of the inputs and results that others may overwrite before backward.
    volatile_inputs: Sequence[int] = ()
    volatile_results: Sequence[int] = ()

    @functools.cached_property
    def border(self) -> Border:
        lowered, metas = self.lowered, self.lowered.inputs
        volatile = [*self.volatile_inputs, *(write.input for write in lowered.write_backs)]
        strides, needs = [x.strides for x in metas], [x.requires_grad for x in metas]
        return Border(
            strides,
            needs,
            lowered.result_strides,
            volatile,
            self.volatile_results,
            self.compilation.options.memory_budget,
        )

    @functools.cached_property
    def key(self) -> str:
        lowered = self.lowered
        return fingerprint(
            lowered.program, vars(self.border), lowered.write_backs, lowered.is_backward, self.float8
        )

    @functools.cached_property
    def float8(self) -> Float8Request | None:
        return float8_request(self.lowered.program, self.compilation.options)


@dataclass
class ForwardSummary:
    """What the cache keeps of a derivation, beside its compiled forward."""

    fingerprint: str
    # The results that have a gradient path.
    differentiable: list[int]
    # The saved values, as `Passes` numbers them, and which of them are the subgraph's own inputs.
    saved_numbers: list[list[int]]
    saved_inputs: list[int]
    saved_gradients: list[int]
    saved_types: list[TensorType]
    saved_bytes: int
    # The devices whose generators forward draws from.
    random_devices: list[torch.device]
    # Whether running it twice could be noticed.
    has_effect: bool
    check: CheckSummary | None
    mask: SummaryUse | None
    missed: list[Miss]

    @staticmethod
    def of(derivation: Derivation, result_count: int, executors: Sequence[Executor]) -> ForwardSummary:
        forward, mask = derivation.split
        saved = forward.outputs[result_count:]
        return ForwardSummary(
            fingerprint(forward),
            derivation.differentiable,
            derivation.passes.saved_numbers,
            [position for position, value in enumerate(saved) if value.node is None],
            derivation.saved_gradients,
            [value.type for value in saved],
            sum(value.likely_bytes for value in saved if value.node),
            list({node.output.device: None for node in forward.nodes if draws(node)}),
            _can_be_noticed(forward),
            CheckSummary.of(derivation.check),
            mask and SummaryUse(mask.position, mask.key),
            missed_paths(derivation, executors),
        )


def _can_be_noticed(program: Program) -> bool:
    """The generators can be put back, but nobody knows what foreign code does."""
    return any(
        node.has_effect
        or node.prim is P.foreign
        or any(_can_be_noticed(x) or any(map(draws, x.nodes)) for x in node.programs)
        for node in program.nodes
    )


# A forward's outputs, and what it has started for its backward.
Ran = tuple[list[Any], EarlyCounts | None]


class CompiledProgram:
    def __init__(self, source: Source, prefix: str, may_assume: bool, may_bound: bool = False) -> None:
        """`prefix` starts the names of its passes."""
        self._source, self._prefix, self._may_assume, self._may_bound = source, prefix, may_assume, may_bound
        self._derivation: Derivation | None = None
        self._saved_numbers: list[list[int]] | None = None
        lowered, result_count = source.lowered, len(source.lowered.result_strides)
        compiled = self._compile(f"{prefix}forward", "", self._derive_forward)
        self.summary: ForwardSummary = compiled.summary
        summary, self._saved_numbers = self.summary, self.summary.saved_numbers
        if may_assume:  # The other programs serve only some calls.
            source.compilation.report.losses += [miss.as_finding() for miss in summary.missed]
        # The sizes that forward finds in the data.
        self.found = compiled.plan.found
        self._saved_strides = compiled.plan.output_strides[result_count:]
        written = {write.input for write in lowered.write_backs}
        read_only = [position for position in range(len(compiled.plan.inputs)) if position not in written]
        self._forward, self._replayer = compiled.load(read_only, result_count, write_count=len(written))
        self.check = self._compile_check(
            summary.check, "", source.border.input_strides, lambda: self._derived().check
        )
        self._mask = summary.mask and self._compile_mask_summary(summary.mask)
        self._differentiable = self._largest = None
        gpu, symbols = compiled.plan.gpu, lowered.program.symbols
        if gpu and symbols and summary.saved_bytes >= growth.LEAST_SAVED_BYTES:
            self._largest = growth.LargestSizes(gpu, len(symbols))
        if summary.differentiable:
            saved = SavedCheck(
                summary.saved_types,
                self._saved_strides,
                summary.saved_inputs,
                lowered.program.symbols + self.found,
            )
            self._differentiable = Differentiable(
                lowered,
                summary.differentiable,
                saved,
                self._compile_backward,
                self._compile_differentiable_backward,
                # A check has to see each call's own gradients.
                source.compilation.options.add_into_grad and not source.compilation.options.check,
            )

    def __call__(self, arguments: list[Any], ran: Ran | None = None) -> Sequence[torch.Tensor]:
        """The results and then the found sizes. `ran` is from an earlier `run_forward`."""
        outputs, early = ran or self.run_forward(arguments)
        if self._differentiable is None:
            return outputs
        if not self.found:
            return self._differentiable.attach(arguments, outputs, early)
        found = outputs[-len(self.found) :]
        del outputs[-len(self.found) :]
        return [*self._differentiable.attach(arguments + found, outputs, early), *found]

    def run_forward(self, arguments: list[Any]) -> Ran:
        """Unknown to autograd."""
        if self._largest:
            self._largest.make_room(arguments)
        expected = self._differentiable and self._differentiable.latest
        early = expected.start(arguments) if expected else None
        return self._forward(self._mask.inserted_in(arguments) if self._mask else list(arguments)), early

    def _compile(self, name: str, detail: str, derive: Callable[[Watcher], Derived]) -> CachedPass:
        source = self._source
        key = f"{source.key} {self._prefix} {detail}"
        return cached_pass(source.compilation, source.report, source.settings, name, key, derive)

    def _compile_check(
        self,
        summary: CheckSummary | None,
        detail: str,
        strides: Sequence[Any],
        get: Callable[[], Check | None],
    ) -> CompiledCheck | None:
        def derive(watch: Watcher) -> Derived:
            check = get()
            assert check
            return Derived(check.program, strides)

        return summary and CompiledCheck(self._compile(summary.name, detail, derive).load_plainly(), summary)

    def _compile_mask_summary(self, use: SummaryUse) -> SharedSummary:
        strides = self._source.border.input_strides

        def derive(watch: Watcher) -> Derived:
            _, mask = self._derived().split
            assert mask
            return Derived(mask.program, [strides[use.position]])

        return SharedSummary(self._compile("mask_summary", "", derive).load_plainly(), use, len(strides))

    def _derived(self, watch: Watcher | None = None) -> Derivation:
        if self._derivation is None:
            source, numbers = self._source, self._saved_numbers
            given = (source.lowered, source.border, source.compilation.executors)
            found = derive(*given, self._may_assume, watch, numbers, self._may_bound, source.float8)
            if numbers is not None and fingerprint(found.split[0]) != self.summary.fingerprint:
                raise FusionBackendError(
                    "a cached forward differs from the one derived now; delete the cache"
                )
            self._derivation = found
        return self._derivation

    def _derive_forward(self, watch: Watcher) -> Derived:
        derivation, lowered = self._derived(watch), self._source.lowered
        summary = ForwardSummary.of(
            derivation, len(lowered.result_strides), self._source.compilation.executors
        )
        # A write that autograd sees has to be its own `copy_`.
        updates = {x.result: x.input for x in lowered.write_backs if x.result not in summary.differentiable}
        forward, strides = derivation.split[0], list(self._source.border.input_strides)
        strides += [row_major_strides(shared.shape) for shared in forward.inputs[len(strides) :]]
        return Derived(forward, strides, summary, updates, derivation.rewrites)

    def _compile_backward(self, cotangents: dict[int, Shape]) -> Backwards:
        """For the results in `cotangents`, which holds the strides of each one's."""
        seeded, strides = list(cotangents), [*self._saved_strides, *cotangents.values()]
        rows = self._compile_counters(seeded, strides) if self._source.compilation.options.skip_rows else None
        # A check may run backward again.
        gradients = [] if self._source.compilation.options.check else self.summary.saved_gradients
        compile = functools.partial(self._compile_variant, seeded, strides)
        return Backwards(compile, len(strides), rows, gradients)

    def _compile_counters(self, seeded: list[int], strides: list[Any]) -> RowCounters | None:
        source, detail = self._source, repr((self._saved_numbers, strides, seeded))
        key = f"rows {source.key} {self._prefix} {detail}"
        facts, is_early = cached_fact(source.compilation, key, lambda: self._derived().row_facts(seeded))

        def counter(is_early: bool) -> CachedPass:
            def derive(watch: Watcher) -> Derived:
                program = self._derived().row_counter(seeded, is_early)
                return Derived(program, source.border.input_strides if is_early else strides)

            return self._compile("early_" * is_early + "row_count", detail, derive)

        if facts is None:
            return None
        late = counter(False)
        choice = RowChoice(facts, source.lowered.program.symbols, late.report)
        return RowCounters(choice, late.load_plainly(), counter(True).load_plainly() if is_early else None)

    def _compile_variant(
        self, seeded: list[int], given: list[Any], variant: Variant, may_assume: bool = True
    ) -> Backward:
        source, explains = self._source, self._source.compilation.options.skip_rows
        strides = [*given, *(source.border.input_strides[position] for position in variant.added)]

        def derive(watch: Watcher) -> Derived:
            program, check, positions = self._derived().backward(seeded, may_assume, watch, *variant)
            sums = enumerate(variant.added, len(given))
            updates = {positions.index(added): place for place, added in sums if added in positions}
            missed = unskipped_rows(self._derived().skipping(seeded)) if explains else []
            told = [miss.cause for miss in missed]
            return Derived(program, strides, (positions, CheckSummary.of(check), missed), updates, told)

        detail = repr((self._saved_numbers, strides, seeded, may_assume, explains, variant))
        kind = "live_" * variant.is_listed + "adding_" * bool(variant.added)
        compiled = self._compile(
            f"{self._prefix if may_assume else 'general_'}{kind}backward", detail, derive
        )
        positions, summary, missed = compiled.summary
        source.report.unskipped = [miss.as_finding() for miss in missed] or source.report.unskipped
        foreign = [*self.summary.saved_inputs, *range(len(self._saved_strides), len(given))]
        run = (
            compiled.load(foreign, len(positions), self._replayer)[0]
            if self._replayer
            else compiled.load_plainly()
        )
        first = self._by_input(run, positions)
        check = self._compile_check(
            summary, detail, strides, lambda: self._derived().backward(seeded, True, None, *variant).check
        )
        if check is None:
            return first
        general = functools.cache(lambda: self._compile_variant(seeded, given, variant, may_assume=False))
        return lambda arguments: (first if check.holds(arguments) else general())(arguments)

    def _compile_differentiable_backward(
        self, cotangents: dict[int, Shape], with_history: Sequence[bool]
    ) -> Backward:
        """Backward as a subgraph of its own. `with_history` says which cotangents require grad."""
        source, input_strides = self._source, self._source.border.input_strides
        program, positions = self._derived().differentiable_backward(list(cotangents))
        stand_ins = [meta.strides for meta in source.lowered.inputs if meta.requires_grad]
        strides: list[Any] = [*stand_ins, *self._saved_strides, *cotangents.values()]
        flags = [True] * len(stand_ins) + [False] * len(self._saved_strides) + list(with_history)
        inputs = list(map(TensorMeta, (value.type for value in program.inputs), strides, flags))
        results = [densified(x.shape, input_strides[i]) for x, i in zip(program.outputs, positions)]
        lowered = Lowered(program, inputs, results, outputs=[], write_backs=[], is_backward=True)
        inner = Source(lowered, source.compilation, source.report, source.settings)
        compiled = CompiledProgram(inner, f"{self._prefix}gradient_", may_assume=False)
        return self._by_input(torch.no_grad()(compiled.__call__), positions)

    def _by_input(self, run: Callable[[list[Any]], Sequence[Any]], positions: Sequence[int]) -> Backward:
        """`run` returns the gradients of the inputs at `positions`."""
        inputs = range(len(self._source.lowered.inputs))
        return lambda arguments: list(map(dict(zip(positions, run(arguments))).get, inputs))
