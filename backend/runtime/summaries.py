"""Shares the summary of a mask among the layers that get it unchanged, each in a graph of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering import torch_internals


class SummaryUse(NamedTuple):
    """What the cache keeps of a `MaskSummary`."""

    position: int
    key: str


@dataclass
class _Entry:
    circumstances: tuple[Any, ...]
    tensors: list[torch.Tensor]
    layers: set[tuple[int, int]]


# For each mask that is alive, its summaries by key.
_entries = WeakIdKeyDictionary()


def forget_summaries(mask: torch.Tensor) -> None:
    """For a write that its version counter misses."""
    _entries.pop(mask, None)


class SharedSummary:
    """A summary serves each layer once.

    Autograd's version counter misses a write through `.data`, through an alias or by a CUDA graph. Buffers
    are refilled in those ways between steps, so a layer that comes again starts a new summary.
    """

    def __init__(self, run: PassFunction, use: SummaryUse, input_count: int) -> None:
        self._run, self._use, self._input_count = run, use, input_count

    def inserted_in(self, arguments: list[Any]) -> list[Any]:
        inputs, sizes = arguments[: self._input_count], arguments[self._input_count :]
        return [*inputs, *self._tensors(inputs, sizes), *sizes]

    def _tensors(self, inputs: list[Any], sizes: list[int]) -> list[torch.Tensor]:
        mask = inputs[self._use.position]
        # An inference tensor has no version counter, and a captured graph has to hold its own summary.
        if mask.is_inference() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._run([mask, *sizes])
        stream = torch_internals.current_raw_stream(mask.device.index) if mask.is_cuda else None
        contents = (torch_internals.version_of(mask), mask.data_ptr(), mask.stride())
        circumstances = (*contents, stream, torch.is_inference_mode_enabled(), *sizes)
        # Layers that share a graph differ in their parameters.
        layer = (id(self), id(next((x for x in inputs if isinstance(x, torch.nn.Parameter)), None)))
        known = _entries.setdefault(mask, {})
        entry = known.get(self._use.key)
        if entry is None or entry.circumstances != circumstances or layer in entry.layers:
            entry = known[self._use.key] = _Entry(circumstances, self._run([mask, *sizes]), set())
        entry.layers.add(layer)
        return entry.tensors
