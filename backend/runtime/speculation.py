"""Picks the program for each call: for all rows or for the needed ones, and with assumptions or without."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.compiling.cached_passes import Derived, cached_pass
from fusionbackend.errors import FusionBackendError
from fusionbackend.lowering import torch_internals, transforms
from fusionbackend.lowering.ir.stages import Context, Stage, run_stages
from fusionbackend.lowering.transforms.rows.skipping import Skipping, unneeded_rows
from fusionbackend.lowering.unsupported import Unsupported
from fusionbackend.runtime.compiled_program import CompiledProgram, Ran, Source
from fusionbackend.runtime.live_rows import RowChoice


class Speculation:
    """Each general program is compiled when a call first needs it."""

    def __init__(self, source: Source, prefix: str = "") -> None:
        self._source, self._prefix = source, prefix
        self._first = first = CompiledProgram(source, prefix, may_assume=True)
        source.report.saved_bytes = first.summary.saved_bytes
        # A forward that changes nothing can start on a guess, and keep the GPU busy.
        self._may_guess = not (source.lowered.write_backs or first.summary.has_effect)
        self._has_held = False

    def __call__(self, arguments: list[Any]) -> Sequence[torch.Tensor]:
        first = self._first
        answer = first.check.start(arguments) if first.check else True
        if isinstance(answer, bool):
            return first(arguments) if answer else self._run_general(arguments)
        outputs = self._guess(arguments, answer) if self._has_held and self._may_guess else None
        if answer():
            self._has_held = True
            return first(arguments, outputs)
        # Where batches are of both kinds, waiting for each answer costs less than some wasted forwards.
        self._may_guess = False
        return self._run_general(arguments)

    def _run_general(self, arguments: list[Any]) -> Sequence[torch.Tensor]:
        check = self._general.check
        return (self._general if check is None or check.holds(arguments) else self._unbounded)(arguments)

    def _guess(self, arguments: list[Any], holds: Callable[[], bool]) -> Ran | None:
        states = [generator.get_state() for generator in self._generators]
        outputs = self._first.run_forward(arguments)
        if holds():
            return outputs
        # A checkpoint repeats the call from the same state, and must get the same numbers.
        for generator, state in zip(self._generators, states):
            generator.set_state(state)
        return None

    @functools.cached_property
    def _generators(self) -> list[torch.Generator]:
        return [
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            for device in self._first.summary.random_devices
        ]

    @functools.cached_property
    def _general(self) -> CompiledProgram:
        return CompiledProgram(self._source, f"{self._prefix}general_", may_assume=False, may_bound=True)

    @functools.cached_property
    def _unbounded(self) -> CompiledProgram:
        return CompiledProgram(self._source, f"{self._prefix}unbounded_", may_assume=False)


# Takes a call's arguments, to which it may add sizes, and gives what runs the call.
Chooser = Callable[[list[Any]], Speculation]


def chooser_for(source: Source) -> Chooser:
    needs = source.border.needs_gradient
    if source.compilation.options.skip_rows:
        opened = run_stages(transforms.OPENING, source.lowered.program, Context(needs), None)
        constants = list(itertools.compress(opened.inputs, (not needed for needed in needs)))
        if skipping := unneeded_rows(opened, constants):
            return _SkippingForward(source, skipping)
    whole = Speculation(source)
    return lambda _: whole


class _SkippingForward:
    """Each of its two programs is compiled when a call first needs it."""

    def __init__(self, source: Source, skipping: Skipping) -> None:
        self._source, self._skipping = source, skipping
        counter, facts = skipping.counter
        derived = Derived(counter, source.border.input_strides)
        given = source.compilation, source.report, source.settings
        compiled = cached_pass(*given, "needed_row_count", source.key, lambda _: derived)
        self._counter = compiled.load_plainly()
        self._choice = RowChoice(facts, counter.symbols, compiled.report)
        self._program = functools.cache(self._compile)

    def __call__(self, arguments: list[Any]) -> Speculation:
        # A checkpoint around the call runs it again, and must get saved tensors of the same shapes.
        is_repeated = torch_internals.has_saved_tensor_hooks() or torch.are_deterministic_algorithms_enabled()
        with torch.no_grad():
            counts = self._choice.start(self._counter, arguments, is_repeated)
        lengths = self._choice.lengths(counts, arguments, is_repeated)
        if isinstance(program := self._program(bool(lengths)), Unsupported):
            raise program
        arguments += lengths
        return program

    def _compile(self, is_listed: bool) -> Speculation | Unsupported:
        source = self._source
        try:
            if not is_listed:
                return Speculation(source)
            stage = Stage("skip_rows", lambda *_: self._skipping.rewritten())
            lowered = dataclasses.replace(
                source.lowered, program=run_stages([stage], self._skipping.program, Context(), None)
            )
            return Speculation(dataclasses.replace(source, lowered=lowered), "needed_")
        except (FusionBackendError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return source.compilation.cause_of(error)
