"""Picks for each call between the forward for all rows and the one for those that are needed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from fusionbackend.compiling.cached_passes import Derived, cached_pass
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import any_scores_attention
from fusionbackend.lowering import torch_internals, transforms
from fusionbackend.lowering.ir.stages import Context, Stage, run_stages
from fusionbackend.lowering.transforms.rows.skipping import Skipping, unneeded_rows
from fusionbackend.lowering.unsupported import Unsupported
from fusionbackend.runtime.compiled_program import Source
from fusionbackend.runtime.live_rows import RowChoice
from fusionbackend.runtime.speculation import Speculation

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
            stage = Stage("skip_rows", lambda _, context: self._skipping.rewritten(context))
            scores = functools.partial(any_scores_attention, source.compilation.executors)
            context = Context(source.border.needs_gradient, scores_attention=scores)
            lowered = dataclasses.replace(
                source.lowered, program=run_stages([stage], self._skipping.program, context, None)
            )
            return Speculation(dataclasses.replace(source, lowered=lowered), "needed_")
        except (FusionBackendError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return source.compilation.cause_of(error)
