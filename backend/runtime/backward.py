"""Picks for each call among the backward passes that serve one set of cotangents."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering import torch_internals
from fusionbackend.runtime.accumulation import finish_adding
from fusionbackend.runtime.live_rows import Counts, RowChoice

# Takes the saved values, the cotangents and the sizes, and returns a gradient or None for each input.
Backward = Callable[[list[Any]], list[torch.Tensor | None]]
# With more, the inputs that have a `.grad` keep changing, and each set of them would be compiled.
_MOST_PASSES = 6


class Variant(NamedTuple):
    # Whether it runs on lists of rows, whose lengths it takes last.
    is_listed: bool = False
    # The inputs whose earlier gradients it takes after the cotangents, and adds to.
    added: tuple[int, ...] = ()
    # The saved values that it may overwrite.
    spent: tuple[int, ...] = ()


class RowCounters(NamedTuple):
    choice: RowChoice
    # One takes backward's arguments. The other, if there is one, takes forward's.
    late: PassFunction
    early: PassFunction | None


class EarlyCounts(NamedTuple):
    """What a forward has started for the backward that it expects."""

    backward: Backwards
    counts: Counts | None


class Backwards:
    """Each pass is compiled when a call first needs it."""

    def __init__(
        self,
        compile: Callable[[Variant], Backward],
        tensor_count: int,
        rows: RowCounters | None,
        saved_gradients: Sequence[int],
    ) -> None:
        self._saved_gradients = saved_gradients
        self._compile, self._tensor_count, self._rows = compile, tensor_count, rows
        self._passes: dict[Variant, Backward] = {}
        self._lock = threading.Lock()

    def start(self, forward_arguments: Sequence[Any]) -> EarlyCounts | None:
        """Counted ahead of forward's kernels, the rows are known by the time that backward asks."""
        if not (self._rows and self._rows.early):
            return None
        is_repeated = torch.are_deterministic_algorithms_enabled()
        return EarlyCounts(self, self._rows.choice.start(self._rows.early, forward_arguments, is_repeated))

    def __call__(
        self, arguments: list[Any], early: EarlyCounts | None, earlier: Mapping[int, torch.Tensor]
    ) -> list[torch.Tensor | None]:
        """It adds to the `earlier` gradients of some inputs, and gives nothing more to add to those."""
        lengths: list[int] = []
        if self._rows:
            (choice, late, _), is_repeated = self._rows, torch.are_deterministic_algorithms_enabled()
            is_started = early is not None and early.backward is self
            counts = early.counts if early and is_started else choice.start(late, arguments, is_repeated)
            lengths = choice.lengths(counts, arguments, is_repeated)
        # Once an alias replaces it, the original lives on only if a hook or a retained graph has it.
        for i in self._saved_gradients:
            arguments[i] = arguments[i].detach()
        spent = tuple(i for i in self._saved_gradients if torch_internals.is_sole_owner(arguments[i]))
        variant = Variant(bool(lengths), tuple(earlier), spent)
        if variant not in self._passes and len(self._passes) >= _MOST_PASSES:
            variant, earlier = Variant(bool(lengths)), {}
        with self._lock:
            if variant not in self._passes:
                self._passes[variant] = self._compile(variant)
        arguments[self._tensor_count : self._tensor_count] = earlier.values()
        arguments += lengths
        gradients = self._passes[variant](arguments)
        finish_adding(gradients, earlier)
        return gradients
