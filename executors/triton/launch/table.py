"""Fills the table that a pack's kernel takes by value, so that a CUDA graph holds a copy of its own."""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

import torch


class Table:
    def __init__(self, pointers: Sequence[tuple[int, int]]) -> None:
        """Each pointer is the position of a tensor among the launch's, and a multiple of 16 bytes into it."""
        self._positions, self._offsets = zip(*pointers)
        self._last: tuple[Any, tuple[bytes, bool]] = (None, (b"", False))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (list(zip(self._positions, self._offsets)),)

    def filled(self, numbers: Sequence[int], tensors: Sequence[torch.Tensor]) -> tuple[bytes, bool]:
        """Its entries, and whether all its pointers are aligned. Most calls have those of the last."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        given, result = self._last
        if given != (numbers, addresses):
            pointers = map(operator.add, map(addresses.__getitem__, self._positions), self._offsets)
            entries = struct.pack(f"{len(numbers) + len(self._offsets)}q", *numbers, *pointers)
            result = (entries, not functools.reduce(operator.or_, addresses) & 15)
            self._last = ((numbers, addresses), result)
        return result
