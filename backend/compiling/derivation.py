"""From a lowered subgraph to the programs of its passes: every step, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusionbackend.executors import Executor, any_scores_attention, likely_picoseconds, stored_values
from fusionbackend.lowering import prims as P
from fusionbackend.lowering import transforms
from fusionbackend.lowering.autodiff.accumulation import Earlier, added_to
from fusionbackend.lowering.autodiff.nested import BodyPasses, differentiate_bodies
from fusionbackend.lowering.autodiff.passes import Border, Passes
from fusionbackend.lowering.autodiff.second_derivatives import gradient_program
from fusionbackend.lowering.autodiff.vjp import active_values, reaching
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.ir import Node, Program
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.ir.stages import Context, Float8Request, Stage, Watcher, run_stages
from fusionbackend.lowering.recording.records import TensorMeta
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.transforms.assumptions import Check, split_off_check
from fusionbackend.lowering.transforms.attention.summaries import MaskSummary, split_off_summary
from fusionbackend.lowering.transforms.heads.rescaling import gradients_of_inputs, rescale_in_place
from fusionbackend.lowering.transforms.rows.proofs import early_values
from fusionbackend.lowering.transforms.rows.skipping import RowFacts, Skipping, zero_rows
from fusionbackend.lowering.unsupported import Unsupported


class DerivedBackward(NamedTuple):
    program: Program
    check: Check | None
    # The input that each output is the gradient of.
    positions: list[int]


@dataclass
class Derivation:
    context: Context
    # The program before any rewrite has joined what is apart in eager. Gradient paths are read off it.
    opened: Program
    passes: Passes
    # The results that have a gradient path.
    differentiable: list[int]
    forward: Program
    check: Check | None
    # What the stages have had to tell.
    rewrites: list[str]
    # Why some matmuls keep their precision under the `fp8` switch.
    float8_obstacles: dict[Node, str]

    @functools.cached_property
    def split(self) -> tuple[Program, MaskSummary | None]:
        """Forward, and the part of it that other graphs may share."""
        return split_off_summary(self.forward, len(self.opened.outputs))

    def backward(
        self,
        seeded: Sequence[int],
        may_assume: bool,
        watch: Watcher | None,
        is_listed: bool = False,
        added: Sequence[int] = (),
        spent: Sequence[int] = (),
    ) -> DerivedBackward:
        """If it `is_listed`, it runs on the rows whose cotangents can be nonzero.

        It takes and adds to earlier gradients of the inputs at the `added` positions, and may overwrite the
        saved values at the `spent` ones.
        """
        (program, positions), border = self._adjoint(tuple(seeded)), self.passes.border
        context = dataclasses.replace(self.context, may_assume=may_assume, may_bound=False)
        earlier = [
            Earlier(
                self.opened.inputs[i].type,
                border.input_strides[i],
                positions.index(i) if i in positions else None,
            )
            for i in added
        ]
        stages = [
            *[Stage("skip_rows", lambda _, context: self.skipping(seeded).rewritten(context))] * is_listed,
            *transforms.ON_BACKWARD,
            *[Stage("add_to_earlier", lambda program, _: added_to(earlier, program))] * bool(added),
            *[Stage("rescale_in_place", functools.partial(rescale_in_place, spent))] * bool(spent),
        ]
        return DerivedBackward(*split_off_check(run_stages(stages, program, context, watch)), positions)

    @property
    def saved_gradients(self) -> list[int]:
        """The positions of the saved values that backward would rather overwrite than copy."""
        passes = self.passes
        gradients = {base_of(passes.simplified[x]) for x in gradients_of_inputs(passes.source)}
        return [position for position, value in enumerate(passes.saved) if value in gradients]

    def row_facts(self, seeded: Sequence[int]) -> tuple[RowFacts | None, bool]:
        """None if backward has no rows to skip. The flag says whether forward's inputs tell which."""
        skipping = self.skipping(seeded)
        return (skipping.counter[1], not skipping.reads_cotangents) if skipping.is_worth_it else (None, False)

    def row_counter(self, seeded: Sequence[int], is_early: bool) -> Program:
        """It takes backward's inputs, or if it `is_early`, forward's."""
        counter, _ = self.skipping(seeded).counter
        return self.passes.from_inputs(counter) if is_early else counter

    def __post_init__(self) -> None:
        self._adjoint = functools.lru_cache(1)(lambda x: self.passes.backward(x, self._reached(x)))
        self._skippings: dict[tuple[int, ...], Skipping] = {}

    def skipping(self, seeded: Sequence[int]) -> Skipping:
        if (key := tuple(seeded)) not in self._skippings:
            (program, _), passes = self._adjoint(key), self.passes
            needs = passes.border.needs_gradient
            constants = (x for x, is_needed in zip(passes.builder.inputs, needs) if not is_needed)
            early = early_values(passes.builder.nodes, constants)
            sources = dict(zip(program.inputs, passes.saved))
            self._skippings[key] = zero_rows(program, sources, [x for x in sources if sources[x] in early])
        return self._skippings[key]

    def differentiable_backward(self, seeded: Sequence[int]) -> tuple[Program, list[int]]:
        return gradient_program(self.passes, seeded, self._reached(seeded))

    def _reached(self, seeded: Sequence[int]) -> set[int]:
        reached = reaching(self.opened.nodes, [self.opened.outputs[position] for position in seeded])
        return {position for position, value in enumerate(self.opened.inputs) if value in reached}


