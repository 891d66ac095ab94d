"""Tells from the calls of graphs where a script's batches and steps start."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.lowering import torch_internals
from fusionbackend.reporting.records import GraphReport

# With more batches and no update, the script is taken to have no optimizer.
MOST_BATCHES_IN_A_STEP = 64


class Batches:
    """A batch starts when a function gets the same weight again. A layer's gets many in one batch."""

    def __init__(self) -> None:
        self._runs: Counter[tuple[str, int, int | None]] = Counter()
        # The most runs of any function, with weights and without.
        self._most = {True: 0, False: 0}

    @property
    def count(self) -> int:
        return self._most[True] or self._most[False]

    def note_call(self, graph: GraphReport, arguments: Sequence[Any]) -> bool:
        """Whether it starts a batch."""
        if torch_internals.is_in_backward():  # A checkpoint runs forward again.
            return False
        weight = next((id(x) for x in arguments if isinstance(x, torch.nn.Parameter)), None)
        key, before = (graph.file, graph.line, weight), self.count
        self._runs[key] += 1
        self._most[bool(weight)] = max(self._most[bool(weight)], self._runs[key])
        return self.count > before


class Steps:
    """A step holds the batches between two updates. Until a backward has run, each batch is a step."""

    def __init__(self) -> None:
        self._weight: Callable[[], torch.Tensor | None] = lambda: None
        self._version = self._backwards = self._batches = 0

    def note_call(self, arguments: Sequence[Any]) -> None:
        if self._weight() is None:
            trained = (x for x in arguments if isinstance(x, torch.nn.Parameter) and x.requires_grad)
            self._weight = next(map(weakref.ref, trained), self._weight)

    def note_batch(self, backwards: int) -> bool:
        """Whether it starts a step. `backwards` counts the backward passes so far."""
        weight = self._weight()
        version = 0 if weight is None or weight.is_inference() else torch_internals.version_of(weight)
        # A fused optimizer leaves the version alone, and `zero_grad` may keep the gradients.
        is_updated = weight is None or weight.grad is None or version != self._version
        self._batches += 1
        if not backwards or (is_updated and backwards > self._backwards):
            self._batches, self._backwards, self._version = 0, backwards, version
        return not 0 < self._batches < MOST_BATCHES_IN_A_STEP
