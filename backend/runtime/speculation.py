"""Picks the program for each call: the one with assumptions if they hold, or else a general one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.runtime.compiled_program import CompiledProgram, Ran, Source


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