def derive(
    lowered: Lowered,
    border: Border,
    executors: Sequence[Executor],
    may_assume: bool,
    watch: Watcher | None,
    saved_numbers: Sequence[Sequence[int]] | None = None,
    may_bound: bool = False,
    float8: Float8Request | None = None,
) -> Derivation:
    """With the `saved_numbers` of an earlier derivation of the subgraph, this one saves the same values."""
    fusers = [executor for executor in executors if executor.fuses]
    told: list[str] = []
    obstacles: dict[Node, str] = {}
    context = Context(
        border.needs_gradient,
        may_assume,
        fuses=bool(fusers),
        compiles_quickly=not fusers or fusers[0].compiles_quickly,
        scores_attention=functools.partial(any_scores_attention, executors),
        generates=lambda prim, device: any(each.generates(prim, device) for each in executors),
        takes_flags=lambda node: any(each.takes_flags and each.claims(node) for each in executors),
        may_bound=may_bound,
        tell=told.append,
        float8=float8,
        note_float8_obstacle=obstacles.__setitem__,
    )

    opened = program = run_stages(transforms.OPENING, lowered.program, context, watch)
    if not lowered.is_backward:
        program = run_stages(transforms.BEFORE_DIFFERENTIATION, opened, context, watch)
    if not lowered.is_backward and any(node.prim in (P.call, P.branch) for node in program.nodes):
        bodies = Stage("differentiate_bodies", functools.partial(_differentiate_bodies, border, executors))
        program = run_stages([bodies], program, context, watch)

    passes, differentiable = Passes(program, border), _differentiable(opened, lowered)
    if saved_numbers is not None:
        passes.save_numbered(saved_numbers)
    elif differentiable:
        stored_by = functools.partial(stored_values, input_strides=border.input_strides, executors=executors)
        passes.save_cheapest(differentiable, stored_by, likely_picoseconds)

    context = dataclasses.replace(context, needs_gradient=())
    forward = run_stages(transforms.ON_FORWARD, passes.forward(), context, watch)
    if lowered.is_backward and any(node.prim is P.uninitialised for node in forward.nodes):
        raise Unsupported("a second derivative needs a value that forward does not save")
    return Derivation(context, opened, passes, differentiable, *split_off_check(forward), told, obstacles)


def _differentiate_bodies(
    border: Border, executors: Sequence[Executor], program: Program, context: Context
) -> Program:
    """The program that a call or a branch holds goes through all these steps by itself."""

    def derive_body(body: Program, needs: tuple[bool, ...]) -> BodyPasses:
        inputs = [
            TensorMeta(x.type, row_major_strides(x.shape), needed) for x, needed in zip(body.inputs, needs)
        ]
        results = [row_major_strides(value.shape) for value in body.outputs]
        # A saved result gets a buffer of its own, since the caller does not know that the two are one.
        inner = Border(
            [x.strides for x in inputs], needs, results, (), range(len(results)), border.memory_budget
        )
        found = derive(
            Lowered(body, inputs, results, [], []), inner, executors, False, None, float8=context.float8
        )
        for line in found.rewrites:
            context.tell(line)
        backward, _, receivers = (
            found.backward(found.differentiable, False, None) if found.differentiable else (None, None, [])
        )
        return BodyPasses(
            found.passes, found.forward, backward if receivers else None, found.differentiable, receivers
        )

    return differentiate_bodies(program, border.needs_gradient, derive_body)


def _differentiable(program: Program, lowered: Lowered) -> list[int]:
    sources = [value for value, meta in zip(program.inputs, lowered.inputs) if meta.requires_grad]
    active = active_values(program.nodes, sources)
    hidden = {write.result for write in lowered.write_backs if not write.with_grad}
    return [i for i, value in enumerate(program.outputs) if value in active and i not in hidden]
